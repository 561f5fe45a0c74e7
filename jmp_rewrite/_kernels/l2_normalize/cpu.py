"""Calls the optional C++ kernels on non-empty `[rows, width]` arrays."""

import jax
import numpy as np
from jax.typing import DTypeLike

from jmp_rewrite._kernels.cpu_extension import available, instruction_sets, kernel

__all__ = ["available", "backward", "forward", "instruction_sets"]


def forward(
    x: jax.Array, *, epsilon: float, out_dtype: DTypeLike, instruction_set: str = "fastest"
) -> jax.Array:
    """Normalizes each row of `x`."""
    call = kernel("l2_normalize_forward", jax.ShapeDtypeStruct(x.shape, out_dtype))
    return call(x, epsilon=np.float32(epsilon), instruction_set=instruction_set)


def backward(
    x: jax.Array, g: jax.Array, *, epsilon: float, instruction_set: str = "fastest"
) -> jax.Array:
    """The gradient for `x`, given the gradient `g` for the result of `forward`."""
    call = kernel("l2_normalize_backward", jax.ShapeDtypeStruct(x.shape, x.dtype))
    return call(x, g, epsilon=np.float32(epsilon), instruction_set=instruction_set)
