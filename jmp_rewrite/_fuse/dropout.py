"""Makes one node of an attention's softmax and its dropout, which then save one array of weights.

Under a derivative a dropped weight is multiplied by 2**-63, not by zero, so that the softmax can
be recovered from it. So no mask but a random one is merged.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jmp_rewrite._fuse import precision
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, pruned, transform
from jmp_rewrite._ir.ops import Family

_BITS = ("shift_right_logical", "bitcast_convert_type")  # They make floats of random bits.


def follows(graph: Graph, softmax: Node, options: Options) -> bool:
    """Whether all that multiplies the softmax's result is made of random bits and numbers."""
    factors = _factors(graph, softmax, options, through_casts=True)
    weights = {node.outputs[0] for node in (softmax, *factors)}
    pending = [v for node in factors for v in node.inputs if v not in weights]
    seen, is_random = set(), False
    while pending:
        if (value := pending.pop()) in seen or value.size == 1 or value.scalar is not None:
            continue
        seen.add(value)
        if (node := value.node) and _draws_bits(node):
            is_random = True
        elif node and (node.op.elementwise or node.op.family is Family.MOVE or node.name in _BITS):
            pending += node.inputs
        else:
            return False
    return is_random and options.half == jnp.bfloat16  # 2**-63 underflows in float16.


def _draws_bits(node: Node) -> bool:
    is_seeded_only = bool(node.call) and all(v.size == 1 for v in node.inputs)
    inner = (n for body in node.bodies for n in body.walk()) if is_seeded_only else ()
    return any(n.name == "random_bits" for n in (node, *inner))


def merge(graph: Graph, options: Options, wanted: Callable[[Node], bool]) -> Graph:
    """A softmax gets a second operand, which multiplies it: the user's ops, run on ones."""
    softmaxes = (n for n in graph.nodes if n.weighs_values and len(n.inputs) == 1 and wanted(n))
    ends = {last: node for node in softmaxes for last in _factors(graph, node, options)[-1:]}
    starts, scores = set(ends.values()), dict[Node, Value]()

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node in starts:
            scores[node] = inputs[0]
            return [build.add_traced(builder, jnp.ones_like, inputs, node.site)]
        results = builder.copy(node, inputs)
        return builder.copy(ends[node], [scores[ends[node]], *results]) if node in ends else results

    return pruned(transform(graph, visit)) if ends else graph


def _factors(graph: Graph, node: Node, options: Options, through_casts: bool = False) -> list[Node]:
    found = []
    while reader := graph.only_reader(node.outputs[0]):
        is_skipped = (
            through_casts and reader.is_cast and precision.is_identity(reader, options.half)
        )
        if not is_skipped and not _multiplies(reader, node.outputs[0]):
            break
        if node.kept or reader.kept or reader.name in options.overridden:
            break
        found.append(node := reader)
    return found


def _multiplies(node: Node, weights: Value) -> bool:
    keeps_its_type = [v.aval for v in node.outputs] == [weights.aval]
    return keeps_its_type and is_linear(node, weights, lambda v: v.scalar)


def is_linear(node: Node, weights: Value, scalar: Callable[[Value], float | None]) -> bool:
    """Whether it multiplies each weight by something. `scalar` gives the number in a constant."""
    if node.inputs.count(weights) > 1:
        return False
    if node.name == "select_n":
        return all(v is weights or scalar(v) == 0 for v in node.inputs[1:])
    return node.name == "mul" or (node.name == "div" and node.inputs[0] is weights)
