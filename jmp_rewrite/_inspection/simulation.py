"""A program in float32, with the roundings of any set of ops switched on. It is compiled once."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jmp_rewrite._inspection.errors import output_error
from jmp_rewrite._inspection.iterations import Iteration
from jmp_rewrite._inspection.probe import Probed, Rounding, rounded
from jmp_rewrite._inspection.walk import Visit, walk
from jmp_rewrite._ir.graph import Graph

_MOST = 0.75  # Of an error. Independent errors add as squares, so this is over half of it.


class Sample(NamedTuple):
    program: Graph  # One for all batches of the same shapes, so that they share what is compiled.
    inputs: list[Any]
    expected: list[Any]


class Simulation:
    def __init__(self, samples: Sequence[Sample], only_float8: bool = False) -> None:
        """With `only_float8`, the other roundings are always on."""
        self._has_switch = lambda rounding: rounding.is_float8 or not only_float8
        self._samples = samples
        programs = dict.fromkeys(sample.program for sample in samples)
        self._probed = {p: Probed(p, _round, has_settings=True) for p in programs}
        self.visits: dict[str, Visit] = {}
        for probed in self._probed.values():
            for visit in (r.visit for r in probed.roundings if self._has_switch(r)):
                self.visits.setdefault(visit.path, visit)
        self.flops = dict.fromkeys(self.visits, 0)
        for visit in (visit for program in self._probed for visit in walk(program)):
            if visit.path in self.flops:
                self.flops[visit.path] = max(self.flops[visit.path], visit.flops)

    def error(
        self,
        rounding: Collection[str],
        samples: Sequence[Sample] = (),
        *,
        loss_scale: float = 1,
        during: Callable[[Iteration], bool] = lambda iteration: True,
    ) -> float:
        """With the ops at these paths rounding, and cotangents `loss_scale` times larger."""

        def run(sample: Sample) -> float:
            probed = self._probed[sample.program]
            scales = [
                (loss_scale if r.scaled else 1)
                * (r.visit.path in rounding or not self._has_switch(r))
                for r in probed.roundings
            ]
            settings = lambda iteration: scales if during(iteration) else [0] * len(scales)
            return output_error(probed(sample.inputs, settings), sample.expected)

        return max(map(run, samples or self._samples))

    def worst_sample(self) -> Sample:
        return max(self._samples, key=lambda sample: self.error(self.flops, [sample]))

    def worst_iteration(self, path: str, loss_scale: float) -> Iteration:
        """The one in which the op's rounding does most of its harm, if there is one."""
        roundings = (r for probed in self._probed.values() for r in probed.roundings)
        if not (scans := next(r.scans for r in roundings if r.visit.path == path)):
            return ()

        def error_of(indices: Sequence[int]) -> float:
            depth = len(found)
            during = lambda at: len(at) > depth and at[:depth] == found and at[depth] in indices
            return self.error({path}, loss_scale=loss_scale, during=during)

        found: Iteration = ()
        error = self.error({path}, loss_scale=loss_scale)
        for scan in scans:
            if (index := _cause_of_most(range(scan.length), error_of, error)) is None:
                return ()
            found += (index,)
        return found


def _round(x: Any, rounding: Rounding, scale: Any) -> tuple[Any, None]:
    """Rounds `x` as if it were `scale` times larger, or with a scale of zero, not at all."""
    given = x * scale if rounding.scaled else x
    if rounding.saturates and not rounding.is_float8:
        limit = float(jnp.finfo(rounding.dtype).max)
        given = jnp.where(jnp.isfinite(given), jnp.clip(given, -limit, limit), given)
    stored = rounded(given, rounding)
    return jnp.where(scale > 0, stored / scale if rounding.scaled else stored, x), None


def _cause_of_most(
    items: Sequence[int], error_of: Callable[[Sequence[int]], float], error: float
) -> int | None:
    """Bisects, and gives up as soon as neither half causes most of `error`."""
    while len(items) > 1:
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        items = next((half for half in halves if error_of(half) >= _MOST * error), ())
    return next(iter(items), None)
