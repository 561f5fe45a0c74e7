"""Which outputs of a function are one of its inputs, perhaps with a part replaced."""

from jmp_rewrite._ir.graph import Graph, Node, Value, memoized

UPDATES = (
    "dynamic_update_slice",
    "scatter",
    "scatter-add",
    "scatter-sub",
    "scatter-mul",
    "scatter-min",
    "scatter-max",
)
_KEEPS = ("copy", "name", "stop_gradient", "sharding_constraint", "reshard", "convert_element_type")


@memoized
def updated_inputs(graph: Graph) -> list[int | None]:
    """For each output, the position of that input."""
    sources: dict[Value, int | None] = {v: i for i, v in enumerate(graph.inputs)}
    for node in graph.nodes:
        for n, result in enumerate(node.outputs):
            operands = (node.inputs[i] for i in _updated_operands(node, n))
            alike = (v for v in operands if (v.shape, v.dtype) == (result.shape, result.dtype))
            sources[result] = next((i for v in alike if (i := sources.get(v)) is not None), None)
    return list(map(sources.get, graph.outputs))


def _updated_operands(node: Node, result: int) -> list[int]:
    if node.call:
        pairs = zip(node.bodies, node.call.branches, strict=True)
        found = ((updated_inputs(body)[result], b) for body, b in pairs if b.returns)
        return [branch.operands[i] for i, branch in found if i is not None]
    if node.name == "select_n" and all(v.scalar is None for v in node.inputs):
        return list(range(1, len(node.inputs)))
    return [0] if node.name in UPDATES + _KEEPS else []
