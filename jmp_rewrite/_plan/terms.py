"""Which kinds of term a value is a sum of, and with which signs."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple


class Term(enum.IntEnum):
    OTHER = enum.auto()
    SQUARE = enum.auto()  # `a * a`, or a sum of those.
    MEAN = enum.auto()  # `sum(a)`, or its square.
    ROOT = enum.auto()
    INVERSE_ROOT = enum.auto()
    NORMED = enum.auto()  # An activation over a root, perhaps with a learned scale and bias.
    INDICATOR = enum.auto()  # Booleans, as floats.
    INTEGER = enum.auto()  # Codes or counts, as floats, that no factor has scaled.
    ROWS = enum.auto()  # Looked up in an input.
    EXPONENTIAL = enum.auto()  # It has a factor like `exp(a)`, with no maximum subtracted.
    IDENTITY = enum.auto()  # `eye(n)`, which picks nothing.
    GRAM = enum.auto()  # `a.T @ a`
    POWER = enum.auto()  # `a @ a`, or a product with that.
    SOLVED = enum.auto()  # From a factorization, a solve or a matrix iteration.


class Terms(NamedTuple):
    added: frozenset[Term] = frozenset()
    subtracted: frozenset[Term] = frozenset()
    negated: bool = False  # It is just minus another value, or is never positive.

    def has(self, *kinds: Term) -> bool:
        return not (self.added.isdisjoint(kinds) and self.subtracted.isdisjoint(kinds))

    def are(self, kind: Term) -> bool:
        return self.kinds == {kind}

    @property
    def kinds(self) -> frozenset[Term]:
        return self.added | self.subtracted

    def scaled(self, factor: float = 1) -> "Terms":
        return (OTHER if self.are(Term.INTEGER) and factor != -1 else self).times(factor)

    def times(self, factor: float) -> "Terms":
        added, subtracted = (self.subtracted, self.added) if factor < 0 else self[:2]
        return Terms(added, subtracted, factor == -1)

    @property
    def sign(self) -> int:
        return -1 if self.subtracted and not self.added else 1


def of(*kinds: Term | bool) -> Terms:
    """Leaves out each `False`, so that a kind can be given with its condition."""
    return Terms(frozenset(Term(kind) for kind in kinds if kind))


OTHER = of(Term.OTHER)
MATRICES = Term.IDENTITY, Term.GRAM, Term.POWER  # What a matrix iteration is made of.


def union(terms: Sequence[Terms]) -> Terms:
    return functools.reduce(_union, terms)


@functools.cache
def _union(a: Terms, b: Terms) -> Terms:
    return Terms(a.added | b.added, a.subtracted | b.subtracted, a.negated or b.negated)
