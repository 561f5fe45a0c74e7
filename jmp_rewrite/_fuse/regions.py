"""Row-wise ops from a product on, as a graph of their own that can be resized to fewer rows.

Blocks and tiles each say which ops those are, and where the rows are in their results.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from jmp_rewrite._compat import Aval, Call
from jmp_rewrite._cost.fusion import fuses
from jmp_rewrite._fuse import precision, sites
from jmp_rewrite._ir import axes, build, ops, products
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value
from jmp_rewrite._ir.outcomes import Outcome
from jmp_rewrite._kernels.rows import Rows

# JAX's elementwise functions with custom derivatives, which must be traced again for a new size.
_RETRACEABLE: dict[str, Callable[..., jax.Array]] = {
    "logaddexp": jnp.logaddexp,
    "xlogy": jax.scipy.special.xlogy,
    "xlog1py": jax.scipy.special.xlog1py,
}

Places = Mapping[Value, Rows]  # Where one axis is, in each value that has it.


class Region(NamedTuple):
    body: Graph  # An output without rows is a sum over them.
    rows: Places
    keys: Places  # Of an attention, in what is made from its scores.
    site: Site  # Of the call that runs it. The body's sites are relative to this.
    operands: Sequence[Value]  # Of that call, for each of the body's inputs.
    results: Sequence[Value]
    counters: Sequence[Node]  # New nodes before the call, which number the rows.

    def resized(self, rows: int, keys: range | None = None) -> Graph:
        """The body on inputs with so many rows. With `keys`, it reads only those."""
        builder = Builder()

        def aval(v: Value) -> Aval:
            shape = self.rows[v].shape(v.shape, rows) if v in self.rows else v.shape
            shape = self.keys[v].shape(shape, len(keys)) if keys and v in self.keys else shape
            return v.aval.update(shape=shape)

        def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            if keys and (found := places(node, self.keys)):
                operands = [
                    sliced(builder, new, place, keys, node.site) if v not in self.keys else new
                    for v, new, place in zip(node.inputs, operands, found, strict=False)
                ]
            avals = list(map(aval, node.outputs))
            if node.name == "slice" and operands[0].shape == avals[0].shape:
                return operands
            if fun := _retraceable(node):
                return [build.add_traced(builder, fun, operands, node.site, kept=node.kept)]
            return builder.copy(node, operands, avals, params=axes.params_for(node, avals[0].shape))

        inputs = [Value(aval(v)) for v in self.body.inputs]
        outputs = builder.inline(self.body, inputs, visit)
        return Graph(inputs, builder.nodes, outputs)

    def as_a_call(self, name: str, call: Call, bodies: Sequence[Graph], *more: Value) -> list[Node]:
        """The nodes that take its place. The bodies have float32 for half, and `more` operands."""
        site, operands = self.site._replace(op=name), [*self.operands, *more]
        node = Node(name, None, {}, ops.UNKNOWN, site, operands, self.results, call, bodies)
        return [*self.counters, *precision.between_casts(node)]

    def structure(self) -> Hashable:
        """Equal for regions that have the same ops, as alike layers do."""
        values = [*self.body.inputs, *(v for node in self.body.nodes for v in node.outputs)]
        numbers = {v: i for i, v in enumerate(values)}
        found: list[Hashable] = [(v.aval, self.rows.get(v)) for v in values]
        for node in self.body.nodes:
            assert node.site is not None
            site = node.site
            constant = lambda v: v if v.scalar is None else (v.aval, v.scalar)
            operands = tuple(numbers.get(v, constant(v)) for v in node.inputs)
            where = site.scope, node.is_product and site.number, site.backward, site.context
            found.append(
                (node.primitive, *node.params.items(), operands, node.kept, node.asked, where)
            )
        return tuple(found)


def extract(
    nodes: Sequence[Node],
    results: Sequence[Value],
    rows: Places,
    keys: Places,
    site: Site,
    outcome: Outcome,
) -> Region:
    """Copies the nodes, and the cheap ops that make their large masks and one-hot labels.

    The first node is the product, and its site gets the `outcome`.
    """
    builder, counters, product = Builder(), Builder(), nodes[0]
    operands: dict[Value, Value] = {}  # For each input of the body.
    new_rows: dict[Value, Rows | None] = {}
    columns = products.free_size(product, (places(product, rows) or []).index(None))
    large = columns * product.outputs[0].shape[rows[product.outputs[0]].axis]

    def copy(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        assert node.site is not None
        own = sites.relative(node.site, site)
        own = own._replace(fusion=outcome) if node is product else own
        return builder.copy(node, inputs, site=own)

    @functools.cache
    def as_an_input(value: Value, place: Rows | None) -> Value:
        new = Value(value.aval)
        operands[new], new_rows[new] = value, place
        return new

    @functools.cache
    def provided(value: Value, place: Rows | None) -> Value:
        if value.constant is not None and not value.shape:
            return value
        node, sources = value.node, _cheap_sources(value, place, large)
        if not node or sources is None or least_bytes(value, place) > value.bytes:
            return as_an_input(value, place)
        if place and node.name == "iota" and node.params["dimension"] == place.axis:
            node = _as_a_broadcast(node, counters)
            (new,) = copy(node, [as_an_input(node.inputs[0], place._replace(axis=0))])
        else:
            (new,) = copy(node, [provided(*source) for source in sources])
        new_rows[new] = place
        return new

    @functools.cache
    def least_bytes(value: Value, place: Rows | None) -> int:
        """Of the operands from which the body could make it. A random mask's bits are larger."""
        if (sources := _cheap_sources(value, place, large)) is None:
            return value.bytes * bool(value.shape)
        return sum(min(v.bytes, least_bytes(v, its_place)) for v, its_place in sources)

    made: dict[Value, Value] = {}
    for node in nodes:
        found, provide = places(node, rows) or [], as_an_input if node is product else provided
        inputs = [made.get(v) or provide(v, found[i]) for i, v in enumerate(node.inputs)]
        made.update(zip(node.outputs, copy(node, inputs), strict=True))
    new_rows |= {new: rows.get(v) for v, new in made.items()}
    return Region(
        body=Graph(list(operands), builder.nodes, [made[v] for v in results]),
        rows={v: place for v, place in new_rows.items() if place},
        keys={made[v]: place for v, place in keys.items()},
        site=site,
        operands=list(operands.values()),
        results=results,
        counters=counters.nodes,
    )


def places(node: Node, known: Places) -> list[Rows | None] | None:
    """Where an axis is in each operand and result, given where it is in some.

    `None` if the op does not treat each slice along it alike, or if those places disagree.
    """
    given = [(i, known[v]) for i, v in enumerate([*node.inputs, *node.outputs]) if v in known]
    if not given:
        return None
    position, place = given[0]
    options: list[list[Rows | None]]
    if axes.is_a_reshape(node):
        shapes = node.inputs[0].shape, node.outputs[0].shape
        both = [_reshaped(place, shapes[position], shape) for shape in shapes]
        options = [both] if all(both) else []
    else:
        shared = axes.shared_axes(node, elementwise=bool(_retraceable(node)))
        options = [[None if a is None else place._replace(axis=a) for a in s] for s in shared]
    return next((found for found in options if all(found[i] == p for i, p in given)), None)


def sliced(
    builder: Builder, value: Value, place: Rows | None, span: range, site: Site | None
) -> Value:
    """For a place that fills its axis. A value without one is returned whole."""
    if not place or len(span) == value.shape[place.axis]:
        return value
    starts = place.shape((0,) * len(value.shape), span.start)
    limits, shape = (place.shape(value.shape, n) for n in (span.stop, len(span)))
    params = dict(start_indices=starts, limit_indices=limits, strides=None)
    site, aval = site and site._replace(op="slice", fusion=None), value.aval.update(shape=shape)
    return builder.add(primitives.slice_p, [value], [aval], site, **params)[0]


def float32_bytes(dot: Node) -> int:
    """Of its result. Tiles are sized by this, however the result is held."""
    return 4 * dot.outputs[0].size


def _cheap_sources(
    value: Value, place: Rows | None, large: int
) -> list[tuple[Value, Rows | None]] | None:
    """The operands of its op and their rows, if the body may run that op itself."""
    node = value.node
    if node and value.scalar is not None and not value.shape:  # So that it stays known.
        return [(v, None) for v in node.inputs]
    if not node or not place or value.size < large:
        return None
    found = places(node, {value: place})
    is_cheap = len(node.outputs) == 1 and node.movable and fuses(node)
    return list(zip(node.inputs, found, strict=False)) if found and is_cheap else None


def _as_a_broadcast(iota: Node, counters: Builder) -> Node:
    """The same values, from a line of numbers that is split like any other operand."""
    (result,), axis = iota.outputs, iota.params["dimension"]
    aval = jax.core.ShapedArray((result.shape[axis],), result.dtype)
    params = dict(iota.params, shape=aval.shape, dimension=0, sharding=None)
    line, name = counters.copy(iota, [], [aval], params=params), "broadcast_in_dim"
    params = dict(shape=result.shape, broadcast_dimensions=(axis,), sharding=None)
    return Node(
        name, primitives.broadcast_in_dim_p, params, ops.OPS[name], iota.site, line, [result]
    )


def _retraceable(node: Node) -> Callable[..., jax.Array] | None:
    return _RETRACEABLE.get(node.call.jax_function or "") if node.call else None


def _reshaped(rows: Rows, old: tuple[int, ...], new: tuple[int, ...]) -> Rows | None:
    before = math.prod(old[: rows.axis]) * rows.outer
    after = math.prod(old[rows.axis + 1 :]) * rows.inner
    for axis in range(len(new)):
        major, minor = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        if before % major == 0 and after % minor == 0:
            return Rows(axis, before // major, after // minor, rows.start)
    return None
