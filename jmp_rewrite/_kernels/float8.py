"""Stateless float8: a power-of-two scale for each row or column, from its largest magnitude.

A scale spans only the axes that the product sums, so no example or token changes another's result.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

VALUES, COTANGENTS = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
_SMALLEST_PEAK = 2.0**-100  # So that a row of zeros has a scale too.


def scale_of(x: jax.Array, dtype: np.dtype, summed: Sequence[int]) -> jax.Array:
    """What to divide by. It is infinite or NaN if an element is, so that the result is too."""
    peak = jnp.max(jnp.abs(x), tuple(summed), keepdims=True).astype(jnp.float32)
    peak = jnp.maximum(peak, _SMALLEST_PEAK)
    exponent = jnp.frexp(peak / float(jnp.finfo(dtype).max))[1]
    return jnp.where(jnp.isfinite(peak), jnp.ldexp(jnp.float32(1), exponent), peak)


def multiply(
    dot: Callable[..., jax.Array],
    dimensions: lax.DotDimensionNumbers,
    dtypes: Sequence[np.dtype],
    *operands: jax.Array,
) -> jax.Array:
    """The product takes float8 itself: XLA would compile dequantized operands to bfloat16."""
    quantized, factors = [], []
    for x, dtype, summed, batch in zip(operands, dtypes, *dimensions, strict=True):
        scale = scale_of(x, dtype, summed)
        # In the operand's own dtype, or XLA stores a float32 copy.
        quantized.append((x * (1 / scale).astype(x.dtype)).astype(dtype))
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        factors.append(lax.squeeze(scale.transpose(*summed, *batch, *free), range(len(summed))))
    result, (rows, columns) = dot(*quantized), factors
    # The result has the batch axes, then the left operand's free axes, then the right one's.
    columns = lax.expand_dims(columns, range(len(batch), rows.ndim))
    rows = lax.expand_dims(rows, range(rows.ndim, result.ndim))
    return result * (rows * columns).astype(result.dtype)


def rounded(x: jax.Array, dtype: np.dtype, summed: Sequence[int]) -> jax.Array:
    """The float32 values that a product sees of `x`."""
    scale = scale_of(x, dtype, summed)
    return lax.optimization_barrier((x / scale).astype(dtype)).astype(jnp.float32) * scale


def of_cotangent_times(other: np.dtype) -> np.dtype:
    """Two e5m2 operands would run in 16 bits."""
    return COTANGENTS if other == VALUES else VALUES
