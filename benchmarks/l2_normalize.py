"""Times l2-normalize, forward plus backward, on the default device.

    python -m benchmarks.l2_normalize

PyTorch joins in when it is installed and can use the same kind of device.
"""

import argparse
import importlib.util
import os
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jmp_rewrite as amp
from jmp_rewrite._kernels import cpu_extension

CPU_SHAPES = ["65536x128", "4096x1024", "1024x8192", "262144x16", "20000x300"]
# Large enough to leave a GPU's cache and to hide the cost of a launch.
GPU_SHAPES = ["1048576x128", "131072x768", "131072x1024", "32768x4096", "16384x8192", "320000x300"]
EPSILON = 1e-12
# Forward reads x and writes y. Backward reads x and g, and writes dx.
ARRAYS_MOVED = 5
ARRAYS_MOVED_BY_COPY = 2

# Runs the given number of steps, and waits for them.
Contender = Callable[[int], None]


def plain(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    squares = jnp.sum(wide * wide, -1, keepdims=True)
    return (wide * jax.lax.rsqrt(jnp.maximum(squares, EPSILON))).astype(x.dtype)


def donating(function: Callable[..., jax.Array], *args: jax.Array) -> Callable[[], jax.Array]:
    """Writes each result over the last, so that no time goes to faulting in fresh pages."""
    jitted = jax.jit(lambda _, *args: function(*args), donate_argnums=0, keep_unused=True)
    result = jnp.zeros_like(args[0])

    def call() -> jax.Array:
        nonlocal result
        result = jitted(result, *args)
        return result

    return call


def jax_contender(*calls: Callable[[], jax.Array]) -> Contender:
    def run(steps: int) -> None:
        for _ in range(steps):
            results = [call() for call in calls]
        jax.block_until_ready(results)

    return run


def jax_passes(normalize: Callable[..., jax.Array], x: jax.Array, g: jax.Array) -> Contender:
    """Two programs, since in a model the rest of the network runs between the passes."""
    backward = lambda x, g: jax.vjp(normalize, x)[1](g)[0]
    return jax_contender(donating(normalize, x), donating(backward, x, g))


def torch_contenders(x: jax.Array, g: jax.Array) -> dict[str, Contender]:
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return {}
    dtype = getattr(torch, x.dtype.name)
    inputs, cotangent = (torch.tensor(np.asarray(a, np.float32)).to(device, dtype) for a in (x, g))
    inputs.requires_grad_()

    def normalize(x: Any) -> Any:
        return torch.nn.functional.normalize(x, dim=-1, eps=EPSILON**0.5)  # It floors the norm.

    def run(function: Callable[[Any], Any], steps: int) -> None:
        for _ in range(steps):
            torch.autograd.grad(function(inputs), inputs, cotangent)
        if device == "cuda":
            torch.cuda.synchronize()

    torch.compiler.reset()  # Or it falls back to eager after a few shapes.
    compiled = torch.compile(normalize, dynamic=False)
    return {"torch": partial(run, normalize), "torch.compile": partial(run, compiled)}


def median_seconds(
    contenders: dict[str, Contender], options: argparse.Namespace
) -> dict[str, float]:
    """Interleaves the contenders in random order, so that noise falls on them alike."""
    clock, steps = time.process_time if options.cpu_time else time.perf_counter, options.steps
    for run in contenders.values():
        run(2)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name in random.sample(list(contenders), len(contenders)):
            start = clock()
            contenders[name](steps)
            samples[name].append((clock() - start) / steps)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_table(dtype: str, options: argparse.Namespace) -> None:
    speedups: dict[str, list[float]] = {}
    for shape in options.shapes:
        sizes = [int(size) for size in shape.split("x")]
        x, g = (jax.random.normal(jax.random.key(seed), sizes, dtype) for seed in range(2))
        rivals = {"jnp": jax_passes(plain, x, g)}
        if options.torch:
            rivals |= torch_contenders(x, g)
        contenders = rivals | {
            "ours": jax_passes(partial(amp.l2_normalize, axis=-1, epsilon=EPSILON), x, g),
            "copy": jax_contender(donating(jnp.copy, x)),
        }
        seconds = median_seconds(contenders, options)
        if not speedups:
            columns = [dtype, "ms", "GB/s", "copy GB/s", *(f"vs {name}" for name in rivals)]
            print_row(*columns)
            print_row(*["---"] * len(columns))
        for name in rivals:
            speedups.setdefault(name, []).append(seconds[name] / seconds["ours"])
        print_row(
            shape,
            f"{seconds['ours'] * 1e3:.3g}",
            f"{ARRAYS_MOVED * x.nbytes / seconds['ours'] / 1e9:.1f}",
            f"{ARRAYS_MOVED_BY_COPY * x.nbytes / seconds['copy'] / 1e9:.1f}",
            *(f"{ratios[-1]:.2f}x" for ratios in speedups.values()),
        )
    means = (f"{statistics.geometric_mean(ratios):.2f}x" for ratios in speedups.values())
    print_row("geometric mean", "", "", "", *means)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave PyTorch some memory.
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", default=CPU_SHAPES if on_cpu else GPU_SHAPES)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=21, help="timings behind each median")
    parser.add_argument("--steps", type=int, default=1 if on_cpu else 20, help="steps a timing")
    parser.add_argument("--torch", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, under `taskset` with one core"
    )
    options = parser.parse_args()

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    if on_cpu:
        print("CPU kernel:", next(iter(cpu_extension.instruction_sets()), "not available"))
    for dtype in options.dtypes:
        print()
        print_table(dtype, options)


if __name__ == "__main__":
    main()
