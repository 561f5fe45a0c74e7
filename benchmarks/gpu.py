"""Runs the GPU tests, and races whole steps against their alternatives, within ten minutes.

    python -m benchmarks.gpu

Each stage is a process of its own, so one that crashes or hangs costs no other its results. This
process does not import JAX, and so holds none of the GPU's memory.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUDGET_SECONDS = 570  # Leaves half a minute of the ten for starting and stopping.


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    share: float  # Of the budget, relative to the other stages' shares.
    command: str  # Python's arguments. "{output}" is the results' folder, "{seconds}" its time.
    rehearsal: str = ""  # More arguments, which make it small enough for a CPU.
    needs: tuple[str, ...] = ()  # It is skipped without these packages.


_IN_PARALLEL = " -n auto --maxprocesses 8" if importlib.util.find_spec("xdist") else ""
# To add a stage, add a row here and in docs/gpu.md.
STAGES = [
    Stage(
        "tests",
        share=18,
        command="-m pytest -m gpu -v --tb=short -p no:cacheprovider" + _IN_PARALLEL,
        rehearsal="--rehearse",
    ),
    Stage(
        "example",
        share=5,
        command="-m jmp_rewrite.examples.train",
        rehearsal="--steps 5 --text-steps 5",
        needs=("matplotlib", "sklearn", "tqdm"),
    ),
    Stage(
        "l2_normalize",
        share=7,
        command="-m benchmarks.l2_normalize --no-torch --rounds 7",
        rehearsal="--shapes 64x1024",
    ),
    Stage(
        "race",
        share=70,
        command="-m benchmarks.race --seconds {seconds} --output {output}/race.json",
        rehearsal="--tiny",
    ),
]

_DESCRIBE_DEVICE = """
import json, jax
device = jax.devices()[0]
print(json.dumps(dict(platform=device.platform, device=device.device_kind, jax=jax.__version__)))
"""


def describe_device(seconds: float) -> dict[str, str]:
    command = [sys.executable, "-c", _DESCRIBE_DEVICE]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds, check=True)
    except subprocess.SubprocessError:
        sys.exit('JAX did not start. See why with: python -c "import jax; print(jax.devices())"')
    return json.loads(done.stdout.splitlines()[-1])


def run_stage(stage: Stage, output: Path, seconds: float, rehearse: bool) -> str:
    """Appends what the stage prints to the log, and returns its status."""
    if missing := [name for name in stage.needs if importlib.util.find_spec(name) is None]:
        return f"skipped: needs {', '.join(missing)}"
    if seconds <= 0:
        return "out of time"
    words = shlex.split(stage.command) + shlex.split(stage.rehearsal if rehearse else "")
    spare = min(10, seconds / 10)  # For a stage that keeps its own time to start and to stop in.
    arguments = [word.format(output=output, seconds=f"{seconds - spare:.1f}") for word in words]
    with (output / "log.txt").open("a", encoding="utf-8") as log:
        print(f"\n== {stage.name}: python {shlex.join(arguments)}", file=log, flush=True)
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        code = process.wait(seconds)
        return "passed" if code == 0 else f"failed: exit status {code}"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        # The whole group, or a worker of this stage would share the GPU with the next one.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(
    stages: Sequence[Stage], output: Path, deadline: float, machine: dict[str, str], rehearse: bool
) -> bool:
    """Whether every stage passed or was skipped. `deadline` is on `time.monotonic`'s clock."""
    results = {stage.name: {"status": "not finished", "seconds": 0.0} for stage in stages}

    def save() -> None:
        summary = {**machine, "rehearsal": rehearse, "stages": results}
        (output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n", "utf-8")

    output.mkdir(parents=True, exist_ok=True)
    (output / "log.txt").write_text(f"{json.dumps(machine)}\n", "utf-8")
    save()
    succeeded = True
    for index, stage in enumerate(stages):
        start = time.monotonic()
        # Time that a stage does not use goes to the later ones.
        seconds = (deadline - start) * stage.share / sum(s.share for s in stages[index:])
        print(f"{stage.name}, for at most {max(seconds, 0):.0f} s: ", end="", flush=True)
        status = run_stage(stage, output, seconds, rehearse)
        elapsed = round(time.monotonic() - start, 1)
        results[stage.name] = {"status": status, "seconds": elapsed}
        save()
        print(f"{status} ({elapsed} s)", flush=True)
        succeeded &= status.startswith(("passed", "skipped"))
    return succeeded


def main(argv: list[str] | None = None) -> None:
    start, names = time.monotonic(), [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--stages", nargs="+", choices=names, default=names)
    add("--seconds", type=float, default=BUDGET_SECONDS, help="the budget of the whole run")
    add("--output", type=Path, default=Path("build/gpu"), help="the folder for results")
    add("--rehearse", action="store_true", help="check the stages on the CPU, at tiny sizes")
    args = parser.parse_args(argv)
    if not 0 < args.seconds < math.inf:
        parser.error("--seconds must be positive and finite")

    # Unwinding stops the running stage, which a signal to this process would not reach.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    machine = describe_device(args.seconds)
    if machine["platform"] != "gpu" and not args.rehearse:
        sys.exit(
            "JAX sees no GPU. Install jax[cuda13] and unset JAX_PLATFORMS, or pass --rehearse to "
            "check the stages on the CPU."
        )
    print(f"JAX {machine['jax']} on {machine['device']}. Results go to {args.output}.")
    stages = [stage for stage in STAGES if stage.name in args.stages]
    table = args.output / "race.md"
    table.unlink(missing_ok=True)
    succeeded = run(stages, args.output.resolve(), start + args.seconds, machine, args.rehearse)
    if table.exists():
        print(f"\n{table.read_text('utf-8')}", flush=True)
    if not succeeded:
        sys.exit(f"Not every stage passed. See {args.output / 'log.txt'}.")


if __name__ == "__main__":
    main()
