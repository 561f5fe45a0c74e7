"""Attention through other libraries' kernels, with the meaning of the code that it replaces.

`steps` says what the user's code does to its scores, and `maths` computes that in plain ops.
`adapter` turns it into a problem that a kernel in `backends` takes, `calls` runs that kernel,
`trial` decides whether it may, and `primitives` gives it JAX's transformations.
"""

from jmp_rewrite._kernels.attention.maths import VALUES_SCOPE, lost_rows, usual_promotion
from jmp_rewrite._kernels.attention.primitives import THROUGH_XLA, attend
from jmp_rewrite._kernels.attention.trial import refusal

__all__ = ["THROUGH_XLA", "VALUES_SCOPE", "attend", "lost_rows", "refusal", "usual_promotion"]
