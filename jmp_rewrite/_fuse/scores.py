"""Reads each op between attention's first product and its softmax as an edit of the scores.

Nothing is folded here: an edit is the op itself, with its operands understood.
"""

import math
from typing import NamedTuple

from jmp_rewrite._fuse.conditions import Choice, Condition, Test
from jmp_rewrite._fuse.layouts import Layout
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._kernels.attention.steps import HIGHEST_FILL, Scale, Shift, Tanh


class Hidden(NamedTuple):
    """Scores for which a condition fails are replaced by `fill`, or have it added."""

    conditions: tuple[Condition, ...]
    layout: Layout
    fill: float
    additive: bool


class Added(NamedTuple):
    operand: Value
    layout: Layout
    sign: int
    presumed_fill: float | None  # If it looks like a mask that is made from zeros and ones.


class Other(NamedTuple):
    node: Node

    @property
    def may_hide(self) -> bool:
        """Whether it could lower a score as far as a mask does, in a way that was not read."""
        node = self.node
        if node.name in ("mul", "div", "dot_general") or len(set(node.inputs)) == 1:
            return node.op.family is Family.LOG
        floats = (v.scalar for v in node.inputs if v.is_inexact)
        unknown = [number for number in floats if number is None or number <= HIGHEST_FILL / 2]
        return len(unknown) > 1


Edit = Scale | Shift | Tanh | Hidden | Added | Other


def edits_of(node: Node, scores: Value, layout: Layout, masks: Masks) -> list[Edit]:
    if node.inputs.count(scores) > 1:
        return [Other(node)]
    position = node.inputs.index(scores)
    other = node.inputs[-1 if position == 0 else 0]
    match node.name, position:
        case ("mul", _) | ("div", 0) if 0 < (number := masks.scalar(other) or 0) < math.inf:
            return [Scale(number if node.name == "mul" else 1 / number)]
        case "tanh", _:
            return [Tanh()]
        case ("add" | "add_any", _) | ("sub", 0):
            return _added(other, -1 if node.name == "sub" else 1, scores, layout, masks)
        case "select_n", 1 | 2 if other.dtype == bool:
            return _selected(node, position, layout, masks)
    return [Other(node)]


def _selected(node: Node, position: int, layout: Layout, masks: Masks) -> list[Edit]:
    which, fill, keeps = node.inputs[0], masks.scalar(node.inputs[3 - position]), position == 2
    if masks.scalar(which) == keeps:
        return []
    if fill is None or not fill <= HIGHEST_FILL or masks.scalar(which) is not None:
        return [Other(node)]
    choice = masks.choice(which, node.outputs[0].shape)
    kept = (choice and choice.with_on(keeps)) or Choice((Test.of(which, keeps),), keeps, not keeps)
    return [Hidden(kept.conditions, layout, fill, additive=False)]


def _added(operand: Value, sign: int, scores: Value, layout: Layout, masks: Masks) -> list[Edit]:
    if (number := masks.scalar(operand)) is not None:
        return [Shift(sign * number)] if number else []
    choice = masks.choice(operand, scores.shape)
    if (kept := choice and choice.with_on(0)) and sign * kept.off <= HIGHEST_FILL:
        return [Hidden(kept.conditions, layout, sign * kept.off, additive=True)]
    if total := operand.made_by("add"):  # A mask, and another mask or a bias.
        parts = [edit for v in total.inputs for edit in _added(v, sign, scores, layout, masks)]
        if any(isinstance(edit, Hidden) for edit in parts):
            return sorted(parts, key=lambda edit: isinstance(edit, Hidden))
    pairs = (sorted(sign * x for x in values) for values in masks.presumed_values(operand))
    fills = (pair[0] for pair in pairs if pair[0] <= HIGHEST_FILL and pair[-1] == 0)
    return [Added(operand, layout, sign, next(fills, None))]
