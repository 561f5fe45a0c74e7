"""Plan to plan: what to recompute and what to tile, so that a gradient fits a memory budget.

`pieces` cuts a plan where little is live, and `profiles` asks `_cost` about each piece's own
gradient. `chain` and `loops` list the `schedules` that no other beats in both memory and time, and
`search` takes the fastest one that fits. Formats are settled before any of this, so a checkpoint
changes no rounding of the forward pass.
"""

from jmp_rewrite._budget.messages import about_gradients, in_units
from jmp_rewrite._budget.search import fit

__all__ = ["about_gradients", "fit", "in_units"]
