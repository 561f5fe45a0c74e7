"""Runs large scores and logits in blocks of rows, which the backward pass computes again.

A region starts at a product, and holds whatever is computed from it that still has its columns.
The user's own ops run on each block, so any score function or loss will do if it is row-wise.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite._compat import Branch, Call, Kind, NewBody
from jmp_rewrite._fuse import bodies, regions, sharing
from jmp_rewrite._fuse.regions import Region, Rows
from jmp_rewrite._ir import ops
from jmp_rewrite._ir.graph import Graph, Node, pruned, reordered
from jmp_rewrite._ir.outcomes import Outcome, Route


def tile(graph: Graph, tile_bytes: int, parts_of: Outcome | None = None) -> Graph:
    """With `parts_of`, the graph holds the blocks of that attention, and each is recomputed."""
    graph, tried = pruned(graph), 0
    is_large = lambda dot: dot.site.fusion if parts_of else dot.outputs[0].bytes > tile_bytes
    while True:
        large = [n for n in graph.nodes if n.name == "dot_general" and is_large(n)]
        if tried == len(large):
            return graph
        if region := regions.around(graph, large[tried], tile_bytes):
            graph = _with_loop(graph, region, tile_bytes, parts_of)
        else:
            tried += 1


def _with_loop(graph: Graph, region: Region, tile_bytes: int, fusion: Outcome | None) -> Graph:
    most = max(1, tile_bytes // region.bytes_per_row)
    count = -(-region.length // most)
    # Blocks that divide the rows evenly need no second copy of the ops.
    even = (region.length // n for n in range(count, 2 * count) if region.length % n == 0)
    block = next(even, most)
    reason = f"in blocks of {block} of its {region.length} rows"
    fusion = (fusion or Outcome(region.kind, Route.TILES, reason))._replace(tile_rows=block)
    sizes = [block, *filter(None, [region.length % block])]
    branches = [Branch(None, range(len(region.inputs)))] * len(sizes)
    rows = [rows for _, rows in region.inputs], [region.rows.get(v) for v in region.outputs]
    call = Call(
        Kind.LOOP,
        branches,
        functools.partial(_bind, region.length, block, *rows),
        summed=[i for i, found in enumerate(rows[0]) if found is None],
        repeats=region.length // block,
    )
    start = region.nodes[region.first].site
    assert start is not None
    site = sharing.empty_site(start)._replace(op="scan")
    loop = Node("scan", None, {}, ops.UNKNOWN, site, call=call)
    loop.bodies = [bodies.of_block(region, size, fusion) for size in sizes]
    loop.inputs, loop.outputs = [v for v, _ in region.inputs], region.outputs
    replaced = set(region.nodes[region.first :])
    nodes = [*region.positions, loop, *(n for n in graph.nodes if n not in replaced)]
    return pruned(reordered(graph, nodes))


def _bind(
    length: int,
    block: int,
    in_rows: Sequence[Rows | None],
    out_rows: Sequence[Rows | None],
    steps: Sequence[NewBody],
    operands: Sequence[Any],
) -> list[Any]:
    def run(body: NewBody, start: int, count: int, size: int) -> list[Any]:
        def step(blocks: Sequence[Any]) -> list[Any]:
            return body(*(x if b is None else b for x, b in zip(operands, blocks, strict=True)))

        blocks = [
            r and _split(x, r, start, count, size) for x, r in zip(operands, in_rows, strict=True)
        ]
        if count == 1:
            return [x[None] for x in jax.checkpoint(step)(jax.tree.map(lambda x: x[0], blocks))]
        return lax.map(jax.checkpoint(step, prevent_cse=False), blocks)

    parts = [run(steps[0], 0, length // block, block)]
    parts += [run(last, length - length % block, 1, length % block) for last in steps[1:]]
    return [
        _joined(stacks, rows) if rows else _summed(stacks)
        for rows, *stacks in zip(out_rows, *parts, strict=True)
    ]


def _summed(stacks: Sequence[Any]) -> Any:
    return functools.reduce(lax.add, [x.sum(0, dtype=x.dtype) for x in stacks])


def _split(x: Any, rows: Rows, start: int, count: int, size: int) -> Any:
    """Stacks `count` blocks of `size` rows."""
    x, axis = _apart(x, rows, rows.axis)
    start += rows.start
    x = lax.slice_in_dim(x, start, start + count * size, axis=axis)
    x = jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)
    return _together(x, rows, rows.axis + 1)


def _joined(stacks: Sequence[Any], rows: Rows) -> Any:
    parts = []
    for stack in stacks:
        x, axis = _apart(stack, rows, rows.axis + 1)
        parts.append(lax.collapse(jnp.moveaxis(x, 0, axis - 1), axis - 1, axis + 1))
    return _together(jnp.concatenate(parts, axis - 1), rows, rows.axis)


def _apart(x: Any, rows: Rows, axis: int) -> tuple[Any, int]:
    """With the rows in an axis of their own, and that axis.

    On a mesh with explicit axes, a reshape may only split or only merge, with no sizes of one.
    """
    sizes = [size for size in (rows.outer, -1, rows.inner) if size != 1]
    return jnp.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])), axis + sizes.index(-1)


def _together(x: Any, rows: Rows, axis: int) -> Any:
    return lax.collapse(x, axis, axis + 1 + (rows.outer > 1) + (rows.inner > 1))
