"""How far a published decoder's logits drift from float32's, over a long generation.

    python -m benchmarks.generation

Float32 picks the tokens greedily, and every variant is fed those. It needs the `accuracy` extra.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jmp_rewrite as amp
from benchmarks import pretrained
from benchmarks.accuracy import DTYPES, relative_error


def decode(model: Any, params: Any, cache: Any, token: jax.Array, position: jax.Array) -> Any:
    length = max(x.shape[1] for x in jax.tree.leaves(cache) if x.ndim)
    mask, positions = jnp.ones((len(token), length), int), jnp.full(token.shape, position)
    out = model(token, mask, positions, params=params, past_key_values=cache)
    return out.logits[:, 0].astype(jnp.float32), out.past_key_values


def run(step: Callable[..., Any], params: Any, cache: Any, tokens: list[Any], count: int) -> Any:
    """The logits of each step. `tokens` grows where it has run out."""
    step = jax.jit(step, compiler_options={"xla_allow_excess_precision": False})
    found = []
    for position in range(count):
        logits, cache = step(params, cache, tokens[position], jnp.int32(position))
        found.append(np.asarray(logits))
        if position + 1 == len(tokens):
            tokens.append(logits.argmax(-1, keepdims=True))
    return np.stack(found)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    args = parser.parse_args(argv)

    loaded = pretrained.load("distilgpt2")
    tokens = list(jnp.split(loaded.batch["input_ids"][:1], loaded.batch["input_ids"].shape[1], 1))
    exact = loaded.build(dtype=jnp.float32)
    shapes = jax.eval_shape(lambda: exact.init_cache(1, args.tokens))
    cache = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    expected = run(functools.partial(decode, exact), loaded.params, cache, tokens, args.tokens)

    print("| dtype | variant | error of the logits | other greedy tokens |\n" + "| --- " * 4 + "|")
    passed = True
    for dtype in args.dtypes:
        half = amp.autocast(functools.partial(decode, exact), dtype=dtype, half_inputs=True)
        state = amp.cast_inputs(half)(loaded.params, cache, tokens[0], jnp.int32(0))[:2]
        assert all(x.dtype == dtype for x in jax.tree.leaves(state[1]) if x.ndim)
        variants = {
            "by hand": functools.partial(decode, loaded.build(dtype=jnp.dtype(dtype))),
            "autocast": half,
        }
        errors = []
        for name, step in variants.items():
            logits = run(step, *state, tokens, args.tokens)
            errors.append(relative_error(logits, expected))
            changed = np.mean(logits.argmax(-1) != expected.argmax(-1))
            print(f"| {dtype} | {name} | {errors[-1]:.2e} | {changed:.1%} |", flush=True)
        passed &= errors[1] <= errors[0]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
