"""The bytes that AdamW's update holds and moves for a 7B Llama, compiled for an H100 and not run.

    python -m benchmarks.optimizer_cost

It needs the `h100` extra.
"""

from typing import Any, NamedTuple

import jax
import optax
from jax.typing import DTypeLike

import jmp_rewrite as amp
from benchmarks import h100

LAYERS, WIDTH, KEYS, HIDDEN, VOCABULARY = 32, 4096, 1024, 14336, 32000
SHAPES = [
    (VOCABULARY, WIDTH),
    (WIDTH, VOCABULARY),
    (LAYERS, HIDDEN, WIDTH),
    *2 * [(LAYERS, WIDTH, size) for size in (WIDTH, KEYS, HIDDEN)],
]


class BytesAWeight(NamedTuple):
    held: float  # Weights and state.
    temporary: float
    moved: float


def measure(optimizer: optax.GradientTransformation, dtype: DTypeLike) -> BytesAWeight:
    def update(params: Any, opt_state: Any, grads: Any) -> tuple[Any, Any]:
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in SHAPES]
    opt_state = jax.eval_shape(optimizer.init, params)
    cost = h100.cost_of(update, params, opt_state, params, donate=(0, 1))
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((params, opt_state)))
    count = sum(x.size for x in params)
    return BytesAWeight(held / count, cost.temp_bytes / count, cost.moved_bytes / count)


def main() -> None:
    adamw = optax.adamw(1e-5)
    small = amp.with_8bit_state(adamw)
    variants = {
        "float32": (adamw, "float32"),
        "`with_master_weights`": (amp.with_master_weights(adamw), "bfloat16"),
        "`with_8bit_state`": (small, "float32"),
        "both": (amp.with_master_weights(small), "bfloat16"),
        "both, `bits=24`": (amp.with_master_weights(small, bits=24), "bfloat16"),
    }
    print(
        "| bytes a weight | weights and state | temporary | moved |\n| --- | ---: | ---: | ---: |"
    )
    for name, variant in variants.items():
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in measure(*variant))} |")


if __name__ == "__main__":
    main()
