"""The axes and sizes of matmuls and convolutions."""

import math
from collections.abc import Sequence

from jax import lax

from jmp_rewrite._ir.graph import Node, size_of
from jmp_rewrite._ir.reasons import Reason

MAX_GEOMETRY_CONTRACTION = 4  # Homogeneous coordinates.


def contracting_axes(dot: Node) -> Sequence[Sequence[int]]:
    """Those of each operand."""
    return dot.params["dimension_numbers"][0]


def batch_axes(dot: Node) -> Sequence[Sequence[int]]:
    return dot.params["dimension_numbers"][1]


def free_axes(dot: Node, operand: int) -> list[int]:
    shared = {*contracting_axes(dot)[operand], *batch_axes(dot)[operand]}
    return [axis for axis in range(len(dot.inputs[operand].shape)) if axis not in shared]


def free_size(dot: Node, operand: int) -> int:
    return size_of(tuple(dot.inputs[operand].shape[axis] for axis in free_axes(dot, operand)))


def summed_axes(product: Node, operand: int) -> Sequence[int]:
    """Those of an operand of any kind of product. A convolution slides along its image's others."""
    if product.name == "conv_general_dilated":
        axes = product.params["dimension_numbers"]
        return axes.rhs_spec[1:] if operand else axes.lhs_spec[1:2]
    ragged = product.params.get("ragged_dot_dimension_numbers")
    return (ragged.dot_dimension_numbers[0] if ragged else contracting_axes(product))[operand]


def contraction_size(product: Node) -> int:
    """How many multiplications each element of the result sums."""
    return size_of(tuple(product.inputs[1].shape[axis] for axis in summed_axes(product, 1)))


def rows_times(product: Node, operand: int) -> int:
    """How many rows of the other operand multiply this one. A batch of `n` counts `sqrt(n)` times.

    The three arrays of a matmul each have two of its three sizes, so this needs no parameters.
    """
    matrix, other = product.inputs[operand], product.inputs[1 - operand]
    return math.isqrt(other.size * product.outputs[0].size // max(matrix.size, 1))


def is_geometry(dot: Node) -> bool:
    if contraction_size(dot) > MAX_GEOMETRY_CONTRACTION:
        return False
    # A layer's weight gradient contracts the batch, which may be small too.
    is_narrow = min(free_size(dot, 0), free_size(dot, 1)) <= MAX_GEOMETRY_CONTRACTION
    return is_narrow or not dot.computes_cotangents or not contracting_axes(dot)[0]


def is_inner_product(product: Node) -> bool:
    """Whether it is `(a * b).sum(axes)`, or a batch of results too small for a matrix unit."""
    if product.name != "dot_general":
        return False
    largest = max(free_size(product, i) for i in (0, 1))
    if batch_axes(product)[0] and not product.computes_cotangents:
        return largest <= MAX_GEOMETRY_CONTRACTION
    return not any(free_axes(product, i) for i in (0, 1))


def is_transform(dot: Node, operand: int) -> bool:
    """Whether an operand is a rotation or a homogeneous transform, or a batch of them."""
    sizes = free_size(dot, operand), contraction_size(dot)
    return all(1 < size <= MAX_GEOMETRY_CONTRACTION for size in sizes)


def has_square_operands(dot: Node) -> bool:
    return free_size(dot, 0) == contraction_size(dot) == free_size(dot, 1)


def channels(convolution: Node) -> tuple[int, int]:
    """Those of its input and of its result."""
    axes = convolution.params["dimension_numbers"]
    lhs, result = convolution.inputs[0].shape, convolution.outputs[0].shape
    return size_of((lhs[axes.lhs_spec[1]],)), size_of((result[axes.out_spec[1]],))


def flops(product: Node) -> int:
    """Two for each multiplication."""
    if (ragged := product.params.get("ragged_dot_dimension_numbers")) is None:
        return 2 * product.outputs[0].size * contraction_size(product)
    (_, contracting), (_, batch) = ragged.dot_dimension_numbers
    shared = {*contracting, *batch, *ragged.rhs_group_dimensions}
    lhs, rhs = product.inputs[:2]
    return 2 * lhs.size * math.prod(n for axis, n in enumerate(rhs.shape) if axis not in shared)


def can_return_float32(product: Node) -> bool:
    """cuDNN has no half convolution with a float32 result: XLA would widen the operands."""
    return product.name != "conv_general_dilated"


def asked_precision(product: Node) -> Reason | None:
    precision = product.params.get("precision")
    if isinstance(precision, tuple) and lax.Precision.HIGHEST in precision:
        return Reason.HIGHEST
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None if precision == lax.DotAlgorithmPreset.DEFAULT else Reason.ALGORITHM
    return None
