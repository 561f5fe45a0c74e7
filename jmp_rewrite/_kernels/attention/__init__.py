"""Attention through other libraries' kernels, with the meaning of the code that it replaces."""

from jmp_rewrite._kernels.attention.backends import refusal
from jmp_rewrite._kernels.attention.maths import VALUES_SCOPE, Spec
from jmp_rewrite._kernels.attention.primitives import THROUGH_XLA, attend

__all__ = ["THROUGH_XLA", "VALUES_SCOPE", "Spec", "attend", "refusal"]
