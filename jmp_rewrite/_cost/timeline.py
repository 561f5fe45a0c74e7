"""When XLA holds each of a program's buffers and what each kernel costs, estimated from shapes.

Calls are inlined, elementwise ops live inside their readers' kernels, and kernels run in the
program's order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from jmp_rewrite._compat import Call, Kind
from jmp_rewrite._cost import fusion, roofline
from jmp_rewrite._devices import Gpu
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, pruned, size_of
from jmp_rewrite._ir.ops import Cost, Family
from jmp_rewrite._ir.reasons import Note, Reason

# Each result is its operand's buffer. XLA picks layouts so that a transposition moves nothing.
_ALIASES = frozenset(
    ["optimization_barrier", "transpose", "name", "pvary", "sharding_constraint", "device_put"]
)
_READS_A_PART = frozenset(["slice", "dynamic_slice", "split", "unstack", "gather"])
_COSTLY = (Family.EXP, Family.LOG, Family.SQUASH, Family.PERIODIC)  # XLA computes these once.
_NO_LARGER = 1.05  # But for a norm's statistics.


class Span(NamedTuple):
    """The positions of the first and the last node during which a buffer is held."""

    start: int
    end: int


class Timeline(NamedTuple):
    graph: Graph  # With calls inlined.
    spans: Mapping[Value, Span]  # An input's starts at its first read. All end at their last.
    stored: Set[Value]  # The results that reach memory, and the inputs that must be there.
    scratch: Sequence[int]  # What each node holds inside itself, as a loop does.
    work: Sequence[float]  # Each node's time, in bytes moved.

    def peak(self, spans: Mapping[Value, Span]) -> int:
        changes = np.zeros(len(self.scratch) + 2, np.int64)
        for v, (start, end) in spans.items():
            changes[start] += v.bytes
            changes[end + 1] -= v.bytes
        return int(np.max(np.cumsum(changes)[:-1] + [*self.scratch, 0]))

    def temporaries(self, without: Iterable[Value]) -> int:
        """The peak of all other buffers. An output stays once it is made."""
        spans = dict(self.spans)
        for v in map(buffer_of, self.graph.outputs):
            if v in spans:
                spans[v] = Span(spans[v].start, len(self.scratch))
        for v in map(buffer_of, without):
            spans.pop(v, None)
        return self.peak(spans)


def buffer_of(value: Value) -> Value:
    while (node := value.node) and _is_a_view(node):
        value = node.inputs[node.outputs.index(value)]
    return value


@memoized
def timeline(graph: Graph, gpu: Gpu = roofline.REFERENCE) -> Timeline:
    graph = _inlined(graph)
    stored = _stored(graph)
    spans = dict.fromkeys(graph.inputs, Span(0, 0))
    # The buffers that a kernel reads to get each value, and how many bytes of each.
    sources: dict[Value, Mapping[Value, int]] = {v: {v: v.bytes} for v in graph.inputs}
    scratch, work, kernels = [], [], []
    unread = set(graph.inputs)  # And their slices, which XLA makes only when they are needed.
    for time, node in enumerate(graph.nodes):
        reads = {s: size for v in node.inputs for s, size in sources.get(v, {}).items()}
        if node.name in _READS_A_PART:
            reads = {s: min(size, node.outputs[0].bytes) for s, size in reads.items()}
        writes = [v for v in node.outputs if v in stored]
        for i, v in enumerate(node.outputs):
            passed = sources.get(node.inputs[i], {}) if _is_a_view(node) else reads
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
        inside, inner_work = _inside(node, gpu)
        scratch.append(inside)
        moved = sum(reads.values()) + sum(v.bytes for v in writes)
        work.append(inner_work + roofline.seconds(node, moved * runs, gpu))
    kept = {*graph.inputs, *map(buffer_of, graph.outputs)}
    for time, node, writes, reads in kernels:
        ending = [s for s in reads if spans[s].end == time and s not in kept]
        for v in _overwritten(node, writes, ending):
            spans[v] = Span(spans[v].start, time - 1)
    return Timeline(graph, spans, stored, scratch, work)


def _is_a_view(node: Node) -> bool:
    return node.op.cost is Cost.VIEW or node.name in _ALIASES or node.name == "cpu_form"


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


def _stored(graph: Graph) -> set[Value]:
    """A value that kernels of several stages read is, unless what it is made from is no larger."""
    stage, leaves = fusion.stages(graph.nodes), _leaves(graph)
    stored = set(map(buffer_of, graph.outputs))
    read_in: dict[Value, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if node.name == "optimization_barrier" or fusion.reads_from_memory(node):
            stored.update(map(buffer_of, node.inputs))
        if _is_a_view(node):
            for result, operand in zip(node.outputs, node.inputs, strict=False):
                read_in[operand] |= read_in[result]
            continue
        stages = set()
        for v in node.outputs:
            waits = len(read_in[v]) > 1 and leaves[v] == {v}
            if waits or (not fusion.fuses(node) and graph.readers[v]):
                stored.add(v)
            ready = max([stage[operand] for operand in node.inputs], default=0)
            stages |= {ready} if v in stored else read_in[v]
        for v in node.inputs:
            read_in[v] |= stages
    return stored


def _leaves(graph: Graph) -> dict[Value, set[Value]]:
    """For each value, the fewest bytes from which one kernel could make it again."""
    leaves = {v: {v} for v in graph.inputs}
    for node in graph.nodes:
        found = {leaf for v in node.inputs for leaf in leaves.get(v, ())}
        is_costly = not fusion.fuses(node) or node.op.family in _COSTLY
        size = math.inf if is_costly else sum(leaf.bytes for leaf in found)
        leaves.update({v: found if size <= _NO_LARGER * v.bytes else {v} for v in node.outputs})
    return leaves


def _overwritten(node: Node, writes: Sequence[Value], ending: list[Value]) -> list[Value]:
    """Those of the buffers that a kernel is the last to read in which it puts its results."""
    if node.call:
        return [v for i in node.call.carried if (v := buffer_of(node.inputs[i])) in ending]
    if node.op.elementwise or node.op.updates_in_place or node.name.startswith("scatter"):
        return [v for v in ending if writes and v.bytes == writes[0].bytes][:1]
    return []


def _inside(node: Node, gpu: Gpu) -> tuple[int, float]:
    """The bytes that a node holds, and the work that it does, besides its operands and results."""
    if not node.call:
        return 0, 0.0
    bodies, repeats = [timeline(body, gpu) for body in node.bodies], size_of((node.call.repeats,))
    work = repeats * max(sum(body.work) for body in bodies)
    if node.call.kind is Kind.LOOP:
        return max(_of_an_iteration(body, node.call) for body in bodies), work
    held = (body.temporaries([*body.graph.inputs, *body.graph.outputs]) for body in bodies)
    return repeats * max(held), work


def _of_an_iteration(body: Timeline, loop: Call) -> int:
    """The state is updated in place. A slice of a stack is copied if a library call reads it."""
    inputs, whole = body.graph.inputs, len(loop.summed) + len(loop.carried)
    fused = (v for v in inputs[whole:] if v not in body.stored)
    return body.temporaries([*inputs[:whole], *fused, *body.graph.outputs[: len(loop.carried)]])
