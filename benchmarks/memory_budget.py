"""A gradient's memory against its cost, for a range of budgets and with checkpoints put in by hand.

    python -m benchmarks.memory_budget                 # compiled for an H100, not run
    python -m benchmarks.memory_budget --method run    # small models, run on this CPU

It prints a table and draws a chart. Running reads the process's memory from Linux's /proc.
"""

import argparse
import dataclasses
import importlib.util
import json
import logging
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jmp_rewrite as amp
from benchmarks import h100
from benchmarks.models import GPT, MODELS, Llama, Model, ResNet, layers, llama, resnet
from benchmarks.models.layers import DType, Tree

BUDGETS = (0.8, 0.6, 0.35, 0.0)
_TEXT = dict(batch_size=8, length=256, vocabulary=4096, layers=6, width=192, heads=3)
SMALL: dict[str, Model] = {
    "gpt": GPT(**_TEXT),
    "llama": Llama(**_TEXT, kv_heads=1, hidden=512),
    "resnet50": ResNet(batch_size=16, image_size=128, classes=10, depths=(3, 3), width=16),
}
HAND, HAND_CHECKPOINTS = "cast by hand", "cast and checkpointed by hand"
UNLIMITED, CHECKPOINTS = "autocast", "autocast, checkpointed by hand"
_MARKERS = {HAND: "s", HAND_CHECKPOINTS: "D", CHECKPOINTS: "^"}
_UNITS = {"compile": ("GiB moved", 2**30), "run": ("processor seconds", 1)}


class Row(NamedTuple):
    model: str
    variant: str  # A budget is its number.
    memory: int
    cost: float  # Bytes moved, or seconds.
    warned: bool


class CheckpointedLlama(Llama):
    def apply(self, params: Tree, inputs: Any, running: Tree = None, dtype: DType = None) -> Any:
        @jax.checkpoint
        def layer(x: jax.Array, params: Tree) -> tuple[jax.Array, None]:
            x = llama.attention(params[0], x, dtype, self.width // self.heads, self.kernel)
            return llama.swiglu(params[1], x, dtype), None

        x = layers.embed(params["tokens"], inputs, dtype)
        x, _ = lax.scan(layer, x, (params["attention"], params["mlp"]))
        return layers.linear(params["head"], layers.rms_norm(params["norm"], x, dtype), dtype), []


class CheckpointedResNet(ResNet):
    def apply(self, params: Tree, inputs: Any, running: Tree = None, dtype: DType = None) -> Any:
        norm = layers.BatchNorms(running, dtype)
        bottleneck = jax.checkpoint(resnet.bottleneck, static_argnums=(3, 4))
        x = norm.block(jax.checkpoint(resnet.stem, static_argnums=3), params["stem"], inputs)
        for stage, blocks in enumerate(params["stages"]):
            for index, block in enumerate(blocks):
                x = norm.block(bottleneck, block, x, 2 if stage and not index else 1)
        return layers.dense(params["head"], x.mean((1, 2)), dtype), norm.moments


def checkpointed(model: Model) -> Model:
    """With `jax.checkpoint` on every layer."""
    if isinstance(model, GPT):
        return dataclasses.replace(model, checkpoint=True)
    kind = CheckpointedLlama if isinstance(model, Llama) else CheckpointedResNet
    return kind(**dataclasses.asdict(model))


def gradients(
    model: Model, budgets: Sequence[float], attention: str
) -> Iterator[tuple[str, Callable[..., Any]]]:
    def by_hand(model: Model) -> Callable[..., Any]:
        return lambda params, batch: model.loss(params, batch, jnp.bfloat16)

    def automatic(model: Model, budget: float | None) -> Callable[..., Any]:
        policy = amp.Policy(dtype="bfloat16", attention=attention, memory_budget=budget)
        return amp.autocast(lambda params, batch: model.loss(params, batch), policy=policy)

    losses = {
        HAND: by_hand(model),
        HAND_CHECKPOINTS: by_hand(checkpointed(model)),
        CHECKPOINTS: automatic(checkpointed(model), None),
        UNLIMITED: automatic(model, None),
        **{f"{budget:g}": automatic(model, budget) for budget in budgets},
    }
    return ((name, jax.value_and_grad(loss, has_aux=True)) for name, loss in losses.items())


def with_warning(make: Callable[..., Any], *args: Any) -> tuple[Any, bool]:
    with warnings.catch_warnings(record=True, action="always") as seen:
        return make(*args), any("cannot be met" in str(warning.message) for warning in seen)


def compiled_rows(name: str, budgets: Sequence[float]) -> Iterator[Row]:
    # cuDNN cannot be compiled without a GPU, so Tokamax stands in for it.
    attention = "tokamax" if importlib.util.find_spec("tokamax") else "off"
    for variant, gradient in gradients(MODELS[name], budgets, attention):
        with h100.as_default_device():
            cost, warned = with_warning(h100.cost_of, gradient, *MODELS[name].shapes())
        yield Row(name, variant, cost.temp_bytes, cost.moved_bytes, warned)


def measured_rows(name: str, budgets: Sequence[float], rounds: int) -> Iterator[Row]:
    model = SMALL[name]
    args = jax.device_put((model.init(), model.batch()))
    steps = {
        variant: with_warning(lambda f: jax.jit(f).lower(*args).compile(), gradient)
        for variant, gradient in gradients(model, budgets, "auto")
    }
    in_turns = [[_seconds(step, args) for step, _ in steps.values()] for _ in range(rounds + 1)]
    for (variant, (step, warned)), (_, *seconds) in zip(
        steps.items(), zip(*in_turns, strict=True), strict=True
    ):
        yield Row(name, variant, _peak_growth(step, args), statistics.median(seconds), warned)


def _seconds(step: Callable[..., Any], args: Any) -> float:
    start = time.process_time()
    jax.block_until_ready(step(*args))
    return time.process_time() - start


def _peak_growth(step: Callable[..., Any], args: Any) -> int:
    """By how much the process's resident memory grows during a step."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    time.sleep(0.5)  # XLA frees the last step's temporaries late.
    before = peak = resident()
    results = jax.tree.leaves(step(*args))
    while not all(x.is_ready() for x in results):
        peak = max(peak, resident())
        time.sleep(0.002)
    return peak - before


def table(rows: Sequence[Row], method: str) -> str:
    """In Markdown. Each share is of `autocast` with no budget."""
    (unit, size), bases = _UNITS[method], {r.model: r for r in rows if r.variant == UNLIMITED}
    lines = [f"| model | variant | MiB | share | {unit} | share |", "| --- " * 6 + "|"]
    for row in rows:
        base, name = bases[row.model], row.variant + " (warns)" * row.warned
        lines.append(
            f"| {row.model} | {name} | {row.memory / 2**20:,.0f} | "
            f"{row.memory / max(base.memory, 1):.2f} | {row.cost / size:.2f} | "
            f"{row.cost / base.cost:.2f} |"
        )
    return "\n".join(lines)


def chart(rows: Sequence[Row], method: str, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    models, (unit, size) = list(dict.fromkeys(row.model for row in rows)), _UNITS[method]
    figure = Figure(figsize=(max(8, 3.8 * len(models)), 3.8), layout="constrained")
    for model, panel in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        points = {r.variant: (r.memory / 2**20, r.cost / size) for r in rows if r.model == model}
        for variant, marker in _MARKERS.items():
            color = "#56b4e9" if variant == CHECKPOINTS else "#555555"
            panel.plot(*points.pop(variant), marker, color=color, label=variant)
        panel.plot(
            *zip(*points.values(), strict=True), "o-", color="#0072b2", label="memory_budget"
        )
        for variant, point in points.items():
            text = "none" if variant == UNLIMITED else variant
            panel.annotate(text, point, (0, -13), textcoords="offset points", ha="center", size=8)
        panel.set(title=model, xlabel="peak MiB", ylabel=unit, xlim=0)
        panel.set_ylim(0, 1.1 * panel.get_ylim()[1])
        panel.spines[["top", "right"]].set_visible(False)
    keys = panel.get_legend_handles_labels()
    figure.legend(*keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--method", choices=_UNITS, default="compile")
    add("--models", nargs="+", choices=SMALL, default=list(SMALL))
    add("--budgets", nargs="+", type=float, default=BUDGETS)
    add("--rounds", type=int, default=3, help="how often to run each step")
    add("--output", type=Path, default=Path("build/memory_budget.json"), help="and its chart")
    args = parser.parse_args(argv)
    if args.rounds < 1 or not all(0 <= budget <= 1 for budget in args.budgets):
        parser.error("--rounds must be positive, and --budgets from 0 to 1")
    if args.method == "compile" and not h100.available():
        sys.exit("Compiling for an H100 needs the h100 extra. To run here, use --method run.")
    jax.config.update("jax_platforms", "cpu")
    logging.getLogger("absl").setLevel(logging.ERROR)  # Tokamax logs each kernel that is not tuned.

    source = "Run on a CPU" if args.method == "run" else "Compiled for an H100, not run"
    source, budgets = f"{source}; JAX {jax.__version__}", sorted(args.budgets, reverse=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for name in args.models:
        is_run = args.method == "run"
        for row in (
            measured_rows(name, budgets, args.rounds) if is_run else compiled_rows(name, budgets)
        ):
            print(*row, file=sys.stderr)
            rows.append(row)
            saved = dict(source=source, rows=[row._asdict() for row in rows])
            args.output.write_text(json.dumps(saved, indent=1) + "\n", "utf-8")
    print(f"{source}\n\n{table(rows, args.method)}")
    if importlib.util.find_spec("matplotlib"):
        chart(rows, args.method, source, args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
