"""Which keys a block of rows need not read, and how the rows that keep none are guarded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jmp_rewrite._fuse import dropout, scores
from jmp_rewrite._fuse.attention import Attention
from jmp_rewrite._fuse.layouts import only_multiplies
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.scores import Edit
from jmp_rewrite._ir.graph import Value
from jmp_rewrite._kernels.attention.guard import RowGuard
from jmp_rewrite._kernels.attention.steps import HIGHEST_FILL, Bias, Bound, Refused


class Skip(NamedTuple):
    bounds: tuple[Bound, ...] = ()  # No key outside them has weight in a row that keeps some key.
    guard: RowGuard | None = None  # Unless no row is empty, or such a row is NaN in any case.
    sources: tuple[scores.Source, ...] = ()  # Of the guard's arrays,
    operands: Sequence[Value] = ()  # which are made from these.


def skip_of(attention: Attention, masks: Masks) -> Skip:
    """Raises `Refused` unless the keys outside some bounds are shown to have no weight."""
    for node in attention.after:
        weights = next(v for v in node.inputs if v in attention.layouts)
        keeps_zeros = only_multiplies(node) or (node.is_cast and node.outputs[0].is_inexact)
        if not keeps_zeros and not dropout.is_linear(node, weights, masks.scalar):
            raise Refused(f"{node.name} may give weight to a hidden key")
    formula, sources, operands = scores.joined(_last_edits(attention.edits))
    sure = (mask for mask in formula.masks if mask.holds_up_to == math.inf)
    if not (bounds := tuple(bound for mask in sure for bound in mask.step.bounds)):
        raise Refused("no causal or window mask hides its keys for certain")
    fills = [mask.fill for mask in formula.masks]
    if max(fills) > HIGHEST_FILL:
        raise Refused("a mask's constant is scaled down, so hidden keys may keep some weight")
    rows, keys = map(attention.roles.size, (attention.roles.rows, attention.roles.keys))
    guard = RowGuard.of(formula, rows, keys, averages_sums=False)
    if guard.gives_nan or not guard.may_be_empty:
        return Skip(bounds)
    if min(fills) == -math.inf < max(fills):  # A block alone could be NaN.
        raise Refused("its masks mix -inf with finite constants")
    return Skip(bounds, guard, sources, operands)


def _last_edits(edits: Sequence[Edit]) -> list[Edit]:
    """Those after the score function, which may be anything that is not itself a mask."""
    start = max((i + 1 for i, edit in enumerate(edits) if edit.step.saturates), default=0)
    stop = max((i + 1 for i, edit in enumerate(edits) if not edit.step.is_affine), default=0)
    if any(edit.step.may_hide for edit in edits[start:stop]):
        raise Refused("its scores pass through other ops after a mask or a bias")
    # Blocks add the user's own array, so nothing need be presumed of it.
    return [e._replace(step=Bias()) if isinstance(e.step, Bias) else e for e in edits[stop:]]
