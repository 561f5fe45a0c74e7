"""Moves attention's scale from the scores to an operand, so that the scores fit float16."""

import math
from collections.abc import Sequence

from jmp_rewrite._ir import spellings
from jmp_rewrite._ir.graph import FLOAT32, HALVES, Builder, Function, Graph, Node, Value, replacing
from jmp_rewrite._ir.ops import Family

_SMALLEST_FACTOR = 2.0**-5  # A head of 1,024 features. Less could make the operand underflow.
_SCALE = Function("scale", lambda x, *, factor: [x * factor])


def move_to_operands(graph: Graph) -> Graph:
    """Only a power of two moves, so no value changes."""
    factors: dict[Node, float] = {}
    for node in graph.nodes:
        scale = _scale_before_a_softmax(graph, node) if node.name == "dot_general" else None
        if scale and (found := spellings.multiple(scale)) and _SMALLEST_FACTOR <= found[1] < 1:
            factors[node] = 2.0 ** math.floor(math.log2(found[1]))
            factors[scale] = found[1] / factors[node]

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        operands = list(inputs)
        i = min((0, 1), key=lambda i: (inputs[i].scalar is not None, inputs[i].size))
        if factors[node] != 1:
            site = node.site and node.site._replace(op="mul")
            params = dict(factor=factors[node])
            (operands[i],) = builder.add(_SCALE, [inputs[i]], [inputs[i].aval], site, **params)
        return builder.copy(node, operands) if node.is_product else [operands[i]]

    return replacing(graph, factors, visit)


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
    # A factor may move above a rounding to half, but not above one to integers or to float8.
    moves = lambda n: n.op.family is Family.MOVE and len(n.inputs) == 1
    return next(
        n for n in chain[1:] if not moves(n) or n.outputs[0].dtype not in (FLOAT32, *HALVES)
    )
