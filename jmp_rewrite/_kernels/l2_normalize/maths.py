"""The one statement of the maths, for XLA, Triton and Mosaic GPU.

`total` sums a row, in whatever way its back end does that.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize >= 4 else np.dtype("float32")


def apply(*operands: Array, epsilon: float, total: Callable[[Array], Array]) -> Array:
    """The forward pass of `x`, or the backward pass of `x` and a cotangent."""
    wide = widened(*operands)
    return finish(wide, list(map(total, terms(wide))), epsilon)


def widened(*operands: Array) -> list[Array]:
    return [x.astype(arithmetic_dtype(operands[0].dtype)) for x in operands]


def terms(operands: Sequence[Array]) -> list[Array]:
    """What is summed along each row."""
    x, *cotangent = operands
    return [_real(x * other) for other in (_conj(x), *cotangent)]


def finish(operands: Sequence[Array], sums: Sequence[Array], epsilon: float) -> Array:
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
def _real(x: Array) -> Array:
    return lax.real(x) if jnp.iscomplexobj(x) else x


def _conj(x: Array) -> Array:
    return lax.conj(x) if jnp.iscomplexobj(x) else x
