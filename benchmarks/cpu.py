"""A GPT and an MLP on this CPU: float32, cast by hand, `autocast`, and PyTorch's CPU autocast.

    python -m benchmarks.cpu

It prints each one's speed as a multiple of float32's. All are timed in turns, in one run.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import steps
from benchmarks.models import GPT, MLP, Model
from benchmarks.timing import seconds_per_step
from jmp_rewrite._devices import cpu_has_bfloat16_units

MODELS: dict[str, Any] = {
    "gpt": GPT(batch_size=2, length=256, layers=2, vocabulary=2048),
    "mlp": MLP(batch_size=1, length=512, layers=2, vocabulary=1024),
}
VARIANTS = ("float32", "by-hand", "autocast-bf16")


def jax_step(model: Model, mode: str, variant: str) -> Callable[[int], None]:
    step = steps.build(model, mode, variant)
    compiled, args = jax.jit(step.run), jax.device_put((step.init(model.init()), model.batch()))

    def run(count: int) -> None:
        for _ in range(count):
            jax.block_until_ready(compiled(*args))

    return run


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args(argv).rounds
    jax.config.update("jax_platforms", "cpu")
    with_torch = importlib.util.find_spec("torch") is not None
    names = [*VARIANTS[1:], *["torch-bf16"] * with_torch]
    units = "with" if cpu_has_bfloat16_units() else "without"
    print(f"Run on a CPU {units} bfloat16 instructions; JAX {jax.__version__}\n")
    print(f"| model | mode | float32, ms | {' | '.join(names)} |\n{'| --- ' * (3 + len(names))}|")
    for name, model in MODELS.items():
        for mode in ("apply", "grad"):
            runs = [jax_step(model, mode, variant) for variant in VARIANTS]
            if with_torch:
                from benchmarks import torch_models

                runs.append(torch_models.runner(model, mode, "cpu"))
            timed = [[seconds_per_step(run, 0.3) for run in runs] for _ in range(rounds)]
            plain, *others = map(statistics.median, zip(*timed, strict=True))
            speeds = " | ".join(f"{plain / seconds:.2f}" for seconds in others)
            print(f"| {name} | {mode} | {plain * 1e3:.0f} | {speeds} |", flush=True)


if __name__ == "__main__":
    main()
