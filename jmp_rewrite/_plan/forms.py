"""Classifies an op by its role, such as a gate or a residual sum, from its operands' facts.

`x * x`, `x**2` and `vecdot(x, x)` all get one form, so the other rules need not know spellings.
"""

import enum
from collections.abc import Sequence

from jmp_rewrite._ir import products, spellings
from jmp_rewrite._ir.graph import Node
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._plan import term_rules
from jmp_rewrite._plan.facts import Fact
from jmp_rewrite._plan.terms import Term


class Form(enum.IntEnum):
    LINEAR = enum.auto()  # A move, a bias, or a factor that is not an activation.
    COMPLEMENT = enum.auto()  # `1 - x**2`
    JOIN = enum.auto()  # The sum of two full-size values.
    STREAM = enum.auto()  # One more layer is added to such a sum, or to a loop's state.
    SUM = enum.auto()  # Along axes.
    MIX = enum.auto()  # Geometry or an FFT.
    CLIP = enum.auto()
    BLEND = enum.auto()  # It joins two functions of one value, as softplus and leaky relu do.
    GATE = enum.auto()  # It multiplies or divides two activations.
    SQUARE = enum.auto()
    CURVE = enum.auto()  # Any other activation.
    PRODUCT = enum.auto()
    GRAM = enum.auto()  # `a @ a.T`
    OPAQUE = enum.auto()


LAYERS = Form.PRODUCT, Form.GRAM  # The products that a matrix unit speeds up.
_BY_FAMILY = {
    **dict.fromkeys([Family.MOVE, Family.SCALE, Family.ROUND], Form.LINEAR),
    **dict.fromkeys([Family.POWER, Family.ROOT, Family.LOG, Family.EXP], Form.CURVE),
    **dict.fromkeys([Family.SQUASH, Family.NORMALIZE, Family.COMPARE], Form.CURVE),
    Family.SUM: Form.SUM,
    Family.CLIP: Form.CLIP,
    Family.FOURIER: Form.MIX,
}


def form_of(node: Node, operands: Sequence[Fact], full_size: Sequence[Fact]) -> Form:
    family = node.op.family
    if family is Family.PRODUCT:
        return _of_product(node, *operands[:2])
    if family is Family.ADD:
        return _of_sum(node, operands, full_size)
    if is_square(node, operands):
        # A squared mean is part of a variance, which reads the mean's terms one by one too.
        return Form.GATE if operands[0].terms.has(Term.MEAN) else Form.SQUARE
    if node.name in ("mul", "div") and all(fact.is_activation for fact in operands):
        return Form.GATE
    if spellings.exponent(node) == -1:  # As `1 / x` is.
        return Form.LINEAR
    if node.name == "select_n" and _share_a_source(full_size):
        return Form.BLEND
    if node.is_cast and node.inputs[0].is_float32 and node.outputs[0].dtype.itemsize < 4:
        return Form.CURVE
    return _BY_FAMILY.get(family, Form.OPAQUE)


def is_square(node: Node, operands: Sequence[Fact]) -> bool:
    if node.name == "mul":
        return node.inputs[0].shape == node.inputs[1].shape and _are_multiples(operands)
    return spellings.exponent(node) == 2


def _of_sum(node: Node, operands: Sequence[Fact], full_size: Sequence[Fact]) -> Form:
    if len(full_size) < 2:
        return Form.COMPLEMENT if term_rules.is_complement(node, operands) else Form.LINEAR
    if _share_a_source(full_size):
        return Form.LINEAR if _are_multiples(full_size) else Form.BLEND
    lhs, rhs = full_size
    extends = (lhs.is_stream and rhs.is_activation) or (rhs.is_stream and lhs.is_activation)
    return Form.STREAM if extends else Form.JOIN


def _of_product(node: Node, lhs: Fact, rhs: Fact) -> Form:
    if node.name != "dot_general":
        return Form.PRODUCT
    with_itself = lhs.original == rhs.original
    if with_itself and products.is_inner_product(node):
        return Form.SQUARE  # And then a sum.
    if products.is_geometry(node):
        return Form.MIX
    if products.is_inner_product(node):
        return Form.GATE if lhs.is_activation and rhs.is_activation else Form.LINEAR  # Likewise.
    # A square matrix times itself contracts its rows with its columns.
    along_rows = [
        (len(v.shape) - 1 in axes) != fact.transposed
        for v, axes, fact in zip(
            node.inputs, products.contracting_axes(node), (lhs, rhs), strict=True
        )
    ]
    is_power = products.has_square_operands(node) and along_rows[0] != along_rows[1]
    return Form.GRAM if with_itself and not is_power else Form.PRODUCT


def _share_a_source(facts: Sequence[Fact]) -> bool:
    return len(facts) == 2 and facts[0].source == facts[1].source


def _are_multiples(facts: Sequence[Fact]) -> bool:
    return _share_a_source(facts) and facts[0].original == facts[1].original
