"""What a step costs in float32, cast by hand, with JMP and with autocast.

    python -m benchmarks.step_cost

It compiles the steps for an H100, and runs nothing. `benchmarks.race` runs them. Nothing is
autotuned, and matmuls stay in cuBLAS. `--merge` joins partial runs of either command, from one
device and JAX version, into one table and chart.
"""

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from benchmarks import h100, steps
from benchmarks.models import LARGE, MODELS, named
from benchmarks.report import Case, Figures, Report


def compiled_costs(cases: list[Case], tiny: bool) -> Iterator[tuple[Case, Figures]]:
    # cuDNN cannot be compiled without a GPU, so Tokamax stands in for it.
    kernel = "tokamax" if _installed("tokamax", "attention kernels") else "off"
    for name, mode, variant in cases:
        if kernel == "off" and variant == "by-hand-kernel":
            continue
        model = named(name, tiny)
        step = steps.build(model, mode, variant, kernel)
        with h100.as_default_device():
            shapes = step.shapes(model)
            cost = h100.cost_of(step.run, *shapes, donate=step.donate)
        held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        figures = dict(temp_bytes=cost.temp_bytes, moved_bytes=cost.moved_bytes)
        if name in LARGE:
            figures["peak_bytes"] = held + cost.temp_bytes
        yield (name, mode, variant), figures


def _installed(package: str, purpose: str) -> bool:
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"Skipping {purpose}: {package} is not installed.", file=sys.stderr)
    return found


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    variants = [v for v in args.variants if v != "jmp" or _installed("jmp", v)]
    every = itertools.product(args.models, args.modes, variants)
    return [case for case in every if steps.applies(named(case[0], args.tiny), *case[1:])]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, modes = parser.add_argument, steps.MODES + steps.CHECKPOINT_MODES
    add("--models", nargs="+", choices=[*MODELS, *LARGE], default=list(MODELS))
    add("--modes", nargs="+", choices=modes, default=["apply", "decode", "train"])
    add("--variants", nargs="+", choices=steps.VARIANTS, default=steps.VARIANTS)
    add("--tiny", action="store_true", help="use the tests' model sizes")
    add("--merge", nargs="+", type=Path, metavar="JSON", help="join saved runs; measure nothing")
    add(
        "--output", type=Path, default=Path("build/step_cost.json"), help="the chart goes beside it"
    )
    args = parser.parse_args(argv)

    if args.merge:
        report = Report.load(args.merge)
    elif not h100.available():
        sys.exit("Compiling for an H100 needs the h100 extra. To time steps, run benchmarks.race.")
    else:
        suffix = ", tiny models" if args.tiny else ""
        report = Report(f"Compiled for an H100, not run; JAX {jax.__version__}{suffix}")
        for case, figures in compiled_costs(chosen_cases(args), args.tiny):
            print(*case, figures, file=sys.stderr)
            report.rows[case] = figures
            report.save(args.output)  # An interrupted run keeps its finished rows.
    if not report.rows:
        sys.exit("Nothing was measured: name a variant that applies to these models and modes.")
    report.save(args.output)
    print(report.table())
    if _installed("matplotlib", "the chart"):
        report.chart(args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
