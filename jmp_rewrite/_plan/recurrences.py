"""Loop state that returns to itself through products and sums alone.

Nothing then damps the operands' rounding: an error of 2**-9 in the matrix compounds at each step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jmp_rewrite._ir.graph import Graph, Node, Value, memoized
from jmp_rewrite._ir.ops import Family

_LINEAR_IN_ALL = (Family.MOVE, Family.ADD, Family.SUM)


class _Flow(NamedTuple):
    """How a value depends on the loop's state."""

    depends: bool = False
    linear_in: frozenset[int] = frozenset()  # The carries that reach it by a linear path,
    multiplied: frozenset[int] = frozenset()  # and those for which the path has a product.


_INDEPENDENT, _NONLINEAR = _Flow(), _Flow(depends=True)


def linear_state(loop: Node) -> set[int]:
    """The loop's results that are a linear recurrence with a product in it."""
    assert loop.call is not None and loop.site is not None
    # A backward pass is linear by construction, and only as sensitive as its forward pass.
    if not loop.call.carried or not loop.holds_products or loop.site.backward:
        return set()
    carries = {i: n for n, i in enumerate(loop.call.carried) if loop.inputs[i].is_inexact}
    flows = [
        _Flow(True, frozenset([carries[i]])) if i in carries else _INDEPENDENT
        for i in range(len(loop.inputs))
    ]
    results = _through_call(loop, flows)
    return {
        n
        for n in carries.values()
        if any(n in _linear_sources(results, source) for source in results[n].multiplied)
    }


def _linear_sources(results: Sequence[_Flow], carry: int) -> set[int]:
    """The carries that reach this one linearly, in any number of steps."""
    found, pending = {carry}, [carry]
    while pending:
        new = results[pending.pop()].linear_in - found
        found |= new
        pending += new
    return found


def _through_call(node: Node, operands: Sequence[_Flow]) -> list[_Flow]:
    assert node.call is not None
    results = [
        _through(body, tuple(operands[i] for i in branch.operands))
        for body, branch in zip(node.bodies, node.call.branches, strict=True)
        if branch.returns
    ]
    return list(map(_sum, zip(*results, strict=True)))


@memoized
def _through(graph: Graph, inputs: tuple[_Flow, ...]) -> list[_Flow]:
    flows: dict[Value, _Flow] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [flows.get(v, _INDEPENDENT) for v in node.inputs]
        if not any(flow.depends for flow in operands):
            continue
        if node.call:
            flows.update(zip(node.outputs, _through_call(node, operands), strict=True))
        else:
            flows.update(dict.fromkeys(node.outputs, _through_op(node, operands)))
    return [flows.get(v, _INDEPENDENT) for v in graph.outputs]


def _through_op(node: Node, operands: Sequence[_Flow]) -> _Flow:
    varying = [i for i, flow in enumerate(operands) if flow.depends]
    if not all(node.inputs[i].is_inexact for i in varying):
        return _NONLINEAR
    if node.op.family in _LINEAR_IN_ALL:
        return _sum(operands)
    if len(varying) > 1 or (node.name, varying) == ("div", [1]):
        return _NONLINEAR
    flow = operands[varying[0]]
    if node.is_product:
        return flow._replace(multiplied=flow.linear_in)
    return flow if node.op.family is Family.SCALE else _NONLINEAR


def _sum(flows: Sequence[_Flow]) -> _Flow:
    depends, linear_in, multiplied = zip(*flows, strict=True)
    return _Flow(any(depends), frozenset().union(*linear_in), frozenset().union(*multiplied))
