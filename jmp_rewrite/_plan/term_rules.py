"""The terms of an op's result, from those of its operands."""

from collections.abc import Sequence

from jmp_rewrite._ir import spellings
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._plan.facts import Fact
from jmp_rewrite._plan.terms import MATRICES, OTHER, Term, Terms, of, union

_KEPT_BY_A_FACTOR = frozenset([*MATRICES, Term.SOLVED])


def signed(result: Terms, factors: Sequence[Fact]) -> Terms:
    return result.times(factors[0].terms.sign * factors[1].terms.sign)._replace(negated=False)


def of_square(node: Node, operands: Sequence[Fact]) -> Terms:
    square = of(Term.SQUARE, operands[0].terms.has(Term.MEAN) and Term.MEAN)
    return signed(square, operands) if len(operands) > 1 and node.name != "pow" else square


def of_result(node: Node, operands: Sequence[Fact]) -> Terms:
    """For any other op on floats."""
    first = operands[0].terms
    if multiple := spellings.multiple(node):
        return operands[node.inputs.index(multiple[0])].terms.scaled(multiple[1])
    match node.op.family:
        case Family.MOVE if node.is_cast and node.inputs[0].dtype == bool:
            return first if first.are(Term.IDENTITY) else of(Term.INDICATOR)
        case Family.MOVE if node.is_cast and are_codes(node.inputs[0]):
            return of(Term.INTEGER)
        case Family.MOVE if not node.inputs[0].is_inexact and node.name != "select_n":
            return OTHER
        case Family.MOVE if node.name in ("gather", "dynamic_slice") and first == OTHER:
            return first if operands[0].is_activation else of(Term.ROWS)
        case Family.MOVE:
            pairs = zip(node.inputs, operands, strict=True)
            found = union([Terms(), *(fact.terms for v, fact in pairs if v.is_inexact)])
            picks_constants = node.name == "select_n" and found == Terms()
            return of(Term.INDICATOR) if picks_constants else found
        case Family.ADD:
            terms = _signed_terms(node, operands)
            for normed, bias in zip(terms, reversed(node.inputs), strict=True):
                if normed.are(Term.NORMED) and bias.size in bias.shape:
                    return normed
                if normed.are(Term.EXPONENTIAL) and abs(bias.scalar or 0) >= 1:
                    return OTHER  # Part of a sigmoid, a softplus or an ELU.
            return union(terms)._replace(negated=False)
        case Family.SCALE if node.name in ("mul", "div"):
            return _of_factors(node, operands)
        case Family.SUM:
            return Terms(_summed(first.added), _summed(first.subtracted))
        case Family.ROOT if spellings.exponent(node) in (0.5, -0.5):
            return of(Term.ROOT if spellings.exponent(node) == 0.5 else Term.INVERSE_ROOT)
        case Family.ROUND:
            return of(Term.INTEGER)
        case Family.OTHER if node.name == "cumprod":
            return of(Term.EXPONENTIAL)
        case Family.POWER | Family.ROOT if first.are(Term.EXPONENTIAL) or _is_power_of(node):
            return of(Term.EXPONENTIAL)
        case Family.EXP:
            is_shifted = first.added and first.subtracted and not first.has(Term.SQUARE)
            return OTHER if is_shifted else of(Term.EXPONENTIAL)
        case Family.CLIP if node.name == "min" and any(v.scalar == 0 for v in node.inputs):
            return OTHER.times(-1)
    return OTHER


def are_codes(value: Value) -> bool:
    """Whether a dtype says nothing of the values' scale: an integer or a float8."""
    return value.dtype != bool and (not value.is_inexact or value.dtype.itemsize == 1)


def is_complement(node: Node, operands: Sequence[Fact]) -> bool:
    """Whether a sum cancels a constant against squares."""
    signs, terms = spellings.signs(node), _signed_terms(node, operands)
    for v, sign, other in zip(node.inputs, signs, reversed(terms), strict=True):
        if v.scalar and not (rest := other.times(sign * v.scalar)).added:
            return Term.SQUARE in rest.subtracted and Term.MEAN not in rest.subtracted
    return False


def _signed_terms(node: Node, operands: Sequence[Fact]) -> list[Terms]:
    return [f.terms.times(sign) for f, sign in zip(operands, spellings.signs(node), strict=True)]


def _is_power_of(node: Node) -> bool:
    """`decay ** steps`"""
    return node.name == "pow" and node.inputs[1].size > 1 and node.inputs[1].scalar is None


def _summed(kinds: frozenset[Term]) -> frozenset[Term]:
    return kinds and (kinds & {Term.SQUARE, Term.GRAM} | {Term.MEAN})


def _of_factors(node: Node, operands: Sequence[Fact]) -> Terms:
    (lhs, rhs), divides = operands, node.name == "div"
    if _is_a_number(node.inputs[1]):
        return lhs.terms.scaled()
    if _is_a_number(node.inputs[0]) and (not divides or rhs.terms.are(Term.EXPONENTIAL)):
        return rhs.terms.scaled()
    if any(fact.terms.are(Term.EXPONENTIAL) for fact in operands):
        normalizes = divides and rhs.terms.has(Term.MEAN)
        return OTHER if normalizes else of(Term.EXPONENTIAL)
    for v, fact in zip(node.inputs[: 2 - divides], operands, strict=False):
        if v.shape == node.outputs[0].shape and fact.terms.kinds <= _KEPT_BY_A_FACTOR:
            return fact.terms.scaled()
    for factor, other in ((rhs, lhs),) if divides else ((rhs, lhs), (lhs, rhs)):
        if factor.terms.has(Term.ROOT) if divides else factor.terms.are(Term.INVERSE_ROOT):
            return of(Term.NORMED if other.is_activation else Term.INVERSE_ROOT)
    is_pairwise = not divides and node.inputs[0].shape == node.inputs[1].shape
    if is_pairwise or lhs.is_activation == rhs.is_activation or (divides and rhs.is_activation):
        return signed(OTHER, operands)
    return (lhs if lhs.is_activation else rhs).terms.scaled()


def _is_a_number(value: Value) -> bool:
    return value.scalar is not None or value.size == 1
