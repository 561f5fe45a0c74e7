"""Which kinds of term a value is a sum of. That is how a difference of like terms is found.

`|a|^2 + |b|^2 - 2 a.b` and `blur(a * b) - blur(a) * blur(b)` are small differences of large
terms, so rounding a product's operands changes them entirely.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Family


class Terms(NamedTuple):
    product: bool = False  # `a @ b`
    moment: bool = False  # A product of second order: `blur(a * b)`, or `a.T @ a`.
    pairwise: bool = False  # `a * b`
    square: bool = False  # `a * a`
    squared_norm: bool = False  # `sum(a * a)`
    norm: bool = False  # Its root.
    mean: bool = False  # `sum(a)`
    means_multiplied: bool = False  # `blur(a) * blur(b)`, or `outer(mean(a), mean(b))`.

    @property
    def averages(self) -> bool:
        return self.product or self.mean


NONE = Terms()


def union(terms: Sequence[Terms]) -> Terms:
    some = [found for found in terms if found != NONE]
    return some[0] if len(some) == 1 else Terms(*map(any, zip(NONE, *some, strict=True)))


def is_square(node: Node) -> bool:
    if node.name == "mul":
        return node.inputs[0] is node.inputs[1]
    exponent = node.inputs[1].scalar if node.name == "pow" else node.params.get("y")
    return node.name == "square" or (node.name in ("pow", "integer_pow") and exponent == 2)


def of_product(node: Node, operands: Sequence[Terms]) -> Terms:
    lhs, rhs = operands[:2]
    with_itself = _unmoved(node.inputs[0]) is _unmoved(node.inputs[1])
    if node.name == "dot_general":
        if products.contraction_size(node) == 1:
            return Terms(pairwise=True, means_multiplied=lhs.averages and rhs.averages)
        if with_itself and not products.free_axes(node, 0):
            return Terms(squared_norm=True)
    second_order = any(found.pairwise or found.moment for found in (lhs, rhs))
    return Terms(product=True, moment=with_itself or second_order)


def of_result(node: Node, operands: Sequence[tuple[Value, Terms, bool]]) -> Terms:
    """Takes each floating operand with its terms, and whether it has been through a product."""
    found = [terms for _, terms, _ in operands]
    if is_square(node):
        base = found[0]
        return Terms(
            pairwise=True, square=True, squared_norm=base.norm, means_multiplied=base.averages
        )
    match node.op.family:
        case Family.MOVE | Family.ADD:
            return union(found)
        case Family.SUM:
            total = union(found)
            norm = total.square or total.squared_norm
            return total._replace(pairwise=False, square=False, squared_norm=norm, mean=True)
        case Family.ROOT if node.name == "sqrt":
            return Terms(norm=found[0].squared_norm)
        case Family.SCALE:
            return _scaled(node, operands)
    return NONE


def cancelling(node: Node, operands: Sequence[Terms]) -> list[bool]:
    """Which operands of a sum are terms that it cancels against like ones."""
    lhs, rhs = operands
    if node.name == "sub" and (
        (lhs.moment and rhs.means_multiplied) or (rhs.moment and lhs.means_multiplied)
    ):
        return [True, True]
    if node.outputs[0].size == 1:  # A loss plus a penalty on the weights.
        return [False, False]
    return [lhs.product and rhs.squared_norm, rhs.product and lhs.squared_norm]


def _scaled(node: Node, operands: Sequence[tuple[Value, Terms, bool]]) -> Terms:
    varying = [operand for operand in operands if operand[0].scalar is None and operand[0].size > 1]
    if len(varying) != 2:
        return union([terms for _, terms, _ in varying or operands])
    (lhs, lhs_terms, lhs_is_activation), (rhs, rhs_terms, rhs_is_activation) = varying
    if node.name == "mul" and lhs_terms.mean and rhs_terms.mean:
        return Terms(pairwise=True, means_multiplied=True)
    if node.name == "mul" and lhs.shape == rhs.shape:
        return Terms(pairwise=True, means_multiplied=lhs_terms.averages and rhs_terms.averages)
    if lhs_is_activation != rhs_is_activation:
        return lhs_terms if lhs_is_activation else rhs_terms
    return NONE


def _unmoved(value: Value) -> Value:
    while value.node and value.node.op.family is Family.MOVE and len(value.node.inputs) == 1:
        if value.node.inputs[0].size != value.size:
            break
        value = value.node.inputs[0]
    return value
