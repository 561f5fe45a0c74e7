"""How long lowering a narrow transformer's gradient takes, plain, under autocast and in a budget.

python -m benchmarks.trace_time
"""

import argparse
import gc
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax

import jmp_rewrite as amp
from benchmarks.models import GPT
from benchmarks.models.base import Batch, cross_entropy
from benchmarks.models.layers import Tree

STYLES = ("inline", "jit", "flax")
Program = tuple[Callable[[Tree, Batch], jax.Array], Tree, Batch]


def program(style: str, layers: int) -> Program:
    sizes = dict(batch_size=2, length=16, vocabulary=64, width=32, heads=4)
    model = GPT(**sizes, layers=layers, jit_blocks=style == "jit")
    if style == "flax":
        return flax_program(model)
    return lambda params, batch: model.loss(params, batch)[0], *model.shapes()


def flax_program(sizes: GPT) -> Program:
    import flax.linen as nn

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens: jax.Array) -> jax.Array:
            x = nn.Embed(sizes.vocabulary, sizes.width)(tokens)
            mask = nn.make_causal_mask(tokens, dtype=bool)
            for _ in range(sizes.layers):
                x += nn.MultiHeadDotProductAttention(sizes.heads)(nn.LayerNorm()(x), mask=mask)
                hidden = nn.gelu(nn.Dense(4 * sizes.width)(nn.LayerNorm()(x)))
                x += nn.Dense(sizes.width)(hidden)
            return nn.Dense(sizes.vocabulary)(nn.LayerNorm()(x))

    def loss(params: Tree, batch: Batch) -> jax.Array:
        return cross_entropy(model.apply(params, batch[0]), batch[1])

    model, (_, batch) = Transformer(), sizes.shapes()
    return loss, jax.eval_shape(model.init, jax.random.key(0), batch[0]), batch


def lowering_seconds(program: Program, policy: amp.Policy | None) -> float:
    """Processor time, from empty caches, as in a script's first step."""
    loss, *args = program

    def fresh(*args: Any) -> jax.Array:
        return loss(*args)

    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # A shallow model may not meet the budget.
        jax.jit(jax.grad(amp.autocast(fresh, policy=policy) if policy else fresh)).lower(*args)
    return time.process_time() - start


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=STYLES)
    parser.add_argument("--layers", nargs="+", type=int, default=[24, 240])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--budget", type=float, default=0.3, help="the memory_budget to time")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(argv)
    if min(args.repeats, *args.layers) < 1:
        parser.error("--repeats and --layers must be positive")

    policies = [None, *(amp.Policy(dtype=args.dtype, memory_budget=b) for b in (None, args.budget))]
    lowering_seconds(program("jit", 1), policies[-1])  # Pays for imports and the backend's start.
    print(f"Processor seconds, median of {args.repeats}; JAX {jax.__version__}\n")
    print("| blocks | layers |  plain | autocast | ratio | with a budget | ratio |")
    print("| ------ | -----: | -----: | -------: | ----: | ------------: | ----: |")
    for style in args.styles:
        for layers in args.layers:
            built = program(style, layers)
            rounds = [[lowering_seconds(built, p) for p in policies] for _ in range(args.repeats)]
            plain, ours, fitted = map(statistics.median, zip(*rounds, strict=True))
            figures = f"{plain:6.2f} | {ours:8.2f} | {ours / plain:4.2f}x"
            figures += f" | {fitted:13.2f} | {fitted / ours:4.2f}x"
            print(f"| {style:6} | {layers:6} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
