"""What fine-tuning and serving a bfloat16 checkpoint cost, compiled for an H100 and not run.

    python -m benchmarks.adapting [WORKLOAD ...]

It needs the `h100` and `tokamax` extras.
"""

import argparse
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jmp_rewrite as amp
from benchmarks import h100
from benchmarks.models import Llama, LoRA
from benchmarks.models.base import cross_entropy
from benchmarks.models.layers import DType, Initializer, Tree, cast
from benchmarks.models.llama import LLAMA_7B, LLAMA_70B

HALF = jnp.bfloat16


class Row(NamedTuple):
    workload: str
    against: str
    ours: h100.Cost
    theirs: h100.Cost

    @property
    def ratios(self) -> tuple[float, float]:
        """Of peak temporaries, and of bytes moved."""
        ours, theirs = self.ours, self.theirs
        return ours.temp_bytes / theirs.temp_bytes, ours.moved_bytes / theirs.moved_bytes


def mixed(fun: Callable[..., Any], half_inputs: bool = True, **fields: Any) -> Callable[..., Any]:
    policy = amp.Policy(dtype="bfloat16", **{"attention": "tokamax", **fields})
    return amp.autocast(fun, policy=policy, half_inputs=half_inputs)


def in_half(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.update(dtype=HALF), tree)


def cost(fun: Callable[..., Any], *args: Any, donate: tuple[int, ...] = ()) -> h100.Cost:
    with h100.as_default_device():
        return h100.cost_of(fun, *args, donate=donate)


def half_code() -> Iterator[Row]:
    model = Llama(batch_size=2, length=4096, layers=4)
    params, batch = model.shapes()
    loss = lambda dtype: lambda *args: model.loss(*args, dtype)[0]
    gradient = lambda fun: cost(jax.grad(fun), in_half(params), batch)
    ours = gradient(mixed(loss(HALF), half_inputs=False))
    yield Row("A bfloat16 Llama's gradient", "no `autocast`", ours, gradient(loss(HALF)))
    yield Row("The same", "float32 code under `autocast`", ours, gradient(mixed(loss(None))))


def lora() -> Iterator[Row]:
    """Feed-forward layers alone, so that attention's gain hides nothing."""
    model = LoRA(width=2048)
    is_frozen = lambda path: path[-1].key == "frozen"
    layers = [model.layer(Initializer(None))] * model.layers
    layers = jax.tree.map_with_path(lambda p, x: in_half(x) if is_frozen(p) else x, layers)
    x = jax.ShapeDtypeStruct((model.batch_size * model.length, model.width), "float32")

    def loss(dtype: DType, layers: Tree, x: jax.Array) -> jax.Array:
        (x,) = cast(dtype, x)
        for layer in layers:
            x += model.branch(layer, jax.nn.standardize(x.astype("float32")), dtype)
        return jnp.mean(x.astype("float32") ** 2)

    variants = mixed(functools.partial(loss, None)), functools.partial(loss, HALF)
    for name, transform in ("LoRA's gradient", jax.grad), ("LoRA's forward pass", lambda f: f):
        costs = (cost(transform(f), layers, x) for f in variants)
        yield Row(name, "casting by hand", *costs)


def frozen_head(rows: int = 2048, width: int = 4096, vocabulary: int = 128_256) -> Iterator[Row]:
    shape = jax.ShapeDtypeStruct
    args = (
        shape((rows, width), "float32"),
        shape((width, vocabulary), HALF),
        shape((rows,), "int32"),
    )
    loss = lambda h, head, labels: cross_entropy(h @ head, labels)
    costs = (cost(jax.grad(mixed(loss, tile_bytes=size)), *args) for size in (2**27, None))
    yield Row("A tiled loss over a frozen head", "no tiles", *costs)


def scanned_cache(model: Llama = LLAMA_7B) -> Iterator[Row]:
    model = dataclasses.replace(model, layers=8, batch_size=32, length=2048)
    args = in_half(model.shapes()[0]), *model.decoding_shapes()
    steps = mixed(model.decode, attention="auto"), functools.partial(model.decode, dtype=HALF)
    costs = (cost(step, *args, donate=(1,)) for step in steps)
    yield Row("Decoding with a cache under `scan`", "casting by hand", *costs)


def own_codes(model: Llama = LLAMA_7B, group: int = 64) -> Iterator[Row]:
    model = dataclasses.replace(model, length=512)
    adapters, (params, batch) = model.adapters(Initializer(None)), model.shapes()

    def as_codes(dtype: Any, w: Any) -> Tree:
        if w.ndim < 3:
            return w
        grouped = lambda size, dtype: w.update(
            shape=(w.shape[0], w.shape[1] // group, size, w.shape[2]), dtype=dtype
        )
        return grouped(group, dtype), grouped(1, HALF)

    def expanded(w: Tree) -> jax.Array:
        is_codes = isinstance(w, tuple)
        return jax.lax.collapse(w[0].astype(jnp.float32) * w[1], 1, 3) if is_codes else w

    def loss(adapters: Tree, base: Tree, batch: Tree) -> jax.Array:
        base = jax.tree.map(expanded, base, is_leaf=lambda w: isinstance(w, tuple))
        return model.adapted_loss(adapters, base, batch)

    gradient = lambda base: cost(jax.grad(mixed(loss)), adapters, base, batch)
    half = gradient(in_half(params))
    for dtype in jnp.int8, jnp.int4:
        ours = gradient(jax.tree.map(functools.partial(as_codes, dtype), in_half(params)))
        yield Row(f"LoRA over {dtype.dtype} codes of your own", "bfloat16 weights", ours, half)


def quantized_decode(model: Llama = LLAMA_7B) -> Iterator[Row]:
    model = dataclasses.replace(model, layers=8, length=1024)
    decode = mixed(model.decode, attention="auto")
    args = in_half(model.shapes()[0]), *model.decoding_shapes()
    half = cost(decode, *args, donate=(1,))
    for bits in 8, 4:
        ours = cost(decode, *amp.quantize_inputs(decode, bits=bits)(*args), donate=(1,))
        yield Row(f"A token from {bits}-bit weights", "bfloat16 weights", ours, half)


def qlora(model: Llama = LLAMA_70B, budget: float = 0.1) -> Iterator[Row]:
    loss = mixed(model.adapted_loss, memory_budget=budget, device="H100")
    params, batch = model.shapes()
    args = model.adapters(Initializer(None)), in_half(params), batch
    small = amp.quantize_inputs(loss, 1, bits=4)(*args)
    ours, memory = cost(jax.grad(loss), *small), amp.explain(jax.grad(loss))(*small).memory
    # The compiler's temporaries leave out the arguments, and the gradients that it returns.
    total = memory.arguments + sum(4 * x.size for x in jax.tree.leaves(args[0])) + ours.temp_bytes
    sizes = f"{total / 2**30:.1f} GiB in all, which `explain` puts at {memory.peak / 2**30:.1f}"
    name = f"A 70B LoRA gradient over 4 bits: {sizes}"
    yield Row(name, "bfloat16 weights", ours, cost(jax.grad(loss), *args))


WORKLOADS: dict[str, Callable[[], Iterator[Row]]] = {
    f.__name__: f
    for f in (half_code, lora, frozen_head, scanned_cache, own_codes, quantized_decode, qlora)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    names = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}: choose from {list(WORKLOADS)}")
    logging.getLogger("absl").setLevel(logging.ERROR)  # Tokamax logs each kernel that is not tuned.
    print(f"Compiled for an H100, not run; JAX {jax.__version__}\n")
    print("| workload | against | temporaries, GiB | temporaries / bytes moved |")
    print("| --- | --- | ---: | ---: |")
    for row in (row for name in names for row in WORKLOADS[name]()):
        figures = f"{row.ours.temp_bytes / 2**30:.2f} | {row.ratios[0]:.2f} / {row.ratios[1]:.2f}"
        print(f"| {row.workload} | {row.against} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
