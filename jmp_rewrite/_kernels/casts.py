"""The casts that the rewrite inserts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad

from jmp_rewrite import _compat, _primitives


def cast(x: Any, dtype: np.dtype, weak_type: bool = False) -> Any:
    return primitives.convert_element_type_p.bind(
        x, new_dtype=dtype, weak_type=weak_type, sharding=None
    )


def add_in_half(*terms: Any, **_: Any) -> list[Any]:
    """A float32 bias is broadcast before its last cast, so that its gradient is a float32 sum."""
    half = min((jax.typeof(x).dtype for x in terms), key=lambda dtype: dtype.itemsize)
    shape = jnp.broadcast_shapes(*map(jnp.shape, terms))

    def full_size(x: Any) -> Any:
        if jax.typeof(x).dtype == half and jnp.shape(x) == shape:
            return x
        return cast(jnp.broadcast_to(_in_range(jnp.float32(x), half), shape), half)

    return [lax.add(*map(full_size, terms))]


def sent_in_half(collective: Primitive, *operands: Any, half: np.dtype, **params: Any) -> list[Any]:
    """Rounds the values that a collective moves, and leaves their tangents float32."""
    send = lambda *xs: _compat.bind(collective, xs, params)
    rounded = jax.custom_jvp(
        lambda *xs: [cast(y, xs[0].dtype) for y in send(*(cast(x, half) for x in xs))]
    )
    jvp = lambda primals, tangents: (rounded(*primals), send(*tangents))
    rounded.defjvp(_compat.with_current_axes(jvp))
    return rounded(*operands)


def _saturate(x: Any, *, dtype: np.dtype) -> Any:
    return cast(_in_range(x, dtype), dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _in_range(x: Any, dtype: np.dtype) -> Any:
    limit = np.float32(jnp.finfo(dtype).max)
    return lax.select(lax.is_finite(x), jnp.clip(x, -limit, limit), x)


_in_range.defjvp(lambda dtype, primals, tangents: (_in_range(*primals, dtype), *tangents))


def _saturate_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    return saturating_cast_p.bind(*primals, dtype=dtype), cast(tangents[0], dtype)


# Casts float32 to half, and keeps finite values finite, such as a mask's `finfo.min`. Its
# derivative is that of a plain cast, and it can be transposed.
saturating_cast_p = _primitives.define(
    "saturating_cast",
    abstract_eval=lambda x, *, dtype: x.update(dtype=dtype, weak_type=False),
    impl=_saturate,
    jvp=_saturate_jvp,
    transpose=lambda ct, x, *, dtype: [None if isinstance(ct, ad.Zero) else cast(ct, x.aval.dtype)],
)
