"""What a value's readers need of it. It is rounded only if all that it feeds tolerates that.

`of_operands` is the whole list of what is known to be tolerated, by the op's family.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node, Value, size_of
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan import terms
from jmp_rewrite._plan.facts import Analysis

_MAX_ROUTER_CHOICES = 512
_SCALES_DOWN = 0.4  # Attention's factor is below it from 8 features on. GELU's are above.


class Level(enum.IntEnum):
    TOLERANT = enum.auto()
    # Sums or a stream dilute its error. A matmul returns float32, which costs it nothing, but
    # what a convolution has rounded anyway may be stored in half again.
    DILUTED = enum.auto()
    FLOAT32 = enum.auto()


class Need(NamedTuple):
    # These two pass back through every op, up to a half product.
    level: Level = Level.TOLERANT
    why: Reason | None = None
    # These pass back only through linear ops, and end at an activation.
    float32_result: Reason | None = None
    float32_operands: Reason | None = None
    # How many choices it is ranked among, or zero. It passes through monotonic ops too.
    choices: int = 0
    at_full_scale: bool = False  # Some reader does not scale it down first.

    def join(self, other: "Need") -> "Need":
        if self == other:
            return self
        stronger = max(self, other, key=lambda need: (need.level, need.why not in _ENDS))
        return Need(
            stronger.level,
            stronger.why,
            self.float32_result or other.float32_result,
            _widest(self.float32_operands, other.float32_operands),
            min(self.choices or other.choices, other.choices or self.choices),
            self.at_full_scale or other.at_full_scale,
        )

    def at_least(self, level: Level, why: Reason) -> "Need":
        return self.join(Need(level, why))

    @property
    def beyond_an_activation(self) -> "Need":
        return Need(self.level, self.why, at_full_scale=True)

    @property
    def allows_a_rounded_term(self) -> bool:
        """Whether one term of a stream may be rounded, although the stream itself may not."""
        return self._replace(level=Level.TOLERANT).allows_rounding and self.level <= Level.DILUTED

    @property
    def allows_rounding(self) -> bool:
        return (
            self.level is Level.TOLERANT and not self.float32_result and not self.float32_operands
        )


TOLERANT = Need(at_full_scale=True)
_ENDS = (Reason.RETURNED, Reason.CARRIED)  # No reader is known, as opposed to a sensitive one.
# From the cause that passes back through the most ops to the one that passes through the fewest.
_REACH = (Reason.INDEX, Reason.ANGLE, Reason.DIFFERENCE, Reason.DOMAIN, Reason.RECURRENCE)


def float32(why: Reason) -> Need:
    return Need(Level.FLOAT32, why, at_full_scale=True)


def exact(why: Reason) -> Need:
    return float32(Reason.READ_EXACTLY)._replace(float32_operands=why)


def _widest(first: Reason | None, second: Reason | None) -> Reason | None:
    return next((cause for cause in _REACH if cause in (first, second)), first or second)


def why_float32_operands(product: Node, result: Need) -> Reason | None:
    if 0 < result.choices <= min(_MAX_ROUTER_CHOICES, products.contraction_size(product)):
        return result.float32_operands or Reason.ROUTER
    return result.float32_operands


def why_float32_result(analysis: Analysis, result: Need) -> Reason | None:
    if analysis.rules.has_narrow_range and not result.at_full_scale:
        return result.why or Reason.SCALED_DOWN
    return result.why or result.float32_result


def of_float32_product_operands(result: Need) -> Need:
    """A product that is kept for its readers' sake passes their need on."""
    return exact(Reason.FEEDS_EXACT) if result.float32_operands else float32(Reason.READ_EXACTLY)


def of_operands(analysis: Analysis, node: Node, result: Need, only_products: bool) -> list[Need]:
    """For an op that is not a product. `only_products` says that only those read its result."""
    count, activation = len(node.inputs), result.beyond_an_activation
    monotonic = activation._replace(choices=result.choices)
    match node.op.family:
        case Family.MOVE:
            return _of_moved(node, result)
        case Family.ADD:
            return _of_terms(analysis, node, result)
        case Family.SCALE if not terms.is_square(node):
            return _of_factors(analysis, node, result, only_products)
        case Family.SCALE | Family.POWER | Family.ROOT if terms.is_square(node):
            cancels = result.float32_operands is Reason.DIFFERENCE
            of_means = analysis.fact(node.outputs[0]).terms.means_multiplied
            return [exact(Reason.DIFFERENCE) if cancels and of_means else activation] * count
        case Family.SUM:
            level = min(result.level, Level.DILUTED)
            return [result._replace(level=level, at_full_scale=True)] * count
        case Family.CLIP:
            guards_an_edge = result.float32_operands in (Reason.DOMAIN, Reason.INDEX)
            linear = result if guards_an_edge else result._replace(float32_operands=None)
            return [linear] * count
        case Family.POWER:
            return [activation]
        case Family.ROOT if node.name == "pow" and (node.inputs[1].scalar or 0) >= 1:
            return [activation] * count
        case Family.NORMALIZE if node.weighs_values:
            return [monotonic.at_least(Level.DILUTED, Reason.SCORES)]
        case Family.SQUASH | Family.NORMALIZE:
            return [monotonic] * count
        case Family.ROOT:
            return [monotonic._replace(float32_operands=Reason.DOMAIN)] * count
        case Family.LOG:
            return [monotonic.join(exact(Reason.DOMAIN))] * count
        case Family.EXP if jnp.iscomplexobj(node.outputs[0].aval):
            return [exact(Reason.ANGLE)]
        case Family.EXP if node.inputs[0].made_by("neg", "min"):  # A sigmoid, softplus or ELU.
            return [monotonic]
        case Family.EXP:
            return [monotonic.at_least(Level.DILUTED, Reason.EXPONENT)]
        case Family.PERIODIC:
            return [exact(Reason.ANGLE)]
        case Family.ROUND:
            return [result.at_least(Level.FLOAT32, Reason.READ_EXACTLY)] * count
        case Family.COMPARE:
            return [activation if _is_a_kink(analysis, node) else float32(Reason.COMPARED)] * count
        case Family.RANK:
            return [float32(Reason.COMPARED)._replace(choices=_choices(node))] * count
    return [float32(Reason.READ_EXACTLY)] * count


def _of_moved(node: Node, result: Need) -> list[Need]:
    if node.is_cast and node.inputs[0].is_inexact and not node.outputs[0].is_inexact:
        # A one-byte integer is a quantized value, not an index.
        is_index = node.outputs[0].dtype.itemsize > 1
        return [exact(Reason.INDEX) if is_index else float32(Reason.READ_EXACTLY)]
    if node.is_cast and node.inputs[0].is_float32 and node.outputs[0].dtype.itemsize < 4:
        return [result.beyond_an_activation]
    return [result if v.is_inexact else result.beyond_an_activation for v in node.inputs]


def _of_terms(analysis: Analysis, node: Node, result: Need) -> list[Need]:
    needs = [result, result]
    if is_residual(analysis, node):
        if result.float32_operands is Reason.FEEDS_EXACT:
            result = result._replace(float32_operands=None)
        level = min(result.level, Level.DILUTED) if result.why in _ENDS else result.level
        needs = [result._replace(level=level, choices=0)] * 2
    cancelled = terms.cancelling(node, [analysis.fact(v).terms for v in node.inputs])
    pairs = zip(needs, cancelled, strict=True)
    return [need.join(exact(Reason.DIFFERENCE)) if cancels else need for need, cancels in pairs]


def is_residual(analysis: Analysis, node: Node) -> bool:
    """Whether a sum adds a branch to a stream: to a full-size value that has other readers too."""
    full_size = analysis.full_size_operands(node)
    return len(full_size) == 2 and any(len(analysis.graph.readers[v]) > 1 for v in full_size)


def _of_factors(analysis: Analysis, node: Node, result: Need, only_products: bool) -> list[Need]:
    if len(node.inputs) == 1 or node.name == "complex":
        return [result] * len(node.inputs)
    lhs, rhs = node.inputs
    need = result
    if analysis.fact(lhs).is_activation and analysis.fact(rhs).is_activation:  # A gate or a norm.
        need = result.beyond_an_activation
        cancels = analysis.fact(node.outputs[0]).terms.means_multiplied
        if result.float32_operands in (Reason.INDEX, Reason.ANGLE, cancels and Reason.DIFFERENCE):
            need = need._replace(float32_operands=result.float32_operands)
    shrunk = need if only_products else need._replace(at_full_scale=False)
    if node.name == "div":
        dividend = shrunk if _may_scale_down(rhs, inverse=True) else need
        divisor = need._replace(float32_result=Reason.DIVISOR, at_full_scale=True, choices=0)
        return [dividend._replace(choices=result.choices), divisor]
    return [shrunk if _may_scale_down(other, inverse=False) else need for other in (rhs, lhs)]


def _may_scale_down(factor: Value, inverse: bool) -> bool:
    if factor.scalar is None:
        return factor.size == 1
    return abs(factor.scalar) * _SCALES_DOWN > 1 if inverse else abs(factor.scalar) < _SCALES_DOWN


def _is_a_kink(analysis: Analysis, node: Node) -> bool:
    """Whether a comparison only picks between the pieces of an activation, as in a leaky relu."""
    varying = {v for v in node.inputs if v.scalar is None}
    readers = analysis.graph.readers[node.outputs[0]]
    return len(varying) <= 1 and all(reader and reader.name == "select_n" for reader in readers)


def _choices(node: Node) -> int:
    params, shape = node.params, node.inputs[0].shape
    axis = params.get("axis", params.get("dimension", params.get("reduction_dimension", -1)))
    return size_of(tuple(shape[a] for a in params.get("axes", [axis])))
