"""`compare`: time, peak memory and error, with and without the rewrite, on this device."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_rewrite import _compat
from jmp_rewrite._devices import default_device
from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.display import Table
from jmp_rewrite._inspection.errors import output_error
from jmp_rewrite._inspection.program import Program, Subject, check_runnable
from jmp_rewrite._policy import Policy

_ROUNDS = 5
_SECONDS_PER_ROUND = 0.1  # For each program, unless one call takes longer.


@dataclasses.dataclass(frozen=True)
class Run:
    """Both are `None` if the program does not fit in the device's memory."""

    seconds: float | None = None
    peak_bytes: int | None = None  # Arguments, outputs and temporaries on one device.


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(display.Displayed):
    """What `compare` measured. Print it, or show it in a notebook."""

    policy: Policy
    device: str
    float32: Run
    mixed: Run
    error: float | None  # Of the outputs, if both programs ran.

    def _blocks(self) -> list[str | Table]:
        runs = {"float32": self.float32, self.policy.dtype: self.mixed}
        rows = [
            [name, display.duration(run.seconds), f"{run.peak_bytes / 2**20:,.1f} MiB"]
            if run.seconds and run.peak_bytes is not None
            else [name, "-", "does not fit in memory"]
            for name, run in runs.items()
        ]
        table = Table(f"Run on {self.device}", ["dtype", "time", "peak memory"], rows)
        (slow, large), (fast, small) = map(dataclasses.astuple, (self.float32, self.mixed))
        if self.error is None:
            return [table]
        outputs = "are not finite" if math.isinf(self.error) else f"differ by {self.error:.1e}"
        gains = f"{slow / fast:.2f}x the speed, {small / max(large, 1):.2f}x the memory"
        return [table, f"{gains}; outputs {outputs}."]


def compare(
    fun: Callable[..., Any], *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> Callable[..., Comparison]:
    """Compiles and times `fun` with and without the rewrite.

    `fun` is float32 code, or a function that calls `autocast`, such as a train step. Nothing is
    donated and no state is updated, so the arguments stay usable.

    Returns:
        A function of `fun`'s arguments that gives the comparison.
    """
    subject = Subject.of(fun, dtype, policy)

    def run(*args: Any, **kwargs: Any) -> Comparison:
        found, program, _ = subject.look(args, kwargs)
        check_runnable(program, "compare")
        timers = _Timer(found.reference(args, kwargs)), _Timer(found.trace(args, kwargs))
        expected, actual = (timer.warm_up() for timer in timers)
        error = None if expected is None or actual is None else output_error(actual, expected)
        for _ in range(_ROUNDS):  # In turns, so that a drifting clock or load treats both alike.
            for timer in timers:
                timer.time_a_round()
        device = default_device().device_kind
        return Comparison(program.policy, device, timers[0].result(), timers[1].result(), error)

    return run


class _Timer:
    def __init__(self, program: Program) -> None:
        self._function = jax.jit(functools.partial(_compat.eval_jaxpr, program.traced.jaxpr))
        self._inputs = list(map(jnp.asarray, program.traced.inputs))
        self._compiled: Any = None
        self._seconds: list[float] = []

    def warm_up(self) -> Sequence[Any] | None:
        """The outputs, on the host so that they hold no device memory."""
        try:
            compiled = self._function.lower(*self._inputs).compile()
            outputs = jax.device_get(compiled(*self._inputs))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
            return None
        self._compiled = compiled
        return outputs

    def time_a_round(self) -> None:
        start, calls = time.perf_counter(), 0
        while self._compiled and (not calls or time.perf_counter() - start < _SECONDS_PER_ROUND):
            jax.block_until_ready(self._compiled(*self._inputs))
            calls += 1
        if calls:
            self._seconds.append((time.perf_counter() - start) / calls)

    def result(self) -> Run:
        if not self._compiled:
            return Run()
        sizes = self._compiled.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        return Run(statistics.median(self._seconds), held + sizes.temp_size_in_bytes)
