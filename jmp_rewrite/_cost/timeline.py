"""When XLA holds each of a program's buffers and what each kernel takes, estimated from shapes.

Calls are inlined, elementwise ops live inside their readers' kernels, and kernels run in the
program's order.
"""

import bisect
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from jmp_rewrite._compat import Call, Kind
from jmp_rewrite._cost import fusion, roofline
from jmp_rewrite._cost.fusion import buffer_of
from jmp_rewrite._devices import Gpu
from jmp_rewrite._ir.graph import Graph, Node, Value, memoized, pruned, size_of
from jmp_rewrite._ir.reasons import Note, Reason

_READS_A_PART = frozenset(["slice", "dynamic_slice", "split", "unstack", "gather"])
_NEGLIGIBLE = 1e-3  # Of the peak. Looking for room for smaller buffers is not worth the time.


class Span(NamedTuple):
    """The positions of the first and the last node during which a buffer is held."""

    start: int
    end: int


class Timeline(NamedTuple):
    graph: Graph  # With calls inlined.
    # An input's starts at its first read, and all end at their last. What a loop holds inside
    # itself is here too, for the one position of the loop.
    spans: Mapping[Value, Span]
    stored: Set[Value]  # The results that reach memory, and the inputs that must be there.
    seconds: Sequence[float]  # Of each node.
    overwritten: Mapping[Value, Value]  # For a result that is written in place, what was there.

    def temporaries(self, results: Iterable[Value]) -> int:
        """The peak besides the inputs and outputs. `results` are outputs with buffers of their own.

        Until such a result is made, XLA lends its buffer to one temporary at a time.
        """
        ends = {*self.graph.inputs, *map(buffer_of, self.graph.outputs)}
        spans = {v: span for v, span in self.spans.items() if v not in ends}
        smallest = _NEGLIGIBLE * peak_bytes(spans)
        # A constant, such as a frozen weight's gradient, waits for nothing and is written first.
        late = (v for v in results if v in self.spans and v.scalar is None)
        lenders = sorted((v.bytes, self.spans[v].start) for v in late)
        busy = [-1 << start for _, start in lenders]  # A bit for each position.
        for v in sorted((v for v in spans if v.bytes > smallest), key=lambda v: -v.bytes):
            needed = (2 << spans[v].end) - (1 << spans[v].start)
            large_enough = range(bisect.bisect(lenders, (v.bytes,)), len(lenders))
            if (i := next((i for i in large_enough if not busy[i] & needed), None)) is not None:
                busy[i] |= needed
                del spans[v]
        return peak_bytes(spans)


class _Kernel(NamedTuple):
    position: int
    node: Node
    reads: Iterable[Value]
    writes: Sequence[Value]


def peak_bytes(spans: Mapping[Value, Span]) -> int:
    return sum(v.bytes for v in _held_at_the_peak(spans))


@memoized
def timeline(graph: Graph, gpu: Gpu = roofline.REFERENCE) -> Timeline:
    graph = _inlined(graph)
    stored = fusion.stored(graph)
    spans = dict.fromkeys(graph.inputs, Span(0, 0))
    # The buffers that a kernel reads to get each value, and how many bytes of each.
    sources: dict[Value, Mapping[Value, int]] = {v: {v: v.bytes} for v in graph.inputs}
    seconds, kernels = [], []
    unread = set(graph.inputs)  # And their slices, which XLA makes only when they are needed.
    for now, node in enumerate(graph.nodes):
        reads = {s: size for v in node.inputs for s, size in sources.get(v, {}).items()}
        if node.name in _READS_A_PART:
            reads = {s: min(size, node.outputs[0].bytes) for s, size in reads.items()}
        writes = [v for v in node.outputs if v in stored]
        for i, v in enumerate(node.outputs):
            passed = sources.get(node.inputs[i], {}) if fusion.is_a_view(node) else reads
            sources[v] = {v: v.bytes} if v in stored else passed
        runs = bool(writes) or not node.movable
        if runs or node.name == "optimization_barrier":
            spans.update({s: Span(now if s in unread else spans[s].start, now) for s in reads})
            unread.difference_update(reads)
        if runs:
            kernels.append(_Kernel(now, node, reads, writes))
        if runs and node.name in _READS_A_PART and not any(s.node for s in reads):
            unread.update(writes)
        inner_buffers, inner_seconds = _inside(node, gpu)
        spans.update(dict.fromkeys([*writes, *inner_buffers], Span(now, now)))
        moved = sum(reads.values()) + sum(v.bytes for v in writes)
        seconds.append(inner_seconds + roofline.seconds(node, moved * runs, gpu))
    overwritten = _write_in_place(graph, kernels, spans)
    return Timeline(graph, spans, stored, seconds, overwritten)


def _held_at_the_peak(spans: Mapping[Value, Span]) -> list[Value]:
    changes = np.zeros(max((span.end for span in spans.values()), default=0) + 2, np.int64)
    for v, (start, end) in spans.items():
        changes[start] += v.bytes
        changes[end + 1] -= v.bytes
    peak = int(changes.cumsum().argmax())
    return [v for v, (start, end) in spans.items() if start <= peak <= end]


@memoized
def _inlined(graph: Graph) -> Graph:
    builder, inputs = fusion.MergingBuilder(), [Value(v.aval) for v in graph.inputs]

    def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        if node.name == "zeros_with_derivative":  # Only a further derivative reads its operands.
            return builder.copy(node, [])
        if node.name == "scan":  # XLA drops an unread operand, such as a tangent's stand-in.
            body = _inlined(node.bodies[0])
            pairs = zip(operands, body.inputs, strict=True)
            operands = [v if body.readers[inner] else Value(v.aval) for v, inner in pairs]
        if not node.call or node.call.kind is Kind.LOOP or node.name in ("cond", "shard_map"):
            return builder.merge(node, operands)
        if node.call.kind is Kind.CHECKPOINT and node.params.get("differentiated"):
            operands = builder.barrier(operands, None, Note(Reason.RECOMPUTED))
        return builder.inline(node.bodies[0], operands, visit)

    outputs = builder.inline(graph, inputs, visit)
    return pruned(Graph(inputs, builder.nodes, outputs))


def _write_in_place(
    graph: Graph, kernels: Sequence[_Kernel], spans: dict[Value, Span]
) -> dict[Value, Value]:
    """Shortens the spans of the buffers that take the results of their last readers."""
    kept = {*graph.inputs, *map(buffer_of, graph.outputs)}
    filled = {v for k in kernels if fusion.fuses(k.node) and not k.reads for v in k.writes}
    found = {}
    for now, node, reads, writes in kernels:
        ending = [v for v in reads if spans[v].end == now and v not in kept]
        overwritten = _overwritten(node, writes, ending)
        for v in ending:
            if fusion.added_by(graph, v) is node or (v in filled and v in overwritten):
                del spans[v]  # It is made in the result's buffer, just before.
            elif v in overwritten:
                spans[v] = Span(spans[v].start, now - 1)
                found[node.outputs[overwritten.index(v)]] = v
    return found


def _overwritten(node: Node, writes: Sequence[Value], ending: list[Value]) -> list[Value]:
    if node.call:
        return [buffer_of(node.inputs[i]) for i in node.call.carried]
    if node.op.elementwise or node.op.updates_in_place or node.name.startswith("scatter"):
        return [v for v in ending if writes and v.bytes == writes[0].bytes][:1]
    return []


def _inside(node: Node, gpu: Gpu) -> tuple[list[Value], float]:
    """The buffers that a call holds besides its operands and results, and its bodies' time."""
    if not node.call:
        return [], 0.0
    bodies, repeats = [timeline(body, gpu) for body in node.bodies], size_of((node.call.repeats,))
    held = max(
        (_own_buffers(body, node.call) for body in bodies),
        key=lambda buffers: sum(v.bytes for v in buffers),
    )
    at_once = 1 if node.call.kind is Kind.LOOP else repeats  # A `shard_map` on each device.
    return [Value(v.aval) for v in held * at_once], repeats * max(sum(b.seconds) for b in bodies)


def _own_buffers(body: Timeline, call: Call) -> list[Value]:
    """A loop updates its state in place, and copies a slice of a stack if a library reads it."""
    inputs, outputs = body.graph.inputs, list(map(buffer_of, body.graph.outputs))
    callers = [*inputs, *outputs]
    if call.kind is Kind.LOOP:
        whole = len(call.summed) + len(call.carried)
        fused = (v for v in inputs[whole:] if v not in body.stored)
        callers = [*inputs[:whole], *fused, *outputs[: len(call.carried)]]
    spans = dict(body.spans)
    spans.update({v: Span(spans[v].start, len(body.seconds)) for v in outputs if v in spans})
    for v in callers:
        spans.pop(v, None)
    return _held_at_the_peak(spans)
