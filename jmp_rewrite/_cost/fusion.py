"""The memory model: which values XLA writes out, and which live only inside a fused kernel.

Elementwise ops merge into their readers' kernels. No kernel spans two *stages*. A library call
ends one, and so does a reduction across rows, as in a batch norm or a group norm.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jmp_rewrite._compat import Kind
from jmp_rewrite._ir.graph import Graph, Node, Value
from jmp_rewrite._ir.ops import Cost

_MAX_EPILOGUE_TERMS = 2  # A bias and a side input.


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


def stages(nodes: Sequence[Node]) -> Mapping[Value, int]:
    """How many stages must end before each value exists."""
    stage: dict[Value, int] = defaultdict(int)
    for node in nodes:
        ready = max([stage[v] for v in node.inputs], default=0)
        ends_a_stage = reduces_across_rows(node) or reads_from_memory(node)
        stage.update(dict.fromkeys(node.outputs, ready + ends_a_stage))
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
