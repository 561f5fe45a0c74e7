"""Stateless float8: one power-of-two scale for each tensor, from its largest magnitude."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

VALUES, COTANGENTS = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
_SMALLEST_PEAK = 2.0**-100  # So that a tensor of zeros has a scale too.


def scale_of(x: Any, dtype: np.dtype) -> Any:
    """What to divide by. It is infinite or NaN if an element is, so that the result is too."""
    peak = jnp.maximum(jnp.max(jnp.abs(x)).astype(jnp.float32), _SMALLEST_PEAK)
    exponent = jnp.frexp(peak / float(jnp.finfo(dtype).max))[1]
    return jnp.where(jnp.isfinite(peak), jnp.ldexp(jnp.float32(1), exponent), peak)


def multiply(dot: Callable[..., Any], dtypes: Sequence[np.dtype], *operands: Any) -> Any:
    """The product takes float8 itself: XLA would compile dequantized operands to bfloat16."""
    scales = list(map(scale_of, operands, dtypes))
    # In the operands' own dtype, or XLA stores a float32 copy.
    result = dot(
        *(
            (x * (1 / s).astype(x.dtype)).astype(d)
            for x, s, d in zip(operands, scales, dtypes, strict=True)
        )
    )
    return result * (scales[0] * scales[1]).astype(result.dtype)


def rounded(x: Any, dtype: np.dtype) -> Any:
    """The float32 values that a product sees of `x`."""
    scale = scale_of(x, dtype)
    return lax.optimization_barrier((x / scale).astype(dtype)).astype(jnp.float32) * scale


def of_cotangent_times(other: np.dtype) -> np.dtype:
    """Two e5m2 operands would run in 16 bits."""
    return COTANGENTS if other == VALUES else VALUES
