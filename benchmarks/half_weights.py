"""Trains with float32, with plain bfloat16 weights, and with master weights and 8-bit moments.

    python -m benchmarks.half_weights --plot docs/images/half_weights.png

A small Llama learns Python's manual from scratch. The plot needs the `benchmarks` extra.
"""

import argparse
import functools
import json
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jmp_rewrite as amp
from jmp_rewrite.examples import corpus, llama

SEEDS = 3
TESTS_IN_A_RUN = 4
LAYERS, WIDTH, BATCH_SIZE, LEARNING_RATE = 2, 128, 8, 2e-3
FLOAT32 = "float32"
# These three compute in bfloat16.
MIXED = "float32 weights, autocast"
PLAIN = "plain bfloat16 weights"
OURS = "24-bit weights, 8-bit moments"
COLORS = {FLOAT32: "#555555", MIXED: "#009e73", PLAIN: "#e69f00", OURS: "#0072b2"}

Curves = dict[str, list[dict[int, float]]]  # For each variant and seed, the test loss by step.


def random_weights(seed: int) -> llama.Params:
    rng, hidden = np.random.default_rng(seed), 3 * WIDTH
    normal = lambda *shape: rng.normal(0, shape[-2] ** -0.5, shape).astype(np.float32)
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH))
    shapes |= dict(gate=(WIDTH, hidden), up=(WIDTH, hidden), down=(hidden, WIDTH))
    stacks = {name: normal(LAYERS, *shape) for name, shape in shapes.items()}
    stacks |= dict.fromkeys(["attention_norm", "mlp_norm"], np.ones((LAYERS, WIDTH), "float32"))
    return dict(table=normal(128, WIDTH), layers=stacks, norm=np.ones(WIDTH, "float32"))


def train(variant: str, rows: corpus.Dataset, steps: int, bar: tqdm) -> list[dict[int, float]]:
    """Each seed's curve. A seed gives the weights and the batches' order."""
    peak = LEARNING_RATE
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 10, steps, peak / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.01))
    if variant == OURS:
        optimizer = amp.with_master_weights(amp.with_8bit_state(optimizer), bits=24)
    dtype = "float32" if variant == FLOAT32 else "bfloat16"
    loss = amp.autocast(llama.Llama(head_size=32).loss, dtype=dtype, half_inputs=True)
    # By default XLA skips some roundings on a CPU, which would flatter half precision.
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})

    @functools.partial(jit, donate_argnums=(0, 1))
    def step(
        params: llama.Params, opt_state: optax.OptState, batch: jax.Array
    ) -> tuple[llama.Params, optax.OptState]:
        grads = jax.grad(loss)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    curves, evaluate = [], jit(loss)
    for seed in range(SEEDS):
        weights = random_weights(seed)
        params = jax.tree.map(jnp.array, weights)
        if variant in (PLAIN, OURS):
            params, _ = amp.cast_inputs(loss)(params, rows.test)
        opt_state = optimizer.init(params)
        if variant == OURS:
            params, opt_state = amp.set_master_weights(params, opt_state, weights)
        order = np.random.default_rng(seed).permutation(steps * BATCH_SIZE) % len(rows.train)
        curves.append({})
        for i, chosen in enumerate(order.reshape(steps, -1), 1):
            params, opt_state = jax.block_until_ready(step(params, opt_state, rows.train[chosen]))
            bar.update()
            if i * TESTS_IN_A_RUN % steps < TESTS_IN_A_RUN:
                curves[-1][i] = float(evaluate(params, rows.test))
    return curves


def table(curves: Curves) -> str:
    """The last test losses, in Markdown."""
    lines = ["| weights and state | each seed | mean |", "| --- | --- | ---: |"]
    for variant, seeds in curves.items():
        last = [list(curve.values())[-1] for curve in seeds]
        each = ", ".join(f"{loss:.4f}" for loss in last)
        lines.append(f"| {variant} | {each} | {np.mean(last):.4f} |")
    return "\n".join(lines)


def save_plot(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    steps = list(curves[FLOAT32][0])
    losses = {v: np.array([list(c.values()) for c in seeds]) for v, seeds in curves.items()}
    for variant, values in losses.items():
        style = dict(color=COLORS[variant], linestyle="--" if variant == OURS else "-")
        top.plot(steps, values.mean(0), marker="o", label=variant, **style)
        bottom.plot(steps, (values - losses[FLOAT32].mean(0)).T, linewidth=1, **style)
    top.set(title="from scratch", ylabel="test loss, mean of the seeds")
    bottom.set(xlabel="step", ylabel="each seed, less float32's mean")
    top.legend()
    figure.savefig(path, dpi=90)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=400, help="of each run")
    add("--plot", type=Path, metavar="FILE", help="save the curves as an image")
    add("--output", type=Path, metavar="FILE", help="save them as JSON")
    args = parser.parse_args(argv)
    characters = list(corpus.python_manual().encode("ascii", "ignore"))
    rows = corpus.split_rows(characters, 64, test_rows=128)
    with tqdm(total=len(COLORS) * SEEDS * args.steps, unit="step") as bar:
        curves = {variant: train(variant, rows, args.steps, bar) for variant in COLORS}
    if args.output:
        args.output.write_text(json.dumps(curves, indent=1) + "\n", "utf-8")
    print(table(curves))
    if args.plot:
        save_plot(curves, args.plot)


if __name__ == "__main__":
    main()
