"""A program in float32, with the roundings of any set of ops switched on. It is compiled once."""

import bisect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp

from jmp_rewrite._inspection.errors import output_error
from jmp_rewrite._inspection.iterations import Iteration
from jmp_rewrite._inspection.probe import Probed, Rounding, rounded
from jmp_rewrite._inspection.walk import Visit, walk
from jmp_rewrite._ir.graph import Graph

_MAX_RELEASES = 24
_MOST = 0.75  # Of an error. Independent errors add as squares, so this is over half of it.
_T = TypeVar("_T")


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

    def blame(
        self, budget: float, progress: Callable[[int], None] = lambda done: None
    ) -> dict[str, float]:
        """Each op's squared error, with only it rounding. Groups within budget are not split."""
        worst = [max(self._samples, key=lambda sample: self.error(self.flops, [sample]))]
        blame: dict[str, float] = {}
        groups = [list(self.flops)]
        while groups:
            group = groups.pop()
            squared = min(self.error(set(group), worst), 1e100) ** 2
            if len(group) > 1 and squared > budget * len(group) / len(self.flops):
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:
                blame.update(dict.fromkeys(group, squared / max(len(group), 1)))
                progress(len(blame))
        return blame

    def culprit(self, error: float, loss_scale: float) -> str | None:
        """The op whose rounding causes most of `error`, if one does."""
        error_of = lambda paths: self.error(set(paths), loss_scale=loss_scale)
        return _cause_of_most(list(self.flops), error_of, error)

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

    def fewest_to_keep(self, ranked: Sequence[str], target: float) -> list[str]:
        def suffices(kept: Collection[str]) -> bool:
            return self.error(self.flops.keys() - kept) <= target

        count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: suffices(ranked[:n]))
        kept = set(ranked[:count])
        # The last one added may have made others needless.
        for path in sorted(ranked[:count], key=lambda path: -self.flops[path])[:_MAX_RELEASES]:
            if suffices(kept - {path}):
                kept.remove(path)
        return [path for path in self.flops if path in kept]


def _round(x: Any, rounding: Rounding, scale: Any) -> tuple[Any, None]:
    """Rounds `x` as if it were `scale` times larger, or with a scale of zero, not at all."""
    given = x * scale if rounding.scaled else x
    if rounding.saturates and not rounding.is_float8:
        limit = float(jnp.finfo(rounding.dtype).max)
        given = jnp.where(jnp.isfinite(given), jnp.clip(given, -limit, limit), given)
    stored = rounded(given, rounding)
    return jnp.where(scale > 0, stored / scale if rounding.scaled else stored, x), None


def _cause_of_most(
    items: Sequence[_T], error_of: Callable[[Sequence[_T]], float], error: float
) -> _T | None:
    """Bisects, and gives up as soon as neither half causes most of `error`."""
    while len(items) > 1:
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        items = next((half for half in halves if error_of(half) >= _MOST * error), ())
    return next(iter(items), None)
