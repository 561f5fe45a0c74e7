"""Ways to run some steps, what each costs, and how costs add up along a chain."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jmp_rewrite._ir.graph import Site
from jmp_rewrite._plan.plan import Step

MAX_DEPTH = 2  # Of checkpoints. Each level runs the forward pass again, for ever less memory.
_RESOLUTION = 0.01  # Of sizes that are this near, only the cheapest is kept.


class Worst(NamedTuple):
    """The piece during which memory peaks."""

    site: Site | None
    bytes: int  # Its own share of the peak.


class Choice(NamedTuple):
    saved: int  # From the end of its forward pass until its backward pass.
    peak: int  # During either pass, with what it saves.
    work: float  # Of both passes, in bytes moved.
    worst: Worst = Worst(None, 0)
    depth: int = 0
    makers: tuple[Callable[[], Sequence[Step]], ...] = ()

    def then(self, later: "Choice") -> "Choice":
        return Choice(
            saved=self.saved + later.saved,
            peak=max(self.peak, self.saved + later.peak),
            work=self.work + later.work,
            worst=self.worst if self.peak > self.saved + later.peak else later.worst,
            depth=max(self.depth, later.depth),
            makers=self.makers + later.makers,
        )

    def holding(self, saved: int = 0, meanwhile: int = 0) -> "Choice":
        return self._replace(saved=self.saved + saved, peak=self.peak + meanwhile)

    def steps(self) -> list[Step]:
        return [step for make in self.makers for step in make()]


NOTHING = Choice(0, 0, 0.0)
_Pairs = Sequence[tuple[Sequence[Choice], Sequence[Choice]]]


def best_of(pairs: _Pairs, is_whole: bool) -> list[Choice]:
    """Of each pair's first choices followed by its second, those that no other beats.

    Only the peak matters for the whole function. A body's caller also needs it to save little.
    """
    saved, peak, work = np.concatenate([_combined(*pair) for pair in pairs], axis=1)
    sizes = [peak] if is_whole else [peak, saved + peak, saved]
    kept = sorted({i for size in sizes for i in _frontier(size, work)})
    starts = [0, *itertools.accumulate(len(heads) * len(tails) for heads, tails in pairs)]
    best = []
    for i in map(int, kept):
        n = bisect.bisect(starts, i) - 1
        heads, tails = pairs[n]
        head, tail = divmod(i - starts[n], len(tails))
        best.append(heads[head].then(tails[tail]))
    return best


def _combined(heads: Sequence[Choice], tails: Sequence[Choice]) -> np.ndarray:
    """The costs of `head.then(tail)` for all of them at once."""
    head = np.array([choice[:3] for choice in heads], float).T[:, :, None]
    tail = np.array([choice[:3] for choice in tails], float).T[:, None, :]
    peak = np.maximum(head[1], head[0] + tail[1])
    return np.stack([head[0] + tail[0], peak, head[2] + tail[2]]).reshape(3, -1)


def _frontier(size: np.ndarray, work: np.ndarray) -> list[int]:
    level = np.where(size == size.min(), -1, np.log1p(size) // _RESOLUTION)
    order = np.lexsort((size, work, level))
    cheapest = np.minimum.accumulate(work[order])
    return order[np.diff(cheapest, prepend=np.inf) < 0].tolist()
