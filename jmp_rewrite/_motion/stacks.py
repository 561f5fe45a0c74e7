"""Slices a stack of weights next to the products of few rows that read it.

The CPU's kernel then takes the stack and the index. As written, `scan` copies each layer out first,
which takes longer than the product. A derivative would sum a whole stack at every step, so this is
only for a program that is not differentiated.
"""

from collections.abc import Sequence

from jmp_rewrite._ir import build, products, spellings
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, pruned, replacing
from jmp_rewrite._kernels import matvec
from jmp_rewrite._motion import operands
from jmp_rewrite._motion.operands import INDEX, Operands

_SLICES = ("slice", "dynamic_slice")


@memoized
def read_stacks_in_place(graph: Graph) -> Graph:
    """The same object if nothing changes."""
    graph = _with_readers_inlined(operands.in_bodies(graph, read_stacks_in_place))
    moved = replacing(graph, filter(_stacks, graph.nodes), _add_scan)
    return graph if moved is graph else pruned(moved)


def _stacks(node: Node) -> list[int]:
    """The scanned operands that are such weights."""
    if not (node.call and node.name == "scan" and node.call.resized and node.holds_products):
        return []
    (body,), scanned = node.bodies, Operands.of(node, node.inputs).scanned
    return [i for i, v in enumerate(body.inputs) if i in scanned and _is_a_matrix(body, v)]


def _add_scan(builder: Builder, scan: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    new, stacks = Operands.of(scan, inputs), _stacks(scan)
    # The kernel rounds as it reads, which moves less than a half copy of the stack.
    casts = {i: cast for i in stacks if (cast := inputs[i].node) and cast.rounds}
    for i in stacks:
        stack = new.scanned.pop(i)
        new.shared[i] = casts[i].inputs[0] if i in casts else stack
    operands.add_index(builder, scan, new)

    def make_body(inner: Builder, _: int, given: dict[object, Value]) -> Sequence[Value]:
        (body,), old = scan.bodies, [given[i] for i in range(len(inputs))]
        for i in stacks:
            old[i] = operands.add_slice(inner, old[i], given[INDEX], scan.site)
            if i in casts:
                (old[i],) = inner.copy(casts[i], [old[i]], [body.inputs[i].aval])
        return inner.inline(body, old)

    return operands.add_call(builder, scan, inputs, new, make_body, _with_readers_inlined)


def _with_readers_inlined(graph: Graph) -> Graph:
    return build.opened(
        graph, lambda g, call: any(_is_a_slice(v) and _multiplies(g, call, v) for v in call.inputs)
    )


def _is_a_slice(value: Value) -> bool:
    node = value.node
    return bool(node and (node.name in _SLICES or (_moves(node) and _is_a_slice(node.inputs[0]))))


def _is_a_matrix(graph: Graph, value: Value) -> bool:
    """Whether a product of few rows reads it, or a part of it."""
    readers = graph.readers[value] if value.size >= matvec.SMALLEST_MATRIX else ()
    return value.is_inexact and any(node and _multiplies(graph, node, value) for node in readers)


def _multiplies(graph: Graph, reader: Node, value: Value) -> bool:
    positions = [i for i, v in enumerate(reader.inputs) if v is value]
    if reader.name == "dot_general":
        return products.rows_times(reader, positions[0]) <= matvec.MOST_ROWS
    if reader.is_inlinable:
        (body,) = reader.bodies
        return any(_is_a_matrix(body, body.inputs[i]) for i in positions)
    return (reader.name in _SLICES or _moves(reader)) and _is_a_matrix(graph, reader.outputs[0])


def _moves(node: Node) -> bool:
    return node.is_cast or spellings.is_rearrangement(node)
