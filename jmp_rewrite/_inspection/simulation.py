"""A program in float32, with the roundings of any set of ops switched on. It is compiled once."""

import bisect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jmp_rewrite._inspection.errors import output_error
from jmp_rewrite._inspection.probe import Probed, rounded
from jmp_rewrite._inspection.walk import Visit, walk
from jmp_rewrite._ir.graph import Graph

_MAX_RELEASES = 24


class Sample(NamedTuple):
    program: Graph  # One for all batches of the same shapes, so that they share what is compiled.
    inputs: list[Any]
    expected: list[Any]


class Simulation:
    def __init__(self, samples: Sequence[Sample], only_float8: bool = False) -> None:
        """With `only_float8`, the other roundings are always on."""
        self._has_switch = lambda rounding: rounding.is_float8 or not only_float8
        probe = lambda x, switch, half: (jnp.where(switch > 0, rounded(x, half), x), None)
        self._samples = samples
        self._probed = {p: Probed(p, probe) for p in dict.fromkeys(s.program for s in samples)}
        self.visits: dict[str, Visit] = {}
        for probed in self._probed.values():
            for visit in (r.visit for r in probed.roundings if self._has_switch(r)):
                self.visits.setdefault(visit.path, visit)
        self.flops = dict.fromkeys(self.visits, 0)
        for visit in (visit for program in self._probed for visit in walk(program)):
            if visit.path in self.flops:
                self.flops[visit.path] = max(self.flops[visit.path], visit.flops)

    def error(self, rounding: Collection[str], samples: Sequence[Sample] = ()) -> float:
        def run(sample: Sample) -> float:
            probed = self._probed[sample.program]
            switches = [
                r.visit.path in rounding or not self._has_switch(r) for r in probed.roundings
            ]
            return output_error(probed(sample.inputs, switches), sample.expected)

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

    def culprit(self) -> tuple[str, float]:
        """The op whose rounding does the most harm, by bisection, and the error that it leaves."""
        group = list(self.flops)
        while len(group) > 1:
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            group = max(halves, key=lambda half: self.error(set(half)))
        return group[0], self.error(self.flops.keys() - group)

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
