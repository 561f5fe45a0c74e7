"""Gives a matmul a form that its device runs fast, when it is lowered.

On any device, XLA writes out an expansion before a matmul reads it. On a CPU it also copies both
operands to float32 if the product has few rows, or if an operand comes from a transposition.

A jaxpr must keep JAX's own `dot_general`, so an identity follows it there. That one's lowering
finds the op that JAX has just emitted, and improves it. No value changes, apart from the order of
a sum, and from roundings that XLA's excess precision could skip too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive, primitives
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._compat import stablehlo
from jmp_rewrite._cost.roofline import has_few_rows
from jmp_rewrite._ir import marks
from jmp_rewrite._kernels import cpu_extension, matvec, storage
from jmp_rewrite._kernels.layouts import row_major
from jmp_rewrite._kernels.storage import Factor, Stored

_GPUS = ("cuda", "rocm")
_PARTIAL_SUMS = 2**17  # Enough to keep a GPU busy.
_SHORTEST_BAND = 64  # Terms in one of them.
# Returns `[rows, batch and kept axes of the matrix, in the order in which it has them]`.
_Form = Callable[..., jax.Array]


def marked(
    primitive: Primitive, result: jax.Array, operands: Sequence[jax.Array], expanded: bool = False
) -> jax.Array:
    """The result of a product, marked for a faster form if it may have one.

    Its operands are half, or else one is `expanded` from codes.
    """
    if primitive is not primitives.dot_general_p or marks.is_read_again():
        return result
    sizes = [jnp.size(x) for x in operands]
    is_large = any(isinstance(size, int) and size >= matvec.SMALLEST_MATRIX for size in sizes)
    on_a_cpu = is_large or _may_crash(operands[0].dtype, result.dtype)
    if (is_large and expanded) or (on_a_cpu and get_default_device().platform == "cpu"):
        return product_form_p.bind(result, expanded=expanded)
    return result


def runnable(operand: jax.Array) -> jax.Array:
    """An operand of an `einsum` that returns float32, whose product cannot be marked."""
    may_crash = _may_crash(operand.dtype, np.dtype(np.float32))
    on_a_cpu = get_default_device().platform == "cpu"
    needs_widening = may_crash and on_a_cpu and not marks.is_read_again()
    return operand.astype(jnp.float32) if needs_widening else operand


def _may_crash(operands: np.dtype, result: np.dtype) -> bool:
    """An older XLA folds a later transposition into such a product, and then cannot run it."""
    is_widening = operands == jnp.bfloat16 and result == jnp.float32
    return is_widening and not stablehlo.CPU_MULTIPLIES_BFLOAT16


def _lower(ctx: mlir.LoweringRuleContext, result: ir.Value, *, expanded: bool) -> Any:
    dot = stablehlo.producer(result, "dot_general")
    platform, *others = ctx.module_context.platforms
    if others or not dot or not all(avals := list(map(stablehlo.float_type, dot.operands))):
        return [result]
    if max(aval.size for aval in avals) >= matvec.SMALLEST_MATRIX and stablehlo.float_type(result):
        factors = list(map(Factor.of, dot.operands, stablehlo.dot_axes(dot)))
        rows, matrix = sorted(factors, key=lambda x: x.size(x.kept))
        form = _on_a_cpu(ctx, dot, rows, matrix) if platform == "cpu" else None
        count = rows.size(rows.kept)
        if platform in _GPUS and expanded and count and has_few_rows(count):
            form = _as_a_sum(ctx, matrix)
        if form:
            return _lower_form(ctx, *form, rows, rows_first=rows is factors[0])
    if platform == "cpu" and _may_crash(avals[0].dtype, ctx.avals_out[0].dtype):
        stablehlo.widen_operands(dot)
    return [result]


def _on_a_cpu(
    ctx: mlir.LoweringRuleContext, dot: ir.OpView, rows: Factor, matrix: Factor
) -> tuple[_Form, Stored] | None:
    """Returns `None` if the product stays, edited or not."""
    try:
        target = _compat.lowering_target(ctx)
    except ImportError:  # A new JAX has moved a private name. The product is right as it is.
        return None
    if not target.is_local:
        return None
    count, dtype = rows.size(rows.kept), stablehlo.float_type(rows.value).dtype
    if 0 < count <= matvec.MOST_ROWS_FOR_CODES:
        stored = storage.as_stored(matrix)
        fits = count <= matvec.MOST_ROWS and dtype != jnp.float32
        if _sides(stored.factor) and (fits or stored.scales):
            # An export may be compiled anywhere.
            if cpu_extension.available() and not target.for_export:
                return _kernel, stored
            if count == 1:
                return _as_a_sum(ctx, matrix)
    can_multiply = dtype == jnp.bfloat16 and stablehlo.CPU_MULTIPLIES_BFLOAT16
    if count > 1 and can_multiply and not target.for_export:
        # XLA chooses what to widen by the operands' layouts, before it folds transpositions into
        # the product. A transposed layout lasts through casts, arithmetic and calls, but not this.
        for operand in (0, 1):
            stablehlo.read_first_of_two_copies(dot, operand)
    return None


def _sides(matrix: Factor) -> tuple[list[int], list[int]] | None:
    """The axes of its rows and of its columns, unless it is narrow or would have to be copied."""
    for sides in (matrix.kept, matrix.summed), (matrix.summed, matrix.kept):
        if matrix.is_stored_as(matrix.batch, *sides):
            return sides if min(map(matrix.size, sides)) >= matvec.SHORTEST_SIDE else None
    return None


def _lower_form(
    ctx: mlir.LoweringRuleContext, form: _Form, stored: Stored, rows: Factor, rows_first: bool
) -> Any:
    """Lowers `form(x, stored)`. The small arrays follow the order of the matrix's axes."""
    matrix, (out,) = stored.factor, ctx.avals_out
    pairs = sorted(zip(matrix.batch + matrix.summed, rows.batch + rows.summed, strict=True))
    remaining = sorted(matrix.batch + matrix.kept)
    batch, kept = ([1 + remaining.index(a) for a in axes] for axes in (matrix.batch, matrix.kept))

    def product(
        x: jax.Array, elements: storage.Contiguous, scales: storage.Contiguous | None
    ) -> jax.Array:
        x = x.transpose(rows.kept + [axis for _, axis in pairs])
        x = x.reshape(-1, *(1 if a in matrix.kept else n for a, n in enumerate(matrix.shape)))
        y = form(x, stored._replace(elements=elements, scales=scales))
        y = y.reshape(-1, *(matrix.shape[axis] for axis in remaining))
        y = y.transpose([*batch, 0, *kept] if rows_first else [*batch, *kept, 0])
        return y.reshape(out.shape).astype(out.dtype)

    return stablehlo.lower_on(product, ctx, (rows.value, stored.elements, stored.scales))


def _as_a_sum(ctx: mlir.LoweringRuleContext, matrix: Factor) -> tuple[_Form, Stored]:
    """XLA fuses what makes the matrix into a sum, as it does not into a `dot_general`."""
    matrix = storage.before_rounding(matrix)
    summed, bands = sorted(1 + axis for axis in matrix.summed), _bands(ctx, matrix)

    def multiply_and_sum(x: jax.Array, stored: Stored) -> jax.Array:
        # Without the barrier, a GPU fuses the terms with the norm that makes `x`, and writes them.
        # Left to choose layouts, it transposes the matrix to suit several rows.
        x = row_major(lax.optimization_barrier(x))
        terms = jnp.float32(x) * jnp.float32(stored.elements.array.astype(x.dtype))[None]
        if not summed:
            return terms
        first = summed[0]
        terms = terms.reshape(*terms.shape[:first], bands, -1, *terms.shape[first + 1 :])
        return lax.optimization_barrier(row_major(terms.sum([a + 1 for a in summed]))).sum(first)

    return multiply_and_sum, Stored(matrix, storage.Contiguous(matrix.value))


def _bands(ctx: mlir.LoweringRuleContext, matrix: Factor) -> int:
    """How many partial sums to make along the first summed axis. Each shard holds whole ones.

    A GPU writes out the terms of a sum that would leave most of its threads idle.
    """
    bands = devices = stablehlo.device_count(ctx)
    summed, outputs = matrix.size(matrix.summed), matrix.size(matrix.batch + matrix.kept)
    while bands * outputs < _PARTIAL_SUMS * devices and 2 * bands * _SHORTEST_BAND <= summed:
        bands *= 2
    return math.gcd(bands, matrix.size(sorted(matrix.summed)[:1]))


def _kernel(x: jax.Array, stored: Stored) -> jax.Array:
    matrix = stored.factor
    batch, summed, kept = map(matrix.size, (matrix.batch, matrix.summed, matrix.kept))
    return matvec.multiply(
        x.reshape(-1, batch, summed).swapaxes(0, 1),
        stored.elements.as_layer(),
        stored.scales and stored.scales.as_layer(),
        kept=kept,
        groups=stored.groups,
        sums_along_rows=matrix.is_stored_as(matrix.kept, matrix.summed),
    ).swapaxes(0, 1)


product_form_p = _primitives.define(
    "product_form",
    abstract_eval=lambda result, **_: result,
    impl=lambda result, **_: result,
    transpose=lambda cotangent, result, **_: [cotangent],
)
# A cached rule is lowered as a function of its own, and would not see the product.
mlir.register_lowering(product_form_p, _lower, cacheable=False)
