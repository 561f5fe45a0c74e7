"""`scale_cotangent`: an identity whose transpose multiplies by the scale, or divides by it.

The transpose of that transpose is the identity again. So at any order of differentiation
cotangents are scaled and tangents are not. A `custom_jvp` or `custom_vjp` cannot say this: it
gets gradient penalties wrong, and it overflows float16 tangents or forbids forward mode.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jmp_rewrite import _primitives


def scale_cotangent(x: jax.Array, scale: jax.Array, *, inverse: bool) -> jax.Array:
    """Returns `x`. Its cotangent is multiplied by the scalar `scale`, or divided if `inverse`."""
    return scale_cotangent_p.bind(x, scale, inverse=inverse, transposed=False)


def _impl(x: jax.Array, scale: jax.Array, *, inverse: bool, transposed: bool) -> jax.Array:
    if not transposed:
        return x
    x = jnp.asarray(x)
    # The scale itself may be out of range for a narrow dtype.
    dtype = jnp.float32 if x.dtype.itemsize < 4 else x.dtype
    factor = jnp.asarray(scale, jnp.finfo(dtype).dtype)
    factor = 1 / factor if inverse else factor
    # Under vmap, `scale` has the leading axes of `x`.
    factor = jax.lax.expand_dims(factor, range(factor.ndim, x.ndim))
    return (x.astype(dtype) * _match_unreduced(factor.astype(dtype), x)).astype(x.dtype)


def _match_unreduced(factor: jax.Array, x: jax.Array) -> jax.Array:
    """A gradient that is not yet summed over devices can only multiply a `reduced` value."""
    aval = jax.typeof(x)
    if axes := aval.sharding.spec.unreduced:
        factor = jax.reshard(factor, jax.typeof(factor).sharding.spec.update(reduced=axes))
    return jax.lax.pcast(factor, tuple(aval.manual_axis_type.unreduced), to="reduced")


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: bool) -> tuple[Any, Any]:
    (x, scale), tangent = primals, tangents[0]
    bind = lambda x: x if type(x) is ad.Zero else scale_cotangent_p.bind(x, scale, **params)
    return bind(x), bind(tangent)


def _transpose(
    cotangent: Any, x: Any, scale: jax.Array, *, inverse: bool, transposed: bool
) -> tuple[Any, None]:
    if type(cotangent) is ad.Zero:
        return cotangent, None
    params = dict(inverse=inverse, transposed=not transposed)
    return scale_cotangent_p.bind(cotangent, scale, **params), None


def _batch(
    axis_data: Any, args: tuple[jax.Array, ...], dims: tuple[int | None, ...], **params: bool
) -> tuple[jax.Array, int | None]:
    (x, scale), (x_dim, scale_dim) = args, dims
    if scale_dim is not None:
        # Broadcasting a shared `x` unscales each member's cotangent before they are summed.
        x = batching.bdim_at_front(x, x_dim, axis_data.size, axis_data.explicit_mesh_axis)
        scale, x_dim = jnp.moveaxis(scale, scale_dim, 0), 0
    elif x_dim is not None and x_dim < scale.ndim:
        x, x_dim = jnp.moveaxis(x, x_dim, scale.ndim), scale.ndim
    return scale_cotangent_p.bind(x, scale, **params), x_dim


scale_cotangent_p = _primitives.define(
    "scale_cotangent",
    abstract_eval=lambda x, scale, **params: x,
    impl=_impl,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
)
# JAX expands the ops on some types, such as unreduced arrays, before it lowers them.
scale_cotangent_p.is_high = lambda x, scale, **params: x.is_high  # type: ignore[method-assign]
scale_cotangent_p.to_lojax = _impl  # type: ignore[method-assign]
