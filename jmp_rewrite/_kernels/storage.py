"""Follows an operand of a matmul back through the emitted StableHLO, to the arrays in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from jmp_rewrite._compat import stablehlo
from jmp_rewrite._kernels import matvec
from jmp_rewrite._quantized.codes import CODE_DTYPES, DECODE_NAME, SCALE_DTYPE

_Traced = Any  # An `ir.Value`, which `stablehlo.lower_on` replaces by an array.


class Factor(NamedTuple):
    """An operand, and the axes that play each part, in the order in which the product has them."""

    value: ir.Value
    batch: list[int]
    summed: list[int]
    kept: list[int]

    @classmethod
    def of(cls, value: ir.Value, axes: tuple[list[int], list[int]]) -> "Factor":
        batch, summed = axes
        kept = [a for a in range(len(_shape(value))) if a not in batch + summed]
        return cls(value, batch, summed, kept)

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.value)

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def is_stored_as(self, *groups: list[int]) -> bool:
        axes = [axis for group in groups for axis in sorted(group) if self.shape[axis] > 1]
        return axes == sorted(axes)

    def untransposed(self) -> "Factor":
        if not (transpose := stablehlo.producer(self.value, "transpose")):
            return self
        order = stablehlo.permutation(transpose)
        groups = ([order[a] for a in axes] for axes in (self.batch, self.summed, self.kept))
        return Factor(transpose.operands[0], *groups).untransposed()


class _Start(NamedTuple):
    """Where a slice starts along one axis of a stack."""

    indices: _Traced
    position: int  # Among those.
    length: int
    stride: int  # In layers.


class Contiguous(NamedTuple):
    """Consecutive elements of an array: all of them, or one layer of a stack."""

    array: _Traced
    starts: tuple[_Start, ...] = ()

    def as_layer(self) -> matvec.Layer:
        """Once its values have been replaced by arrays."""
        layer = jnp.int32(0)
        for indices, position, length, stride in self.starts:
            at = jnp.ravel(indices)[position]
            layer += jnp.int32(at.clip(0, min(length - 1, jnp.iinfo(at.dtype).max))) * stride
        return matvec.Layer(self.array, layer)


class Stored(NamedTuple):
    """A matrix as the CPU's kernel reads it."""

    factor: Factor  # Its axes, in the order in which they are stored.
    elements: Contiguous
    scales: Contiguous | None = None  # If the elements are codes.
    groups: int = 1  # How many scales there are along the summed axes.


def as_stored(factor: Factor) -> Stored:
    """An array in memory, or else the operand itself, which XLA must write first."""
    wide = before_rounding(factor)
    found = _contiguous(wide.value, _dtype(factor.value))
    if stablehlo.is_in_memory(found.array):
        return Stored(wide, found)
    factor = factor.untransposed()
    return _as_codes(wide, found) or Stored(factor, Contiguous(factor.value))


def before_rounding(factor: Factor) -> Factor:
    """Before its transpositions, and before casts between its own dtype and float32."""
    half, factor = _dtype(factor.value), factor.untransposed()
    while source := _cast(factor.value, half):
        factor = factor._replace(value=source).untransposed()
    return factor


def _cast(value: ir.Value, half: np.dtype) -> ir.Value | None:
    """What it is converted from, if that is float32 or this dtype."""
    cast = stablehlo.producer(value, "convert")
    source = cast and stablehlo.array_type(cast.operands[0])
    return cast.operands[0] if source and source.dtype in (half, jnp.float32) else None


def _contiguous(value: ir.Value, half: np.dtype | None) -> Contiguous:
    """Before reshapes, slices of leading axes, and casts between `half` and float32."""
    size, starts = math.prod(_shape(value)), []
    while True:
        if reshape := stablehlo.producer(value, "reshape"):
            source = reshape.operands[0]
        elif half and (cast := _cast(value, half)):
            source = cast
        elif part := stablehlo.as_slice(value):
            source, whole = part.array, _shape(part.array)
            cut = [axis for axis, length in enumerate(whole) if part.sizes[axis] != length]
            if math.prod(part.sizes[: max(cut, default=-1) + 1]) != 1:
                break
            starts += [
                _Start(*part.starts[axis], whole[axis], math.prod(whole[axis + 1 :]) // size)
                for axis in cut
                if axis in part.starts
            ]
        else:
            break
        if not stablehlo.array_type(source):
            break
        value = source
    return Contiguous(value, tuple(starts))


def _as_codes(factor: Factor, found: Contiguous) -> Stored | None:
    """A `Quantized` with no padding, each of whose groups is a run of the summed elements."""
    if found.starts or not (operands := stablehlo.operands_of_call(found.array, DECODE_NAME)):
        return None
    codes, scales = operands
    shape, packed, counts = map(_shape, (found.array, codes, scales))
    if not (grouped := [axis for axis, count in enumerate(counts) if count != shape[axis]]):
        return None
    first, last = grouped[0], grouped[-1]
    per_byte = 2 if _dtype(codes) == CODE_DTYPES[4] else 1
    unpacked = tuple(size * per_byte if axis == last else size for axis, size in enumerate(packed))
    group = math.prod(shape) // math.prod(counts)
    is_last = factor.is_stored_as(factor.kept, factor.summed)
    if (
        unpacked != shape
        or math.prod(counts[first + 1 : last + 1]) != 1
        or math.prod(shape[last + 1 :]) != (1 if is_last else factor.size(factor.kept))
        or factor.size(factor.summed) % group
        or group % per_byte
    ):
        return None
    stored = _contiguous(scales, SCALE_DTYPE)
    if _dtype(stored.array) != SCALE_DTYPE:
        return None
    return Stored(factor, _contiguous(codes, None), stored, factor.size(factor.summed) // group)


def _shape(value: ir.Value) -> tuple[int, ...]:
    return stablehlo.array_type(value).shape


def _dtype(value: ir.Value) -> np.dtype:
    return stablehlo.array_type(value).dtype
