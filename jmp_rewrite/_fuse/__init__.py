"""Graph to graph: finds what a run of ops means, so that it can run in a better form.

A user's custom rule, or an op that the policy keeps, ends a match.
"""

from collections.abc import Sequence

from jmp_rewrite._fuse import activations, scales
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, transform

__all__ = ["Options", "fuse"]


@memoized
def fuse(graph: Graph, options: Options) -> Graph:
    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if not node.call or node.kept:
            return builder.copy(node, inputs)
        bodies = [fuse(body, options) for body in node.bodies]
        return activations.recognize_call(builder, node, inputs, bodies)

    graph = activations.recognize_softmax(transform(graph, visit), options.overridden)
    return scales.move_to_operands(graph) if options.moves_scales else graph
