"""Plan to plan: what to recompute and what to tile, so that a gradient fits a memory budget.

`pieces` cuts a plan where little is live, and `profiles` measures each piece's own gradient on a
`timeline` of its buffers. `chain` and `loops` list the `choices` that no other beats in both memory
and work, and `search` takes the cheapest one that fits, when `rule` asks. Formats are settled
before any of this, so a checkpoint changes no rounding of the forward pass.
"""

from jmp_rewrite._budget.messages import about_gradients, in_units
from jmp_rewrite._budget.rule import Budget

__all__ = ["Budget", "about_gradients", "in_units"]
