"""Attention through other libraries' kernels, with the meaning of the code that it replaces.

`steps` says what the user's code does to its scores, and `maths` computes that in plain ops.
`guard` knows the rows that see no key. `adapter` makes the arguments of a kernel in `backends`,
`calls` runs it, `dispatch` picks it after a `trial`, and `primitives` has JAX's rules for it.
"""

from jmp_rewrite._kernels.attention.backends import BACKENDS
from jmp_rewrite._kernels.attention.dispatch import first_that_takes
from jmp_rewrite._kernels.attention.maths import VALUES_SCOPE, usual_promotion
from jmp_rewrite._kernels.attention.primitives import THROUGH_XLA, attend

__all__ = [
    "BACKENDS",
    "THROUGH_XLA",
    "VALUES_SCOPE",
    "attend",
    "first_that_takes",
    "usual_promotion",
]
