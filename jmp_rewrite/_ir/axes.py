"""The one table of where an op's axes go."""

import math
from collections.abc import Sequence
from typing import Any

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node

# One axis, in each operand and then each result. `None` where that value does not have it.
Shared = tuple[int | None, ...]

_ALONG = {  # The parameter that names the axes which an op mixes, and which its result keeps.
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"], "axis"),
    **dict.fromkeys(["concatenate", "sort"], "dimension"),
    "split": "axis",
    "softmax": "axes",
    "rev": "dimensions",
}
_DROPS = {
    **dict.fromkeys(["reduce_sum", "reduce_max", "reduce_min", "reduce_prod"], "axes"),
    **dict.fromkeys(["reduce_and", "reduce_or", "argmax", "argmin"], "axes"),
    "squeeze": "dimensions",
}


def shared_axes(node: Node, elementwise: bool = False) -> list[Shared]:
    """Those along which an op treats each slice alike. It sums over one that its result lacks."""
    if not node.outputs:
        return []
    values, params, shape = [*node.inputs, *node.outputs], node.params, node.outputs[0].shape
    if elementwise or node.op.elementwise or node.name in ("sharding_constraint", "iota"):
        return [
            tuple(a if v.shape and v.shape[a] == size else None for v in values)
            for a, size in enumerate(shape)
        ]
    if node.name in _ALONG:
        mixed = params.get(_ALONG[node.name], -1)
        mixed = [a % len(shape) for a in (mixed if isinstance(mixed, Sequence) else [mixed])]
        return [(a,) * len(values) for a in range(len(shape)) if a not in mixed]
    if node.name in _DROPS:
        kept = (a for a in range(len(values[0].shape)) if a not in params[_DROPS[node.name]])
        summed = params["axes"] if node.name == "reduce_sum" else ()
        return [*((a, n) for n, a in enumerate(kept)), *((a, None) for a in summed)]
    match node.name:
        case "dequantize":
            others = (a for a in range(len(shape)) if a != params["axis"] % len(shape))
            return [(a, a if values[1].shape[a] == shape[a] else None, a) for a in others]
        case "reshape" if is_a_reshape(node):  # Those that it neither splits nor merges.
            old, new = (
                {(math.prod(v.shape[:a]), size): a for a, size in enumerate(v.shape)}
                for v in values
            )
            return [(old[place], new[place]) for place in old if place in new]
        case "transpose":
            return [(a, n) for n, a in enumerate(params["permutation"])]
        case "broadcast_in_dim":
            dims = enumerate(params["broadcast_dimensions"])
            sources = {n: a for a, n in dims if values[0].shape[a] == shape[n]}
            return [(sources.get(n), n) for n in range(len(shape))]
        case "slice":
            return [(a, a) for a, size in enumerate(shape) if size == values[0].shape[a]]
        case "dot_general":
            found: list[Shared] = list(zip(*products.batch_axes(node), strict=True))
            found += [(a, None) for a in products.free_axes(node, 0)]
            found += [(None, a) for a in products.free_axes(node, 1)]
            pairs = zip(*products.contracting_axes(node), strict=True)
            return [(*pair, n) for n, pair in enumerate(found)] + [(a, b, None) for a, b in pairs]
        case "gather":
            dims = params["dimension_numbers"]
            tables = dict(
                zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True)
            )
            results = (n for n in range(len(shape)) if n not in dims.offset_dims)
            return [(tables.get(a), a, n) for a, n in enumerate(results)]
    return []


def is_a_reshape(node: Node) -> bool:
    """One with `dimensions` also transposes."""
    return node.name == "reshape" and node.params["dimensions"] is None


def moved_axes(node: Node) -> Sequence[int | None] | None:
    """Where a layout op puts each axis of its operand. One of size one may have no place."""
    if node.name == "slice" and all(stride == 1 for stride in node.params["strides"] or ()):
        return [a if size != 1 else None for a, size in enumerate(node.outputs[0].shape)]
    if node.name not in ("broadcast_in_dim", "transpose", "reshape", "squeeze"):
        return None
    shape, places = node.inputs[0].shape, {shared[0]: shared[1] for shared in shared_axes(node)}
    is_moved = all(a in places or size == 1 for a, size in enumerate(shape))
    return [places.get(a) for a in range(len(shape))] if is_moved else None


def params_for(node: Node, shape: tuple[int, ...]) -> dict[str, Any]:
    """A node's parameters, for a result that is shorter along a shared axis."""
    params = dict(node.params)
    if node.name == "slice":
        ends = zip(params["limit_indices"], node.outputs[0].shape, shape, strict=True)
        params["limit_indices"] = tuple(end - old + new for end, old, new in ends)
    return params | {name: shape for name in ("shape", "new_sizes") if name in params}
