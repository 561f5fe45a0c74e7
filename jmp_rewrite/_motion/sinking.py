"""Moves each expansion to its readers: past slices and lookups, and into calls and loops.

Each reader gets a copy of its own, so no stack, table or model is ever held expanded.
"""

from collections.abc import Mapping, Sequence

from jmp_rewrite._ir import expansions
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, pruned, remarked, transform
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._motion import operands, selections
from jmp_rewrite._motion.operands import INDEX, Operands


@memoized
def sink_expansions(graph: Graph) -> Graph:
    graph = operands.in_bodies(graph, sink_expansions)
    if not (found := expansions.find(graph.nodes)):
        return graph

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        expanded = [i for i, v in enumerate(node.inputs) if v in found]
        if not expanded:
            return builder.copy(node, inputs)
        if not found.isdisjoint(node.outputs):
            return selections.add(builder, node, inputs)
        if node.call and node.call.resized:
            if entering := [i for i in expanded if i not in node.call.carried]:
                return _add_call(builder, node, inputs, entering)
        elif node.holds_products:
            node = remarked(node, Reason.EXPANDED_EARLY if node.call else Reason.EXPANDED)
        own = [_add_copy(builder, v, {}) if i in expanded else v for i, v in enumerate(inputs)]
        return builder.copy(node, own)

    return pruned(transform(graph, visit))


def _add_copy(builder: Builder, expansion: Value, given: Mapping[object, Value]) -> Value:
    """`given` has another value for some of its sources."""
    recipe = expansions.recipe(expansion)
    return builder.inline(recipe, [given.get(v, v) for v in recipe.inputs])[0]


def _add_call(
    builder: Builder, node: Node, inputs: Sequence[Value], entering: Sequence[int]
) -> Sequence[Value]:
    """The call takes the sources of these operands. A scan slices them at its index."""
    call, new = node.call, Operands.of(node, inputs)
    assert call is not None
    stacks = [i for i in entering if i in new.scanned]
    for i in entering:
        del (new.scanned if i in stacks else new.shared)[i]
        new.shared.update({v: v for v in expansions.recipe(inputs[i]).inputs})
    if stacks:
        operands.add_index(builder, node, new)

    def make_body(inner: Builder, position: int, given: dict[object, Value]) -> Sequence[Value]:
        old = given | {i: _add_copy(inner, inputs[i], given) for i in entering}
        old |= {i: operands.add_slice(inner, old[i], given[INDEX], node.site) for i in stacks}
        taken = [old[i] for i in call.branches[position].operands]
        return inner.inline(node.bodies[position], taken)

    finish = lambda body: sink_expansions(pruned(body))
    return operands.add_call(builder, node, inputs, new, make_body, finish)
