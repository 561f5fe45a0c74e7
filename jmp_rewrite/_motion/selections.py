"""Takes a part of an expansion from its sources, so that the rest is never expanded."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite._ir import axes, build, expansions
from jmp_rewrite._ir.graph import Builder, Node, Value

# From an array, the node's indices and an axis, to the part of it along that axis.
_Take = Callable[..., jax.Array]


def add(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """Adds an op on an expansion. One that selects is first applied to the sources, if it can."""
    whole, params = inputs[0], node.params
    is_explicit = any(part for v in inputs for part in v.aval.sharding.spec.partitions)
    if not expansions.selects(node) or (is_explicit and node.name == "gather"):
        return builder.copy(node, inputs)
    part = functools.partial(_part, builder, node)
    match node.name:
        case "slice":
            strides = params["strides"] or [1] * len(whole.shape)
            bounds = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
            for axis, (start, limit, stride) in enumerate(bounds):
                if (start, limit, stride) != (0, whole.shape[axis], 1):
                    whole = part(whole, axis, _between(start, limit, stride))
            return [whole]
        case "split":
            ends = itertools.pairwise([0, *itertools.accumulate(params["sizes"])])
            return [part(whole, params["axis"], _between(*pair)) for pair in ends]
        case "unstack":
            axis, count = params["axis"], len(node.outputs)
            slices = (part(whole, axis, _between(i, i + 1)) for i in range(count))
            squeeze = lambda x: lax.squeeze(x, [axis])
            return [build.add_traced(builder, squeeze, [v], node.site) for v in slices]
        case "dynamic_slice":
            for axis, (size, start) in enumerate(
                zip(params["slice_sizes"], inputs[1:], strict=True)
            ):
                if size != whole.shape[axis]:
                    take = functools.partial(
                        lax.dynamic_slice_in_dim, slice_size=size, allow_negative_indices=False
                    )
                    whole = part(whole, axis, take, start)
            return [whole]
    return _add_gather(builder, node, *inputs)


def _between(start: int, limit: int, stride: int = 1) -> _Take:
    return functools.partial(lax.slice_in_dim, start_index=start, limit_index=limit, stride=stride)


def _add_gather(builder: Builder, node: Node, table: Value, indices: Value) -> Sequence[Value]:
    """Expands the rows that it names, in order. The same gather then reads those."""
    dims, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    cut = [axis for axis, size in enumerate(sizes) if size != table.shape[axis]]
    count = math.prod(indices.shape[:-1])
    if len(cut) != 1 or dims.operand_batching_dims or cut[0] not in dims.start_index_map:
        return builder.copy(node, [table, indices])
    axis, column = cut[0], dims.start_index_map.index(cut[0])
    length = table.shape[axis]
    if sizes[axis] != 1 or not isinstance(count * length, int) or not 0 < count < length:
        return builder.copy(node, [table, indices])

    def take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
        return jnp.take(x, indices[..., column].ravel(), axis, mode="clip")

    def renumber(indices: jax.Array) -> jax.Array:
        indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
        old = indices[..., column]
        new = jnp.arange(count, dtype=old.dtype).reshape(old.shape)
        if node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            new = jnp.where((old >= 0) & (old < length), new, count)
        return jnp.where(jnp.arange(indices.shape[-1]) == column, new[..., None], indices)

    rows = _part(builder, node, table, axis, take, indices)
    return builder.copy(node, [rows, build.add_traced(builder, renumber, [indices], node.site)])


def _part(
    builder: Builder, selection: Node, value: Value, axis: int, take: _Take, *indices: Value
) -> Value:
    """`take(value, *indices, axis=axis)`, moved above each op that treats all slices alike."""

    @functools.cache
    def part(value: Value, axis: int) -> Value:
        node = value.node
        is_plain = node and len(node.outputs) == 1 and node.inputs and not expansions.selects(node)
        found = axes.shared_axes(node) if is_plain and node else []
        shared = next(
            (s for s in found if s[-1] == axis and any(a is not None for a in s[:-1])), None
        )
        if node is None or shared is None:
            along = functools.partial(take, axis=axis)
            return build.add_traced(builder, along, [value, *indices], selection.site)
        pairs = list(zip(node.inputs, shared, strict=False))
        inputs = [v if a is None else part(v, a) for v, a in pairs]
        size = next(v.shape[a] for v, (_, a) in zip(inputs, pairs, strict=True) if a is not None)
        shape = (*value.shape[:axis], size, *value.shape[axis + 1 :])
        aval, params = value.aval.update(shape=shape), axes.params_for(node, shape)
        return builder.copy(node, inputs, [aval], params=params)[0]

    return part(value, axis)
