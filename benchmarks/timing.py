"""Times a step on a device that runs asynchronously."""

import math
import statistics
import time
from collections.abc import Callable

ROUNDS = 3


def seconds_per_step(run: Callable[[int], None], seconds: float) -> float:
    """The median of a few rounds, about `seconds` in all. `run(n)` takes n steps and waits."""

    def timed(steps: int) -> float:
        start = time.perf_counter()
        run(steps)
        return (time.perf_counter() - start) / steps

    run(2)
    steps = math.ceil(seconds / ROUNDS / timed(2))
    return statistics.median(timed(steps) for _ in range(ROUNDS))
