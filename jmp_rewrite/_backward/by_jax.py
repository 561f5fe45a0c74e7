"""JAX's own derivative and transpose of one node, as small graphs. Alike nodes share them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jmp_rewrite import _compat
from jmp_rewrite._compat import Aval
from jmp_rewrite._ir import build, interpreter, ops
from jmp_rewrite._ir.graph import Graph, Node, Value, dependents, pruned


class _Signature(NamedTuple):
    """All that the derivative of a node that is not a call depends on."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    inputs: tuple[Aval, ...]

    def node(self) -> Node:
        node = Node(self.primitive.name, self.primitive, dict(self.params), ops.UNKNOWN, None)
        node.inputs = list(map(Value, self.inputs))
        return node


def jvp(node: Node, moving: tuple[bool, ...]) -> Graph:
    """From the operands and the moving ones' tangents, to the results and the floats' tangents."""
    return _piece(_jvp, node, moving)


def transpose(node: Node, linear: tuple[bool, ...], cotangents: tuple[Aval | None, ...]) -> Graph:
    """From the operands that are not linear, and the cotangents, to those of the other operands."""
    return _piece(_transpose, node, linear, cotangents)


def _piece(make: Callable[..., Graph], node: Node, *arguments: Any) -> Graph:
    with node.site.context.manager if node.site else contextlib.nullcontext():
        if node.call or node.bodies or not node.movable:
            return make(node, *arguments)
        avals = tuple(v.aval for v in node.inputs)
        return _shared(
            make, _Signature(node.primitive, tuple(node.params.items()), avals), *arguments
        )


@_compat.cache_traces
def _shared(make: Callable[..., Graph], signature: _Signature, *arguments: Any) -> Graph:
    return make(signature.node(), *arguments)


def _jvp(node: Node, moving: tuple[bool, ...]) -> Graph:
    count = len(moving)
    avals = [v.aval for v in node.inputs]
    avals += [aval.to_tangent_aval() for aval in _chosen(avals, moving)]

    def traced(differentiate: Callable[..., Any]) -> Graph:
        def with_tangents(*args: Any) -> list[Any]:
            def fun(*values: Any) -> list[Any]:
                return list(interpreter.bind(node, _merged(args[:count], moving, values)))

            results, tangents = differentiate(
                fun, _chosen(args[:count], moving), list(args[count:])
            )
            return [*results, *(t for t in tangents if t.dtype != jax.dtypes.float0)]

        return build.trace(with_tangents, avals)

    graph = traced(jax.jvp)
    linear = dependents(graph.nodes, graph.inputs[count:])
    if any(inner.call and not linear.isdisjoint(inner.inputs) for inner in graph.nodes):
        return traced(_linearize)  # A call may compute values and tangents together.
    return graph


def _linearize(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    results, tangent_map = jax.linearize(fun, *primals)
    return results, tangent_map(*tangents)


def _transpose(node: Node, linear: tuple[bool, ...], cotangents: tuple[Aval | None, ...]) -> Graph:
    known = [not is_linear for is_linear in linear]
    given, avals = [aval is not None for aval in cotangents], [v.aval for v in node.inputs]

    def pull_back(*args: Any) -> Sequence[Any]:
        operands = _merged(avals, known, args[: sum(known)])

        def fun(*values: Any) -> list[Any]:
            return _chosen(interpreter.bind(node, _merged(operands, linear, values)), given)

        return jax.linear_transpose(fun, *_chosen(avals, linear))(list(args[sum(known) :]))

    return pruned(build.trace(pull_back, [*_chosen(avals, known), *_chosen(cotangents, given)]))


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _merged(items: Sequence[Any], flags: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    new = iter(replacements)
    return [next(new) if flag else item for item, flag in zip(items, flags, strict=True)]
