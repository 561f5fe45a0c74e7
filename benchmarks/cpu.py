"""Models on this CPU: float32, cast by hand, `autocast`, and PyTorch's CPU autocast.

    python -m benchmarks.cpu

It prints each one's speed as a multiple of float32's. All are timed in turns, in one run.
"""

import argparse
import importlib.util
import statistics
import time

import jax

from benchmarks import jax_runs, steps, timing
from benchmarks.models import GPT, MLP, DenseNet, Llama, Model, ResNet, RevNet, UNet
from benchmarks.models.variations import Experts, LoRA
from benchmarks.timing import Run
from jmp_rewrite._devices import cpu_has_bfloat16_units

_TEXT = dict(batch_size=2, length=1024, layers=2, vocabulary=8192)
_IMAGES = dict(batch_size=8, image_size=64)
MODELS: dict[str, Model] = {
    "gpt": GPT(**_TEXT),
    "gpt-4k": GPT(**_TEXT | dict(batch_size=1, length=4096)),
    "llama": Llama(**_TEXT),
    "mlp": MLP(**_TEXT),
    "experts": Experts(**_TEXT),
    "lora": LoRA(**_TEXT),
    "resnet50": ResNet(**_IMAGES),
    "densenet121": DenseNet(**_IMAGES),
    "revnet56": RevNet(**_IMAGES),
    "unet": UNet(**_IMAGES),
}
COLUMNS = {
    "by-hand": "by hand",
    "autocast-unfused": '`attention="off"`',
    "autocast-bf16": "`autocast`",
    "torch-bf16": "PyTorch",
}


def jax_run(model: Model, mode: str, variant: str) -> Run:
    step = steps.build(model, mode, variant)
    compiled, args = jax.jit(step.run), jax.device_put((step.init(model.init()), model.batch()))
    return jax_runs.runner(compiled, *args, has_state=False)


def runs_of(model: Model, mode: str) -> dict[str, Run]:
    variants = [v for v in steps.VARIANTS if v == "float32" or v in COLUMNS]
    runs = {v: jax_run(model, mode, v) for v in variants if steps.applies(model, mode, v)}
    if type(model) in (GPT, Llama, MLP, ResNet) and importlib.util.find_spec("torch"):
        from benchmarks import torch_models

        runs["torch-bf16"] = torch_models.runner(model, mode, "cpu")
    return runs


def seconds(run: Run) -> float:
    time.sleep(0.2)  # XLA frees the last step's temporaries late, and PyTorch's threads still spin.
    return timing.timed(run, 1)


def row(model: Model, mode: str, rounds: int) -> list[str]:
    runs = runs_of(model, mode)
    turns = [{name: seconds(run) for name, run in runs.items()} for _ in range(1 + rounds)]
    medians = {name: statistics.median(turn[name] for turn in turns[1:]) for name in runs}
    plain = medians["float32"]
    speeds = (f"{plain / medians[name]:.2f}" if name in runs else "" for name in COLUMNS)
    return [f"{plain * 1e3:.0f}", *speeds]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt", "gpt-4k", "mlp"])
    parser.add_argument("--modes", nargs="+", choices=("grad", "apply"), default=["grad", "apply"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")
    units = "with" if cpu_has_bfloat16_units() else "without"
    print(f"Run on a CPU {units} bfloat16 instructions; JAX {jax.__version__}\n")
    header = ["model", "mode", "float32, ms", *COLUMNS.values()]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    for name in options.models:
        for mode in options.modes:
            cells = row(MODELS[name], mode, options.rounds)
            print(f"| {' | '.join([name, mode, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
