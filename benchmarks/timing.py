"""Times a step on a device that runs asynchronously, in JAX and in PyTorch alike."""

import math
import statistics
import time
from collections.abc import Callable

from benchmarks.report import Figures

FIRST_STEPS = 4
ROUNDS = 3

Run = Callable[[int], float | None]  # Takes so many steps and waits. Returns the last loss, if any.


def timed(run: Run, steps: int) -> float:
    """Seconds for each step."""
    start = time.perf_counter()
    run(steps)
    return (time.perf_counter() - start) / steps


def measure(run: Run, seconds: float) -> Figures:
    """The losses of the first steps, then the median of a few rounds of about `seconds` in all."""
    losses = [run(1) for _ in range(FIRST_STEPS)]
    steps = math.ceil(seconds / ROUNDS / timed(run, 1))
    median = statistics.median(timed(run, steps) for _ in range(ROUNDS))
    return Figures(seconds=median, losses=[loss for loss in losses if loss is not None])
