"""Whether the rows of a table may be rounded before they are read.

Storing an input in half gives each element a relative error, as a product's own rounding does. That
is harmless if every op on the way to a product keeps relative error, or if layers dilute it first.
"""

import enum

from jmp_rewrite._ir import spellings
from jmp_rewrite._ir.graph import Node
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._plan.analysis import Analysis
from jmp_rewrite._plan.facts import Fact, Origin, Rounded
from jmp_rewrite._plan.terms import Term


class Path(enum.Flag):
    """What happens to a value on some path to a product, or to the caller."""

    NOTHING = 0
    JOINS_LAYERS = enum.auto()  # A layer's result is added to it.
    CENTRED = enum.auto()  # Each row's own mean is subtracted.
    MAGNIFIED = enum.auto()  # By a bias, which may be minus a mean, or by a steep function.
    LOST = enum.auto()  # In a difference, or in an update that may be smaller than the rounding.
    WRITTEN_BACK = enum.auto()  # Into an input that is stored in half.


_KEEP_RELATIVE_ERROR = {
    *(Family.MOVE, Family.CLIP, Family.SCALE, Family.SUM),
    *(Family.POWER, Family.ROOT, Family.SQUASH),
}


def tolerates_rounding(path: Path) -> bool:
    """A layer norm's mean is small in an embedding, but in raw features it may be nearly all."""
    harmful = Path.MAGNIFIED | Path.LOST
    return not path & (harmful if Path.JOINS_LAYERS in path else harmful | Path.CENTRED)


def through(analysis: Analysis, node: Node, i: int, path: Path) -> Path:
    """The paths of an operand, from those of the result."""
    family, operand = node.op.family, node.inputs[i]
    if not operand.is_inexact:
        return Path.NOTHING
    if family is Family.MOVE:
        return path
    if Path.WRITTEN_BACK in path:
        return Path.LOST
    if family is Family.ADD:
        return _through_sum(analysis, node, i, path)
    if family is Family.SUM and tuple(node.params.get("axes", ())) != (len(operand.shape) - 1,):
        return path | Path.LOST if Path.CENTRED in path else path  # Each feature's own mean.
    if family is Family.SUM or node.name == "l2_normalize" or _normalizes(analysis, node):
        return path & ~Path.MAGNIFIED  # An epsilon or a bias follows, and no feature's mean.
    is_kink = family is Family.COMPARE and any(v.scalar == 0 for v in node.inputs)
    return path if family in _KEEP_RELATIVE_ERROR or is_kink else path | Path.MAGNIFIED


def _through_sum(analysis: Analysis, node: Node, i: int, path: Path) -> Path:
    own, other, term = *(analysis.fact(node.inputs[n]) for n in (i, 1 - i)), node.inputs[1 - i]
    if term.scalar == 0:
        return path
    if own.terms.sign * (term.scalar or other.terms.sign) * spellings.signs(node)[1] < 0:
        centres = any(_is_mean_of(a, b) for a, b in ((own, other), (other, own)))
        return path | (Path.CENTRED if centres else Path.LOST)
    if _is_a_layers_result(other):
        return path & Path.LOST | Path.JOINS_LAYERS
    is_vector = other.small or term.size in (1, *term.shape)
    if is_vector and not other.terms.has(Term.ROWS) and other.origin is not Origin.POSITIONS:
        return path | Path.MAGNIFIED
    return path & ~Path.CENTRED  # A sum of embeddings, as of tokens and positions.


def _is_mean_of(mean: Fact, value: Fact) -> bool:
    return mean.terms.has(Term.MEAN) and set(mean.provenance.roots) <= set(value.provenance.roots)


def _is_a_layers_result(fact: Fact) -> bool:
    return fact.is_activation and (fact.rounded is not Rounded.NO or not fact.is_stream)


def _normalizes(analysis: Analysis, node: Node) -> bool:
    """Whether a value is divided by a root of its own statistics."""
    if node.name not in ("mul", "div"):
        return False
    lhs, rhs = map(analysis.fact, node.inputs)
    is_root = any(fact.terms.has(Term.ROOT, Term.INVERSE_ROOT) for fact in (lhs, rhs))
    return is_root and not set(lhs.provenance.roots).isdisjoint(rhs.provenance.roots)
