"""A float32 as its nearest bfloat16, plus a signed remainder that is added to its bits.

It is integer arithmetic, which XLA may not skip as it does a cast to bfloat16 and back.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jmp_rewrite._optimizers import noise
from jmp_rewrite._primitives import without_derivative

DTYPES = {32: jnp.dtype(jnp.int16), 24: jnp.dtype(jnp.int8)}  # By the bits of the whole weight.

_QUIET_NAN = 0x7FC00000


def check_dtype(remainder: jax.Array, name: str) -> None:
    """The dtype tells which bits a remainder holds, so one that was cast cannot be read."""
    if remainder.dtype not in DTYPES.values():
        raise TypeError(
            f"The remainder of {name} is {remainder.dtype}, but with_master_weights stores int16, "
            "or int8 with bits=24. Restore the state with the dtypes that `init` gives it, and "
            "leave it out of any cast."
        )


@jax.jit
def join(half: jax.Array, remainder: jax.Array) -> jax.Array:
    """The float32 weight."""
    bits, offset = _bits(half), remainder.astype(jnp.int32) << _dropped_bits(remainder.dtype)
    # A weight that was zeroed outside the optimizer, as in pruning, may have a negative remainder.
    return _with_tangent_of(half, _float(bits + jnp.maximum(offset, -(bits & 0x7FFFFFFF))))


@jax.jit(static_argnames="dtype")
def split(weight: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The inverse of `join`. An int8 remainder is rounded to nearest."""
    bits = _round_to_nearest(_roundable_bits(weight), _dropped_bits(dtype))
    half = _float(_round_to_nearest(bits, 16)).astype(jnp.bfloat16)
    return _with_tangent_of(weight, half), _remainder(bits, half, dtype)


@jax.jit(static_argnames="step_dtype")
def advance(
    half: jax.Array, remainder: jax.Array, update: jax.Array, seed: jax.Array, step_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """Adds `update` to the weight. Returns what to add to `half`, and the new remainder."""
    bits = _roundable_bits(join(half, remainder) + _no_derivative(update))
    if dropped := _dropped_bits(remainder.dtype):
        # At random, so that even the updates that 24 bits cannot hold add up.
        bits = (bits + noise.uniform_bits(seed, bits.shape, dropped)) & (-1 << dropped)
    old, new = _float(_bits(half)), _float(_round_to_nearest(bits, 16))
    step = jnp.where(new == old, 0, new - old).astype(step_dtype)  # inf - inf is NaN.
    # A step that is far larger than the new weight is rounded, so see where it lands.
    landed = (old + _float(_bits(step))).astype(jnp.bfloat16)
    return step, _remainder(bits, landed, remainder.dtype)


@jax.custom_jvp
def _with_tangent_of(source: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, differentiated as a cast of `source`. Through its bits, the derivative is 0."""
    return x


_with_tangent_of.defjvps(lambda tangent, x, *_: tangent.astype(x.dtype), None)


_no_derivative = without_derivative(
    "The updates of with_master_weights cannot be differentiated: a bfloat16 parameter's "
    "derivative has no remainder, and would lose each small step. Keep the parameters in "
    "float32 for a meta-gradient, or pass the arguments of `update` through "
    "jax.lax.stop_gradient."
)


def _remainder(bits: jax.Array, half: jax.Array, dtype: DTypeLike) -> jax.Array:
    return (jnp.clip(bits - _bits(half), -(2**15), 2**15 - 1) >> _dropped_bits(dtype)).astype(dtype)


def _round_to_nearest(bits: jax.Array, dropped: int) -> jax.Array:
    """Ties go away from zero. To even, as in a cast, a remainder would need 2**16 + 1 values."""
    return (bits + (1 << dropped) // 2) & (-1 << dropped)


def _roundable_bits(weight: jax.Array) -> jax.Array:
    """A GPU's NaN is all ones, so rounding it would carry into the sign and give zero."""
    return jnp.where(jnp.isnan(weight), _QUIET_NAN, _bits(weight.astype(jnp.float32)))


def _bits(x: jax.Array) -> jax.Array:
    """The bits of a bfloat16 or a float32, as a float32."""
    if x.dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32) << 16
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _dropped_bits(dtype: DTypeLike) -> int:
    return 16 - jnp.iinfo(dtype).bits
