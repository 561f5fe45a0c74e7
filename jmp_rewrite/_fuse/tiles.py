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
from jax.extend import source_info_util

from jmp_rewrite._compat import Branch, Call, Kind, NewBody
from jmp_rewrite._fuse import regions
from jmp_rewrite._fuse.options import Fusion
from jmp_rewrite._fuse.regions import Region, Rows
from jmp_rewrite._ir import axes, build, ops
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, pruned, reordered


def tile(graph: Graph, tile_bytes: int) -> Graph:
    graph, tried = pruned(graph), 0
    while True:
        large = [
            n for n in graph.nodes if n.name == "dot_general" and n.outputs[0].bytes > tile_bytes
        ]
        if tried == len(large):
            return graph
        if region := regions.around(graph, large[tried], tile_bytes):
            graph = _with_loop(graph, region, tile_bytes)
        else:
            tried += 1


def _with_loop(graph: Graph, region: Region, tile_bytes: int) -> Graph:
    most = max(1, tile_bytes // region.bytes_per_row)
    count = -(-region.length // most)
    # Blocks that divide the rows evenly need no second copy of the ops.
    even = (region.length // n for n in range(count, 2 * count) if region.length % n == 0)
    block = next(even, most)
    fusion = Fusion(region.kind, "tiles", f"in blocks of {block} of its {region.length} rows")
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
    site = start._replace(
        op="scan", scope="", number=0, fusion=None, name_stack=source_info_util.NameStack()
    )
    loop = Node("scan", None, {}, ops.UNKNOWN, site, call=call)
    loop.bodies = [_body(region, size, fusion) for size in sizes]
    loop.inputs, loop.outputs = [v for v, _ in region.inputs], region.outputs
    replaced = set(region.nodes[region.first :])
    nodes = [*region.positions, loop, *(n for n in graph.nodes if n not in replaced)]
    return pruned(reordered(graph, nodes))


def _body(region: Region, size: int, fusion: Fusion) -> Graph:
    def aval(v: Value, rows: Rows | None) -> Any:
        return v.aval.update(shape=rows.shape(v.shape, size)) if rows else v.aval

    builder = Builder()
    inputs = [Value(aval(*found)) for found in region.inputs]
    new = dict(zip(region.inputs, inputs, strict=True))
    for node, found in zip(region.nodes, region.node_rows, strict=True):
        keys = list(zip([*node.inputs, *node.outputs], found, strict=True))
        operands = [new.get(key, key[0]) for key in keys[: len(node.inputs)]]
        avals = [aval(*key) for key in keys[len(node.inputs) :]]
        if node is region.nodes[region.first] and node.site:
            results = builder.copy(node, operands, avals, site=node.site._replace(fusion=fusion))
        elif node.name == "slice" and operands[0].shape == avals[0].shape:
            results = operands
        elif fun := regions.retraceable(node):
            traced = build.trace(lambda *xs, fun=fun: [fun(*xs)], [v.aval for v in operands])
            copy = functools.partial(builder.copy, site=node.site, kept=node.kept)
            results = builder.inline(traced, operands, copy)
        else:
            results = builder.copy(
                node, operands, avals, params=axes.params_for(node, avals[0].shape)
            )
        new.update(zip(keys[len(node.inputs) :], results, strict=True))
    return Graph(inputs, builder.nodes, [new[v, region.rows.get(v)] for v in region.outputs])


def _bind(
    length: int,
    block: int,
    in_rows: Sequence[Rows | None],
    out_rows: Sequence[Rows | None],
    bodies: Sequence[NewBody],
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

    parts = [run(bodies[0], 0, length // block, block)]
    parts += [run(last, length - length % block, 1, length % block) for last in bodies[1:]]
    return [
        _joined(stacks, rows) if rows else sum(x.sum(0) for x in stacks)
        for rows, *stacks in zip(out_rows, *parts, strict=True)
    ]


def _split(x: Any, rows: Rows, start: int, count: int, size: int) -> Any:
    """Stacks `count` blocks of `size` rows."""
    before, after = x.shape[: rows.axis], x.shape[rows.axis + 1 :]
    x = jnp.reshape(x, (*before, rows.outer, -1, rows.inner, *after))
    start += rows.start
    x = lax.slice_in_dim(x, start, start + count * size, axis=rows.axis + 1)
    x = jnp.moveaxis(x.reshape(*before, rows.outer, count, -1, *after), rows.axis + 1, 0)
    return x.reshape(count, *before, -1, *after)


def _joined(stacks: Sequence[Any], rows: Rows) -> Any:
    before, after = stacks[0].shape[1 : rows.axis + 1], stacks[0].shape[rows.axis + 2 :]
    apart = (x.reshape(len(x), *before, rows.outer, -1, *after) for x in stacks)
    parts = [
        jnp.moveaxis(x, 0, rows.axis + 1).reshape(*before, rows.outer, -1, *after) for x in apart
    ]
    return jnp.concatenate(parts, rows.axis + 1).reshape(*before, -1, *after)
