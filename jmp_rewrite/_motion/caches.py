"""Updates in place a cache that `scan` takes as an input and returns as an output.

As written, the stack is held twice and each layer's slice is copied whole. Carried as the loop's
state, only the new entries are written. A derivative could save that state at every step, so this
is only for a program that is not differentiated.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite import _compat
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, pruned, remarked, replacing
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._ir.updates import UPDATES, updated_inputs
from jmp_rewrite._kernels.layouts import row_major
from jmp_rewrite._motion import operands
from jmp_rewrite._motion.operands import INDEX, Operands


@memoized
def update_in_place(graph: Graph) -> Graph:
    graph = operands.in_bodies(graph, update_in_place)
    return replacing(graph, filter(_caches, graph.nodes), _add_scan)


def _caches(node: Node) -> dict[int, int]:
    """For each stacked result that is a scanned operand after an update, that operand."""
    call = node.call
    if not (call and node.name == "scan" and call.resized and call.repeats and node.holds_products):
        return {}
    (body,), scanned = node.bodies, Operands.of(node, node.inputs).scanned
    found = list(enumerate(updated_inputs(body)))[len(call.carried) :]
    return {
        n: i
        for n, i in found
        if i in scanned and i is not None and body.outputs[n].node is not None
    }


def _add_scan(builder: Builder, scan: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    caches = _caches(scan)

    def takes_a_cache(body: Graph, call: Node) -> bool:
        is_read = any(body.inputs[i] in call.inputs for i in caches.values())
        return is_read and not call.computes_cotangents

    body = build.opened(scan.bodies[0], takes_a_cache)
    chains = {n: _updates(body, body.inputs[i], body.outputs[n]) for n, i in caches.items()}
    if refusals := [chain for chain in chains.values() if isinstance(chain, Reason)]:
        scan = remarked(scan, refusals[0])
    found = {n: chain for n, chain in chains.items() if isinstance(chain, list)}
    # Each stack is carried once, even if it is returned twice.
    moved = {caches[n]: n for n in found}
    if not moved:
        return builder.copy(scan, inputs)
    new = Operands.of(scan, inputs)
    state = range(len(new.carried))
    stacked = [n for n in range(len(state), len(scan.outputs)) if n not in moved.values()]
    new.carried.update({i: new.scanned.pop(i) for i in moved})
    operands.add_index(builder, scan, new)
    updated = {node: i for i, n in moved.items() for node in found[n]}

    def make_body(inner: Builder, _: int, given: dict[object, Value]) -> Sequence[Value]:
        stacks, index = {i: given[i] for i in moved}, given[INDEX]
        read = lambda i, node: operands.add_slice(inner, stacks[i], index, node.site)

        def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            if (i := updated.get(node)) is None:
                return inner.copy(node, inputs)
            stacks[i] = _add_update(inner, node, [stacks[i], index, *inputs[1:]])
            return [build.add_traced(inner, row_major, [read(i, node)], node.site)]

        old = [read(i, scan) if i in moved else given[i] for i in range(len(inputs))]
        outputs = inner.inline(body, old, visit)
        return [*outputs[: len(state)], *stacks.values(), *(outputs[n] for n in stacked)]

    order = [*state, *moved.values(), *stacked]
    avals = [scan.outputs[n].aval for n in order]
    scan = scan if refusals else remarked(scan, Reason.IN_PLACE)
    results = operands.add_call(builder, scan, inputs, new, make_body, pruned, avals)
    return [results[order.index(n)] for n in range(len(order))]


def _updates(body: Graph, old: Value, new: Value) -> list[Node] | Reason:
    """The updates that lead from one to the other, or why they cannot be made in place."""
    chain = []
    while new is not old:
        if not new.node or new.node.name not in UPDATES:
            return Reason.NOT_IN_PLACE
        chain.append(update := new.node)
        new = update.inputs[0]
        # XLA would copy the whole stack to keep an earlier value for another reader.
        if body.only_reader(new) is not update or new in update.inputs[1:]:
            return Reason.OLD_VALUE_READ
    return chain or Reason.NOT_IN_PLACE


def _add_update(builder: Builder, node: Node, inputs: Sequence[Value]) -> Value:
    """The same update of one slice of a stack. The inputs start with the stack and the index."""

    def update_slice(
        stack: jax.Array, i: jax.Array, new: jax.Array, *starts: jax.Array
    ) -> jax.Array:
        dtype = jnp.result_type(i, *starts)
        at = [lax.convert_element_type(start, dtype) for start in (i, *starts)]
        return lax.dynamic_update_slice(stack, new[None], at, allow_negative_indices=False)

    def scatter(stack: jax.Array, i: jax.Array, indices: jax.Array, new: jax.Array) -> jax.Array:
        dims = node.params["dimension_numbers"]
        shifted = lambda axes: tuple(axis + 1 for axis in axes)
        dims = dims._replace(
            inserted_window_dims=(0, *shifted(dims.inserted_window_dims)),
            scatter_dims_to_operand_dims=(0, *shifted(dims.scatter_dims_to_operand_dims)),
            operand_batching_dims=shifted(dims.operand_batching_dims),
        )
        indices = jnp.concatenate([jnp.broadcast_to(i, (*indices.shape[:-1], 1)), indices], -1)
        params = {**node.params, "dimension_numbers": dims}
        return _compat.bind(node.primitive, [stack, indices, new], params)[0]

    update = update_slice if node.name == "dynamic_update_slice" else scatter
    return build.add_traced(builder, update, inputs, node.site)
