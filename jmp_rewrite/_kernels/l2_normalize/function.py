"""`l2_normalize`: its arguments and its derivative."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from jmp_rewrite._kernels.l2_normalize import maths
from jmp_rewrite._kernels.l2_normalize.primitives import backward_p, forward_p, through_xla


def l2_normalize(
    x: ArrayLike,
    axis: int | Sequence[int] | None = None,
    epsilon: float = 1e-12,
    *,
    do_fusion: bool = True,
) -> jax.Array:
    """Computes `x * rsqrt(max(sum(|x|**2, axis), epsilon))`, in one pass over memory each way.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> amp.l2_normalize(jnp.array([[0.0, 2.0], [0.0, 0.0]]), axis=-1).tolist()
        [[0.0, 1.0], [0.0, 0.0]]

    Args:
        x: A floating or complex array. Half inputs get float32 arithmetic.
        axis: The axis or axes to normalize over. `None` is the whole array.
        epsilon: A floor under the sum of squares, so that a zero row gives zeros. It is at least
            the smallest normal number of the arithmetic's dtype.
        do_fusion: Whether to use the fused kernels. The meaning is the same either way, but they
            are a `custom_vjp`, so plain `jax.jvp` needs `False`.

    Returns:
        An array of the shape and dtype of `x`.
    """
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        raise TypeError(
            f"l2_normalize needs a floating or complex array, got {x.dtype}. "
            "Cast it first: x.astype(jnp.float32)."
        )
    axes = _checked_axes(axis, x.ndim)
    # With no floor at all, a zero row would be 0 * inf.
    tiny = float(jnp.finfo(maths.arithmetic_dtype(x.dtype)).tiny)
    epsilon = max(_checked_epsilon(epsilon), tiny)
    if do_fusion:
        return _fused(x, axes, epsilon)
    return through_xla(x, axes=axes, epsilon=epsilon, out_dtype=x.dtype)


def _checked_axes(axis: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    try:
        return tuple(sorted(normalize_axis_tuple(range(rank) if axis is None else axis, rank)))
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"Bad axis {axis!r} for an array of rank {rank}: {error}. Pass None, or distinct "
            f"integers from {-rank} to {rank - 1}."
        ) from None


def _checked_epsilon(epsilon: float) -> float:
    if isinstance(epsilon, jax.core.Tracer):
        raise TypeError("epsilon is compiled into the kernel. Pass a Python number, not a tracer.")
    if not 0 <= epsilon < math.inf:
        raise ValueError(
            f"epsilon is a floor under a sum of squares, so it must be finite and not negative: "
            f"got {epsilon!r}. The default is 1e-12."
        )
    return float(epsilon)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _fused(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    return forward_p.bind(x, axes=axes, epsilon=epsilon, out_dtype=x.dtype)


def _forward(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> tuple[jax.Array, jax.Array]:
    return _fused.fun(x, axes, epsilon), x


def _backward(
    axes: tuple[int, ...], epsilon: float, x: jax.Array, cotangent: jax.Array
) -> tuple[jax.Array]:
    return (backward_p.bind(x, cotangent, axes=axes, epsilon=epsilon, out_dtype=x.dtype),)


_fused.defvjp(_forward, _backward)
