"""What a step costs in float32, cast by hand, with JMP and with autocast.

    python -m benchmarks.step_cost

On a GPU or TPU it runs the steps. Elsewhere it compiles them for an H100, and runs nothing.
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import h100, steps
from benchmarks.models import GPT, MODELS, TINY, Model, ResNet
from benchmarks.report import Case, Figures, Report
from benchmarks.timing import seconds_per_step

TORCH = "torch-bf16"
PACKAGES = {"jmp": "jmp", TORCH: "torch"}  # The variants that need one.
Results = Iterator[tuple[Case, Figures]]


def compiled_costs(models: dict[str, Model], cases: list[Case]) -> Results:
    # cuDNN cannot be compiled without a GPU, so Tokamax stands in for it.
    kernel = "tokamax" if _installed("tokamax", "attention kernels") else "off"
    for name, mode, variant in cases:
        if kernel == "off" and variant == "by-hand-kernel":
            continue
        step = steps.build(models[name], mode, variant, kernel)
        with h100.as_default_device():
            cost = h100.cost_of(step.run, *step.shapes(models[name]), donate=step.donate)
        yield (name, mode, variant), dict(temp_bytes=cost.temp_bytes, moved_bytes=cost.moved_bytes)


def measured_costs(models: dict[str, Model], cases: list[Case], seconds: float) -> Results:
    """A model at a time, so that a run that is cut short has whole models to show."""
    for name, model in models.items():
        yield from _measure_model(model, [case for case in cases if case[0] == name], seconds)


def _measure_model(model: Model, cases: list[Case], seconds: float) -> Results:
    if not cases:
        return
    # Compiling takes far longer than timing, so it uses every core, and ends before timing starts.
    jobs = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for _, mode, variant in cases:
            step = steps.build(model, mode, variant)
            run = jax.jit(step.run, donate_argnums=step.donate).lower(*step.shapes(model))
            init = jax.jit(step.init).lower(model.shapes()[0])
            jobs.append((step, pool.submit(init.compile), pool.submit(run.compile)))

    params, batch = model.init(), jax.device_put(model.batch())
    for case, (step, init, run) in zip(cases, jobs, strict=True):
        duration = _time(step, run.result(), init.result()(params), batch, seconds)
        figures = dict(examples_per_second=model.batch_size / duration)
        yield case, figures | dict(peak_bytes=_peak_bytes(run.result()))


def _time(step: steps.Step, compiled: Any, state: Any, batch: Any, seconds: float) -> float:
    def run(count: int) -> None:
        nonlocal state
        previous = None
        for _ in range(count):
            result = compiled(state, batch)
            if step.donate:
                state, result = result
            # One step stays queued. More would each hold their outputs in device memory.
            jax.block_until_ready(previous)
            previous = jax.tree.leaves(result)[0]
        jax.block_until_ready(previous)

    return seconds_per_step(run, seconds)


def _peak_bytes(compiled: Any) -> int:
    """All that XLA allocates for the step. The device's own counter cannot be reset in between."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def torch_costs(models: dict[str, Model], modes: list[str], seconds: float) -> Results:
    device = {"gpu": "cuda", "cpu": "cpu"}.get(jax.default_backend())
    names = [name for name, model in models.items() if isinstance(model, ResNet | GPT)]
    if device is None:
        return
    # In a process of its own, PyTorch loads its own cuDNN and gives all its memory back.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name, mode in itertools.product(names, (m for m in modes if m != "decode")):
            if figures := pool.submit(_torch_cost, models[name], mode, device, seconds).result():
                yield (name, mode, TORCH), figures


def _torch_cost(*args: Any) -> Figures:
    from benchmarks import torch_models

    return torch_models.measure(*args)


def _installed(package: str, purpose: str) -> bool:
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"Skipping {purpose}: {package} is not installed.", file=sys.stderr)
    return found


def start(args: argparse.Namespace) -> tuple[Report, Results]:
    models = {name: (TINY if args.tiny else MODELS)[name] for name in args.models}
    variants = [v for v in args.variants if v not in PACKAGES or _installed(PACKAGES[v], v)]
    every = itertools.product(models, args.modes, [v for v in variants if v != TORCH])
    cases = [case for case in every if steps.applies(models[case[0]], *case[1:])]
    suffix = f"JAX {jax.__version__}" + (", tiny models" if args.tiny else "")
    if (args.method or ("compile" if jax.default_backend() == "cpu" else "run")) == "compile":
        if not h100.available():
            sys.exit("Compiling for an H100 needs the h100 extra. To time here, use --method run.")
        return Report(f"Compiled for an H100, not run; {suffix}"), compiled_costs(models, cases)
    # PyTorch goes first, while JAX holds no device memory.
    first = torch_costs(models, args.modes, args.seconds) if TORCH in variants else ()
    results = itertools.chain(first, measured_costs(models, cases, args.seconds))
    return Report(f"Run on {jax.devices()[0].device_kind}; {suffix}"), results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, variants = parser.add_argument, [*steps.VARIANTS, TORCH]
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--modes", nargs="+", choices=steps.MODES, default=["apply", "decode", "train"])
    add("--variants", nargs="+", choices=variants, default=variants)
    add("--method", choices=["run", "compile"], help="default: run on a GPU or TPU, else compile")
    add("--tiny", action="store_true", help="use the tests' model sizes")
    add("--seconds", type=float, default=1.0, help="how long to time each step for")
    add("--merge", nargs="+", type=Path, metavar="JSON", help="join saved runs; measure nothing")
    add(
        "--output", type=Path, default=Path("build/step_cost.json"), help="the chart goes beside it"
    )
    args = parser.parse_args(argv)
    if args.seconds <= 0:
        parser.error("--seconds must be positive")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    report, results = (Report.load(args.merge), ()) if args.merge else start(args)
    for case, figures in results:
        print(*case, figures, file=sys.stderr)
        report.rows[case] = figures
        report.save(args.output)  # An interrupted run keeps its finished rows.
    if not report.rows:
        sys.exit("Nothing was measured: name an installed variant. PyTorch needs --method run.")
    report.save(args.output)
    print(report.table())
    if _installed("matplotlib", "the chart"):
        report.chart(args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
