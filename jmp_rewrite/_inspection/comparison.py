"""`compare`: time, peak memory and error, with and without the rewrite, on this device."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_rewrite import _compat
from jmp_rewrite._boundary import Traced
from jmp_rewrite._devices import Device
from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.display import Table
from jmp_rewrite._inspection.errors import output_error
from jmp_rewrite._inspection.program import Subject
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
        program = subject.look(args, kwargs)
        program.check_runnable("compare")
        full = _timer_if_it_fits(program.subject.in_float32())
        mixed = _timer_if_it_fits(program.subject.trace(labelled=False).traced)
        for _ in range(_ROUNDS):  # In turns, so that a drifting clock or load treats both alike.
            for timer in filter(None, [full, mixed]):
                timer.time_a_round()
        slow, fast = (timer.result() if timer else Run() for timer in (full, mixed))
        error = output_error(mixed.outputs, full.outputs) if full and mixed else None
        return Comparison(program.policy, Device.named(None).device_kind, slow, fast, error)

    return run


class _Timer:
    def __init__(self, traced: Traced) -> None:
        inputs = list(map(jnp.asarray, traced.inputs))
        function = jax.jit(functools.partial(_compat.eval_jaxpr, traced.jaxpr))
        compiled = function.lower(*inputs).compile()
        self._call = functools.partial(compiled, *inputs)
        self.outputs = jax.device_get(self._call())  # On the host, they hold no device memory.
        self._sizes: Any = compiled.memory_analysis()
        self._seconds: list[float] = []

    def time_a_round(self) -> None:
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - start < _SECONDS_PER_ROUND:
            jax.block_until_ready(self._call())
            calls += 1
        self._seconds.append((time.perf_counter() - start) / calls)

    def result(self) -> Run:
        held = self._sizes.argument_size_in_bytes + self._sizes.output_size_in_bytes
        return Run(statistics.median(self._seconds), held + self._sizes.temp_size_in_bytes)


def _timer_if_it_fits(traced: Traced) -> _Timer | None:
    try:
        return _Timer(traced)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        return None
