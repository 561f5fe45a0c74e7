"""`cast_inputs` and `quantize_inputs`: they shrink the inputs that the plan would round anyway."""

from jmp_rewrite._inputs.cast import cast_inputs
from jmp_rewrite._inputs.quantize import quantize_inputs

__all__ = ["cast_inputs", "quantize_inputs"]
