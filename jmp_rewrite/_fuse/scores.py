"""Reads the ops between attention's first product and its softmax as a scale, masks and biases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jmp_rewrite._fuse import masks
from jmp_rewrite._fuse.layouts import Layout
from jmp_rewrite._fuse.masks import Choice, Equals, Index, Masks
from jmp_rewrite._fuse.scales import factor_of
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._kernels.attention.maths import SWALLOWS_SCORES

_HIGHEST_FILL = -1e4  # BERT's. Anything higher is a bias.
_LOWEST_SHIFT = -1e6  # Added to a score, this still leaves enough of its bits.


class Refused(Exception):
    """No kernel takes this attention. The message says why, and what to change."""


class Edit(NamedTuple):
    """One step that hides scores or adds to them."""

    operand: Value
    layout: Layout
    factor: float = 1  # Of an operand that is added.
    selects: bool | None = None  # For a selection, the operand's value that keeps the score.
    fill: float | None = None  # What a mask makes a hidden score, or adds to it. A bias has none.
    terms: tuple[Index | Equals, ...] = ()  # Where a mask keeps the score.


class Scores(NamedTuple):
    scale: float = 1
    cap: float | None = None
    edits: tuple[Edit, ...] = ()

    def after(self, node: Node, scores: Value, layout: Layout, found: Masks) -> "Scores":
        position = node.inputs.index(scores)
        other = node.inputs[-1 if position == 0 else 0]
        factor = factor_of(node)
        if factor > 0 and math.isfinite(factor) and (node.name, position) != ("div", 1):
            return self._times(factor)
        if node.name == "tanh" and not self.edits and self.cap is None:
            return self._replace(cap=1.0)
        if other is not scores and (
            node.name in ("add", "add_any") or (node.name, position) == ("sub", 0)
        ):
            if other.scalar is not None and abs(other.scalar) < -_HIGHEST_FILL and self.cap != 1:
                return self  # A softmax ignores it.
            edit = _added(other, layout, -1 if node.name == "sub" else 1, found)
            return self._replace(edits=(*self.edits, edit))
        if node.name == "select_n" and other.dtype == bool and len(node.inputs) == 3:
            fill = node.inputs[3 - position].scalar
            if fill is not None and fill <= _HIGHEST_FILL:
                edit = _selected(other, layout, position == 2, fill, found)
                return self._replace(edits=(*self.edits, edit))
        raise Refused(f"its scores pass through {node.name}, which no kernel takes")

    def _times(self, factor: float) -> "Scores":
        edits = (
            e._replace(factor=e.factor * factor, fill=e.fill and e.fill * factor)
            for e in self.edits
        )
        return Scores(self.scale * factor, self.cap and self.cap * factor, tuple(edits))


def are_one_mask(edits: Sequence[Edit]) -> bool:
    """Whether a row that sees no column gets what it would from a single mask."""
    fills = {edit.fill for edit in edits}
    if (
        None in fills
        or len(fills) > 1
        or any(e.fill and e.fill > _HIGHEST_FILL / 32 for e in edits)
    ):
        return False
    if all(edit.selects is not None or edit.fill == -math.inf for edit in edits):
        return True
    return len(edits) == 1 and not SWALLOWS_SCORES < (edits[0].fill or 0) < _LOWEST_SHIFT


def _added(operand: Value, layout: Layout, sign: int, found: Masks) -> Edit:
    choice = found.choice(operand)
    for form in choice.forms() if choice else ():
        if form.on == 0 and sign * form.off <= _HIGHEST_FILL:
            return Edit(operand, layout, sign, fill=sign * form.off, terms=form.terms)
    return Edit(operand, layout, sign)


def _selected(operand: Value, layout: Layout, keeps: bool, fill: float, found: Masks) -> Edit:
    opaque = Choice((masks.itself(operand, keeps),), keeps, not keeps)
    forms = [*(found.choice(operand) or opaque).forms(), opaque]
    terms = next(form.terms for form in forms if form.on == keeps)
    return Edit(operand, layout, selects=keeps, fill=fill, terms=terms)
