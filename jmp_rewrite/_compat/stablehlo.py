"""Reads and edits the StableHLO that JAX has emitted so far, from inside a lowering rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jmp_rewrite._compat.kernels import lower_unsharded

# Earlier versions widen most bfloat16 matmuls on a CPU, and cannot run some that they leave.
CPU_MULTIPLIES_BFLOAT16 = jax.__version_info__ >= (0, 12, 1)
# Earlier versions widen all of a bfloat16 array on a CPU, to update a slice of it.
CPU_UPDATES_BFLOAT16 = jax.__version_info__ >= (0, 12, 1)
# Earlier versions gather the shards of an array whose layout is constrained.
_LAYOUTS_KEEP_SHARDS = jax.__version_info__ >= (0, 12, 1)

_FLOATS = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
_INTEGERS = {f"{u}i{n}": np.dtype(f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)}


def is_argument(value: ir.Value) -> bool:
    return isinstance(value.owner, ir.Block)


def is_in_memory(value: ir.Value) -> bool:
    """Whether XLA holds all of it, whatever reads it."""
    return is_argument(value) or any(
        producer(value, n) for n in ("constant", "optimization_barrier")
    )


def producer(value: ir.Value, name: str) -> Any:
    """The op that made `value`, if it has this name, looking past sharding annotations."""
    if is_argument(value):
        return None
    op: Any = value.owner
    if op.operation.name == "sdy.sharding_constraint":
        return producer(op.operands[0], name)
    return op if op.operation.name == f"stablehlo.{name}" else None


def operands_of_call(value: ir.Value, name: str) -> list[ir.Value]:
    """Those of the call that made `value`, if its function's name starts so. JAX may number it."""
    op: Any = value.owner
    is_call = not is_argument(value) and op.operation.name == "func.call"
    matches = is_call and ir.FlatSymbolRefAttr(op.attributes["callee"]).value.startswith(name)
    return list(op.operands) if matches else []


class Slice(NamedTuple):
    array: ir.Value
    sizes: Sequence[int]
    starts: Mapping[int, tuple[ir.Value | int, int]]  # By axis: indices, and which of them.


def as_slice(value: ir.Value) -> Slice | None:
    """If it is one without strides. `vmap` turns a dynamic slice into a gather of one slice."""
    op = producer(value, "slice") or producer(value, "dynamic_slice") or producer(value, "gather")
    if not op or not all(map(array_type, op.operands)):
        return None
    array, *indices = op.operands
    if producer(value, "gather"):
        numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
        starts = {axis: (indices[0], i) for i, axis in enumerate(numbers.start_index_map)}
        is_one = array_type(indices[0]).size == len(starts) and not numbers.operand_batching_dims
        return Slice(array, _integers(op, "slice_sizes"), starts) if is_one else None
    if not indices and set(_integers(op, "strides")) != {1}:
        return None
    given = indices or _integers(op, "start_indices")
    return Slice(array, array_type(value).shape, {a: (start, 0) for a, start in enumerate(given)})


def array_type(value: ir.Value) -> Any:
    """The aval of a float32, half or integer array of a static shape, and `None` for any other."""
    tensor = ir.RankedTensorType(value.type)
    dtype = (_FLOATS | _INTEGERS).get(str(tensor.element_type))
    if dtype is None or not tensor.has_static_shape:
        return None
    return jax.core.ShapedArray(tuple(tensor.shape), jnp.dtype(dtype))


def float_type(value: ir.Value) -> Any:
    aval = array_type(value)
    return aval if aval and jnp.issubdtype(aval.dtype, jnp.floating) else None


def dot_axes(dot: Any) -> list[tuple[list[int], list[int]]]:
    """The batch axes and the contracted axes of each operand."""
    numbers = stablehlo.DotDimensionNumbers(dot.attributes["dot_dimension_numbers"])
    return [
        (numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
        (numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
    ]


def permutation(transpose: Any) -> list[int]:
    return _integers(transpose, "permutation")


def _integers(op: Any, attribute: str) -> list[int]:
    return list(ir.DenseI64ArrayAttr(op.attributes[attribute]))


def device_count(ctx: Any) -> int:
    axes = ctx.module_context.axis_context
    return axes.mesh.size if hasattr(axes, "mesh") else axes.num_devices


def can_constrain_layouts(ctx: Any) -> bool:
    for_export = ctx.module_context.lowering_parameters.for_export
    return not for_export and (_LAYOUTS_KEEP_SHARDS or device_count(ctx) == 1)


def lower_on(fun: Callable[..., jax.Array], ctx: Any, args: Sequence[Any]) -> Any:
    """Lowers `fun(*args)` in a rule's place. Each value in those pytrees becomes an array."""
    leaves, tree = jax.tree.flatten(args)
    values = [x for x in leaves if isinstance(x, ir.Value)]

    def on_arrays(*arrays: jax.Array) -> jax.Array:
        given = iter(arrays)
        traced = [next(given) if isinstance(x, ir.Value) else x for x in leaves]
        return fun(*jax.tree.unflatten(tree, traced))

    avals = list(map(array_type, values))
    return lower_unsharded(on_arrays, ctx.replace(avals_in=avals), values, False)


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
