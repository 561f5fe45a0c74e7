"""Moves attention's scale from the scores to an operand, so that the scores fit float16."""

import math
from collections.abc import Sequence

from jmp_rewrite._ir.graph import Builder, Function, Graph, Node, Value, transform
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._kernels.attention import steps

_SMALLEST_FACTOR = 2.0**-5  # A head of 1,024 features. Less could make the operand underflow.
_SCALE = Function("scale", lambda x, *, factor: [x * factor])


def move_to_operands(graph: Graph) -> Graph:
    """Only a power of two moves, so no value changes."""
    factors: dict[Node, float] = {}
    for node in graph.nodes:
        if node.name == "dot_general" and (scale := _scale_before_a_softmax(graph, node)):
            factors[node] = 2.0 ** math.floor(math.log2(factor_of(scale)))
            factors[scale] = factor_of(scale) / factors[node]

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node not in factors:
            return builder.copy(node, inputs)
        operands = list(inputs)
        i = min((0, 1), key=lambda i: (inputs[i].scalar is not None, inputs[i].size))
        if factors[node] != 1:
            site = node.site and node.site._replace(op="mul")
            params = dict(factor=factors[node])
            (operands[i],) = builder.add(_SCALE, [inputs[i]], [inputs[i].aval], site, **params)
        return builder.copy(node, operands) if node.is_product else [operands[i]]

    return transform(graph, visit) if factors else graph


def factor_of(node: Node) -> float:
    """The constant that a node multiplies by, or NaN if it does something else."""
    found = (steps.of_op(node.name, 1 - i, v.scalar) for i, v in enumerate(node.inputs))
    return next((step.factor for step in found if isinstance(step, steps.Scale)), math.nan)


def _scale_before_a_softmax(graph: Graph, product: Node) -> Node | None:
    if not all(v.is_float32 for v in product.inputs):
        return None
    chain = [product]
    while (node := graph.only_reader(chain[-1].outputs[0])) and len(node.outputs) == 1:
        chain.append(node)
        if node.op.family not in (Family.MOVE, Family.ADD, Family.SCALE):
            break
    if chain[-1].name != "softmax" or any(node.kept for node in chain):
        return None
    scale = next(n for n in chain[1:] if n.op.family is not Family.MOVE or len(n.inputs) > 1)
    return scale if _SMALLEST_FACTOR <= factor_of(scale) < 1 else None
