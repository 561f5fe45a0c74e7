"""What to keep and what to recompute in some steps, what that costs, and how costs add up."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jmp_rewrite._ir.graph import Site
from jmp_rewrite._plan.plan import Step

MAX_DEPTH = 2  # Of checkpoints. Each level runs the forward pass again, for ever less memory.
_RESOLUTION = 0.01  # Of sizes that are this near, only the fastest schedule is kept.


class Bottleneck(NamedTuple):
    """The piece during which memory peaks."""

    site: Site | None
    bytes: int  # Its own share of the peak.


class Schedule(NamedTuple):
    saved: int  # From the end of its forward pass until its backward pass.
    peak: int  # During either pass, with what it saves.
    seconds: float  # Of both passes.
    bottleneck: Bottleneck = Bottleneck(None, 0)
    depth: int = 0  # Of the checkpoints that it adds.
    makers: tuple[Callable[[], Sequence[Step]], ...] = ()

    def then(self, later: "Schedule") -> "Schedule":
        later_peak = self.saved + later.peak
        return Schedule(
            self.saved + later.saved,
            max(self.peak, later_peak),
            self.seconds + later.seconds,
            self.bottleneck if self.peak > later_peak else later.bottleneck,
            max(self.depth, later.depth),
            self.makers + later.makers,
        )

    def holding(self, saved: int = 0, meanwhile: int = 0) -> "Schedule":
        return self._replace(saved=self.saved + saved, peak=self.peak + meanwhile)

    def steps(self) -> list[Step]:
        return [step for make in self.makers for step in make()]


NOTHING = Schedule(0, 0, 0.0)


class Frontier(NamedTuple):
    """Schedules for the same steps, none of which beats another in both memory and time.

    Each is held as its first part and an index into a later frontier, so a long one costs no more.
    """

    costs: np.ndarray  # Three rows: each schedule's `saved`, `peak` and `seconds`.
    parts: Sequence[tuple[Schedule, "Frontier", int]]

    def schedules(self) -> Iterator[Schedule]:
        for schedule, rest, i in self.parts:
            while rest.parts:
                part, rest, i = rest.parts[i]
                schedule = schedule.then(part)
            yield schedule


END = Frontier(np.zeros((3, 1)), ())


def frontier(starts: Sequence[tuple[Schedule, Frontier]], only_peak: bool) -> Frontier:
    """The best ways to run one of these schedules, and then one of those that may follow it.

    Only the peak matters for a whole function. A body's caller also needs it to save little.
    """
    counts = [rest.costs.shape[1] for _, rest in starts]
    first = np.repeat(np.array([schedule[:3] for schedule, _ in starts]).T, counts, axis=1)
    later = np.concatenate([rest.costs for _, rest in starts], axis=1)
    saved, peak, seconds = costs = first + later
    np.maximum(first[1], first[0] + later[1], out=peak)
    sizes = [peak] if only_peak else [peak, saved + peak, saved]
    kept = sorted({i for size in sizes for i in _unbeaten(size, seconds)})
    offsets = np.cumsum([0, *counts])
    owners = offsets.searchsorted(kept, "right") - 1
    pairs = zip(owners.tolist(), (kept - offsets[owners]).tolist(), strict=True)
    return Frontier(costs[:, kept], [(*starts[n], i) for n, i in pairs])


def corners(schedules: Sequence[Schedule]) -> list[Schedule]:
    """Those that are best at some price of a byte saved, and the one with the lowest peak.

    A mix of these in many alike layers is as good as any other schedule in each.
    """
    hull: list[Schedule] = []
    price = lambda less, more: (less.seconds - more.seconds) / max(more.saved - less.saved, 1)
    for schedule in sorted(schedules, key=lambda s: (s.saved, s.seconds)):
        if not hull or schedule.seconds < hull[-1].seconds:
            while len(hull) > 1 and price(*hull[-2:]) <= price(hull[-1], schedule):
                hull.pop()
            hull.append(schedule)
    return [
        s for s in schedules if s in (schedules[0], *hull, min(schedules, key=lambda s: s.peak))
    ]


def _unbeaten(size: np.ndarray, seconds: np.ndarray) -> list[int]:
    """The indices of those that are faster than all smaller ones."""
    level = np.where(size == size.min(), 0, 1 + (np.log1p(size) / _RESOLUTION).astype(int))
    fastest = np.full(level.max() + 1, np.inf)
    np.minimum.at(fastest, level, seconds)
    found = np.flatnonzero(seconds == np.minimum.accumulate(fastest)[level])
    found = found[np.argsort(size[found], kind="stable")]
    return found[np.diff(seconds[found], prepend=np.inf) < 0].tolist()
