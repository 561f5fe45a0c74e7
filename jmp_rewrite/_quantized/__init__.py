"""Weights in 8 and 4 bits: the stored array, its codes, and how one is made from a large array."""

from jmp_rewrite._quantized.array import Quantized, checked, dequantize, expanded, is_quantized
from jmp_rewrite._quantized.loading import quantize

__all__ = ["Quantized", "checked", "dequantize", "expanded", "is_quantized", "quantize"]
