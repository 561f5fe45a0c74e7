"""The one statement of the maths, for XLA, Triton and Mosaic GPU.

`total` sums a row, in whatever way its back end does that.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

Total = Callable[[Any], Any]


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize >= 4 else np.dtype("float32")


def apply(x: Any, cotangent: Any = None, *, epsilon: float, total: Total) -> Any:
    """The forward pass of `x`, or the backward pass of `x` and a cotangent."""
    x = x.astype(arithmetic_dtype(x.dtype))
    squares = total(_real(x * _conj(x)))
    floor = squares.dtype.type(epsilon)
    floored = squares < floor  # Not `maximum`, which drops a NaN on some GPUs.
    inverse_norm = lax.rsqrt(jnp.where(floored, floor, squares))
    if cotangent is None:
        return x * inverse_norm.astype(x.dtype)
    # Take out the part along x, which cannot change the result unless the floor sets the norm.
    cotangent = cotangent.astype(x.dtype)
    along = total(_real(x * cotangent)) * inverse_norm * inverse_norm
    along = jnp.where(floored, jnp.zeros_like(along), along)
    return (cotangent - _conj(x) * along.astype(x.dtype)) * inverse_norm.astype(x.dtype)


# The GPU back ends cannot lower `real` or `conj`, even of a real number.
def _real(x: Any) -> Any:
    return lax.real(x) if jnp.iscomplexobj(x) else x


def _conj(x: Any) -> Any:
    return lax.conj(x) if jnp.iscomplexobj(x) else x
