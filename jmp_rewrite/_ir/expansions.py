"""Expansions: floats that cheap ops make from smaller stored codes, as dequantized weights are.

Making one again reads fewer bytes than a half copy of it has, so it is never worth holding.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jmp_rewrite._ir.graph import HALF_BYTES, Graph, Node, Value, needed_for
from jmp_rewrite._ir.ops import Cost

SELECTIONS = frozenset(["slice", "dynamic_slice", "gather", "split", "unstack"])
_FREE = frozenset(["stack", "sharding_constraint", "reshard", "layout_constraint", "row_major"])
_MOST_PER_CODE = 32  # Single bits, packed in an int32.
_LARGEST_CODEBOOK = 256
SMALLEST = 4096  # Elements.


class _Reads(NamedTuple):
    """What making a value reads of the graph's inputs."""

    shares: Mapping[Value, float]

    @property
    def bytes(self) -> float:
        return sum(v.bytes * share for v, share in self.shares.items())

    @property
    def codes(self) -> float:
        return sum(v.size * share for v, share in self.shares.items() if _holds_codes(v))


def find(nodes: Sequence[Node]) -> set[Value]:
    """The expansions among these nodes' results."""
    given = (v for node in nodes for v in node.inputs if v.node is None)
    if not any(v.size * _MOST_PER_CODE >= SMALLEST and _holds_codes(v) for v in given):
        return set()
    reads: dict[Value, _Reads] = {}
    for node in filter(_is_cheap, nodes):
        data = data_operands(node)
        if not all(v.node is None or v in reads for v in data):
            continue
        parts = [reads[v].shares if v.node else {v: 1.0} for v in data]
        shares = {v: max(part.get(v, 0) for part in parts) for part in parts for v in part}
        for v in node.outputs:
            taken = v.size / max(data[0].size, 1) if selects(node) else 1
            reads[v] = _Reads({source: share * taken for source, share in shares.items()})
    found: set[Value] = set()
    for v, made in reads.items():
        is_larger = made.bytes < HALF_BYTES * v.size <= HALF_BYTES * _MOST_PER_CODE * made.codes
        is_a_part = v.node is not None and not found.isdisjoint(data_operands(v.node))
        if v.is_inexact and not _holds_codes(v) and is_larger and (v.size >= SMALLEST or is_a_part):
            found.add(v)
    return found


def recipe(value: Value) -> Graph:
    """What makes an expansion. It reads the graph's inputs, and the indices of slices."""
    sources: dict[Value, None] = {}
    pending, seen = [value], {value}
    while pending:
        v = pending.pop()
        if v.node is None:
            sources.update({} if v.constant is not None else {v: None})
            continue
        data = data_operands(v.node)
        sources.update(dict.fromkeys(i for i in v.node.inputs[len(data) :] if i.constant is None))
        pending += [operand for operand in data if operand not in seen]
        seen.update(data)
    return Graph(list(sources), needed_for([value], sources), [value])


def selects(node: Node) -> bool:
    """Whether it takes a part of its first operand. A lookup in a codebook does not."""
    return node.name in SELECTIONS and not (
        node.name == "gather" and node.inputs[0].size <= _LARGEST_CODEBOOK
    )


def data_operands(node: Node) -> Sequence[Value]:
    return node.inputs[:1] if selects(node) else node.inputs


def _is_cheap(node: Node) -> bool:
    is_listed = node.name in SELECTIONS or node.name in _FREE
    return node.movable and not node.call and (node.op.cost <= Cost.FUSED or is_listed)


def _holds_codes(value: Value) -> bool:
    if value.is_inexact:
        return value.dtype.itemsize == 1
    return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.integer)
