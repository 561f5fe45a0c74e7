"""An 8-bit float whose range and precision are chosen for each block.

A block's scale holds its lowest exponent and its count of mantissa bits. Values that are alike get
up to 7, and values that are far apart give some of them to the exponent. So a small moment beside a
large one keeps its size, which is what Adam divides by.

Every such grid is a subset of float32's, and the coarser ones of the finer. A scale can therefore
move without rounding the block again, where a scale of `max(abs(x))` would make it random-walk.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite._optimizers import blocks, noise

_FEWEST_MANTISSA_BITS = 2
# As the bits of a float32.
_SIGN, _SMALLEST_NORMAL, _INFINITY = np.int32(-(2**31)), 0x00800000, 0x7F800000


class CodeFormat(NamedTuple):
    """How one kind of moment is held."""

    signed: bool
    is_rounded: bool = True

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.int8 if self.signed else jnp.uint8)

    @property
    def magnitude_bits(self) -> int:
        return 7 if self.signed else 8

    @property
    def infinity(self) -> int:
        """The largest code, which NaN gets too."""
        return 2**self.magnitude_bits - 1

    def octaves(self, mantissa_bits: int) -> int:
        """How far below a block's largest value its smallest may be.

        A second moment keeps all its bits but one. A first moment is mostly small because it is
        changing sign, so it may be a single subnormal step.
        """
        return 2 ** (self.magnitude_bits - mantissa_bits) - 1 + self.signed * (mantissa_bits - 1)


FIRST, SECOND = CodeFormat(signed=True), CodeFormat(signed=False)
UNROUNDED = CodeFormat(signed=True, is_rounded=False)


@jax.jit
def unpack(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 values."""
    form = FIRST if codes.dtype == FIRST.dtype else SECOND
    lowest, dropped = _fields(scales, codes)
    signed = codes.astype(jnp.int32)
    code = jnp.abs(signed) if form.signed else signed
    x = ((code << dropped) + lowest).view(jnp.float32)
    # The lowest octave starts at zero.
    x += jnp.minimum(x - (lowest + _SMALLEST_NORMAL).view(jnp.float32), 0)
    x = jnp.where(code == form.infinity, jnp.inf, x)
    return (x.view(jnp.int32) | (signed & _SIGN)).view(jnp.float32) if form.signed else x


@jax.jit
def unrounded(held: jax.Array, scales: jax.Array) -> jax.Array:
    """The values of an `UNROUNDED` moment, where a scale of 0 marks a block that is held as it is.

    Other blocks hold codes, in whichever dtype a checkpoint was restored to.
    """
    decoded = unpack(held.astype(FIRST.dtype), scales)
    return jnp.where(blocks.spread(scales, held) == 0, held.astype(jnp.float32), decoded)


@jax.jit(static_argnames="form")
def pack(x: jax.Array, form: CodeFormat) -> tuple[jax.Array, jax.Array]:
    """The codes and scales of an initial value."""
    scales = scales_for(x, form, blocks.grid(x.shape))
    if not form.is_rounded:
        return x, jnp.zeros_like(scales)
    return codes_for(x, scales, form, jnp.uint32(0)), scales


@jax.jit(static_argnames="form")
def codes_for(x: jax.Array, scales: jax.Array, form: CodeFormat, seed: jax.Array) -> jax.Array:
    """Rounds at random. To nearest, a moment that decays by 0.1% a step would never move."""
    x, (lowest, dropped) = x.astype(jnp.float32), _fields(scales, x)
    magnitude = jnp.abs(x)
    shifted = jnp.maximum(magnitude, magnitude / 2 + lowest.view(jnp.float32))
    exact = shifted.view(jnp.int32) - lowest
    code = (exact + noise.uniform_bits(seed, x.shape, dropped)) >> dropped
    # What is too small for its block must shrink the update, never blow it up. So a first moment
    # goes to zero, and a second never does.
    if form.signed:
        code = jnp.where(exact >> dropped == 0, 0, code)
    else:
        code = jnp.maximum(code, jnp.int32(magnitude > 0))
    code = jnp.where(jnp.isfinite(x), jnp.minimum(code, form.infinity - 1), form.infinity)
    return (jnp.where(x < 0, -code, code) if form.signed else code).astype(form.dtype)


def _extremes(x: jax.Array, counts: blocks.Shape) -> tuple[jax.Array, ...]:
    """The bits of each block's largest finite magnitude, and of its smallest that is not zero."""
    bits = x.astype(jnp.float32).view(jnp.int32) & ~_SIGN
    return blocks.reduce(
        (jnp.where(bits < _INFINITY, bits, 0), jnp.where(bits < _SMALLEST_NORMAL, _INFINITY, bits)),
        (np.int32(0), np.int32(_INFINITY)),
        lambda a, b: (lax.max(a[0], b[0]), lax.min(a[1], b[1])),
        counts,
    )


@jax.jit(static_argnames=("form", "counts"))
def scales_for(x: jax.Array, form: CodeFormat, counts: blocks.Shape) -> jax.Array:
    """The most precise scales that reach from each block's largest value to its smallest."""
    largest, smallest = _extremes(x, counts)
    span = (largest >> 23) - (smallest >> 23)
    finer = range(_FEWEST_MANTISSA_BITS + 1, form.magnitude_bits)
    mantissa_bits = _FEWEST_MANTISSA_BITS + sum(jnp.int32(span <= form.octaves(n)) for n in finer)
    # Two codes of room: one to round up to, and infinity.
    highest = (largest + (2 << (23 - mantissa_bits))) >> 23
    lowest = highest + 1 - (1 << (form.magnitude_bits - mantissa_bits))
    # Every step is then a normal float32, which no device flushes to zero.
    return (jnp.maximum(lowest, mantissa_bits + 1) << 8 | mantissa_bits).astype(jnp.uint16)


def _fields(scales: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each element, the float32 bits of the lowest exponent, and the bits that a code lacks."""
    scales = scales.astype(jnp.int32)
    lowest = jnp.maximum(scales >> 8, 1) << 23  # So that a state that was reset to zeros is zero.
    return blocks.spread(lowest, like), blocks.spread(23 - (scales & 0xFF), like)
