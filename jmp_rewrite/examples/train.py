"""Trains one float32 model on handwritten digits in float32, bfloat16 and float16.

Then it trains a small transformer on text, and generates from a half cache.
Run it with `python -m jmp_rewrite.examples.train`.
"""

import argparse
import functools
import itertools
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_rewrite as amp

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from tqdm import tqdm

    from jmp_rewrite.examples import text
except ModuleNotFoundError as error:
    error.add_note('Install jmp_rewrite with its examples extra: pip install ".[examples]"')
    raise

LAYER_SIZES = (64, 128, 128, 10)
BATCH_SIZE = 64
LEARNING_RATE = 2e-3
STEPS = 600

Params = list[dict[str, jax.Array]]


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class TrainingResult(NamedTuple):
    name: str
    test_accuracy: float
    test_loss: float
    skipped: int
    losses: list[float]
    scales: list[float]  # After each step. Empty without loss scaling.


def load_data() -> tuple[Digits, Digits]:
    """The training and test sets of scikit-learn's 8x8 digits, which ship with it."""
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    x, test_x, y, test_y = train_test_split(images, labels, stratify=labels, random_state=0)
    return Digits(x, y), Digits(test_x, test_y)


# The model is plain float32 code. It knows nothing of mixed precision.


def init_params(key: jax.Array) -> Params:
    params = []
    for fan_in, fan_out in itertools.pairwise(LAYER_SIZES):
        key, subkey = jax.random.split(key)
        weight = jax.random.normal(subkey, (fan_in, fan_out)) * fan_in**-0.5
        params.append({"weight": weight, "bias": jnp.zeros(fan_out)})
    for layer in params[:-1]:
        layer.update(gain=jnp.ones_like(layer["bias"]), shift=jnp.zeros_like(layer["bias"]))
    return params


def layer_norm(x: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def predict(params: Params, x: jax.Array) -> jax.Array:
    *hidden, head = params
    for layer in hidden:
        x = x @ layer["weight"] + layer["bias"]
        x = layer_norm(x) * layer["gain"] + layer["shift"]
        x = jax.nn.gelu(x)
    return x @ head["weight"] + head["bias"]


def loss_and_logits(params: Params, batch: Digits) -> tuple[jax.Array, jax.Array]:
    logits = predict(params, jnp.asarray(batch.images))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()
    return loss, logits


def train(
    dtype: str, *, scaling: bool, steps: int = STEPS, loss_weight: float = 1.0
) -> TrainingResult:
    """Trains the model in `dtype`, from the same weights and on the same batches every time.

    `loss_weight` multiplies the loss and Adam's epsilon. That changes nothing in exact
    arithmetic, but a small weight makes float16 gradients underflow.
    """
    model = amp.autocast(loss_and_logits, dtype=dtype)
    optimizer = optax.adam(LEARNING_RATE, eps=1e-8 * loss_weight)
    if scaling:
        # The default interval of 2,000 steps would never move the scale in a run this short.
        optimizer = amp.with_loss_scaling(optimizer, amp.DynamicLossScale(growth_interval=50))

    def objective(params: Params, batch: Digits) -> jax.Array:
        return model(params, batch)[0] * loss_weight

    # By default XLA skips some roundings on a CPU, which would hide what float16 does.
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def step(
        params: Params, opt_state: optax.OptState, batch: Digits
    ) -> tuple[Params, optax.OptState, jax.Array]:
        loss_fn = amp.scaled(objective, opt_state) if scaling else objective
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss / loss_weight

    train_set, test_set = load_data()
    params = init_params(jax.random.key(0))
    opt_state = optimizer.init(params)
    rng = np.random.default_rng(0)
    name = f"{dtype} + scaling" if scaling else dtype
    losses, scales = [], []
    for _ in tqdm(range(steps), desc=f"{name:<17}", unit="step"):
        rows = rng.choice(len(train_set.labels), BATCH_SIZE, replace=False)
        batch = Digits(train_set.images[rows], train_set.labels[rows])
        params, opt_state, loss = step(params, opt_state, batch)
        losses.append(float(loss))
        if scaling:
            scales.append(float(amp.loss_scale_state(opt_state).loss_scale))

    test_loss, logits = jax.jit(model)(params, test_set)
    test_accuracy = jnp.mean(logits.argmax(-1) == test_set.labels)
    skipped = int(amp.loss_scale_state(opt_state).skipped) if scaling else 0
    return TrainingResult(name, float(test_accuracy), float(test_loss), skipped, losses, scales)


def format_table(runs: Sequence[TrainingResult]) -> str:
    row = "{:<17}  {:>13}  {:>9}  {:>13}  {:>11}".format
    lines = [row("precision", "test accuracy", "test loss", "skipped steps", "final scale")]
    for run in runs:
        scale = f"{run.scales[-1]:.0f}" if run.scales else "-"
        accuracy, loss = f"{run.test_accuracy:.1%}", f"{run.test_loss:.4f}"
        lines.append(row(run.name, accuracy, loss, run.skipped, scale))
    return "\n".join(lines)


def save_plot(runs: Sequence[TrainingResult], path: pathlib.Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    loss_axes, scale_axes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    for i, run in enumerate(runs):
        # The curves nearly coincide, so each is thinner than the one beneath it.
        width = 0.6 + 1.1 * (len(runs) - 1 - i)
        loss_axes.plot(run.losses, color=f"C{i}", linewidth=width, label=run.name)
        if run.scales:
            scale_axes.plot(run.scales, color=f"C{i}", drawstyle="steps-post", label=run.name)
    loss_axes.set(title="One float32 model on digits", ylabel="training loss", yscale="log")
    scale_axes.set(xlabel="step", ylabel="loss scale")
    scale_axes.set_yscale("log", base=2)
    loss_axes.legend()
    scale_axes.legend()
    figure.savefig(path, dpi=120)


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m jmp_rewrite.examples.train",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--steps", type=int, default=STEPS, help="of each run on digits")
    add("--text-steps", type=int, default=text.STEPS, help="the transformer's, or 0 to skip it")
    add("--plot", type=pathlib.Path, metavar="FILE", help="save the loss and scale curves")
    add(
        "--loss-weight",
        type=float,
        default=1.0,
        metavar="W",
        help="multiply the loss and Adam's epsilon by W, and also train float16 without scaling; "
        "1e-6 shows what scaling is for",
    )
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1; got {args.steps}")
    if args.text_steps < 0:
        parser.error(f"--text-steps cannot be negative; got {args.text_steps}")
    if not 1e-12 <= args.loss_weight <= 1e12:
        parser.error(f"--loss-weight must be from 1e-12 to 1e12; got {args.loss_weight}")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"--plot needs an existing directory; {args.plot.parent} is not one")
    if args.plot and args.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"--plot needs an image name such as curves.png; got {args.plot}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    setups = [("float32", False), ("bfloat16", False), ("float16", True)]
    if args.loss_weight != 1:
        setups.append(("float16", False))
    runs = [
        train(dtype, scaling=scaling, steps=args.steps, loss_weight=args.loss_weight)
        for dtype, scaling in setups
    ]
    print(format_table(runs))
    if args.plot:
        save_plot(runs, args.plot)
        print(f"Saved the curves to {args.plot}")
    if args.text_steps:
        trained = text.train(amp.Policy(dtype="bfloat16"), args.text_steps)
        print(f"\nA bfloat16 transformer has a test loss of {trained.test_loss:.2f}, and writes:")
        print(text.generate(trained.params, "The "))


if __name__ == "__main__":
    main()
