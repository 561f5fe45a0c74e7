"""Which kinds of term a value is a sum of. That is how a difference of like terms is found.

`|a|^2 + |b|^2 - 2 a.b` and `blur(a * b) - blur(a) * blur(b)` are small differences of large
terms, so rounding a product's operands changes them entirely.
"""

import enum
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jmp_rewrite._ir import products, spellings
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Family

if TYPE_CHECKING:
    from jmp_rewrite._plan.facts import Fact


class Term(enum.IntEnum):
    OTHER = enum.auto()
    PRODUCT = enum.auto()  # `a @ b`
    MOMENT = enum.auto()  # A product of second order: `blur(a * b)`, or `a.T @ a`.
    POWER = enum.auto()  # `a @ a`, or a product with that.
    PAIRWISE = enum.auto()  # `a * b`
    SQUARE = enum.auto()  # `a * a`
    SQUARED_NORM = enum.auto()  # `sum(a * a)`
    NORM = enum.auto()  # Its root.
    MEAN = enum.auto()  # `sum(a)`
    MEANS = enum.auto()  # `blur(a) * blur(b)`, or `outer(mean(a), mean(b))`.
    ROOT = enum.auto()
    INVERSE_ROOT = enum.auto()
    NORMED = enum.auto()  # An activation over a root, perhaps with a learned scale and bias.
    INDICATOR = enum.auto()  # Booleans, as floats.
    IDENTITY = enum.auto()  # `eye(n)`, which stands in for a weight and picks nothing.
    EXPONENTIAL = enum.auto()  # With no maximum subtracted.
    SOLVED = enum.auto()  # From a factorization.


class Terms(NamedTuple):
    added: frozenset[Term] = frozenset()
    subtracted: frozenset[Term] = frozenset()
    negated: bool = False  # It is just minus another value, or is never positive.

    def has(self, *kinds: Term) -> bool:
        return not (self.added.isdisjoint(kinds) and self.subtracted.isdisjoint(kinds))

    def are(self, kind: Term) -> bool:
        return self.added | self.subtracted == {kind}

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
_SUMMABLE = {Term.OTHER, Term.PRODUCT, Term.MOMENT, Term.SQUARED_NORM, Term.MEANS}


def union(terms: Sequence[Terms]) -> Terms:
    return functools.reduce(_union, terms)


@functools.cache
def _union(a: Terms, b: Terms) -> Terms:
    return Terms(a.added | b.added, a.subtracted | b.subtracted, a.negated or b.negated)


def of_product(node: Node, lhs: "Fact", rhs: "Fact") -> Terms:
    with_itself = lhs.original == rhs.original
    if node.name == "dot_general" and products.contraction_size(node) == 1:
        return _pairwise(lhs.terms, rhs.terms)
    if with_itself and spellings.is_inner_product(node):
        return _signed(of(Term.SQUARED_NORM, Term.MEAN), lhs.terms, rhs.terms)
    is_moment = with_itself or any(f.terms.has(Term.PAIRWISE, Term.MOMENT) for f in (lhs, rhs))
    return _signed(of(Term.PRODUCT, is_moment and Term.MOMENT), lhs.terms, rhs.terms)


def of_square(node: Node, operands: Sequence["Fact"]) -> Terms:
    base = operands[0].terms
    is_means = base.has(Term.PRODUCT, Term.MEAN)
    norm = base.has(Term.NORM) and Term.SQUARED_NORM
    square = of(Term.PAIRWISE, Term.SQUARE, norm, is_means and Term.MEANS)
    return _signed(square, base, operands[1].terms) if node.name == "mul" else square


def of_result(node: Node, operands: Sequence["Fact"]) -> Terms:
    """For any other op on floats."""
    first = operands[0].terms
    if multiple := spellings.multiple(node):
        return operands[node.inputs.index(multiple[0])].terms.times(multiple[1])
    match node.op.family:
        case Family.MOVE if node.is_cast and node.inputs[0].dtype == bool:
            return OTHER if first.are(Term.IDENTITY) else of(Term.INDICATOR)
        case Family.MOVE if not node.inputs[0].is_inexact and node.name != "select_n":
            return OTHER
        case Family.MOVE:
            pairs = zip(node.inputs, operands, strict=True)
            found = union([Terms(), *(fact.terms for v, fact in pairs if v.is_inexact)])
            picks_constants = node.name == "select_n" and found == Terms()
            return of(Term.INDICATOR) if picks_constants else found
        case Family.ADD:
            signed = _signed_terms(node, operands)
            for normed, bias in zip(signed, reversed(node.inputs), strict=True):
                if normed.are(Term.NORMED) and bias.size in bias.shape:
                    return normed
            return union(signed)._replace(negated=False)
        case Family.SCALE if node.name in ("mul", "div"):
            return _of_factors(node, operands)
        case Family.SUM:
            return Terms(_summed(first.added), _summed(first.subtracted))
        case Family.ROOT if spellings.exponent(node) == 0.5:
            return of(Term.ROOT, first.has(Term.SQUARED_NORM) and Term.NORM)
        case Family.ROOT if spellings.exponent(node) == -0.5:
            return of(Term.INVERSE_ROOT)
        case Family.EXP:
            is_shifted = first.added and first.subtracted and not first.has(Term.SQUARED_NORM)
            return OTHER if is_shifted else of(Term.EXPONENTIAL)
        case Family.CLIP if node.name == "min" and any(v.scalar == 0 for v in node.inputs):
            return OTHER.times(-1)
    return OTHER


def is_variance(node: Node, operands: Sequence["Fact"]) -> bool:
    """Whether a sum cancels a second moment against a product of means."""
    lhs, rhs = _signed_terms(node, operands)
    return any(
        (Term.MOMENT in a.added and Term.MEANS in b.subtracted)
        or (Term.MOMENT in a.subtracted and Term.MEANS in b.added)
        for a, b in ((lhs, rhs), (rhs, lhs))
    )


def is_complement(node: Node, operands: Sequence["Fact"]) -> bool:
    """Whether a sum cancels a constant against squares."""
    signs, signed = spellings.signs(node), _signed_terms(node, operands)
    for v, sign, other in zip(node.inputs, signs, reversed(signed), strict=True):
        if v.scalar and not (rest := other.times(sign * v.scalar)).added:
            return Term.SQUARE in rest.subtracted
    return False


def _signed_terms(node: Node, operands: Sequence["Fact"]) -> list[Terms]:
    return [f.terms.times(sign) for f, sign in zip(operands, spellings.signs(node), strict=True)]


def _signed(result: Terms, lhs: Terms, rhs: Terms) -> Terms:
    return result.times(lhs.sign * rhs.sign)._replace(negated=False)


def _pairwise(lhs: Terms, rhs: Terms) -> Terms:
    are_means = all(terms.has(Term.PRODUCT, Term.MEAN) for terms in (lhs, rhs))
    return _signed(of(Term.PAIRWISE, are_means and Term.MEANS), lhs, rhs)


def _summed(kinds: frozenset[Term]) -> frozenset[Term]:
    if Term.SQUARE in kinds:
        kinds = kinds - {Term.MEANS} | {Term.SQUARED_NORM}
    return kinds and (kinds & _SUMMABLE | {Term.MEAN})


def _of_factors(node: Node, operands: Sequence["Fact"]) -> Terms:
    (lhs, rhs), divides = operands, node.name == "div"
    if _is_a_number(node.inputs[1]):
        return lhs.terms.times(1)
    if _is_a_number(node.inputs[0]) and not divides:
        return rhs.terms.times(1)
    for factor, other in ((rhs, lhs),) if divides else ((rhs, lhs), (lhs, rhs)):
        if factor.terms.has(Term.ROOT) if divides else factor.terms.are(Term.INVERSE_ROOT):
            return of(Term.NORMED if other.is_activation else Term.INVERSE_ROOT)
    are_means = lhs.terms.has(Term.MEAN) and rhs.terms.has(Term.MEAN)
    if not divides and (are_means or node.inputs[0].shape == node.inputs[1].shape):
        return _pairwise(lhs.terms, rhs.terms)
    if lhs.is_activation == rhs.is_activation or (divides and rhs.is_activation):
        return OTHER
    return (lhs if lhs.is_activation else rhs).terms.times(1)


def _is_a_number(value: Value) -> bool:
    return value.scalar is not None or value.size == 1
