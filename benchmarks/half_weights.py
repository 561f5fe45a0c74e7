"""Trains with float32, with plain bfloat16 weights, and with master weights and 8-bit moments.

    python -m benchmarks.half_weights --plot docs/images/half_weights.png

A small Llama learns Python's manual from scratch, and a published one is fine-tuned on it. So that
a CPU takes minutes, only the published model's last layers are trained, on the stream that the
others give. It needs the `finetune` and `benchmarks` extras.
"""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jmp_rewrite as amp
from jmp_rewrite.examples import finetune, llama

SEEDS = 3
TESTS_IN_A_RUN = 4
FLOAT32 = "float32"
# These three compute in bfloat16.
MIXED = "float32 weights, autocast"
PLAIN = "plain bfloat16 weights"
OURS = "24-bit weights, 8-bit moments"
COLORS = {FLOAT32: "#555555", MIXED: "#009e73", PLAIN: "#e69f00", OURS: "#0072b2"}

Curves = dict[str, list[dict[int, float]]]  # For each variant and seed, the test loss by step.


class Task(NamedTuple):
    name: str
    loss: Callable[[Any, Any, Any], jax.Array]  # Of trained weights, frozen weights and a batch.
    weights: Callable[[int], Any]  # For a seed.
    frozen: Any
    test_set: Any
    train_set: Any
    batch_size: int
    learning_rate: float
    steps: int


def from_scratch(steps: int, layers: int = 2, width: int = 128) -> Task:
    model = llama.Llama(head_size=32)

    def weights(seed: int) -> llama.Params:
        rng, hidden = np.random.default_rng(seed), 3 * width
        normal = lambda *shape: rng.normal(0, shape[-2] ** -0.5, shape).astype(np.float32)
        shapes = dict.fromkeys("qkvo", (width, width))
        shapes |= dict(gate=(width, hidden), up=(width, hidden), down=(hidden, width))
        stacks = {name: normal(layers, *shape) for name, shape in shapes.items()}
        stacks |= dict.fromkeys(["attention_norm", "mlp_norm"], np.ones((layers, width), "float32"))
        return dict(table=normal(128, width), layers=stacks, norm=np.ones(width, "float32"))

    characters = list(finetune.python_manual().encode("ascii", "ignore"))
    test_set, train_set = finetune.split_rows(characters, 64, test_rows=128)
    loss = lambda params, _, tokens: model.loss(params, tokens)
    return Task("from scratch", loss, weights, {}, test_set, train_set, 8, 2e-3, steps)


def published(steps: int, name: str, layers: int) -> Task:
    model, stored, tokenizer = llama.load(name)
    tokens = tokenizer.encode(finetune.python_manual()).ids
    test_rows, train_rows = finetune.split_rows(tokens, 64, test_rows=16)
    widen = functools.partial(jax.tree.map, lambda w: np.asarray(w, np.float32))
    stacks = stored.pop("layers")
    lower = widen(dict(layers={name: w[:-layers] for name, w in stacks.items()}))
    upper = widen(dict(layers={name: w[-layers:] for name, w in stacks.items()}))
    frozen = widen(stored)

    def examples(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stream, _ = jax.jit(model.layers)(lower, frozen["table"][rows[:, :-1]])
        return np.asarray(stream), rows[:, 1:]

    def loss(params: Any, frozen: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        return model.loss_of_stream(frozen, model.layers(params, batch[0])[0], batch[1])

    sets = examples(test_rows), examples(train_rows[: 2 * steps])  # One epoch.
    title = f"the last {layers} layers of {Path(name).name}"
    return Task(title, loss, lambda _: upper, frozen, *sets, 2, 2e-4, steps)


def train(task: Task, variant: str, bar: tqdm) -> list[dict[int, float]]:
    """Each seed's curve. A seed gives the batches' order, and any random weights."""
    peak, steps = task.learning_rate, task.steps
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 10, steps, peak / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.01))
    if variant == OURS:
        optimizer = amp.with_master_weights(amp.with_8bit_state(optimizer), bits=24)
    dtype = "float32" if variant == FLOAT32 else "bfloat16"
    loss = amp.autocast(task.loss, dtype=dtype, half_inputs=True)
    # By default XLA skips some roundings on a CPU, which would flatter half precision.
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})

    @functools.partial(jit, donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, frozen: Any, batch: Any) -> tuple[Any, Any]:
        grads = jax.grad(loss)(params, frozen, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    curves, evaluate = [], jit(loss)
    rows = len(jax.tree.leaves(task.train_set)[0])
    for seed in range(SEEDS):
        weights = task.weights(seed)
        params, frozen = jax.tree.map(jnp.array, (weights, task.frozen))
        if variant in (PLAIN, OURS):
            params, frozen, _ = amp.cast_inputs(loss)(params, frozen, task.test_set)
        opt_state = optimizer.init(params)
        if variant == OURS:
            params, opt_state = amp.set_master_weights(params, opt_state, weights)
        order = np.random.default_rng(seed).permutation(steps * task.batch_size) % rows
        curves.append({})
        for i, chosen in enumerate(order.reshape(steps, -1), 1):
            batch = jax.tree.map(lambda x, chosen=chosen: x[chosen], task.train_set)
            params, opt_state = jax.block_until_ready(step(params, opt_state, frozen, batch))
            bar.update()
            if i * TESTS_IN_A_RUN % steps < TESTS_IN_A_RUN:
                curves[-1][i] = float(evaluate(params, frozen, task.test_set))
    return curves


def table(results: dict[str, Curves]) -> str:
    """The last test losses, in Markdown."""
    lines = ["| task | weights and state | each seed | mean |", "| --- | --- | --- | ---: |"]
    for task, curves in results.items():
        for variant, seeds in curves.items():
            last = [list(curve.values())[-1] for curve in seeds]
            each = ", ".join(f"{loss:.4f}" for loss in last)
            lines.append(f"| {task} | {variant} | {each} | {np.mean(last):.4f} |")
    return "\n".join(lines)


def save_plot(results: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(results), 6), layout="constrained")
    columns = figure.subplots(2, len(results), sharex="col", squeeze=False).T
    for (top, bottom), (task, curves) in zip(columns, results.items(), strict=True):
        steps = [int(step) for step in curves[FLOAT32][0]]
        losses = {v: np.array([list(c.values()) for c in seeds]) for v, seeds in curves.items()}
        for variant, values in losses.items():
            style = dict(color=COLORS[variant], linestyle="--" if variant == OURS else "-")
            top.plot(steps, values.mean(0), marker="o", label=variant, **style)
            bottom.plot(steps, (values - losses[FLOAT32].mean(0)).T, linewidth=1, **style)
        top.set(title=task, ylabel="test loss, mean of the seeds")
        bottom.set(xlabel="step", ylabel="each seed, less float32's mean")
    columns[0][0].legend()
    figure.savefig(path, dpi=90)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default=finetune.MODEL, help="a Llama's name on the hub, or its folder")
    add("--layers", type=int, default=2, help="how many of its layers to train")
    add("--steps", type=int, default=32, help="of fine-tuning, or 0 to skip it")
    add("--scratch-steps", type=int, default=400, help="from scratch, or 0 to skip it")
    add("--plot", type=Path, metavar="FILE", help="save the curves as an image")
    add("--output", type=Path, metavar="FILE", help="save them as JSON")
    args = parser.parse_args(argv)
    makers = [
        (from_scratch, args.scratch_steps),
        (functools.partial(published, name=args.model, layers=args.layers), args.steps),
    ]
    results = {}
    for task in (make(steps) for make, steps in makers if steps):
        with tqdm(total=len(COLORS) * SEEDS * task.steps, desc=task.name, unit="step") as bar:
            results[task.name] = {variant: train(task, variant, bar) for variant in COLORS}
        if args.output:
            args.output.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    print(table(results))
    if args.plot:
        save_plot(results, args.plot)


if __name__ == "__main__":
    main()
