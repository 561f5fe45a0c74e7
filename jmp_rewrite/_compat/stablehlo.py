"""Reads and edits the StableHLO that JAX has emitted so far, from inside a lowering rule."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jmp_rewrite._compat.kernels import lower_unsharded

# Earlier versions widen most bfloat16 matmuls on a CPU, and cannot run some that they leave.
CPU_MULTIPLIES_BFLOAT16 = jax.__version_info__ >= (0, 12, 1)

_FLOATS = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}


def is_argument(value: ir.Value) -> bool:
    return isinstance(value.owner, ir.Block)


def producer(value: ir.Value, name: str) -> Any:
    """The op that made `value`, if it has this name, looking past sharding annotations."""
    if is_argument(value):
        return None
    op: Any = value.owner
    if op.operation.name == "sdy.sharding_constraint":
        return producer(op.operands[0], name)
    return op if op.operation.name == f"stablehlo.{name}" else None


def float_type(value: ir.Value) -> Any:
    """The aval of a float32 or half array of a static shape, and `None` for any other value."""
    tensor = ir.RankedTensorType(value.type)
    dtype = _FLOATS.get(str(tensor.element_type))
    if dtype is None or not tensor.has_static_shape:
        return None
    return jax.core.ShapedArray(tuple(tensor.shape), jnp.dtype(dtype))


def dot_axes(dot: Any) -> list[tuple[list[int], list[int]]]:
    """The batch axes and the contracted axes of each operand."""
    numbers = stablehlo.DotDimensionNumbers(dot.attributes["dot_dimension_numbers"])
    return [
        (numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
        (numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
    ]


def permutation(transpose: Any) -> list[int]:
    return list(ir.DenseI64ArrayAttr(transpose.attributes["permutation"]))


def lower_on(fun: Callable[..., Any], ctx: Any, values: Sequence[ir.Value]) -> Any:
    """Lowers `fun`, which returns one array, on other values than the rule's own operands."""
    return lower_unsharded(fun, ctx.replace(avals_in=list(map(float_type, values))), values, False)


def widen_operands(op: Any) -> None:
    with ir.InsertionPoint(op):
        for i, value in enumerate(list(op.operands)):
            wide = ir.RankedTensorType.get(ir.RankedTensorType(value.type).shape, ir.F32Type.get())
            op.operands[i] = stablehlo.convert(wide, value)


def read_first_of_two_copies(op: Any, operand: int) -> None:
    """Puts an identity before an operand. MLIR's folding keeps this one, and XLA's removes it."""
    value = op.operands[operand]
    tensor = ir.RankedTensorType(value.type)
    rank, array = tensor.rank + 1, ir.DenseI64ArrayAttr.get
    with ir.InsertionPoint(op):
        doubled = ir.RankedTensorType.get([2, *tensor.shape], tensor.element_type)
        copies = stablehlo.broadcast_in_dim(doubled, value, array(list(range(1, rank))))
        first = stablehlo.slice(
            copies, array([0] * rank), array([1, *tensor.shape]), array([1] * rank)
        )
        op.operands[operand] = stablehlo.reshape(tensor, first)
