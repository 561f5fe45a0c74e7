"""Finds the row-wise ops that a product's large result passes through before it is small again."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

from jmp_rewrite import _cost
from jmp_rewrite._fuse import precision
from jmp_rewrite._fuse.attention import Attention
from jmp_rewrite._fuse.layouts import contracts
from jmp_rewrite._ir import axes, products
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.outcomes import Pattern
from jmp_rewrite._kernels.rows import Rows

# JAX's elementwise functions with custom derivatives, which must be traced again for a block.
_RETRACEABLE: dict[str, Callable[..., jax.Array]] = {
    "logaddexp": jnp.logaddexp,
    "xlogy": jax.scipy.special.xlogy,
    "xlog1py": jax.scipy.special.xlog1py,
}


_Key = tuple[Value, Rows | None]


@dataclasses.dataclass
class Region:
    pattern: Pattern
    product: Node
    length: int
    bytes_per_row: int
    nodes: list[Node]  # Cheap ones that make masks and labels, and then those from the product on.
    node_rows: list[list[Rows | None]]  # For each one's operands and results.
    rows: dict[Value, Rows]
    inputs: list[_Key]
    outputs: list[Value]  # One without rows is a sum over them.
    positions: list[Node]  # New nodes that count the rows, outside the loop.
    # For an attention in blocks, where the keys are in each node's operands and result.
    keys: dict[Node, list[Rows | None]] = dataclasses.field(default_factory=dict)


def float32_bytes(dot: Node) -> int:
    """Of its result. Tiles are sized by this, however the result is held."""
    return 4 * dot.outputs[0].size


def retraceable(node: Node) -> Callable[..., jax.Array] | None:
    return _RETRACEABLE.get(node.call.jax_function or "") if node.call else None


def around(graph: Graph, dot: Node, tile_bytes: int, half: np.dtype) -> Region | None:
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
    found = [region for a in local if (region := _RegionSearch(graph, dot, a).grown())]
    fitting = (region for region in found if region.bytes_per_row <= tile_bytes)
    return next(fitting, min(found, key=lambda region: region.bytes_per_row, default=None))


def of_attention(graph: Graph, attention: Attention) -> Region | None:
    """`None` unless its rows and its keys are each one whole axis that is not sharded."""
    nodes, layout, roles = attention.nodes, attention.scores.layout, attention.roles
    if not roles.rows or roles.rows not in layout or roles.keys not in layout:
        return None
    search = _RegionSearch(graph, nodes[0], layout.index(roles.rows))
    for node in nodes[1:]:
        if not search.add(node, [i for i, v in enumerate(node.inputs) if v in search.rows]):
            return None
    region = search.region(Pattern.ATTENTION, nodes, list(nodes[-1].outputs))
    region.keys = _keys_of(attention, Rows(layout.index(roles.keys)))
    places = [*region.inputs, *region.rows.items()]
    places += [
        pair for n, found in region.keys.items() for pair in zip(n.inputs, found, strict=False)
    ]
    can_slice = all(p.fill_the_axis and not v.aval.sharding.spec[p.axis] for v, p in places if p)
    return region if region.keys and can_slice else None


def _keys_of(attention: Attention, start: Rows) -> dict[Node, list[Rows | None]]:
    """Follows the keys as the rows are followed, but through the softmax. Empty if that fails."""
    first, *middle, second = attention.nodes
    found, keys = {first: _rows_of(first, 2, start) or []}, {first.outputs[0]: start}
    for node in middle:
        i, given = next((i, keys[v]) for i, v in enumerate(node.inputs) if v in keys)
        places: list[Rows | None] | None
        places = [given, given] if node is attention.softmax else _rows_of(node, i, given)
        if not places or not places[-1] or not places[-1].fill_the_axis:
            return {}
        found[node], keys[node.outputs[0]] = places, places[-1]
    i, given = next((i, keys[v]) for i, v in enumerate(second.inputs) if v in keys)
    summed = zip(*products.contracting_axes(second), strict=True)
    found[second] = [*map(Rows, next(pair for pair in summed if pair[i] == given.axis)), None]
    return found


class _RegionSearch:
    def __init__(self, graph: Graph, dot: Node, axis: int) -> None:
        self.graph, self.dot, self.length = graph, dot, dot.outputs[0].shape[axis]
        self.rows = {dot.outputs[0]: Rows(axis)}
        self.found = {dot: _rows_of(dot, len(dot.inputs), Rows(axis)) or []}
        operand = 0 if self.found[dot][0] else 1
        self.columns = products.free_size(dot, 1 - operand)
        self.bytes_per_row = float32_bytes(dot) // self.length
        self.cheap: list[tuple[Node, list[Rows | None]]] = []
        self.inputs: dict[_Key, None] = {}
        self.positions, self._seen = Builder(), set[_Key]()
        self._sources: dict[_Key, int] = {}

    def grown(self) -> Region | None:
        if not self._grow() or not (pattern := self._pattern()):
            return None
        nodes = [node for node in self.graph.nodes if node in self.found]
        outputs = [
            v
            for node in nodes
            for v in node.outputs
            if any(reader not in self.found for reader in self.graph.readers[v])
        ]
        # Parts of the result count together, such as the thirds of a projection to q, k and v.
        parts = sum(v.size for v in outputs if v in self.rows and v.node and not contracts(v.node))
        is_large = self._has_the_columns(parts) or self.dot.outputs[0] in outputs
        if not outputs or is_large or self._reads_its_own(outputs):
            return None
        return self.region(pattern, nodes, outputs)

    def region(self, pattern: Pattern, nodes: Sequence[Node], outputs: list[Value]) -> Region:
        for node in nodes:
            for v, rows in zip(node.inputs, self.found[node], strict=False):
                if v not in self.rows:
                    self._provide(v, rows, node is not self.dot)
        steps = [*self.cheap, *((node, self.found[node]) for node in nodes)]
        return Region(
            pattern=pattern,
            product=self.dot,
            length=self.length,
            bytes_per_row=self.bytes_per_row,
            nodes=[node for node, _ in steps],
            node_rows=[rows for _, rows in steps],
            rows=self.rows,
            inputs=list(self.inputs),
            outputs=outputs,
            positions=self.positions.nodes,
        )

    def _is_wide(self, value: Value) -> bool:
        """Whether a value of the region still has the product's columns."""
        is_contracted = value.node is not self.dot and value.node and contracts(value.node)
        return value in self.rows and not is_contracted and self._has_the_columns(value.size)

    def _has_the_columns(self, size: int) -> bool:
        """Whether this is half of the product's elements or more."""
        return size >= self.length * self.bytes_per_row // 8 and self.columns > 2

    def _grow(self) -> bool:
        """Adds each reader of a wide value, and the row-wise ops that lead from one to another."""
        reached = {self.dot.outputs[0]}
        required = {self.dot}
        start = self.graph.nodes.index(self.dot) + 1
        pending = set(self.graph.readers[self.dot.outputs[0]])
        for node in self.graph.nodes[start:]:
            if not pending:
                break
            if reached.isdisjoint(node.inputs):
                continue
            reached.update(node.outputs)
            known = [i for i, v in enumerate(node.inputs) if v in reached]
            is_required = node in pending
            pending.discard(node)
            if not all(node.inputs[i] in self.rows for i in known) or not self.add(node, known):
                if is_required:
                    return False
            elif is_required:
                required.add(node)
                pending.update(
                    r for v in node.outputs if self._is_wide(v) for r in self.graph.readers[v]
                )
        for node in reversed(list(self.found)):
            if node in required:
                required.update(v.node for v in node.inputs if v.node and v in self.rows)
            else:
                del self.found[node]
                for v in node.outputs:
                    self.rows.pop(v, None)
        return not pending

    def add(self, node: Node, known: list[int]) -> bool:
        operand, rows = node.inputs[known[0]], self.rows[node.inputs[known[0]]]
        if not node.movable:
            return False
        if node.name == "reduce_sum" and rows.axis in node.params["axes"]:
            self.found[node] = [rows, None]
            return True
        if node.name == "slice" and node.outputs[0].shape[rows.axis] != operand.shape[rows.axis]:
            return self._drop_rows(node, rows)
        found = _rows_of(node, known[0], rows)
        if not found or any(found[i] != self.rows[node.inputs[i]] for i in known):
            return False
        self.found[node] = found
        self.rows.update(zip(node.outputs, filter(None, found[len(node.inputs) :]), strict=True))
        return True

    def _drop_rows(self, node: Node, rows: Rows) -> bool:
        """For `logits[:, :-1]`: the earlier ops then run on the remaining rows alone."""
        (operand,), (result,) = node.inputs, node.outputs
        length, start = result.shape[rows.axis], node.params["start_indices"][rows.axis]
        # Nothing but this slice may be computed from the rows that it drops.
        made = [v for earlier in self.found for v in earlier.outputs]
        readers = {reader for v in made for reader in self.graph.readers[v]}
        if (
            not rows.fill_the_axis
            or rows.shape(operand.shape, length) != result.shape
            or any(stride != 1 for stride in node.params["strides"] or ())
            or not all(v in self.rows for v in made)
            or not readers <= {node, *self.found}
            or not length
        ):
            return False
        shifted = lambda rows: rows and rows._replace(start=rows.start + start)
        self.found = {n: list(map(shifted, found)) for n, found in self.found.items()}
        self.rows = {v: shifted(found) for v, found in self.rows.items()}
        self.found[node], self.rows[result], self.length = [self.rows[operand], rows], rows, length
        return True

    def _pattern(self) -> Pattern | None:
        """`None` for a hidden layer."""
        others = [node for node in self.found if node is not self.dot]
        if not any(map(contracts, others)):
            return Pattern.LOSS
        families = {node.op.family for node in others}
        if any(n.name == "softmax" for n in others) or {Family.EXP, Family.SUM} <= families:
            return Pattern.ATTENTION
        # Experts' layers are batched too, but their weights are given, and not square with rows.
        keys = self.dot.inputs[self.found[self.dot].index(None)]
        is_computed = _cost.buffer_of(keys).node or keys.made_by("transpose")
        has_keys = self.columns == self.length or is_computed
        return Pattern.ATTENTION if products.batch_axes(self.dot)[0] and has_keys else None

    def _reads_its_own(self, outputs: list[Value]) -> bool:
        """Whether an op of the region needs a result that exists only after the loop."""
        later: set[Value] = set()
        for node in self.graph.nodes:
            if node in self.found:
                if any(
                    v in later or (v.node in self.found and v not in self.rows) for v in node.inputs
                ):
                    return True
            elif any(v in later or v in outputs for v in node.inputs):
                later.update(node.outputs)
        return False

    def _provide(self, value: Value, rows: Rows | None, may_compute: bool) -> None:
        """Makes a large mask or one-hot label in each block. Anything else is an operand."""
        if (value, rows) in self._seen or (value.constant is not None and not value.shape):
            return
        self._seen.add((value, rows))
        maker = self._maker(value, rows) if may_compute else None
        if not maker or self._source_bytes(value, rows) > value.bytes:
            self.inputs[value, rows] = None
            return
        node, found = maker
        if rows and node.name == "iota" and node.params["dimension"] == rows.axis:
            node, found = self._positions(node, rows), [rows._replace(axis=0), rows]
        for v, operand_rows in zip(node.inputs, found, strict=False):
            self._provide(v, operand_rows, True)
        self.cheap.append((node, found))

    def _maker(self, value: Value, rows: Rows | None) -> tuple[Node, list[Rows | None]] | None:
        node = value.node
        if node and value.scalar is not None and not value.shape:  # So that it stays known.
            return node, [None] * (len(node.inputs) + 1)
        if not node or not rows or value.size < self.length * self.columns:
            return None
        found = _rows_of(node, len(node.inputs), rows)
        is_cheap = len(node.outputs) == 1 and node.movable and _cost.fuses(node)
        return (node, found) if found and is_cheap else None

    def _source_bytes(self, value: Value, rows: Rows | None) -> int:
        """The least that a block's operands take, to make it. A random mask's bits are larger."""
        if (value, rows) not in self._sources:
            size = value.bytes * bool(value.shape)
            if maker := self._maker(value, rows):
                pairs = zip(maker[0].inputs, maker[1], strict=False)
                size = sum(min(v.bytes, self._source_bytes(v, r)) for v, r in pairs)
            self._sources[value, rows] = size
        return self._sources[value, rows]

    def _positions(self, iota: Node, rows: Rows) -> Node:
        """The same values as a broadcast, whose operand is split like any other."""
        (result,) = iota.outputs
        shape = (result.shape[rows.axis],)
        aval = jax.core.ShapedArray(shape, result.dtype)
        params = dict(iota.params, shape=shape, dimension=0, sharding=None)
        line = self.positions.copy(iota, [], [aval], params=params)
        params = dict(shape=result.shape, broadcast_dimensions=(rows.axis,), sharding=None)
        (made,) = Builder().add(
            primitives.broadcast_in_dim_p, line, [result.aval], iota.site, **params
        )
        assert made.node is not None
        made.node.outputs = iota.outputs
        return made.node


def _rows_of(node: Node, position: int, rows: Rows) -> list[Rows | None] | None:
    """The rows of each operand and result, from those of one of them."""
    if node.name == "reshape" and node.params["dimensions"] is None:
        shapes = node.inputs[0].shape, node.outputs[0].shape
        other = _reshaped(rows, shapes[position], shapes[1 - position])
        return other and ([other, rows] if position else [rows, other])
    for shared in axes.parallel_axes(node, elementwise=bool(retraceable(node))):
        if shared[position] == rows.axis:
            return [None if a is None else rows._replace(axis=a) for a in shared]
    return None


def _reshaped(rows: Rows, old: tuple[int, ...], new: tuple[int, ...]) -> Rows | None:
    before = math.prod(old[: rows.axis]) * rows.outer
    after = math.prod(old[rows.axis + 1 :]) * rows.inner
    for axis in range(len(new)):
        major, minor = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        if before % major == 0 and after % minor == 0:
            return Rows(axis, before // major, after // minor, rows.start)
    return None
