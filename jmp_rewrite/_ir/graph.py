"""The graph: traced code, fused code, the rewritten program and its derivative are all one."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import dtypes, lax
from jax.extend.core import primitives
from jax.sharding import get_abstract_mesh

from jmp_rewrite import _compat
from jmp_rewrite._compat import Aval, Call, Kind
from jmp_rewrite._ir import ops
from jmp_rewrite._ir.outcomes import Outcome, SoftmaxRole
from jmp_rewrite._ir.reasons import Note, Reason

FLOAT32 = np.dtype("float32")
HALF_BYTES = 2
HALVES = (np.dtype(jnp.bfloat16), np.dtype("float16"))
_SYMBOLIC_SIZE = 128  # Any large value ranks tensors the same way.


class Value:
    """An input, a constant, or the result of a node."""

    __slots__ = ("aval", "constant", "dtype", "is_float32", "node", "scalar", "shape")

    def __init__(self, aval: Aval, node: "Node | None" = None, constant: Any = None) -> None:
        self.aval, self.node, self.constant = aval, node, constant
        is_array = _compat.is_array(aval)
        self.dtype: Any = aval.dtype if is_array else None
        self.shape: tuple[Any, ...] = aval.shape if is_array else ()
        self.is_float32: bool = is_array and aval.dtype == FLOAT32
        self.scalar: float | None = None  # The number in every element, if that is known.

    @property
    def size(self) -> int:
        return size_of(self.shape)

    @property
    def bytes(self) -> int:
        return math.ceil(self.size * _bits(self.dtype) / 8)

    @property
    def is_half(self) -> bool:
        return self.dtype is not None and self.dtype in HALVES

    @property
    def is_inexact(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def may_be_sharded(self) -> bool:
        """Whether XLA may split it, or what it is made from, among several devices."""
        meshes = get_abstract_mesh(), self.aval.sharding.mesh
        return any(
            n > 1 for m in meshes for axis, n in m.shape.items() if axis not in m.manual_axes
        )

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node and self.node.name in names else None

    def aval_in(self, dtype: np.dtype) -> Aval:
        return self.aval.update(dtype=dtype, weak_type=False)


def is_real(dtype: np.dtype) -> bool:
    """Whether NumPy can compare and convert its values. It has no kind for bfloat16."""
    return getattr(dtype, "kind", "") in tuple("biuf") or dtype in HALVES


@functools.cache
def _bits(dtype: np.dtype | None) -> int:
    """XLA packs numbers of fewer than 8 bits. A key, which is no number, has its own size."""
    if dtype is not None and jnp.issubdtype(dtype, jnp.number):
        return dtypes.itemsize_bits(dtype)
    return 8 * getattr(dtype, "itemsize", 1)


@functools.lru_cache(maxsize=1024)
def size_of(shape: tuple[Any, ...]) -> int:
    return math.prod(size if isinstance(size, int) else _SYMBOLIC_SIZE for size in shape)


class Site(NamedTuple):
    """The op in the user's code that a node is, or was made for. Relative to the graph's start."""

    op: str
    scope: str
    number: int  # How many products come before it.
    backward: bool  # Reverse-mode differentiation made it.
    traceback: Any
    name_stack: Any
    context: Any
    recomputed: bool = False  # A forward op that the backward pass runs again.
    whole: bool = False  # Its scope and number are relative to the whole function after all.
    fusion: Outcome | None = None  # What became of the attention or the loss that starts here.
    replaced: tuple["Site", ...] = ()  # The products that a kernel stands for, relative to it.
    remarks: tuple[Reason, ...] = ()  # What was done about adapters, codes or caches, or why not.

    @property
    def path(self) -> str:
        return f"{self.scope}/{self.op}:{self.number}"

    def inside(self, call: "Site") -> "Site":
        """The same site, relative to the graph that holds its call."""
        return self._replace(
            scope=self.scope if self.whole else call.scope + self.scope,
            number=self.number if self.whole else call.number + self.number,
            whole=call.whole or self.whole,
            backward=call.backward or self.backward,
            recomputed=call.recomputed or self.recomputed,
            name_stack=call.name_stack + self.name_stack,
        )


class Function(NamedTuple):
    """Takes a primitive's place in a node that runs Python code: `fun(*operands, **params)`."""

    name: str
    fun: Callable[..., Sequence[Any]]


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    name: str
    primitive: Any
    params: Mapping[str, Any]
    op: ops.Op
    site: Site | None
    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    call: Call | None = None
    bodies: Sequence["Graph"] = ()  # Without a `call`, code that runs as traced and has products.
    movable: bool = True  # It has no effect, and JAX can differentiate it in either mode.
    kept: Reason | None = None  # Why it runs as written, and so does its derivative.
    note: Note | None = None
    asked: Reason | None = None  # What the policy says of this product under float8.

    @property
    def is_product(self) -> bool:
        return self.op.family is ops.Family.PRODUCT

    @property
    def holds_products(self) -> bool:
        return (
            self.is_product
            or bool(self.op.half_operands)
            or any(body.holds_products for body in self.bodies)
        )

    @property
    def is_inlinable(self) -> bool:
        """Whether it is a call that gives the same values without the call."""
        return self.call is not None and self.call.kind in (Kind.FUNCTION, Kind.CHECKPOINT)

    @property
    def weighs_values(self) -> bool:
        """Whether it is the softmax of an attention, to be as accurate as in a flash kernel."""
        return self.name == "softmax" and self.params.get("role") is SoftmaxRole.ATTENTION

    @property
    def computes_cotangents(self) -> bool:
        """Whether it is in the backward pass, and not a forward op that runs again there."""
        return bool(self.site and self.site.backward and not self.site.recomputed)

    @property
    def remarks(self) -> tuple[Reason, ...]:
        return self.site.remarks if self.site else ()

    @property
    def is_cast(self) -> bool:
        return self.name in ("convert_element_type", "saturating_cast")

    @property
    def widens(self) -> bool:
        return self.is_cast and self.outputs[0].is_float32 and self.inputs[0].is_half

    @property
    def rounds(self) -> bool:
        return self.is_cast and self.inputs[0].is_float32 and self.outputs[0].is_half


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Never changed once it is made, so whatever is computed from it can be kept with it."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} ops>"

    @functools.cached_property
    def holds_products(self) -> bool:
        return any(node.holds_products for node in self.nodes)

    @functools.cached_property
    def readers(self) -> Mapping[Value, Sequence[Node | None]]:
        """The nodes that read each value, once each. `None` stands for the caller."""
        readers: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for v in dict.fromkeys(node.inputs):
                readers[v].append(node)
        for v in dict.fromkeys(self.outputs):
            readers[v].append(None)
        return readers

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 else None

    def walk(self) -> Iterator[Node]:
        """Every node at any depth. A body that several calls share is visited once."""
        pending, seen = [self], {self}
        while pending:
            for node in pending.pop().nodes:
                yield node
                pending += [body for body in node.bodies if body not in seen]
                seen.update(node.bodies)

    def fusions(self) -> list[Outcome]:
        """What became of each attention and each large loss, at any depth."""
        return [node.site.fusion for node in self.walk() if node.site and node.site.fusion]


_P = ParamSpec("_P")
_R = TypeVar("_R")


def memoized(fun: Callable[Concatenate[Any, _P], _R]) -> Callable[Concatenate[Any, _P], _R]:
    """Keeps results in the first argument's `memo`, so that a shared body is handled once."""

    @functools.wraps(fun)
    def cached(owner: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        key = (fun, args, tuple(kwargs.items()))
        if key not in owner.memo:
            owner.memo[key] = fun(owner, *args, **kwargs)
        return owner.memo[key]

    return cached


class Builder:
    """Collects the nodes of a new graph, in order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def append(self, node: Node, inputs: Sequence[Value], avals: Iterable[Aval]) -> Sequence[Value]:
        node.inputs, node.outputs = inputs, [Value(aval, node) for aval in avals]
        if node.op.fold and all(v.scalar is not None for v in inputs):
            node.outputs[0].scalar = _fold(node)
        self.nodes.append(node)
        return node.outputs

    def add(
        self,
        primitive: Any,
        inputs: Sequence[Value],
        avals: Iterable[Aval],
        site: Site | None,
        note: Note | None = None,
        /,
        **params: Any,
    ) -> Sequence[Value]:
        op = ops.record_of(primitive.name, params)
        node = Node(primitive.name, primitive, params, op, site, note=note)
        return self.append(node, inputs, avals)

    def copy(
        self, node: Node, inputs: Sequence[Value], avals: Iterable[Aval] = (), **changes: Any
    ) -> Sequence[Value]:
        # Every stage copies every node, and `dataclasses.replace` takes three times as long.
        copy = Node(
            *(node.name, node.primitive, node.params, node.op, node.site, (), (), node.call),
            *(node.bodies, node.movable, node.kept, node.note, node.asked),
        )
        for field, value in changes.items():
            setattr(copy, field, value)
        return self.append(copy, inputs, avals or [v.aval for v in node.outputs])

    def cast(self, value: Value, dtype: np.dtype, site: Site | None, note: Note | None) -> Value:
        params = dict(new_dtype=dtype, weak_type=False, sharding=None)
        convert = primitives.convert_element_type_p
        return self.add(convert, [value], [value.aval_in(dtype)], site, note, **params)[0]

    def barrier(self, values: Sequence[Value], site: Site | None, note: Note) -> Sequence[Value]:
        return self.add(_BARRIER, values, [v.aval for v in values], site, note)

    def inline(
        self, graph: Graph, inputs: Sequence[Value], visit: "Visitor | None" = None
    ) -> list[Value]:
        """Adds a graph's nodes, or what `visit` makes of each, and returns its outputs."""
        visit = visit or self.copy
        new = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            results = visit(node, [new.get(v, v) for v in node.inputs])
            for v, result in zip(node.outputs, results, strict=True):
                new.setdefault(v, result)  # An input stays one, even if a node makes it too.
        return [new.get(v, v) for v in graph.outputs]


Visitor = Callable[[Node, Sequence[Value]], Sequence[Value]]
_BARRIER = Function("optimization_barrier", lambda *xs: lax.optimization_barrier(xs))


def _fold(node: Node) -> float | None:
    assert node.op.fold is not None
    dtype = node.outputs[0].dtype
    number = node.inputs[0].scalar or 0
    is_moved = node.op.family is ops.Family.MOVE and getattr(dtype, "kind", "") in ("b", "i", "u")
    moves_integers = is_moved and (dtype == node.inputs[0].dtype or number in (0, 1))
    if not jnp.issubdtype(dtype, jnp.floating) and not moves_integers:
        return None
    with np.errstate(all="ignore"):
        return float(dtype.type(node.op.fold(*(np.float64(v.scalar) for v in node.inputs))))


def remarked(node: Node, remark: Reason) -> Node:
    """A stand-in for `node` to copy, whose site has this remark too."""
    site = node.site and node.site._replace(remarks=(*node.remarks, remark))
    return dataclasses.replace(node, site=site)


Rewriter = Callable[[Builder, Node, Sequence[Value]], Sequence[Value]]


def transform(graph: Graph, visit: Rewriter) -> Graph:
    """A graph with what `visit` makes of each node in its place."""
    builder, inputs = Builder(), [Value(v.aval) for v in graph.inputs]
    outputs = builder.inline(graph, inputs, functools.partial(visit, builder))
    return Graph(inputs, builder.nodes, outputs)


def replacing(graph: Graph, nodes: Iterable[Node], visit: Rewriter) -> Graph:
    """With what `visit` makes of these nodes. The same object if there are none."""
    if not (chosen := set(nodes)):
        return graph
    return transform(
        graph, lambda b, n, inputs: (visit if n in chosen else Builder.copy)(b, n, inputs)
    )


def with_fields(graph: Graph, changes: Callable[[Node], Mapping[str, Any]]) -> Graph:
    """The same ops, with new values for some fields of each node."""
    return transform(graph, lambda builder, n, inputs: builder.copy(n, inputs, **changes(n)))


def subgraph(inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]) -> Graph:
    """Copies part of a graph into one of its own."""
    return transform(Graph(inputs, nodes, outputs), Builder.copy)


def needed_for(outputs: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
    """The nodes that compute `outputs` from `given`, each after those that it reads."""
    seen: set[Node] = set()
    order: list[Node] = []
    pending = [(v.node, False) for v in reversed(list(outputs)) if v.node and v not in given]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(v.node, False) for v in reversed(node.inputs) if v.node and v not in given]
    return order


def live(
    nodes: Sequence[Node], outputs: Iterable[Value], given: Container[Value] = ()
) -> list[Node]:
    """Those of `nodes` that compute `outputs` from `given` or have effects, in the same order."""
    wanted, found = set(outputs), []
    for node in reversed(nodes):
        if not node.movable or any(v in wanted and v not in given for v in node.outputs):
            found.append(node)
            wanted.update(node.inputs)
    return found[::-1]


def spanning(nodes: Sequence[Node], read_later: Container[Value]) -> Graph:
    """Consecutive nodes as a graph: from what they read, to their results that are read later."""
    made = dict.fromkeys(v for node in nodes for v in node.outputs)
    read = dict.fromkeys(v for node in nodes for v in node.inputs if v.constant is None)
    return Graph([v for v in read if v not in made], nodes, [v for v in made if v in read_later])


def pruned(graph: Graph) -> Graph:
    return Graph(graph.inputs, live(graph.nodes, graph.outputs), graph.outputs)


def spliced(graph: Graph, new: Mapping[Node, Sequence[Node]]) -> Graph:
    """A pruned copy with these nodes in the place of each key. They make the old values again.

    A node is moved down only as far as its operands require.
    """
    nodes = [part for node in graph.nodes for part in new.get(node, [node])]
    made = {v for node in nodes for v in node.outputs}
    waiting: dict[Value, list[Node]] = defaultdict(list)
    order, pending = [], list(reversed(nodes))
    while pending:
        node = pending.pop()
        if missing := next((v for v in node.inputs if v in made), None):
            waiting[missing].append(node)
            continue
        order.append(node)
        made.difference_update(node.outputs)
        pending += reversed([later for v in node.outputs for later in waiting.pop(v, ())])
    return pruned(subgraph(graph.inputs, order, graph.outputs))


def dependents(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
    """The sources, and all that is computed from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
