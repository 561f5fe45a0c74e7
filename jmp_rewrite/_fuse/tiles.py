"""Runs large scores and logits in tiles of rows, which the backward pass computes again.

A region starts at a product, and holds whatever is computed from it that still has its columns.
The user's own ops run on each tile, so any score function or loss will do if it is row-wise.
"""

import functools

import numpy as np

from jmp_rewrite._compat import Branch, Call, Kind
from jmp_rewrite._cost.fusion import buffer_of
from jmp_rewrite._fuse import precision, regions, sites
from jmp_rewrite._fuse.layouts import contracts
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Graph, Node, Value, pruned, spliced
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route
from jmp_rewrite._kernels.rows import Rows, map_tiles


def tile(graph: Graph, tile_bytes: int, half: np.dtype, parts_of: Outcome | None = None) -> Graph:
    """With `parts_of`, the graph holds the blocks of that attention, and each is recomputed."""
    graph, tried = pruned(graph), 0
    is_large = lambda dot: dot.site.fusion if parts_of else regions.float32_bytes(dot) > tile_bytes
    while True:
        large = [n for n in graph.nodes if n.name == "dot_general" and is_large(n)]
        if tried == len(large):
            return graph
        if found := _best_search(graph, large[tried], tile_bytes, half):
            loop = _loop(found, tile_bytes, half, parts_of)
            graph = spliced(graph, {node: [] for node in found.nodes} | {found.dot: loop})
        else:
            tried += 1


def _best_search(graph: Graph, dot: Node, tile_bytes: int, half: np.dtype) -> "_Search | None":
    result = dot.outputs[0]
    floats = [result, *(v for v in dot.inputs if v.is_half)]
    if not all(precision.may_fuse(v, half) for v in floats):
        return None
    if not all(isinstance(size, int) for size in result.shape):
        return None
    batch = len(products.batch_axes(dot)[0])
    split = batch + len(products.free_axes(dot, 0))
    # The sequence before the batch, which is usually sharded.
    candidates = [*reversed(range(batch, split)), *reversed(range(split, len(result.shape)))]
    local = (a for a in candidates if result.shape[a] > 1 and not result.aval.sharding.spec[a])
    searches = (_Search(graph, dot, a, other=int(a < split)) for a in local)
    found = (search for search in searches if search.succeeds())
    # The first whose rows fit in a tile, or else the one with the smallest rows.
    return min(found, key=lambda search: max(search.bytes_per_row, tile_bytes), default=None)


def _loop(found: "_Search", tile_bytes: int, half: np.dtype, outcome: Outcome | None) -> list[Node]:
    pattern = found.pattern()
    assert pattern is not None and found.dot.site is not None
    length, most = found.length, max(1, tile_bytes // found.bytes_per_row)
    count = -(-length // most)
    # Tiles that divide the rows evenly need no second copy of the ops.
    size = next((length // n for n in range(count, 2 * count) if length % n == 0), most)
    outcome = outcome or Outcome(pattern, Route.TILES, f"in blocks of {size} of its {length} rows")
    site, outcome = sites.empty(found.dot.site), outcome._replace(tile_rows=size)
    region = regions.extract(found.nodes, found.results(), found.rows, {}, site, outcome)
    bodies = [precision.widened(region.resized(n), half) for n in (size, length % size) if n]
    in_rows = [region.rows.get(v) for v in region.body.inputs]
    out_rows = [region.rows.get(v) for v in region.body.outputs]
    call = Call(
        Kind.LOOP,
        [Branch(None, range(len(in_rows)))] * len(bodies),
        functools.partial(map_tiles, length, size, in_rows, out_rows),
        summed=[i for i, rows in enumerate(in_rows) if rows is None],
        repeats=length // size,
    )
    return region.as_a_call("scan", call, bodies)


class _Search:
    """For the row-wise ops that a product's result passes through before it is small again."""

    def __init__(self, graph: Graph, dot: Node, axis: int, other: int) -> None:
        """The rows are this axis of the result. The `other` operand gives it its columns."""
        self.graph, self.dot, self.other = graph, dot, dot.inputs[other]
        self.length, self.columns = dot.outputs[0].shape[axis], products.free_size(dot, other)
        self.bytes_per_row = regions.float32_bytes(dot) // self.length
        self.nodes, self.rows = [dot], {dot.outputs[0]: Rows(axis)}

    def succeeds(self) -> bool:
        if not self._grow() or not self.pattern() or not (results := self.results()):
            return False
        # Parts of the result count together, such as the thirds of a projection to q, k and v.
        parts = sum(v.size for v in results if v in self.rows and v.node and not contracts(v.node))
        return not self._has_the_columns(parts) and self.dot.outputs[0] not in results

    def results(self) -> list[Value]:
        made = (v for node in self.nodes for v in node.outputs)
        return [v for v in made if any(r not in self.nodes for r in self.graph.readers[v])]

    def pattern(self) -> Pattern | None:
        """`None` for a hidden layer."""
        later = self.nodes[1:]
        if not any(map(contracts, later)):
            return Pattern.LOSS
        families = {node.op.family for node in later}
        if any(n.name == "softmax" for n in later) or {Family.EXP, Family.SUM} <= families:
            return Pattern.ATTENTION
        # Experts' layers are batched too, but their weights are given, and not square with rows.
        is_computed = buffer_of(self.other).node or self.other.made_by("transpose")
        has_keys = self.columns == self.length or is_computed
        return Pattern.ATTENTION if products.batch_axes(self.dot)[0] and has_keys else None

    def _is_wide(self, value: Value) -> bool:
        """Whether a value of the region still has the product's columns."""
        is_contracted = value.node is not self.dot and value.node and contracts(value.node)
        return value in self.rows and not is_contracted and self._has_the_columns(value.size)

    def _has_the_columns(self, size: int) -> bool:
        """Whether this is half of the product's elements or more."""
        return size >= self.length * self.bytes_per_row // 8 and self.columns > 2

    def _grow(self) -> bool:
        """Adds each reader of a wide value, and the row-wise ops that lead from one to another."""
        reached, readers = {self.dot.outputs[0]}, self.graph.readers
        required = {self.dot, *readers[self.dot.outputs[0]]}
        for node in self.graph.nodes[self.graph.nodes.index(self.dot) + 1 :]:
            if required.issubset(self.nodes):
                break
            if not (given := reached.intersection(node.inputs)):
                continue
            reached.update(node.outputs)
            # A value without rows, such as a sum over them, exists only after the loop.
            is_added = all(v in self.rows for v in given) and self._add(node)
            if node in required and not is_added:
                return False
            if node in required:
                required.update(r for v in node.outputs if self._is_wide(v) for r in readers[v])
        for node in reversed(self.nodes):
            if node in required:
                required.update(v.node for v in node.inputs if v in self.rows)
        self.nodes = [node for node in self.nodes if node in required]
        return None not in required

    def _add(self, node: Node) -> bool:
        found = regions.places(node, self.rows)
        if not found and node.name == "slice":
            return self._drop_rows(node)
        # A product that sums over the rows would be rounded in each tile.
        if not found or not node.movable or (node.is_product and not found[-1]):
            return False
        self.nodes.append(node)
        self.rows.update(zip(node.outputs, filter(None, found[len(node.inputs) :]), strict=False))
        return True

    def _drop_rows(self, node: Node) -> bool:
        """For `logits[:, :-1]`: the earlier ops then run on the remaining rows alone."""
        (operand,), (result,), rows = node.inputs, node.outputs, self.rows[node.inputs[0]]
        length, start = result.shape[rows.axis], node.params["start_indices"][rows.axis]
        # Nothing but this slice may be computed from the rows that it drops.
        made = [v for earlier in self.nodes for v in earlier.outputs]
        readers = {reader for v in made for reader in self.graph.readers[v]}
        if (
            not rows.fill_the_axis
            or rows.shape(operand.shape, length) != result.shape
            or any(stride != 1 for stride in node.params["strides"] or ())
            or not all(v in self.rows for v in made)
            or not readers <= {node, *self.nodes}
            or not length
        ):
            return False
        self.rows = {v: old._replace(start=old.start + start) for v, old in self.rows.items()}
        self.rows[result], self.length = rows, length
        self.nodes.append(node)
        return True
