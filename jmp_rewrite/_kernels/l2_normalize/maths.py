"""The one statement of the maths, for XLA, Triton and Mosaic GPU.

`total` sums a row, in whatever way its back end does that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

Total = Callable[[Any], Any]


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize >= 4 else np.dtype("float32")


def apply(x: Any, cotangent: Any = None, *, epsilon: float, total: Total) -> Any:
    """The forward pass of `x`, or the backward pass of `x` and a cotangent."""
    operands = widened(x) if cotangent is None else widened(x, cotangent)
    return finish(operands, list(map(total, terms(operands))), epsilon)


def widened(x: Any, *cotangent: Any) -> list[Any]:
    return [operand.astype(arithmetic_dtype(x.dtype)) for operand in (x, *cotangent)]


def terms(operands: Sequence[Any]) -> list[Any]:
    """What is summed along each row."""
    x, *cotangent = operands
    return [_real(x * other) for other in (_conj(x), *cotangent)]


def finish(operands: Sequence[Any], sums: Sequence[Any], epsilon: float) -> Any:
    """The result for any part of a row, given the sums of the whole row's terms."""
    x, squares = operands[0], sums[0]
    floor = squares.dtype.type(epsilon)
    floored = squares < floor  # Not `maximum`, which drops a NaN on some GPUs.
    inverse_norm = lax.rsqrt(jnp.where(floored, floor, squares))
    if len(operands) == 1:
        return x * inverse_norm.astype(x.dtype)
    # Take out the part along x, which cannot change the result unless the floor sets the norm.
    cotangent, along = operands[1], sums[1] * inverse_norm * inverse_norm
    along = jnp.where(floored, jnp.zeros_like(along), along)
    return (cotangent - _conj(x) * along.astype(x.dtype)) * inverse_norm.astype(x.dtype)


# The GPU back ends cannot lower `real` or `conj`, even of a real number.
def _real(x: Any) -> Any:
    return lax.real(x) if jnp.iscomplexobj(x) else x


def _conj(x: Any) -> Any:
    return lax.conj(x) if jnp.iscomplexobj(x) else x
