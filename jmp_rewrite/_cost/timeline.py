"""When XLA holds each of a program's buffers and what each kernel costs, estimated from shapes.

Calls are inlined, elementwise ops live inside their readers' kernels, and kernels run in the
program's order.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from jmp_rewrite._compat import Call, Kind
from jmp_rewrite._cost import fusion, roofline
from jmp_rewrite._cost.fusion import buffer_of
from jmp_rewrite._devices import Gpu
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, pruned, size_of
from jmp_rewrite._ir.reasons import Note, Reason

_READS_A_PART = frozenset(["slice", "dynamic_slice", "split", "unstack", "gather"])


class Span(NamedTuple):
    """The positions of the first and the last node during which a buffer is held."""

    start: int
    end: int


class Timeline(NamedTuple):
    graph: Graph  # With calls inlined.
    spans: Mapping[Value, Span]  # An input's starts at its first read. All end at their last.
    stored: Set[Value]  # The results that reach memory, and the inputs that must be there.
    scratch: Sequence[int]  # What each node holds inside itself, as a loop does.
    seconds: Sequence[float]  # Of each node.

    def peak(self, spans: Mapping[Value, Span]) -> int:
        changes = np.zeros(len(self.scratch) + 2, np.int64)
        for v, (start, end) in spans.items():
            changes[start] += v.bytes
            changes[end + 1] -= v.bytes
        return int(np.max(np.cumsum(changes)[:-1] + [*self.scratch, 0]))

    def temporaries(self, results: Iterable[Value]) -> int:
        """The peak besides the inputs and outputs. `results` are outputs with buffers of their own.

        Until such a result is made, XLA lends its buffer to one temporary at a time.
        """
        ends = {*self.graph.inputs, *map(buffer_of, self.graph.outputs)}
        spans = {v: span for v, span in self.spans.items() if v not in ends}
        lenders = sorted((v.bytes, self.spans[v].start) for v in results if v in self.spans)
        sizes, free_until = np.array(lenders, np.int64).reshape(-1, 2).T
        area = {v: v.bytes * (end - start + 1) for v, (start, end) in spans.items()}
        for v in sorted(area, key=area.__getitem__, reverse=True):
            if (fitting := np.flatnonzero((sizes >= v.bytes) & (free_until > spans[v].end))).size:
                free_until[fitting[0]] = spans.pop(v).start
        return self.peak(spans)

    def peak_without(self, without: Iterable[Value]) -> int:
        """Of all other buffers. An output stays once it is made."""
        spans = dict(self.spans)
        for v in map(buffer_of, self.graph.outputs):
            if v in spans:
                spans[v] = Span(spans[v].start, len(self.scratch))
        for v in map(buffer_of, without):
            spans.pop(v, None)
        return self.peak(spans)


@memoized
def timeline(graph: Graph, gpu: Gpu = roofline.REFERENCE) -> Timeline:
    graph = _inlined(graph)
    stored = fusion.stored(graph)
    spans = dict.fromkeys(graph.inputs, Span(0, 0))
    # The buffers that a kernel reads to get each value, and how many bytes of each.
    sources: dict[Value, Mapping[Value, int]] = {v: {v: v.bytes} for v in graph.inputs}
    scratch, seconds, kernels = [], [], []
    unread = set(graph.inputs)  # And their slices, which XLA makes only when they are needed.
    for time, node in enumerate(graph.nodes):
        reads = {s: size for v in node.inputs for s, size in sources.get(v, {}).items()}
        if node.name in _READS_A_PART:
            reads = {s: min(size, node.outputs[0].bytes) for s, size in reads.items()}
        writes = [v for v in node.outputs if v in stored]
        for i, v in enumerate(node.outputs):
            passed = sources.get(node.inputs[i], {}) if fusion.is_a_view(node) else reads
            sources[v] = {v: v.bytes} if v in stored else passed
        runs = bool(writes) or not node.movable
        if runs or node.name == "optimization_barrier":
            spans.update({s: Span(time if s in unread else spans[s].start, time) for s in reads})
            unread.difference_update(reads)
        if runs:
            spans.update(dict.fromkeys(writes, Span(time, time)))
            kernels.append((time, node, writes, reads))
        if runs and node.name in _READS_A_PART and not any(s.node for s in reads):
            unread.update(writes)
        inside, inner_seconds = _inside(node, gpu)
        scratch.append(inside)
        moved = sum(reads.values()) + sum(v.bytes for v in writes)
        seconds.append(inner_seconds + roofline.seconds(node, moved * runs, gpu))
    kept = {*graph.inputs, *map(buffer_of, graph.outputs)}
    for time, node, writes, reads in kernels:
        ending = [s for s in reads if spans[s].end == time and s not in kept]
        for v in _overwritten(node, writes, ending):
            spans[v] = Span(spans[v].start, time - 1)
    return Timeline(graph, spans, stored, scratch, seconds)


def _inlined(graph: Graph) -> Graph:
    builder, inputs = Builder(), [Value(v.aval) for v in graph.inputs]
    casts: dict[tuple[Value, Any], Sequence[Value]] = {}

    def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        if node.is_cast:  # The rewrite casts a value for each reader, and XLA merges them.
            source, dtype = operands[0].node, node.outputs[0].dtype
            if source and source.widens and source.inputs[0].dtype == dtype:
                return source.inputs
            if (operands[0], dtype) not in casts:
                casts[operands[0], dtype] = builder.copy(node, operands)
            return casts[operands[0], dtype]
        if not node.call or node.call.kind is Kind.LOOP or node.name in ("cond", "shard_map"):
            return builder.copy(node, operands)
        if node.call.kind is Kind.CHECKPOINT and node.params.get("differentiated"):
            operands = builder.barrier(operands, None, Note(Reason.RECOMPUTED))
        return builder.inline(node.bodies[0], operands, visit)

    outputs = builder.inline(graph, inputs, visit)
    return pruned(Graph(inputs, builder.nodes, outputs))


def _overwritten(node: Node, writes: Sequence[Value], ending: list[Value]) -> list[Value]:
    """Those of the buffers that a kernel is the last to read in which it puts its results."""
    if node.call:
        return [v for i in node.call.carried if (v := buffer_of(node.inputs[i])) in ending]
    if node.op.elementwise or node.op.updates_in_place or node.name.startswith("scatter"):
        return [v for v in ending if writes and v.bytes == writes[0].bytes][:1]
    return []


def _inside(node: Node, gpu: Gpu) -> tuple[int, float]:
    """The bytes that a node holds, and the time that it takes, besides its operands and results."""
    if not node.call:
        return 0, 0.0
    bodies, repeats = [timeline(body, gpu) for body in node.bodies], size_of((node.call.repeats,))
    seconds = repeats * max(sum(body.seconds) for body in bodies)
    if node.call.kind is Kind.LOOP:
        return max(_of_an_iteration(body, node.call) for body in bodies), seconds
    held = (body.peak_without([*body.graph.inputs, *body.graph.outputs]) for body in bodies)
    return repeats * max(held), seconds


def _of_an_iteration(body: Timeline, loop: Call) -> int:
    """The state is updated in place. A slice of a stack is copied if a library call reads it."""
    inputs, whole = body.graph.inputs, len(loop.summed) + len(loop.carried)
    fused = (v for v in inputs[whole:] if v not in body.stored)
    return body.peak_without([*inputs[:whole], *fused, *body.graph.outputs[: len(loop.carried)]])
