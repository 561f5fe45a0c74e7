"""Which half products run in float8."""

from jmp_rewrite._cost.roofline import float8_pays
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.outcomes import Pattern
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan.analysis import Analysis
from jmp_rewrite._plan.uses import Use

CHOSEN = (Reason.FLOAT8, Reason.FORCE_FLOAT8)


def verdict(analysis: Analysis, node: Node, result: Use) -> Reason:
    assert node.site is not None
    if node.name != "dot_general" or not all(v.size for v in node.inputs):
        return Reason.NOT_DENSE
    if node.asked:
        return node.asked
    is_attention = node.site.fusion and node.site.fusion.pattern is Pattern.ATTENTION
    if products.batch_axes(node)[0] or is_attention or any(map(_mixes_tokens, node.inputs)):
        return Reason.NOT_DENSE
    rows, width = products.free_size(node, 0), products.free_size(node, 1)
    if [analysis.fact(v).is_activation for v in node.inputs] == [False, True]:
        rows, width = width, rows
    if not float8_pays(rows, products.contraction_size(node), width):
        return Reason.TOO_SMALL
    if node.site.backward:
        return Reason.OWN_BACKWARD
    return Reason.FLOAT8 if result.before_a_layer else Reason.OUTPUT_LAYER


def _mixes_tokens(value: Value) -> bool:
    """A softmax or a triangular matrix. A scale would span tokens that its mask keeps apart."""
    while value.node and value.node.op.family is Family.MOVE and len(value.node.inputs) == 1:
        value = value.node.inputs[0]
    masking = value.made_by("select_n") or value.made_by("mul")
    return bool(value.made_by("softmax") or (masking and any(map(_is_triangular, masking.inputs))))


def _is_triangular(value: Value) -> bool:
    """Whether it is made, as by `jnp.tril`, from a comparison of row and column numbers."""
    node = value.node
    if node is None or node.op.family not in (Family.MOVE, Family.COMPARE):
        return False
    if node.op.family is Family.COMPARE:
        return any(v.made_by("iota") and len(v.shape) > 1 for v in node.inputs)
    return node.name != "gather" and _is_triangular(node.inputs[0])
