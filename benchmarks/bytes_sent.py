"""The bytes that a sharded gradient step sends, against casting by hand.

    python -m benchmarks.bytes_sent

It compiles for four H100s, and runs nothing. It needs the `h100` extra.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp
from benchmarks import h100

DEVICES = 4
# How the first weight of each layer, the second, and the batch are sharded.
LAYOUTS = {
    "data parallel": (P(), P(), P("gpu")),
    "tensor parallel": (P(None, "gpu"), P("gpu"), P()),
    "tensor parallel, shard_map": (P(None, "gpu"), P("gpu"), P()),
    "fully sharded, shard_map": (P("gpu"), P("gpu"), P("gpu")),
}


def model(layout: str, dtype: Any, weights: Any, x: jax.Array) -> jax.Array:
    def whole(w: jax.Array) -> jax.Array:
        w = w.astype(dtype)
        return lax.all_gather(w, "gpu", tiled=True) if layout.startswith("fully") else w

    def layers(weights: Any, x: jax.Array) -> jax.Array:
        for up, down in weights:
            y = jax.nn.gelu(jax.nn.standardize(x).astype(dtype) @ whole(up)) @ whole(down)
            x += lax.psum(y, "gpu") if layout == "tensor parallel, shard_map" else y
        return x

    *specs, batch = LAYOUTS[layout]
    in_specs = [tuple(specs)] * len(weights), batch
    mapped = jax.shard_map(layers, mesh=h100.mesh(DEVICES), in_specs=in_specs, out_specs=batch)
    return jnp.sum((mapped if "shard_map" in layout else layers)(weights, x) ** 2)


def bytes_sent(loss: Callable[..., Any], layout: str, width: int) -> int:
    mesh, shapes = h100.mesh(DEVICES), [(width, 4 * width), (4 * width, width), (2 * width, width)]
    up, down, x = (
        jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, LAYOUTS[layout], strict=True)
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower([(up, down)] * 2, x)
        text = lowered.compile(h100.COST_ONLY).as_text()
    results = re.findall(r"= (.*?) (?:all-gather|all-reduce|reduce-scatter)(?:-done)?\(", text)
    return sum(h100.size_in_bytes(s) for r in results for s in re.findall(r"\w+\[[\d,]*\]", r))


def against_hand_casting(layout: str, width: int = 1024) -> tuple[int, int]:
    ours = amp.autocast(functools.partial(model, layout, jnp.float32), dtype="bfloat16")
    by_hand = functools.partial(model, layout, jnp.bfloat16)
    return bytes_sent(ours, layout, width), bytes_sent(by_hand, layout, width)


def main() -> None:
    print(f"Compiled for {DEVICES} H100s, not run; JAX {jax.__version__}\n")
    print("| sharding | by hand, MiB | autocast |\n| --- | ---: | ---: |")
    for layout in LAYOUTS:
        ours, by_hand = against_hand_casting(layout)
        print(f"| {layout} | {by_hand / 2**20:.0f} | {ours / by_hand:.2f} |", flush=True)


if __name__ == "__main__":
    main()
