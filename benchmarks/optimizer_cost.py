"""The bytes of AdamW's update and of a whole step of a 7B Llama, compiled for an H100 and not run.

    python -m benchmarks.optimizer_cost

It needs the `h100` and `tokamax` extras.
"""

import logging
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import DTypeLike

import jmp_rewrite as amp
from benchmarks import h100
from benchmarks.models import Llama

LAYERS, WIDTH, KEYS, HIDDEN, VOCABULARY = 32, 4096, 1024, 14336, 32000
BUDGET = 0.15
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
    held, count = _bytes((params, opt_state)), sum(x.size for x in params)
    return BytesAWeight(held / count, cost.temp_bytes / count, cost.moved_bytes / count)


def bytes_of_a_step(optimizer: optax.GradientTransformation, budget: float) -> int:
    """The weights, the state and the temporaries, for one sequence of 4,096 tokens."""
    sizes = dict(layers=LAYERS, width=WIDTH, hidden=HIDDEN, vocabulary=VOCABULARY)
    model = Llama(batch_size=1, length=4096, heads=WIDTH // 128, kv_heads=KEYS // 128, **sizes)
    policy = amp.Policy(dtype="bfloat16", attention="tokamax", memory_budget=budget)
    loss = amp.autocast(lambda *args: model.loss(*args)[0], policy=policy, half_inputs=True)

    def step(params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any]:
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    with h100.as_default_device():
        params, batch = amp.cast_inputs(loss)(*model.shapes())
        state = params, jax.eval_shape(optimizer.init, params)
        return _bytes(state) + h100.cost_of(step, *state, batch, donate=(0, 1)).temp_bytes


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def main() -> None:
    logging.getLogger("absl").setLevel(logging.ERROR)  # Tokamax logs each kernel that is not tuned.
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
    total = bytes_of_a_step(amp.with_master_weights(small, bits=24), BUDGET) / 2**30
    print(f"\nA whole step with both, bits=24 and memory_budget={BUDGET}: {total:.1f} GiB")


if __name__ == "__main__":
    main()
