"""Splits a region by its rows: into blocks, which are written out, or tiles, which are a loop."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

from jmp_rewrite._compat import Aval, Branch, Call, Kind
from jmp_rewrite._fuse import precision, regions, sharing
from jmp_rewrite._fuse.regions import Region
from jmp_rewrite._ir import axes, build, ops
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value, pruned
from jmp_rewrite._ir.outcomes import Outcome, SoftmaxRole
from jmp_rewrite._kernels.rows import Rows, map_tiles


class Splitter(NamedTuple):
    region: Region
    outcome: Outcome  # Each part's first product gets it.
    half: np.dtype

    def loop(self, size: int) -> Node:
        """A node that runs the region on tiles of `size` rows."""
        region = self.region
        sizes = [size, *filter(None, [region.length % size])]
        in_rows = [rows for _, rows in region.inputs]
        out_rows = [region.rows.get(v) for v in region.outputs]
        call = Call(
            Kind.LOOP,
            [Branch(None, range(len(in_rows)))] * len(sizes),
            functools.partial(map_tiles, region.length, size, in_rows, out_rows),
            summed=[i for i, rows in enumerate(in_rows) if rows is None],
            repeats=region.length // size,
        )
        assert region.product.site is not None
        site = sharing.empty_site(region.product.site)._replace(op="scan")
        operands, bodies = [v for v, _ in region.inputs], list(map(self.body, sizes))
        return Node("scan", None, {}, ops.UNKNOWN, site, operands, region.outputs, call, bodies)

    def block(self, builder: Builder, body: Graph, inputs: Sequence[Value], rows: range) -> Value:
        """Adds a body, on these rows of the region's whole inputs."""
        site = self.region.nodes[-1].site
        operands = [
            _sliced(builder, v, place.axis, rows, site) if place else v
            for v, (_, place) in zip(inputs, self.region.inputs, strict=True)
        ]
        return builder.inline(body, operands)[0]

    def body(self, size: int, keys: range | None = None, weight: float | None = None) -> Graph:
        """The region's ops on inputs with `size` rows. It takes and returns float32 for half.

        For an attention, they may read only some `keys`, and a `weight` may replace the softmax.
        """
        region, builder = self.region, Builder()

        def aval(v: Value, rows: Rows | None, its_keys: Rows | None = None) -> Aval:
            shape = rows.shape(v.shape, size) if rows else v.shape
            return v.aval.update(
                shape=its_keys.shape(shape, len(keys)) if its_keys and keys else shape
            )

        inputs = [Value(aval(*found)) for found in region.inputs]
        new = dict(zip(region.inputs, inputs, strict=True))
        for node, places in zip(region.nodes, region.node_rows, strict=True):
            values = list(zip([*node.inputs, *node.outputs], places, strict=True))
            count, key_places = len(node.inputs), region.keys.get(node, [None] * len(values))
            operands = [new.get(value, value[0]) for value in values[:count]]
            for i, place in enumerate(key_places[:count]):
                if keys and place and node.inputs[i] not in region.rows:
                    operands[i] = _sliced(builder, operands[i], place.axis, keys, node.site)
            avals = [aval(*v, place) for v, place in zip(values, key_places, strict=True)][count:]
            results = self._copy(builder, node, operands, avals, weight)
            new.update(zip(values[count:], results, strict=True))
        outputs = [new[v, region.rows.get(v)] for v in region.outputs]
        return precision.widened(pruned(Graph(inputs, builder.nodes, outputs)), self.half)

    def _copy(
        self,
        builder: Builder,
        node: Node,
        operands: Sequence[Value],
        avals: Sequence[Aval],
        weight: float | None,
    ) -> Sequence[Value]:
        if node is self.region.product and node.site:
            return builder.copy(node, operands, avals, site=node.site._replace(fusion=self.outcome))
        if node.name == "slice" and operands[0].shape == avals[0].shape:
            return operands
        if fun := regions.retraceable(node):
            return [build.add_traced(builder, fun, operands, node.site, kept=node.kept)]
        params = axes.params_for(node, avals[0].shape)
        if node.name == "softmax" and self.region.keys:
            if weight:
                even = functools.partial(jnp.full_like, fill_value=weight)
                return [build.add_traced(builder, even, operands, node.site)]
            params["role"] = SoftmaxRole.ATTENTION
        return builder.copy(node, operands, avals, params=params)


def _sliced(builder: Builder, value: Value, axis: int, span: range, site: Site | None) -> Value:
    if len(span) == value.shape[axis]:
        return value
    starts = tuple(span.start if a == axis else 0 for a in range(len(value.shape)))
    limits, shape = (Rows(axis).shape(value.shape, n) for n in (span.stop, len(span)))
    params = dict(start_indices=starts, limit_indices=limits, strides=None)
    site, aval = site and site._replace(op="slice", fusion=None), value.aval.update(shape=shape)
    return builder.add(primitives.slice_p, [value], [aval], site, **params)[0]
