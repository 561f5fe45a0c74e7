"""The guard for empty rows: those whose masks keep no key.

Code gives such a row NaN, or a weight for every key. Kernels and blocks never read a hidden key,
so they cannot. Where the weights are even whatever the scores, a route writes the average itself.
Otherwise it checks as the program runs, and computes on all the keys if a row is empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from jmp_rewrite._kernels.attention import steps
from jmp_rewrite._kernels.attention.maths import usual_promotion
from jmp_rewrite._kernels.attention.steps import HIGHEST_FILL, LARGEST_SCORE, Formula


class RowGuard(NamedTuple):
    formula: Formula
    rows: int
    keys: int
    # For scores up to this size, the route gives an empty row even weights. Zero if it never does.
    even_up_to: float

    @classmethod
    def of(cls, formula: Formula, rows: int, keys: int, averages_sums: bool) -> "RowGuard":
        """With `averages_sums`, the route also averages rows whose scores a fill was added to."""
        guard, masks = cls(formula, rows, keys, 0), formula.masks
        if formula.biases or not masks:
            return guard
        if all(mask.fill == masks[0].fill and not mask.step.additive for mask in masks):
            return guard._replace(even_up_to=math.inf)
        # A gradient passes through a sum to every key, and through a selection to none.
        are_alike = len(masks) == 1 or (guard.gives_nan and all(m.step.additive for m in masks))
        if averages_sums and formula.cap is None and are_alike:
            return guard._replace(even_up_to=min(mask.swallows for mask in masks))
        return guard

    @property
    def may_be_empty(self) -> bool:
        """Whether any row could be. A bias can lower a whole row as far as a mask does."""
        if self.formula.mask_arrays or self.formula.biases:
            return True
        start, stop = steps.key_limits(self.formula.bounds, range(self.rows), self.keys)
        return bool((start >= stop).any())

    @property
    def gives_nan(self) -> bool:
        """Whether an empty row is NaN as written."""
        masks = self.formula.masks
        return not self.formula.biases and all(mask.fill == -math.inf for mask in masks)

    @property
    def averages(self) -> bool:
        """Whether the route must write an average into the empty rows."""
        return self.even_up_to > 0 and self.may_be_empty

    @property
    def checks(self) -> bool:
        """Whether the route must ask `holds` as the program runs."""
        return self.even_up_to < LARGEST_SCORE and self.may_be_empty

    @usual_promotion()
    def empty_rows(self, arrays: Sequence[Array]) -> Array:
        """Booleans that broadcast to `[*batch, heads, groups, rows, 1]`."""
        formula = self.formula
        masks = (arrays[i] for i in formula.mask_arrays)
        kept = steps.kept_by(masks, formula.bounds, steps.positions(self.rows), self.keys)
        if (bias := formula.summed_bias(arrays)) is not None:
            kept.append(bias > max([HIGHEST_FILL, *(mask.fill for mask in formula.masks)]) / 2)
        return ~steps.all_of(kept).any(-1, keepdims=True)

    @usual_promotion()
    def holds(
        self, arrays: Sequence[Array], largest_score: Callable[[], Array] | None = None
    ) -> Array:
        """Whether no hidden key has weight on these arrays, except in rows that are averaged."""
        formula, holds = self.formula, ~self.empty_rows(arrays).any()
        if self.even_up_to and largest_score:
            holds |= largest_score() < self.even_up_to
        if formula.biases and formula.masks:  # A bias could also lift a hidden key.
            highest = sum(factor * arrays[i].max() for i, factor in formula.biases)
            holds &= highest <= -max(mask.fill for mask in formula.masks) / 4
        return holds
