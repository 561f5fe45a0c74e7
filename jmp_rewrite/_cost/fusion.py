"""Which values XLA writes to memory, and which live only inside a fused kernel.

Elementwise ops merge into their readers' kernels. No kernel spans two *stages*. A library call
ends one, and so does a reduction across rows, as in a batch norm or a group norm.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jmp_rewrite._compat import Aval, Kind
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value
from jmp_rewrite._ir.ops import Cost, Family

_MAX_EPILOGUE_TERMS = 2  # A bias and a side input.
# Each result is its operand's buffer. XLA picks layouts so that a transposition moves nothing.
_ALIASES = frozenset(["optimization_barrier", "transpose", "row_major", "name", "product_form"])
_PLACEMENTS = frozenset(["pvary", "sharding_constraint", "device_put"])
_COSTLY = (Family.EXP, Family.LOG, Family.SQUASH, Family.PERIODIC)  # XLA computes these once.
# A value is made again from sources of up to this many times its size, as with a norm's statistics.
_MOST_SOURCE_BYTES = 1.05
# XLA splits a sum across more rows than this among cores, and more results than this fill them.
_MOST_IN_A_SMALL_SUM = 4096


class MergingBuilder(Builder):
    """The rewrite casts a value again for each reader, and back. In memory they are one tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._casts: dict[tuple[str, Value, Aval], Sequence[Value]] = {}

    def merge(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """Copies a node, unless it is a cast that repeats another or undoes a widening."""
        if not node.is_cast:
            return self.copy(node, operands)
        (operand,), aval = operands, node.outputs[0].aval
        if operand.node and operand.node.widens and operand.node.inputs[0].aval == aval:
            return operand.node.inputs
        if (key := (node.name, operand, aval)) not in self._casts:
            self._casts[key] = self.copy(node, operands)
        return self._casts[key]


def cost_of(node: Node) -> Cost:
    if node.call is None:
        return Cost.LIBRARY if node.bodies else node.op.cost
    if node.call.kind in (Kind.FUNCTION, Kind.CUSTOM_JVP, Kind.CUSTOM_VJP):  # XLA inlines these.
        return max([Cost.CHEAP, *map(cost_of, node.bodies[0].nodes)])
    return Cost.LIBRARY


def fuses(node: Node) -> bool:
    return cost_of(node) <= Cost.FUSED


def reads_from_memory(node: Node) -> bool:
    return cost_of(node) is Cost.LIBRARY


def buffer_of(value: Value) -> Value:
    """The value whose buffer this one shares."""
    while (node := value.node) and is_a_view(node):
        value = node.inputs[node.outputs.index(value)]
    return value


def is_a_view(node: Node) -> bool:
    return node.op.cost is Cost.VIEW or node.name in _ALIASES or node.name in _PLACEMENTS


def reduces_across_rows(node: Node) -> bool:
    """Whether a reduction keeps an axis after a reduced one, as a bias's gradient does."""
    axes = node.params.get("axes") if node.op.cost is Cost.REDUCTION else None
    return bool(axes and node.name != "pvary" and min(axes) < len(node.inputs[0].shape) - len(axes))


def epilogue(graph: Graph, product: Node) -> list[Node]:
    """The sums, and then a relu, that cuDNN does before it writes a convolution's result.

    That saves a pass over the result, but only if all of them are in its dtype.
    """
    if product.name != "conv_general_dilated":
        return []
    found = [product]
    for name, most in (("add", _MAX_EPILOGUE_TERMS), ("relu", 1)):
        for _ in range(most):
            reader = graph.only_reader(found[-1].outputs[0])
            if reader and reader.name == name and not reader.kept:
                found.append(reader)
    return found[1:]


def added_by(graph: Graph, value: Value) -> Node | None:
    """The sum that alone reads a matmul's result. cuBLAS adds to the other term where it is."""
    reader = graph.only_reader(value) if value.made_by("dot_general", "half_product") else None
    while reader and reader.name != "optimization_barrier" and (reader.widens or is_a_view(reader)):
        reader = graph.only_reader(reader.outputs[0])
    return reader if reader and reader.name in ("add", "add_any") else None


def _stages(nodes: Sequence[Node]) -> Mapping[Node, int]:
    """How many stages must end before each node can run."""
    stage: dict[Node, int] = {}
    made_in: dict[Value, int] = {}
    for node in nodes:
        stage[node] = max([made_in.get(v, 0) for v in node.inputs], default=0)
        ends_a_stage = reduces_across_rows(node) or reads_from_memory(node)
        made_in.update(dict.fromkeys(node.outputs, stage[node] + ends_a_stage))
    return stage


def waiting(nodes: Sequence[Node]) -> set[Value]:
    """The values that are read in several stages, as a stream is, and wait in memory between."""
    read_in: dict[Value, set[int]] = defaultdict(set)
    for node, stage in _stages(nodes).items():
        for v in node.inputs:
            read_in[v.node.inputs[0] if v.node and v.node.widens else v].add(stage)
    return {v for v, found in read_in.items() if len(found) > 1}


def stored(graph: Graph) -> set[Value]:
    """The values that running a graph puts in memory.

    They are its outputs, what library calls read, what kernels that do not fuse write, the terms of
    small sums, and what several stages read, unless each can make it again from no more bytes.
    """
    stage, leaves = _stages(graph.nodes), _leaves(graph)
    found = set(map(buffer_of, graph.outputs))
    read_in: dict[Value, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if node.name == "optimization_barrier" or reads_from_memory(node):
            found.update(map(buffer_of, node.inputs))
        if _leaves_cores_idle(node) and _takes_work(node.inputs[0], leaves):
            found.add(buffer_of(node.inputs[0]))
        if is_a_view(node):
            for result, operand in zip(node.outputs, node.inputs, strict=False):
                read_in[operand] |= read_in[result]
            continue
        needed_in = set()
        for v in node.outputs:
            waits = len(read_in[v]) > 1 and leaves[v] == {v}
            if waits or (not fuses(node) and graph.readers[v]):
                found.add(v)
            needed_in |= {stage[node]} if v in found else read_in[v]
        for v in node.inputs:
            read_in[v] |= needed_in
    return found


def _leaves_cores_idle(node: Node) -> bool:
    """As a group norm's sums do. XLA computes what they add up in a kernel that fills the GPU."""
    if not reduces_across_rows(node):
        return False
    terms, results = node.inputs[0].size, node.outputs[0].size
    return results <= _MOST_IN_A_SMALL_SUM and terms <= _MOST_IN_A_SMALL_SUM * results


def _takes_work(value: Value, leaves: Mapping[Value, set[Value]]) -> bool:
    """Whether it is more than a cheap function of one tensor."""
    tensors = [leaf for leaf in leaves.get(value, ()) if leaf.size == value.size]
    return len(tensors) > 1 or bool(value.node and value in tensors)


def _leaves(graph: Graph) -> dict[Value, set[Value]]:
    """For each value, the fewest bytes from which one kernel could make it again."""
    leaves = {v: {v} for v in graph.inputs}
    for node in graph.nodes:
        found = {leaf for v in node.inputs for leaf in leaves.get(v, ())}
        is_costly = not fuses(node) or node.op.family in _COSTLY
        size = math.inf if is_costly else sum(leaf.bytes for leaf in found)
        leaves.update(
            {v: found if size <= _MOST_SOURCE_BYTES * v.bytes else {v} for v in node.outputs}
        )
    return leaves
