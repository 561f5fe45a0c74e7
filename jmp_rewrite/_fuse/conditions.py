"""Masks as formulas: two values, and the conditions under which an element has the first.

Conditions on indices are formulas too, so a long sequence costs no more than a short one.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jmp_rewrite._ir.graph import Value

_MAX_CONDITIONS = 8  # Each one doubles the cases that are tried.

Axes = Sequence[int | None]  # Where each axis of an array is in another. `None` if it has size one.


class Index(NamedTuple):
    """`offset + sum(slope * position)`. As a condition, that this is at least zero.

    An axis of size one has no slope, so that broadcasting it changes nothing.
    """

    slopes: tuple[int, ...]
    offset: int

    def plus(self, other: "Index", factor: int = 1) -> "Index":
        slopes = (a + factor * b for a, b in zip(self.slopes, other.slopes, strict=True))
        return Index(tuple(slopes), self.offset + factor * other.offset)

    def times(self, factor: int) -> "Index":
        return self.plus(self, factor - 1)

    def extent(self, shape: Sequence[int]) -> tuple[int, int]:
        """Its least and its greatest value."""
        ends = [slope * (size - 1) for slope, size in zip(self.slopes, shape, strict=True)]
        low, high = (sum(pick(0, end) for end in ends) for pick in (min, max))
        return self.offset + low, self.offset + high

    def negated(self) -> "Index":
        return self.times(-1)._replace(offset=-self.offset - 1)

    def moved(self, axes: Axes, rank: int, starts: Sequence[int] = ()) -> "Index":
        slopes = dict(zip(axes, self.slopes, strict=True))
        shift = sum(map(operator.mul, self.slopes, starts))
        return Index(tuple(slopes.get(a, 0) for a in range(rank)), self.offset + shift)


class Test(NamedTuple):
    """The condition that an array equals a number, or is greater than an index."""

    array: Value
    axes: tuple[int | None, ...]
    against: float | Index
    holds: bool = True

    @classmethod
    def of(cls, array: Value, against: float | Index) -> "Test":
        axes = tuple(a if size != 1 else None for a, size in enumerate(array.shape))
        if array.dtype == bool:
            return cls(array, axes, 1.0, bool(against))
        return cls(array, axes, against)

    def negated(self) -> "Test":
        return self._replace(holds=not self.holds)

    def moved(self, axes: Axes, rank: int, starts: Sequence[int] = ()) -> "Test":
        index = self.against
        return self._replace(
            axes=tuple(None if a is None else axes[a] for a in self.axes),
            against=index.moved(axes, rank, starts) if isinstance(index, Index) else index,
        )


Condition = Index | Test


class TwoValued(NamedTuple):
    """`on` where all the conditions hold, and `off` elsewhere."""

    conditions: tuple[Condition, ...]
    on: float
    off: float

    @classmethod
    def constant(cls, number: float) -> "TwoValued":
        return cls((), number, number)

    def with_on(self, on: float) -> "TwoValued | None":
        """The same, written with this value as `on`, if it can be."""
        if self.off == on != self.on and len(self.conditions) == 1:
            return TwoValued((self.conditions[0].negated(),), self.off, self.on)
        return self if self.on == on else None

    def moved(self, axes: Axes, rank: int, starts: Sequence[int] = ()) -> "TwoValued":
        return self._replace(conditions=tuple(c.moved(axes, rank, starts) for c in self.conditions))

    def within(self, shape: Sequence[int]) -> "TwoValued":
        """Without the conditions that this shape settles."""
        extents = {c: c.extent(shape) for c in self.conditions if isinstance(c, Index)}
        if any(high < 0 for _, high in extents.values()):
            return TwoValued.constant(self.off)
        kept = tuple(c for c in self.conditions if c not in extents or extents[c][0] < 0)
        return self._replace(conditions=kept) if kept else TwoValued.constant(self.on)


def combine(fun: Callable[..., float], operands: Sequence[TwoValued]) -> TwoValued | None:
    """An elementwise function of these, if that has two values too. It tries every case."""
    atoms = list(dict.fromkeys(_atom(c) for operand in operands for c in operand.conditions))
    if len(atoms) > _MAX_CONDITIONS:
        return None
    cases = [
        case
        for signed in itertools.product(*((atom, atom.negated()) for atom in atoms))
        if _is_possible(case := frozenset(signed))
    ]
    fun = functools.cache(fun)
    results = {
        case: fun(*(x.on if case.issuperset(x.conditions) else x.off for x in operands))
        for case in cases
    }
    values = sorted(set(results.values()), reverse=True)
    if len(values) > 2 or any(map(math.isnan, values)):
        return None
    if len(values) == 1:
        return TwoValued.constant(values[0])
    for on, off in itertools.permutations(values):
        if conditions := _conjunction(results, on, atoms):
            return TwoValued(conditions, on, off)
    return None


def _atom(condition: Condition) -> Condition:
    """The same one for a condition and for its negation."""
    if isinstance(condition, Test):
        return condition._replace(holds=True)
    return max(condition, condition.negated())


def _is_possible(case: frozenset[Condition]) -> bool:
    """Two bounds from opposite sides must leave room between them."""
    bounds = [c for c in case if isinstance(c, Index)]
    sums = (a.plus(b) for a, b in itertools.combinations(bounds, 2))
    return all(any(total.slopes) or total.offset >= 0 for total in sums)


def _conjunction(
    results: Mapping[frozenset[Condition], float], on: float, atoms: Sequence[Condition]
) -> tuple[Condition, ...]:
    """The conditions that all hold in just the cases with this result, or none."""
    common = frozenset.intersection(*(case for case, result in results.items() if result == on))
    if any(result != on for case, result in results.items() if common <= case):
        return ()
    bounds = [c for c in common if isinstance(c, Index)]
    implied = {a for a in bounds for b in bounds if a.slopes == b.slopes and a.offset > b.offset}
    return tuple(c for atom in atoms for c in (atom, atom.negated()) if c in common - implied)
