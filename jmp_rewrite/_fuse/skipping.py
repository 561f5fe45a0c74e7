"""Which keys a block of rows need not read, and what that does to a row that keeps none."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jmp_rewrite._fuse import forms
from jmp_rewrite._fuse.forms import Form, Roles
from jmp_rewrite._fuse.layouts import only_multiplies
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.matching import Match
from jmp_rewrite._fuse.scores import Added, Edit, Hidden, Other
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._kernels.attention.steps import HIGHEST_FILL, NormalForm, Refused, Tanh


class LostRows(enum.Enum):
    """The code gives a row that keeps no key a weight for every key, also for a skipped one."""

    NONE = enum.auto()  # There is no such row, or it is NaN in any case.
    EVEN = enum.auto()  # Its weights are all the same, whatever its scores.
    UNKNOWN = enum.auto()  # When there is one, the attention runs again on all the keys.


class Skip(NamedTuple):
    bounds: tuple[tuple[int, int, int], ...] = ()  # `a * row + b * key + offset >= 0`
    lost_rows: LostRows = LostRows.NONE
    form: Form | None = None  # Says which rows are lost,
    operands: Sequence[Value] = ()  # from these.

    def limits(self, rows: np.ndarray, keys: int) -> tuple[np.ndarray, np.ndarray]:
        """The first key that each row may keep, and the one after its last."""
        start, stop = np.zeros_like(rows), np.full_like(rows, keys)
        for a, b, offset in self.bounds:
            if b > 0:
                start = np.maximum(start, -((a * rows + offset) // b))
            else:
                stop = np.minimum(stop, (a * rows + offset) // -b + 1)
        return start, stop


def skip_of(match: Match, masks: Masks) -> Skip:
    """Raises `Refused` unless the keys outside some bounds are shown to have no weight."""
    for node, weights in match.after:
        if not _is_linear(node, weights, masks):
            raise Refused(f"{node.name} may give weight to a hidden key")
    edits = _last_edits(match.edits)
    form, operands = forms.form_of(match, edits)
    normal, roles = NormalForm.of(form.steps), form.roles
    hiding = [edit for edit in edits if isinstance(edit, Hidden)]
    bounds = [
        found
        for edit, mask in zip(hiding, normal.masks, strict=True)
        for bound in forms.bounds_of(edit, match)
        if mask.holds_up_to == math.inf and (found := _of_rows_and_keys(bound, roles))
    ]
    if not bounds:
        raise Refused("no causal or window mask hides its keys for certain")
    fills = [mask.fill for mask in normal.masks]
    if max(fills) > HIGHEST_FILL:
        raise Refused("a mask's constant is scaled down, so hidden keys may keep some weight")
    skip = Skip(tuple(bounds))
    start, stop = skip.limits(np.arange(roles.size(roles.rows)), roles.size(roles.keys))
    only_bounds = len(bounds) == sum(len(edit.conditions) for edit in hiding)
    if not normal.biases and (normal.hides_with_infinity or (only_bounds and all(start < stop))):
        return skip
    if -math.inf in fills and not normal.hides_with_infinity:  # A block alone could be NaN.
        raise Refused("its masks mix -inf with finite constants")
    lost_rows = LostRows.EVEN if normal.selects_one_constant else LostRows.UNKNOWN
    return Skip(skip.bounds, lost_rows, form, operands)


def _last_edits(edits: Sequence[Edit]) -> list[Edit]:
    """Those after the score function, which may be anything that is not itself a mask."""
    ends = [i + 1 for i, edit in enumerate(edits) if isinstance(edit, Other | Tanh)]
    start = max([0, *(i + 1 for i, edit in enumerate(edits) if isinstance(edit, Tanh))])
    for edit in edits[start : max(ends, default=0)]:
        if isinstance(edit, Hidden | Added) or (isinstance(edit, Other) and edit.may_hide):
            raise Refused("its scores pass through other ops after a mask or a bias")
    last = edits[max(ends, default=0) :]
    return [e._replace(presumed_fill=None) if isinstance(e, Added) else e for e in last]


def _is_linear(node: Node, weights: Value, masks: Masks) -> bool:
    if node.inputs.count(weights) > 1:
        return False
    if node.name == "select_n":
        return all(v is weights or masks.scalar(v) == 0 for v in node.inputs[1:])
    if node.is_cast:
        return node.outputs[0].is_inexact
    divides = node.name == "div" and node.inputs[0] is weights
    return divides or node.name == "mul" or only_multiplies(node)


def _of_rows_and_keys(bound: forms.Bound, roles: Roles) -> tuple[int, int, int] | None:
    slopes = dict(bound.slopes)
    if len(roles.keys) != 1 or roles.keys[0] not in slopes:
        return None
    a, b = slopes.pop(roles.rows[0], 0), slopes.pop(roles.keys[0])
    return None if slopes else (a, b, bound.offset)
