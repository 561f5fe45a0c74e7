"""The plan of the backward pass: which cotangents are held in half besides the products' own.

A cotangent has the format of its value. These rules cover the float32 ones that XLA would write
to memory on the way from one half cotangent to the next.
"""

import enum
from collections.abc import Sequence

import numpy as np

from jmp_rewrite._backward.derive import is_added_rounding
from jmp_rewrite._cost.fusion import reduces_across_rows
from jmp_rewrite._ir.graph import (
    FLOAT32,
    Builder,
    Graph,
    Node,
    Value,
    dependents,
    pruned,
    transform,
)
from jmp_rewrite._ir.ops import Cost, Family
from jmp_rewrite._ir.reasons import Note, Reason

_STORED = Note(Reason.COTANGENT, added=True)


class _Held(enum.Enum):
    MASKED_IN_HALF = enum.auto()  # Otherwise XLA stores the mask, and later kernels read both.
    HALF_FOR_SUMS = enum.auto()  # A bias's gradient reads the copy that a product reads.
    # It waits for a sum across rows, as in a norm's gradient, and XLA will not compute it twice.
    HALF = enum.auto()


def round_in_memory(graph: Graph, cotangents: Sequence[Value], half: np.dtype) -> Graph:
    plan = _plan(graph, cotangents, half)
    copies: dict[Value, Value] = {}  # The half copies, by the value that they are of.

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        result, reads_copies = node.outputs[0], _sums(node) or is_added_rounding(node)
        inputs = [
            copies[v] if v in copies and (reads_copies or plan[v] is _Held.HALF) else new
            for v, new in zip(node.inputs, inputs, strict=True)
        ]
        if plan.get(result) is _Held.MASKED_IN_HALF:
            return [_select_in_half(builder, node, inputs, half)]
        results = builder.copy(node, inputs)
        if result in plan:
            rounded = builder.cast(results[0], half, node.site, _STORED)
            (pinned,) = builder.barrier([rounded], node.site, _STORED)
            copies[result] = builder.cast(pinned, FLOAT32, node.site, _STORED)
        return results

    return pruned(transform(graph, visit)) if plan else graph


def _plan(graph: Graph, cotangents: Sequence[Value], half: np.dtype) -> dict[Value, _Held]:
    linear = dependents(graph.nodes, cotangents)
    rounded_later = _rounded_later(graph, half)
    # One that has not been half before, like the loss's own, is not rounded.
    was_half = {v for v in cotangents if v.dtype == half}
    costly: set[Value] = set()
    plan = {}
    for node in graph.nodes:
        result, terms = node.outputs[0], [v for v in node.inputs if v in linear]
        if not terms:
            continue
        if result.dtype == half or all(v in was_half for v in terms):
            was_half.update(node.outputs)
        if result not in was_half or not result.is_float32 or _is_denied(graph, node):
            continue
        if _reads_two_tensors(node, terms, costly):
            costly.add(result)
        readers = [reader for reader in graph.readers[result] if reader]
        if node.name == "select_n" and all(_is_widened_for_masking(v, half) for v in terms):
            if all(v in linear or v.scalar == 0 for v in node.inputs[1:]):
                plan[result] = _Held.MASKED_IN_HALF
        elif node.widens or not any(map(_sums, readers)):
            continue
        elif any(
            is_added_rounding(reader) and reader.outputs[0].dtype == half for reader in readers
        ):
            plan[result] = _Held.HALF_FOR_SUMS
        elif result in costly and result in rounded_later and len(graph.readers[result]) > 1:
            plan[result] = _Held.HALF
    return plan


def _reads_two_tensors(node: Node, terms: Sequence[Value], costly: set[Value]) -> bool:
    """Whether computing a cotangent again would read more than storing it in half writes."""
    if node.name == "mul" and node.inputs[0].size == node.inputs[1].size:
        return True
    return node.op.family in (Family.ADD, Family.SCALE) and all(v in costly for v in terms)


def _rounded_later(graph: Graph, half: np.dtype) -> set[Value]:
    """The cotangents that must fit half anyway, give or take a scale, before the next product."""
    found = {v for v in graph.outputs if v.dtype == half}
    for node in reversed(graph.nodes):
        rounds = is_added_rounding(node) and node.outputs[0].dtype == half
        if rounds or (node.op.cost <= Cost.FUSED and not found.isdisjoint(node.outputs)):
            found.update(v for v in node.inputs if v.size == node.outputs[0].size)
    return found


def _is_widened_for_masking(value: Value, half: np.dtype) -> bool:
    if not (value.node and value.node.widens and (source := value.node.inputs[0]).dtype == half):
        return False
    # XLA would share the mask's zeros with those of max-pool's scatter, and store them.
    return not source.made_by("select_and_scatter_add")


def _select_in_half(builder: Builder, node: Node, inputs: Sequence[Value], half: np.dtype) -> Value:
    note = Note(Reason.EXACT, added=True)
    cases = [
        v.node.inputs[0] if v.node and v.node.widens else builder.cast(v, half, node.site, note)
        for v in inputs[1:]
    ]
    (selected,) = builder.copy(node, [inputs[0], *cases], [node.outputs[0].aval_in(half)])
    return builder.cast(selected, FLOAT32, node.site, note)


def _sums(node: Node) -> bool:
    return node.name == "reduce_sum" and reduces_across_rows(node)


def _is_denied(graph: Graph, node: Node) -> bool:
    nodes = [node, *graph.readers[node.outputs[0]]]
    return any(near and near.note and near.note.denied for near in nodes)
