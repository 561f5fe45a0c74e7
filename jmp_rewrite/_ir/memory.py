"""The memory model: which values XLA writes out, and which live only inside a fused kernel.

Elementwise ops merge into their readers' kernels. No kernel spans two *stages*. A library call
ends one, and so does a reduction across rows, as in a batch norm or a group norm.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jmp_rewrite._compat import Kind
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Cost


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


def viewed(value: Value) -> Value:
    """The value whose buffer this one shares."""
    while value.node and value.node.op.cost is Cost.VIEW:
        value = value.node.inputs[0]
    return value


def _ends_a_stage(node: Node) -> bool:
    if (
        node.op.cost is Cost.REDUCTION
        and (axes := node.params.get("axes"))
        and node.name != "pvary"
    ):
        return bool(min(axes) < len(node.inputs[0].shape) - len(axes))
    return reads_from_memory(node)


def stages(nodes: Sequence[Node]) -> Mapping[Value, int]:
    """How many stages must end before each value exists."""
    stage: dict[Value, int] = defaultdict(int)
    for node in nodes:
        ready = max([stage[v] for v in node.inputs], default=0)
        stage.update(dict.fromkeys(node.outputs, ready + _ends_a_stage(node)))
    return stage


def waiting(nodes: Sequence[Node]) -> set[Value]:
    """The values that are read in several stages, as a stream is, and wait in memory between."""
    stage = stages(nodes)
    read_in: dict[Value, set[int]] = defaultdict(set)
    for node in nodes:
        ready = max([stage[v] for v in node.inputs], default=0)
        for v in node.inputs:
            read_in[v.node.inputs[0] if v.node and v.node.widens else v].add(ready)
    return {v for v, found in read_in.items() if len(found) > 1}


def written(nodes: Sequence[Node], outputs: Sequence[Value]) -> set[Value]:
    """The values that running `nodes` puts in memory."""
    values = [*outputs, *waiting(nodes)]
    for node in nodes:
        values += () if fuses(node) else node.outputs
        values += node.inputs if reads_from_memory(node) else ()
    return set(map(viewed, values))
