"""Races whole steps under `autocast` against float32, hand casting, cuDNN by hand and PyTorch.

    python -m benchmarks.race

It runs on JAX's default device. This process leaves that device to its workers.
"""

import argparse
import importlib.util
import math
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import gpu, steps, workers
from benchmarks.models import GPT, LARGE, MODELS, Llama, ResNet, named
from benchmarks.report import Case, Figures, Report

# Under `torch.autocast`, with its fused attention and optimizer: eager, and with `torch.compile`.
TORCH = ("torch-bf16", "torch-compiled")
_HALF = ("by-hand", "by-hand-kernel", "autocast-bf16")
_USUAL = ("float32", *_HALF, "autocast-8bit", "autocast-4bit", *TORCH)
# Each race's variants, of which those that apply run. The first one's losses check the others'.
RACES = {
    "gpt/train": (*_USUAL, "autocast-f16"),
    "gpt-4k/train": _USUAL,
    "llama/train": _USUAL,
    "resnet50/train": _USUAL,
    "gpt-wide/train": (*_HALF, "autocast-fp8"),
    "llama-7b/token": _USUAL,
    "llama-7b-x32/token": _USUAL,
    "llama-7b/lora": (*_HALF, "autocast-4bit"),
    "llama-7b/tune": _HALF,
    "llama-70b/lora": ("autocast-4bit",),
}
# Two losses agree within the sum of a constant and a share of how far the reference's losses move.
LOSS_TOLERANCE, LOSS_SHARE = 0.02, 0.2


def applies(name: str, mode: str, variant: str) -> bool:
    if (name in LARGE) != (mode in steps.CHECKPOINT_MODES):
        return False
    if variant in TORCH:
        has_a_twin = type(named(name)) in (GPT, Llama, ResNet)
        return has_a_twin and mode in ("apply", "grad", "train")
    return steps.applies(named(name), mode, variant)


def groups(cases: Sequence[Case], platform: str, cache: str, tiny: bool) -> list[workers.Group]:
    """JAX's cases share a process, because its autotuner then takes turns on the device."""
    options = dict(tiny=tiny, seconds=0.01 if tiny else 1.0)
    # A worker that replaces another finds what that one compiled.
    environment = dict(
        JAX_COMPILATION_CACHE_DIR=cache,
        XLA_PYTHON_CLIENT_MEM_FRACTION="0.9",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    if tiny:
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    in_jax = workers.Group(
        [case for case in cases if case[2] not in TORCH],
        "benchmarks.jax_runs:prepare",
        options,
        threads=os.cpu_count() or 1,
        environment=environment,
        when_alone=dict(XLA_PYTHON_CLIENT_PREALLOCATE="true"),
    )
    in_torch = (
        workers.Group(
            [case for case in cases if case[0] == name and case[2] in TORCH],
            "benchmarks.torch_models:prepare",
            options | dict(device="cuda" if platform == "gpu" else platform),
            environment=dict(JAX_PLATFORMS="cpu", TORCHINDUCTOR_COMPILE_THREADS="4"),
        )
        for name in dict.fromkeys(case[0] for case in cases)
    )
    return [group for group in (in_jax, *in_torch) if group.cases]


def checked(rows: dict[Case, Figures]) -> dict[Case, Figures]:
    """With a fault for losses that are not finite, or differ from the first such of their race."""
    references: dict[tuple[str, str], Case] = {}
    result = dict(rows)
    for case, figures in rows.items():
        if not (losses := figures.get("losses")):
            continue
        if not all(map(math.isfinite, losses)):
            result[case] = figures | Figures(fault="a loss is not finite")
            continue
        reference = references.setdefault(case[:2], case)
        expected = rows[reference]["losses"]
        gap = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
        if gap > LOSS_TOLERANCE + LOSS_SHARE * (max(expected) - min(expected)):
            result[case] = figures | Figures(fault=f"loss is {gap:.3f} from {reference[2]}'s")
    return result


def chosen_cases(races: Sequence[str], variants: Sequence[str] | None) -> list[Case]:
    cases = []
    for race in dict.fromkeys(races):
        name, _, mode = race.partition("/")
        if name not in MODELS | LARGE or mode not in steps.MODES + steps.CHECKPOINT_MODES:
            sys.exit(f"{race!r} is not a race. Write MODEL/MODE, as in {', '.join(RACES)}.")
        every = ((name, mode, v) for v in dict.fromkeys(variants or RACES.get(race, _USUAL)))
        cases += [case for case in every if applies(*case)]
    for package, needing in ("torch", TORCH), ("jmp", ("jmp",)):
        if any(case[2] in needing for case in cases) and not importlib.util.find_spec(package):
            print(f"Skipping {', '.join(needing)}: {package} is not installed.", file=sys.stderr)
            cases = [case for case in cases if case[2] not in needing]
    if not cases:
        sys.exit("Nothing to race: name an installed variant that applies to these races.")
    return cases


def main(argv: list[str] | None = None) -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--races", nargs="+", metavar="MODEL/MODE", default=list(RACES))
    add("--variants", nargs="+", choices=[*steps.VARIANTS, *TORCH], help="default: the race's own")
    add("--seconds", type=float, default=gpu.BUDGET_SECONDS, help="the budget of the whole run")
    add("--tiny", action="store_true", help="use the tests' model sizes")
    add("--output", type=Path, default=Path("build/race.json"), help="the table goes beside it")
    args = parser.parse_args(argv)
    if not 0 < args.seconds < math.inf:
        parser.error("--seconds must be positive and finite")

    cases, machine = chosen_cases(args.races, args.variants), gpu.describe_device(args.seconds)
    suffix = ", tiny models" if args.tiny else ""
    rows = {case: Figures(fault="not finished") for case in cases}
    report = Report(f"Run on {machine['device']}; JAX {machine['jax']}{suffix}", rows)
    report.save(args.output)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        chosen = groups(cases, machine["platform"], cache, args.tiny)
        for case, figures in workers.results(chosen, start + args.seconds):
            print(f"{time.monotonic() - start:.0f} s:", *case, figures, flush=True)
            rows[case] = figures
            report.rows = checked(rows)
            report.save(args.output)
    print(report.table(), flush=True)
    if importlib.util.find_spec("matplotlib") and any("seconds" in row for row in rows.values()):
        report.chart(args.output.with_suffix(".png"))
    if faults := sum("fault" in row for row in report.rows.values()):
        sys.exit(f"{faults} of {len(rows)} variants have a fault.")


if __name__ == "__main__":
    main()
