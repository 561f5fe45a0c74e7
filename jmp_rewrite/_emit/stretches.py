"""Splits a plan into stretches: runs of steps whose derivative is planned as a whole."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jmp_rewrite._compat import Kind
from jmp_rewrite._ir.graph import Node, Value, spanning
from jmp_rewrite._plan.plan import Plan, Step


class Stretch(NamedTuple):
    steps: Sequence[Step]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    planned: bool  # Otherwise it is calls and effects, which JAX differentiates as they stand.


def split(plan: Plan) -> list[Stretch]:
    grouped = itertools.groupby(plan.steps, lambda step: _is_plain(step.node))
    groups = [(planned, list(steps)) for planned, steps in grouped]
    stretches, read_later = [], set(plan.graph.outputs)
    for planned, steps in reversed(groups):
        part = spanning([step.node for step in steps], read_later)
        stretches.append(Stretch(steps, part.inputs, part.outputs, planned and bool(part.outputs)))
        read_later.update(part.inputs)
    return stretches[::-1]


def _is_plain(node: Node) -> bool:
    """Loops and calls with products have stretches of their own, and effects must stay in place."""
    if node.kept or not node.movable or any(v.dtype is None for v in (*node.inputs, *node.outputs)):
        return False
    if node.call and node.call.kind is Kind.CUSTOM_JVP and not node.holds_products:
        return all(map(_is_plain, node.bodies[0].nodes))
    return not node.call
