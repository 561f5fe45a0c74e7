"""What the backward pass keeps: the values that a forward op makes and a backward op reads."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jmp_rewrite._compat import Kind
from jmp_rewrite._cost.fusion import buffer_of
from jmp_rewrite._inspection.walk import Visit
from jmp_rewrite._ir.graph import Graph, Node, Value, live


@dataclasses.dataclass(frozen=True)
class Saved:
    path: str
    source: str
    dtype: Any
    bytes: int


def saved_values(graph: Graph, caller: Visit | None = None) -> Iterator[Saved]:
    visits = {node: Visit.of(node, graph, caller) for node in live(graph.nodes, graph.outputs)}
    read = {v for node, visit in visits.items() if visit.site.backward for v in node.inputs}
    buffers = set(map(buffer_of, read))
    for node, visit in visits.items():
        if visit.site.backward or _slices_an_input(node, graph):
            continue
        for body in node.bodies:  # A whole step inside one call.
            yield from saved_values(body, visit)
        for v in node.outputs:
            if v in buffers and v.dtype is not None and (maker := _maker(v, visit)) and v.bytes:
                yield Saved(maker.path, maker.source, v.dtype, v.bytes)


def _slices_an_input(node: Node, graph: Graph) -> bool:
    """As from stacked weights. The caller holds those, and only a loop needs a copy."""
    if node.name not in ("slice", "split", "unstack") or buffer_of(node.inputs[0]).node:
        return False
    readers = (reader for v in node.outputs for reader in graph.readers[v])
    return not any(r and r.call and r.call.kind is Kind.LOOP for r in readers)


def _maker(value: Value, visit: Visit) -> Visit | None:
    """The op that computes a value, inside any calls. `None` if they only pass an operand on."""
    node = visit.node
    if not node.call or not node.holds_products:
        return visit
    body = node.bodies[-1]
    inner = body.outputs[node.outputs.index(value)]
    if inner.node:
        return _maker(inner, Visit.of(inner.node, body, visit))
    return visit if node.call.carried else None  # A loop stacks its states.
