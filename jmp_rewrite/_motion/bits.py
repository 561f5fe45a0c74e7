"""Carries a bfloat16 cache through a `scan` as its bits, for a CPU with an older JAX.

That one's XLA updates a slice of a bfloat16 array by converting all of it to float32 and back,
which for a stack of caches happens in every layer. It updates integers in place.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, replacing
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._motion import operands

_BFLOAT16, _BITS = np.dtype(jnp.bfloat16), np.dtype("uint16")


@memoized
def carry_caches_as_bits(graph: Graph) -> Graph:
    graph = operands.in_bodies(graph, carry_caches_as_bits)
    return replacing(graph, filter(_caches, graph.nodes), _add_scan)


def _caches(node: Node) -> dict[int, int]:
    """For each result that is such a cache, its operand."""
    if not node.call or Reason.IN_PLACE not in node.remarks or node.name != "scan":
        return {}
    (body,) = node.bodies
    return {
        n: i
        for n, i in enumerate(node.call.carried)
        if body.inputs[i].dtype == _BFLOAT16 and _is_only_sliced(body, body.inputs[i], n)
    }


def _is_only_sliced(body: Graph, stack: Value, result: int) -> bool:
    """Whether nothing but slices and updates read it, on its way to that result."""
    readers = [n for n in body.readers[stack] if not n or n.name != "dynamic_slice"]
    if len(readers) != 1:
        return False
    if (update := readers[0]) is None:
        return [n for n, v in enumerate(body.outputs) if v is stack] == [result]
    is_updated = update.name == "dynamic_update_slice" and update.inputs[1] is not stack
    return is_updated and _is_only_sliced(body, update.outputs[0], result)


def _add_scan(builder: Builder, scan: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    caches, (body,) = _caches(scan), scan.bodies

    def viewed(builder: Builder, value: Value, dtype: np.dtype) -> Value:
        view = lambda x: lax.bitcast_convert_type(x, dtype)
        return build.add_traced(builder, view, [value], scan.site)

    def make_body(inner: Builder, _: int, given: dict[object, Value]) -> Sequence[Value]:
        def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            if not inputs or inputs[0].dtype == node.inputs[0].dtype:
                return inner.copy(node, inputs)
            avals = [node.outputs[0].aval_in(_BITS)]
            if node.name == "dynamic_slice":
                return [viewed(inner, inner.copy(node, inputs, avals)[0], _BFLOAT16)]
            stack, update, *starts = inputs
            return inner.copy(node, [stack, viewed(inner, update, _BITS), *starts], avals)

        return inner.inline(body, [given[i] for i in range(len(inputs))], visit)

    new = operands.Operands.of(scan, inputs)
    new.carried.update({i: viewed(builder, inputs[i], _BITS) for i in caches.values()})
    avals = [v.aval_in(_BITS) if n in caches else v.aval for n, v in enumerate(scan.outputs)]
    results = operands.add_call(builder, scan, inputs, new, make_body, lambda body: body, avals)
    return [viewed(builder, v, _BFLOAT16) if n in caches else v for n, v in enumerate(results)]
