"""From floats to codes and scales, and back. `Quantized` states the layout."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jmp_rewrite import _compat, _primitives

CODE_DTYPES = {8: np.dtype("int8"), 4: np.dtype("uint8")}
SCALE_DTYPE = np.dtype(jnp.bfloat16)
DECODE_NAME = "jmp_rewrite_decode"  # Of the function that `dequantize_p` is lowered to a call of.
_GROUP = 32  # Elements that share a scale in 4 bits, at least.
_MIXED_GROUP = 64  # In 8 bits, along an axis that also holds output channels.
# For each group, the scales to try, as multiples of the one that maps its peak to the lowest level.
_CANDIDATES = (1.0, 0.9, 1.1, -1.15)


class Layout(NamedTuple):
    bits: int
    axis: int  # Negative.
    codes: tuple[int, ...]
    scales: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], bits: int, summed: Sequence[int], mixed: bool) -> "Layout":
        """Products sum along the axes `summed`. If `mixed`, those hold output channels too.

        It depends on nothing else, so a checkpoint opens on any mesh.
        """
        axis = max(summed, key=lambda a: (min(shape[a], _GROUP), a))
        codes, scales = list(shape), list(shape)
        if bits == 8 and not mixed:
            scales = [1 if a in summed else size for a, size in enumerate(shape)]
        else:
            scales[axis], size = _groups(shape[axis], _GROUP if bits == 4 else _MIXED_GROUP)
            codes[axis] = scales[axis] * size * bits // 8
        return cls(bits, axis - len(shape), tuple(codes), tuple(scales))

    @property
    def shared_axes(self) -> list[int]:
        """Those, but for the groups' own, along which one scale serves all."""
        axes = range(len(self.codes))
        return [a for a in axes if self.scales[a] < self.codes[a] and a != axes[self.axis]]


def _groups(length: int, least: int) -> tuple[int, int]:
    """How many groups, and their size, which is even. Only an awkward length is padded."""
    size = next((n for n in range(least, 2 * least + 1, 2) if length % n == 0), None)
    count = length // size if size else max(1, length // (least + least // 2))
    return count, 2 * math.ceil(length / count / 2)


def level(code: Any) -> Any:
    """For a code from -8 to 7. Levels are denser near zero, as normal weights are.

    A polynomial fuses into any kernel, where a table would be a gather.
    """
    return code * (100 + code * code)


_LEVELS = level(np.arange(-8, 8, dtype=np.float32))


def encode(layout: Layout, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales of an array, or of a block of it that holds whole groups."""
    axis, groups = layout.axis % x.ndim, layout.scales[layout.axis]
    size = layout.codes[axis] * 8 // layout.bits // groups
    padding = [(0, groups * size - x.shape[axis]) if a == axis else (0, 0) for a in range(x.ndim)]
    x = jnp.pad(x.astype(jnp.float32), padding)
    x = x.reshape(*x.shape[:axis], groups, size, *x.shape[axis + 1 :])
    within = (axis + 1, *(a + (a > axis) for a in layout.shared_axes))
    codes, scales = _bytes(x, within) if layout.bits == 8 else _nibbles(x, axis + 1)
    return lax.collapse(codes, axis, axis + 2), scales.squeeze(axis + 1)


def _bytes(x: jax.Array, within: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    # A little more than the peak needs, so that rounding the scale does not clip it.
    scales = (jnp.abs(x).max(within, keepdims=True) * ((1 + 2**-8) / 127)).astype(SCALE_DTYPE)
    codes = jnp.round(x / _nonzero(scales.astype(jnp.float32)))
    return jnp.clip(codes, -127, 127).astype(jnp.int8), scales


def _nibbles(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Tries a few scales, fits each to its codes by least squares, and keeps the best."""
    total = functools.partial(jnp.sum, axis=axis, keepdims=True)
    low, high = x.min(axis, keepdims=True), x.max(axis, keepdims=True)
    peak = jnp.where(high > -low, high, low)
    unit = x / _nonzero(peak)  # Its squares are in range.

    def nearest(multiple: Any) -> jax.Array:
        steps = (unit * (_LEVELS[0] / multiple) > m for m in (_LEVELS[1:] + _LEVELS[:-1]) / 2)
        return sum((step.astype(jnp.float32) for step in steps), jnp.float32(-8))

    def fit(multiple: Any) -> tuple[jax.Array, jax.Array]:
        """The factor that fits best, and how much of the sum of squares it explains."""
        levels = level(nearest(multiple))
        overlap = total(unit * levels)
        factor = overlap / _nonzero(total(levels * levels))
        return factor, factor * overlap

    factors, explained = map(jnp.stack, zip(*map(fit, _CANDIDATES), strict=True))
    best = explained.argmax(0)
    scales = peak * jnp.take_along_axis(factors, best[None], 0)[0]
    codes = (nearest(jnp.asarray(_CANDIDATES, jnp.float32)[best]) + 8).astype(jnp.uint8)
    even, odd = (lax.slice_in_dim(codes, start, None, 2, axis) for start in (0, 1))
    return even | odd << 4, scales.astype(SCALE_DTYPE)


def _nonzero(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 1, x)


def decode(codes: jax.Array, scales: jax.Array, *, axis: int, length: int) -> jax.Array:
    """Exact: a level times a scale fits float32. No axis is split, so shards stay apart."""
    axis %= codes.ndim
    if codes.dtype == CODE_DTYPES[4]:
        # Widened before the shift, or a GPU writes out the unpacked bytes for several rows to read.
        pairs = jnp.repeat(codes, 2, axis).astype(jnp.int32)
        shifts = 4 * (lax.broadcasted_iota(jnp.int32, pairs.shape, axis) & 1)
        levels = level(((pairs >> shifts) & 15).astype(jnp.float32) - 8)
    else:
        levels = codes.astype(jnp.float32)
    if (groups := scales.shape[axis]) > 1:
        scales = jnp.repeat(scales, levels.shape[axis] // groups, axis)
    return lax.slice_in_dim(levels * scales.astype(jnp.float32), 0, length, axis=axis)


def _abstract_eval(codes: ShapedArray, scales: ShapedArray, *, axis: int, length: int) -> Any:
    shape, spec = list(codes.shape), list(codes.sharding.spec)
    if length % codes.shape[axis]:  # It was padded, and may not divide into the same shards.
        spec[axis] = None
    shape[axis] = length
    sharding = codes.sharding.update(spec=jax.P(*spec))
    return codes.update(shape=tuple(shape), dtype=np.dtype("float32"), sharding=sharding)


def _batch(mapped: Any, operands: Any, dims: Any, **params: int) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return dequantize_p.bind(*operands, **params), None
    operands = (_compat.batch_first(mapped, *pair) for pair in zip(operands, dims, strict=True))
    return dequantize_p.bind(*operands, **params), 0


def _jvp(primals: Any, tangents: Any, **params: int) -> Any:
    raise TypeError("A Quantized has no gradient. Differentiate only the other arguments.")


def _lower(ctx: Any, *operands: Any, **params: int) -> Any:
    def jmp_rewrite_decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
        return decode(codes, scales, **params)

    return _compat.lower_unsharded(jax.jit(jmp_rewrite_decode), ctx, operands, False)


# One op for `decode`, so that slices can move above it and a kernel can read the codes instead.
dequantize_p = _primitives.define(
    "dequantize", abstract_eval=_abstract_eval, jvp=_jvp, batch=_batch
)
_compat.lower_with_devices(dequantize_p, False)
mlir.register_lowering(dequantize_p, _lower)
