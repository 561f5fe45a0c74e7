"""Which inputs are weights that may be quantized, and along which axes products sum them."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jmp_rewrite._fuse.precision import wide
from jmp_rewrite._ir import axes, products
from jmp_rewrite._ir.graph import FLOAT32, Builder, Graph, Node, Value, memoized
from jmp_rewrite._ir.ops import Family, OpClass
from jmp_rewrite._plan.analysis import Analysis
from jmp_rewrite._plan.uses import Uses, find_uses
from jmp_rewrite._policy import Policy
from jmp_rewrite._rewrite import survey

_Labels = tuple[frozenset[int], ...]  # For each axis of a value, the input's axes that it holds.


class Reading(NamedTuple):
    """By one product or lookup."""

    summed: frozenset[int]
    kept: frozenset[int]
    is_at_an_end: bool  # A table or an output layer, whose errors no other layer dilutes.


class Refusal(NamedTuple):
    reason: str


_Found = Reading | Refusal


def readings(graph: Graph, policy: Policy) -> list[list[_Found]]:
    """For each input. One that has a `Refusal` among them must be left alone."""
    policy = dataclasses.replace(policy, dtype="bfloat16")  # A layout must suit every dtype.
    analysis, uses = survey(_in_float32(graph), policy)

    def of_input(v: Value) -> list[_Found]:
        labels = tuple(frozenset([axis]) for axis in range(len(v.shape)))
        found: list[_Found] = []
        if _follow(analysis, uses, v, labels, found):
            found.append(Refusal("the function returns it"))
        if not uses.of(v).is_storable:
            why = "its rows are raw features or state" if found else "no product reads it"
            found.append(Refusal(why))
        return found

    return [of_input(v) if v.is_float32 else [] for v in analysis.graph.inputs]


@memoized
def _in_float32(graph: Graph) -> Graph:
    """Code that casts by hand, as if it did not: the plan then says what is sensitive in it too."""
    builder, inputs = Builder(), [Value(wide(v)) for v in graph.inputs]

    def visit(node: Node, given: Sequence[Value]) -> Sequence[Value]:
        operands = [builder.cast(v, FLOAT32, node.site, None) if v.is_half else v for v in given]
        bodies = list(map(_in_float32, node.bodies))
        return builder.copy(node, operands, list(map(wide, node.outputs)), bodies=bodies)

    outputs = builder.inline(graph, inputs, visit)
    return Graph(inputs, builder.nodes, outputs)


def _follow(
    analysis: Analysis, uses: Uses, start: Value, labels: _Labels, found: list[_Found]
) -> dict[int, _Labels]:
    """Adds to `found` the readers of a value, and gives the graph's outputs that are made of it."""
    graph, made, pending = analysis.graph, {start: labels}, [start]
    while pending:
        value = pending.pop()
        for node in filter(None, graph.readers[value]):
            step = _through_call if node.call else _through_op
            for i in (i for i, v in enumerate(node.inputs) if v is value):
                results = step(analysis, uses, node, i, made[value], found)
                new = {v: labels for v, labels in results if v not in made}
                made.update(new)
                pending += new
    return {n: made[v] for n, v in enumerate(graph.outputs) if v in made}


def _through_call(
    analysis: Analysis, uses: Uses, node: Node, i: int, labels: _Labels, found: list[_Found]
) -> Iterator[tuple[Value, _Labels]]:
    assert node.call is not None
    bodies = zip(node.call.branches, analysis.bodies[node], uses.body_outputs[node], strict=True)
    for branch, body, outputs in bodies:
        for v in (v for v, n in zip(body.graph.inputs, branch.operands, strict=True) if n == i):
            inner = labels[len(labels) - len(v.shape) :]  # A scan takes the first axis.
            for n, left in _follow(body, find_uses(body, outputs), v, inner, found).items():
                stacked = (frozenset[int](),) * (len(node.outputs[n].shape) - len(left))
                yield node.outputs[n], stacked + left


def _through_op(
    analysis: Analysis, uses: Uses, node: Node, i: int, labels: _Labels, found: list[_Found]
) -> Iterator[tuple[Value, _Labels]]:
    op_class, reason = analysis.classes[node]
    if node.is_product:
        if op_class is not OpClass.ALLOW or node in uses.kept:
            why = uses.kept.get(node, reason).value
            found.append(Refusal(f"a float32 product reads it: {why}"))
        elif not node.computes_cotangents:
            is_last = not uses.of(node.outputs[0]).before_a_layer
            found.append(_reading(labels, products.summed_axes(node, i), is_last))
    elif node.op.updates_in_place:
        found.append(Refusal("the function updates it, as a cache"))
    elif node.op.family is not Family.MOVE or node.kept:
        found.append(Refusal(f"{node.name} reads it, and is no product"))
    elif node.name == "gather" and _looks_up_rows(node):
        rows = [a for a, size in enumerate(node.params["slice_sizes"]) if size > 1]
        found.append(_reading(labels, rows, True))
    else:
        yield from ((v, _moved(node, i, labels, v)) for v in node.outputs)


def _looks_up_rows(gather: Node) -> bool:
    return sum(size > 1 for size in gather.params["slice_sizes"]) == 1


def _reading(labels: _Labels, summed: Sequence[int], is_at_an_end: bool) -> Reading:
    held = lambda places: frozenset(axis for place in places for axis in labels[place])
    return Reading(held(summed), held(set(range(len(labels))) - set(summed)), is_at_an_end)


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the size of all before it, and that times its own."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


def _moved(node: Node, i: int, labels: _Labels, result: Value) -> _Labels:
    old, new, nothing = node.inputs[i].shape, result.shape, frozenset[int]()
    places: Sequence[int | None] | None = axes.moved_axes(node)
    if node.name == "reshape" and places is None:
        olds = list(zip(labels, _spans(old), strict=True))
        overlapping = lambda c, d: (x for x, (a, b) in olds if max(a, c) < min(b, d))
        return tuple(nothing.union(*overlapping(*span)) for span in _spans(new))
    if node.name == "gather":
        dims = node.params["dimension_numbers"]
        dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
        offsets = iter(dims.offset_dims)
        places = [None if a in dropped else next(offsets) for a in range(len(old))]
    elif node.name == "stack":
        places = [a + (a >= node.params["axis"]) for a in range(len(old))]
    elif node.name == "unstack":
        axis = node.params["axis"]
        places = [None if a == axis else a - (a > axis) for a in range(len(old))]
    placed = dict(zip(places or range(len(old)), labels, strict=True))
    return tuple(placed.get(a, nothing) for a in range(len(new)))
