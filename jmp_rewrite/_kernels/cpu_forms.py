"""Gives a half matmul a form that a CPU runs fast, when it is lowered for one.

XLA copies both operands to float32 if the product has one row, or if an operand comes from a
transposition. A jaxpr must keep JAX's own `dot_general`, so an identity follows it there. That
one's lowering finds the op that JAX has just emitted, and improves it. No value changes, apart
from the order of a sum.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, primitives
from jax.interpreters import mlir

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._compat import stablehlo
from jmp_rewrite._devices import default_device
from jmp_rewrite._ir import marks
from jmp_rewrite._kernels import cpu_extension, matvec

_SMALLEST_OPERAND = 2**16  # Elements. A copy of fewer stays in the cache.
_SHORTEST_SIDE = 32  # Of a matrix that fills the kernel's vectors.


def marked(primitive: Primitive, result: Any, operands: Sequence[Any]) -> Any:
    """The result of a half product, marked for a faster form if it may have one."""
    sizes = [jnp.size(x) for x in operands]
    is_large = any(isinstance(size, int) and size >= _SMALLEST_OPERAND for size in sizes)
    may_crash = _may_crash(operands[0].dtype, result.dtype)
    if primitive is not primitives.dot_general_p or not (is_large or may_crash):
        return result
    return cpu_form_p.bind(result) if _goes_to_a_cpu() else result


def runnable(operand: Any) -> Any:
    """An operand of an `einsum` that returns float32, whose product cannot be marked."""
    needs_widening = _may_crash(operand.dtype, np.dtype(np.float32)) and _goes_to_a_cpu()
    return operand.astype(jnp.float32) if needs_widening else operand


def _goes_to_a_cpu() -> bool:
    # A report, or an enclosing `autocast`, would take what is added for ops of the program.
    is_read_again = marks.labelling.value or marks.enclosing()
    return not is_read_again and default_device().platform == "cpu"


def _may_crash(operands: np.dtype, result: np.dtype) -> bool:
    """An older XLA folds a later transposition into such a product, and then cannot run it."""
    is_widening = operands == jnp.bfloat16 and result == jnp.float32
    return is_widening and not stablehlo.CPU_MULTIPLIES_BFLOAT16


class _Operand(NamedTuple):
    """A value, and which of its axes play each part, in the order in which the product has them."""

    value: Any
    batch: list[int]
    summed: list[int]
    kept: list[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return stablehlo.float_type(self.value).shape

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def is_stored_as(self, *groups: list[int]) -> bool:
        axes = [axis for group in groups for axis in sorted(group) if self.shape[axis] > 1]
        return axes == sorted(axes)

    def untransposed(self) -> "_Operand":
        if not (transpose := stablehlo.producer(self.value, "transpose")):
            return self
        order = stablehlo.permutation(transpose)
        groups = ([order[a] for a in axes] for axes in (self.batch, self.summed, self.kept))
        return _Operand(transpose.operands[0], *groups).untransposed()

    def in_memory(self) -> "_Operand":
        """Before its transpositions, and before its cast if that is of a float32 argument."""
        half = self.untransposed()
        if cast := stablehlo.producer(half.value, "convert"):
            wide = half._replace(value=cast.operands[0]).untransposed()
            aval = stablehlo.float_type(wide.value)
            if aval and aval.dtype == jnp.float32 and stablehlo.is_argument(wide.value):
                return wide
        return half


def _lower(ctx: Any, result: Any) -> Any:
    dot = stablehlo.producer(result, "dot_general")
    if tuple(ctx.module_context.platforms) != ("cpu",) or not dot:
        return [result]
    if not all(avals := list(map(stablehlo.float_type, dot.operands))):
        return [result]
    if max(aval.size for aval in avals) >= _SMALLEST_OPERAND and (faster := _faster(ctx, dot)):
        return faster
    if _may_crash(avals[0].dtype, ctx.avals_out[0].dtype):
        stablehlo.widen_operands(dot)
    return [result]


def _faster(ctx: Any, dot: Any) -> Any:
    """Returns another result, or `None` if the product stays, edited or not."""
    try:
        target = _compat.lowering_target(ctx)
    except ImportError:  # A new JAX has moved a private name. The product is right as it is.
        return None
    if not target.is_local:
        return None
    operands = map(_operand, dot.operands, stablehlo.dot_axes(dot))
    vector, matrix = sorted(operands, key=lambda x: x.size(x.kept))
    if vector.size(vector.kept) == 1:
        # An export may be compiled anywhere.
        has_kernel = cpu_extension.available() and not target.for_export
        multiply = matvec.kernel if has_kernel else matvec.through_xla
        return _lower_one_row(ctx, vector, matrix.in_memory(), multiply)
    is_bfloat16 = stablehlo.float_type(vector.value).dtype == jnp.bfloat16
    if is_bfloat16 and stablehlo.CPU_MULTIPLIES_BFLOAT16 and not target.for_export:
        # XLA chooses what to widen by the operands' layouts, before it folds transpositions into
        # the product. A transposed layout lasts through casts, arithmetic and calls, but not this.
        for operand in (0, 1):
            stablehlo.read_first_of_two_copies(dot, operand)
    return None


def _operand(value: Any, axes: tuple[list[int], list[int]]) -> _Operand:
    batch, summed = axes
    kept = [a for a in range(stablehlo.float_type(value).ndim) if a not in batch + summed]
    return _Operand(value, batch, summed, kept)


def _lower_one_row(
    ctx: Any, vector: _Operand, matrix: _Operand, multiply: Callable[..., Any]
) -> Any:
    """Returns `None` where the matrix would have to be copied, as it is in float32 too."""
    along_rows = matrix.is_stored_as(matrix.batch, matrix.kept, matrix.summed)
    sides = (matrix.kept, matrix.summed) if along_rows else (matrix.summed, matrix.kept)
    if (
        not matrix.is_stored_as(matrix.batch, *sides)
        or min(map(matrix.size, sides)) < _SHORTEST_SIDE
    ):
        return None
    batch, rows, columns = map(matrix.size, (matrix.batch, *sides))
    # The small arrays follow the order in which the matrix is stored.
    vector_axes = [vector.batch[i] for i in np.argsort(matrix.batch)]
    vector_axes += [vector.summed[i] for i in np.argsort(matrix.summed)]
    stored = sorted(matrix.batch) + sorted(matrix.kept)
    (out,) = ctx.avals_out

    def product(x: Any, w: Any) -> Any:
        x = x.transpose(vector_axes + vector.kept).reshape(batch, matrix.size(matrix.summed))
        y = multiply(x, w.reshape(batch, rows, columns), sums_along_rows=along_rows)
        y = y.reshape([matrix.shape[axis] for axis in stored])
        y = y.transpose([stored.index(axis) for axis in matrix.batch + matrix.kept])
        return y.reshape(out.shape).astype(out.dtype)

    return stablehlo.lower_on(product, ctx, [vector.value, matrix.value])


cpu_form_p = _primitives.define(
    "cpu_form",
    abstract_eval=lambda result: result,
    impl=lambda result: result,
    transpose=lambda cotangent, _: [cotangent],
)
# A cached rule is lowered as a function of its own, and would not see the product.
mlir.register_lowering(cpu_form_p, _lower, cacheable=False)
