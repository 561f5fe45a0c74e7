"""The fused l2-normalize. docs/l2-normalize.md says which kernel serves what."""

from jmp_rewrite._kernels.l2_normalize.function import l2_normalize

__all__ = ["l2_normalize"]
