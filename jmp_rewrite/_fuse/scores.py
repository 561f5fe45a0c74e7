"""Reads each op between attention's first product and its softmax as an edit of the scores.

Nothing is folded here: an edit is the op itself, with its operands understood.
"""

import math
from collections.abc import Container, Sequence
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
    may_hide: bool  # It could lower a score as far as a mask does, in a way that was not read.


Edit = Scale | Shift | Tanh | Hidden | Added | Other


def edits_of(node: Node, scores: Value, layout: Layout, masks: Masks) -> list[Edit]:
    if node.inputs.count(scores) > 1:
        return [_other(node, scores)]
    position = node.inputs.index(scores)
    other = node.inputs[-1 if position == 0 else 0]
    match node.name, position:
        case ("mul", _) | ("div", 0) if 0 < (number := masks.scalar(other) or 0) < math.inf:
            return [Scale(number if node.name == "mul" else 1 / number)]
        case "tanh", _:
            return [Tanh()]
        case ("add" | "add_any", _) | ("sub", 0):
            return _added(other, -1 if node.name == "sub" else 1, scores.shape, layout, masks)
        case "select_n", 1 | 2 if other.dtype == bool:
            return _selected(node, scores, position, layout, masks)
    return [_other(node, scores)]


def may_hide(nodes: Sequence[Node], of_scores: Container[Node | None]) -> bool:
    """Whether these take a logarithm, or bring in a number that may be as low as a mask's."""
    combining = (node for node in nodes if node.op.family is not Family.SCALE)
    given = (
        v for node in combining for v in node.inputs if v.is_inexact and v.node not in of_scores
    )
    is_low = any(v.scalar is None or abs(v.scalar) >= -HIGHEST_FILL / 2 for v in given)
    return is_low or any(node.op.family is Family.LOG for node in nodes)


def _other(node: Node, scores: Value) -> Other:
    return Other(node, may_hide([node], [scores.node]))


def _selected(node: Node, scores: Value, position: int, layout: Layout, masks: Masks) -> list[Edit]:
    which, fill, keeps = node.inputs[0], masks.scalar(node.inputs[3 - position]), position == 2
    if masks.scalar(which) == keeps:
        return []
    if fill is None or not fill <= HIGHEST_FILL or masks.scalar(which) is not None:
        return [_other(node, scores)]
    choice = masks.choice(which, node.outputs[0].shape)
    kept = (choice and choice.with_on(keeps)) or Choice((Test.of(which, keeps),), keeps, not keeps)
    return [Hidden(kept.conditions, layout, fill, additive=False)]


def _added(
    operand: Value, sign: int, shape: Sequence[int], layout: Layout, masks: Masks
) -> list[Edit]:
    if (number := masks.scalar(operand)) is not None:
        return [Shift(sign * number)] if number else []
    choice = masks.choice(operand, shape)
    if (kept := choice and choice.with_on(0)) and sign * kept.off <= HIGHEST_FILL:
        return [Hidden(kept.conditions, layout, sign * kept.off, additive=True)]
    if parts := _with_a_mask_apart(operand, sign, shape, layout, masks):
        return parts
    pairs = (sorted(sign * x for x in values) for values in masks.presumed_values(operand))
    fills = (pair[0] for pair in pairs if pair[0] <= HIGHEST_FILL and pair[-1] == 0)
    return [Added(operand, layout, sign, next(fills, None))]


def _with_a_mask_apart(
    operand: Value, sign: int, shape: Sequence[int], layout: Layout, masks: Masks
) -> list[Edit]:
    """The terms of a sum of a mask, and another mask or a bias. Otherwise none."""
    while node := operand.made_by("convert_element_type", "broadcast_in_dim"):
        axes = node.params.get("broadcast_dimensions", range(len(operand.shape)))
        operand, shape = node.inputs[0], [shape[a] for a in axes]
        layout = tuple(layout[a] for a in axes)
        if node.kept or not operand.is_float32:
            return []
    if not (total := operand.made_by("add")):
        return []
    parts = [edit for v in total.inputs for edit in _added(v, sign, shape, layout, masks)]
    hiding = [edit for edit in parts if isinstance(edit, Hidden)]
    # The mask goes first, so that its constant swallows a bias as it does in the sum.
    return [*hiding, *(edit for edit in parts if not isinstance(edit, Hidden))] if hiding else []
