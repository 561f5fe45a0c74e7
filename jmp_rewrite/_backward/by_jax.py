"""JAX's own derivative and transpose of one node, as small graphs. Alike nodes share them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive

from jmp_rewrite import _compat
from jmp_rewrite._compat import Aval
from jmp_rewrite._ir import build, interpreter, ops
from jmp_rewrite._ir.graph import Function, Graph, Node, Value, dependents, pruned
from jmp_rewrite._primitives import function_of


def _shared_by_alike_nodes(make: Callable[..., Graph]) -> Callable[..., Graph]:
    @_compat.cache_traces
    def shared(
        primitive: Primitive | Function,
        params: Sequence[tuple[str, Hashable]],
        avals: Sequence[Aval],
        *arguments: Hashable,
    ) -> Graph:
        inputs = list(map(Value, avals))
        node = Node(primitive.name, primitive, dict(params), ops.UNKNOWN, None, inputs)
        return make(node, *arguments)

    @functools.wraps(make)
    def of_node(node: Node, *arguments: Hashable) -> Graph:
        with node.site.context.manager if node.site else contextlib.nullcontext():
            if node.call or node.bodies or not node.movable:
                return make(node, *arguments)
            avals = tuple(v.aval for v in node.inputs)
            return shared(node.primitive, tuple(node.params.items()), avals, *arguments)

    return of_node


@_shared_by_alike_nodes
def jvp(node: Node, moving: tuple[int, ...]) -> Graph:
    """From the operands and the moving ones' tangents, to the results and the floats' tangents."""
    count, avals = len(node.inputs), [v.aval for v in node.inputs]
    avals += [avals[i].to_tangent_aval() for i in moving]

    def with_tangents(differentiate: Callable[..., Any], *args: Array) -> list[Array]:
        fun, values = function_of(lambda *xs: [*interpreter.bind(node, xs)], args[:count], moving)
        results, tangents = differentiate(fun, values, list(args[count:]))
        return [*results, *(t for t in tangents if t.dtype != jax.dtypes.float0)]

    graph = build.trace(functools.partial(with_tangents, jax.jvp), avals)
    linear = dependents(graph.nodes, graph.inputs[count:])
    if any(inner.call and not linear.isdisjoint(inner.inputs) for inner in graph.nodes):
        # A call may compute values and tangents together.
        return build.trace(functools.partial(with_tangents, _linearize), avals)
    return graph


def _linearize(fun: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    results, tangent_map = jax.linearize(fun, *primals)
    return results, tangent_map(*tangents)


@_shared_by_alike_nodes
def transpose(node: Node, linear: tuple[int, ...], cotangents: tuple[Aval | None, ...]) -> Graph:
    """From the operands that are not linear, and the cotangents, to those of the other operands."""
    known = [v.aval for i, v in enumerate(node.inputs) if i not in linear]
    given = [i for i, aval in enumerate(cotangents) if aval is not None]

    def with_cotangents(*operands: Array) -> list[Array]:
        return [x for i, x in enumerate(interpreter.bind(node, operands)) if i in given]

    def pull_back(*args: Array) -> Sequence[Array]:
        rest = iter(args)
        operands = [v.aval if i in linear else next(rest) for i, v in enumerate(node.inputs)]
        fun, avals = function_of(with_cotangents, operands, linear)
        return jax.linear_transpose(fun, *avals)(list(rest))

    return pruned(build.trace(pull_back, [*known, *(cotangents[i] for i in given)]))
