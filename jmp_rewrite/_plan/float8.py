"""Which half products run in float8."""

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan.facts import Analysis
from jmp_rewrite._plan.uses import Use

# Below these, a roofline estimate for an H100 says that quantizing costs more than it saves.
_FEWEST_ROWS, _NARROWEST = 1024, 2048
CHOSEN = (Reason.FLOAT8, Reason.FORCE_FLOAT8)


def verdict(analysis: Analysis, node: Node, result: Use) -> Reason:
    assert node.site is not None
    if node.name != "dot_general" or not all(v.size for v in node.inputs):
        return Reason.NOT_DENSE
    if node.asked:
        return node.asked
    is_attention = node.site.fusion and node.site.fusion.kind == "attention"
    if products.batch_axes(node)[0] or is_attention or any(map(_is_a_softmax, node.inputs)):
        return Reason.NOT_DENSE
    rows, width = products.free_size(node, 0), products.free_size(node, 1)
    if [analysis.fact(v).is_activation for v in node.inputs] == [False, True]:
        rows, width = width, rows
    if rows < _FEWEST_ROWS or min(width, products.contraction_size(node)) < _NARROWEST:
        return Reason.TOO_SMALL
    if node.site.backward:
        return Reason.OWN_BACKWARD
    return Reason.FLOAT8 if result.before_a_layer else Reason.OUTPUT_LAYER


def _is_a_softmax(value: Value) -> bool:
    while value.node and value.node.op.family is Family.MOVE and len(value.node.inputs) == 1:
        value = value.node.inputs[0]
    return bool(value.made_by("softmax"))
