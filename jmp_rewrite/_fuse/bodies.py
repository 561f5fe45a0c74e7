"""A region's ops on one block: some of its rows, and for attention perhaps only some keys."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import primitives

from jmp_rewrite._fuse import regions
from jmp_rewrite._fuse.regions import Region, Rows
from jmp_rewrite._ir import axes, build
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value, pruned
from jmp_rewrite._ir.outcomes import Outcome


class Keys(NamedTuple):
    """Those that a block reads."""

    axes: Mapping[Node, Sequence[int | None]]  # In the operands and the result of each node.
    span: range
    weight: float | None = None  # Takes the softmax's place.


def of_block(region: Region, size: int, fusion: Outcome, keys: Keys | None = None) -> Graph:
    """Its inputs have `size` rows, and all the keys."""

    def aval(v: Value, rows: Rows | None, key_axis: int | None = None) -> Any:
        shape = rows.shape(v.shape, size) if rows else v.shape
        if keys and key_axis is not None:
            shape = Rows(key_axis).shape(shape, len(keys.span))
        return v.aval.update(shape=shape)

    builder = Builder()
    inputs = [Value(aval(*found)) for found in region.inputs]
    new = dict(zip(region.inputs, inputs, strict=True))
    for node, found in zip(region.nodes, region.node_rows, strict=True):
        values, count = (
            list(zip([*node.inputs, *node.outputs], found, strict=True)),
            len(node.inputs),
        )
        operands = [new.get(key, key[0]) for key in values[:count]]
        key_axes = (keys and keys.axes.get(node)) or [None] * len(values)
        for i, axis in enumerate(key_axes[:count]):
            if keys and axis is not None and node.inputs[i] not in region.rows:
                operands[i] = sliced(builder, operands[i], axis, keys.span, node.site)
        avals = [
            aval(*key, axis) for key, axis in zip(values[count:], key_axes[count:], strict=True)
        ]
        if node is region.nodes[region.first] and node.site:
            results = builder.copy(node, operands, avals, site=node.site._replace(fusion=fusion))
        elif node.name == "slice" and operands[0].shape == avals[0].shape:
            results = operands
        elif node.name == "softmax" and keys and keys.weight:
            constant = functools.partial(jnp.full_like, fill_value=keys.weight)
            results = [traced(builder, constant, operands, node.site)]
        elif fun := regions.retraceable(node):
            results = [traced(builder, fun, operands, node.site, kept=node.kept)]
        else:
            params = axes.params_for(node, avals[0].shape)
            results = builder.copy(node, operands, avals, params=params)
        new.update(zip(values[count:], results, strict=True))
    outputs = [new[v, region.rows.get(v)] for v in region.outputs]
    return pruned(Graph(inputs, builder.nodes, outputs))


def sliced(builder: Builder, value: Value, axis: int, span: range, site: Site | None) -> Value:
    if len(span) == value.shape[axis]:
        return value
    starts = tuple(span.start if a == axis else 0 for a in range(len(value.shape)))
    limits, shape = (Rows(axis).shape(value.shape, n) for n in (span.stop, len(span)))
    params = dict(start_indices=starts, limit_indices=limits, strides=None)
    site = site and site._replace(op="slice", fusion=None)
    return builder.add(
        primitives.slice_p, [value], [value.aval.update(shape=shape)], site, **params
    )[0]


def traced(
    builder: Builder,
    fun: Callable[..., Any],
    operands: Sequence[Value],
    site: Site | None,
    **changes: Any,
) -> Value:
    """Adds the ops of a function of arrays, as made for this site."""
    assert site is not None
    with site.context.manager:
        graph = build.trace(lambda *xs: [fun(*xs)], [v.aval for v in operands])

    def copy(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        return builder.copy(node, inputs, site=site._replace(op=node.name, fusion=None), **changes)

    return builder.inline(graph, operands, copy)[0]
