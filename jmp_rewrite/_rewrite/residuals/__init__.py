"""What the backward pass gets from the forward pass: saved, or recomputed.

Left to JAX, float32 arithmetic saves float32 intermediates, and half precision saves no memory.
So a run of equations becomes a `custom_jvp`, whose rule is JAX's own derivative (graph.py), made
cheaper where that is exact up to rounding (shortcuts.py, cotangents.py), and split at the cheapest
set of values to save (cut.py). The rest is recomputed under `jax.checkpoint` (pinning.py,
replay.py). Products never are.
"""

from jmp_rewrite._rewrite.residuals.rule import with_cheap_residuals

__all__ = ["with_cheap_residuals"]
