"""Stops XLA from moving work to where it would hold memory or change a rounding."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import primitives

from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, transform
from jmp_rewrite._ir.ops import Cost
from jmp_rewrite._kernels.layouts import ROW_MAJOR


def behind_barriers(recomputed: Sequence[Node], computed: set[Value]) -> set[Value]:
    """The saved values whose recomputation XLA must not merge with the forward pass again.

    A barrier puts its operand in memory. An input may be a concatenation that never gets there, so
    unless it is among those that the forward pass `computed`, it has none, except where it leads
    to an op that XLA would rather store than repeat.
    """
    costly: set[Value] = set()
    for node in reversed(recomputed):
        if node.op.cost > Cost.CHEAP or not costly.isdisjoint(node.outputs):
            costly.update(v for v in node.inputs if v.size == node.outputs[0].size)
    return {v for v in sources(recomputed) if v in computed or v in costly}


def sources(recomputed: Sequence[Node]) -> list[Value]:
    """The saved tensors that these nodes start from."""
    made = {v for node in recomputed for v in node.outputs}
    reads = (v for node in recomputed for v in node.inputs if v not in made and v.constant is None)
    return [v for v in dict.fromkeys(reads) if v.size > 1]


def weights_in_rows(builder: Builder, nodes: Sequence[Node], saved: Sequence[Value]) -> list[Value]:
    """The saved values, with a fixed layout for those that have the shape of a softmax.

    A loop would stack them as the scores' product wrote them. If that is transposed, as with
    grouped heads, XLA copies the whole stack for the backward pass.
    """
    shapes = {node.outputs[0].shape for node in nodes if node.name == "softmax"}
    return [
        builder.add(ROW_MAJOR, [v], [v.aval], v.node.site, v.node.note)[0]
        if v.node and v.shape in shapes
        else v
        for v in saved
    ]


def round_like_the_backward_pass(forward: Graph, saved: set[Value]) -> Graph:
    """XLA may skip the rounding of a half value that is widened at once, but not of its saved copy.

    The two passes would then disagree, and `exp(x - max(x))` would magnify the difference.
    """

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        results = builder.copy(node, inputs)
        if not node.widens or node.inputs[0] not in saved:
            return results
        bits = dict(exponent_bits=8, mantissa_bits=jnp.finfo(node.inputs[0].dtype).nmant)
        avals = [results[0].aval]
        return builder.add(
            primitives.reduce_precision_p, results, avals, node.site, node.note, **bits
        )

    return transform(forward, visit)
