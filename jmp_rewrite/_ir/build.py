"""From a jaxpr to a graph. Calls that hold no product are inlined; other bodies stay shared."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jmp_rewrite import _compat
from jmp_rewrite._compat import Aval, Body, Kind
from jmp_rewrite._ir import marks, ops, paths, spellings
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value, is_real, replacing
from jmp_rewrite._ir.reasons import Reason

_MAX_INLINED_NODES = 256  # A larger body is cheaper to handle once than in each call.


def build(body: Body) -> Graph:
    return _build(body, False)[0]


def restore(body: Body) -> Graph:
    """For a jaxpr traced with labels: each equation gets the site and the note of its node."""
    return _build(body, True)[0]


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> Graph:
    """The graph of a function of flat arrays. What it closes over becomes constants."""
    jaxpr, consts = _compat.trace_flat(fun, avals)
    _check_closure(consts)
    return closed(build(jaxpr), consts)


def _check_closure(consts: Sequence[Any]) -> None:
    if any(map(_compat.is_stale, consts)):
        raise jax.errors.UnexpectedTracerError(
            "A custom derivative rule closes over a traced value. Under autocast, as under "
            "jax.grad(jax.jit(f)), a rule runs after that trace has ended. Pass the value as an "
            "argument, or wrap the gradient: autocast(jax.grad(f))."
        )


def closed(graph: Graph, consts: Sequence[Any]) -> Graph:
    """Makes the leading inputs constants."""
    if not consts:
        return graph
    builder, inputs = Builder(), [Value(v.aval) for v in graph.inputs[len(consts) :]]
    given = [Value(v.aval, constant=x) for v, x in zip(graph.inputs, consts, strict=False)]
    outputs = builder.inline(graph, [*given, *inputs])
    return Graph(inputs, builder.nodes, outputs)


def constant(aval: Aval, x: Any) -> Value:
    value = Value(aval, constant=x)
    if not value.shape and not isinstance(x, jax.Array) and is_real(np.asarray(x).dtype):
        value.scalar = float(np.asarray(x, value.dtype))
    return value


@_compat.cache_on_jaxpr
def _build(body: Body, labelled: bool) -> tuple[Graph, int]:
    """The graph, and how many numbers its products take."""
    jaxpr, consts = _compat.open_body(body)
    builder, inputs = Builder(), [Value(v.aval) for v in jaxpr.invars]
    env = dict(zip(jaxpr.invars, inputs, strict=True))
    env.update({v: constant(v.aval, x) for v, x in zip(jaxpr.constvars, consts, strict=True)})

    def read(atom: Any) -> Value:
        return constant(atom.aval, atom.val) if isinstance(atom, Literal) else env[atom]

    number = 0
    for eqn in jaxpr.eqns:
        node, products = _node(eqn, number, labelled)
        operands, number = list(map(read, eqn.invars)), number + products
        if _is_inlined(node):
            results: Sequence[Value] = inline_call(builder, node, operands)
        else:
            results = builder.append(node, operands, [v.aval for v in eqn.outvars])
        env.update(zip(eqn.outvars, results, strict=True))
    return Graph(inputs, builder.nodes, list(map(read, jaxpr.outvars))), number


def _node(eqn: JaxprEqn, number: int, labelled: bool) -> tuple[Node, int]:
    name, names = _compat.name_of(eqn), eqn.source_info.name_stack
    scope = "".join(f"/{s}" for s in _compat.scope_names(names) if s != marks.SCOPE)
    backward = _compat.is_transposed(names)
    recomputed = "/rematted_computation" in scope
    site = Site(
        name, scope, number, backward, eqn.source_info.traceback, names, eqn.ctx, recomputed
    )
    node = Node(name, eqn.primitive, eqn.params, ops.record_of(name, eqn.params), site)
    node.kept, node.movable, products = marks.mark_of(eqn), not eqn.effects, int(node.is_product)
    if node.op is ops.UNKNOWN:
        products = _add_bodies(node, eqn, labelled)
    if labelled and (source := marks.labelled_with(eqn)) and source.site:
        recomputed = recomputed or source.site.recomputed
        node.site = source.site._replace(
            backward=backward or source.site.backward, recomputed=recomputed, name_stack=names
        )
        node.note, node.kept = source.note, source.kept
    return node, products


def _add_bodies(node: Node, eqn: JaxprEqn, labelled: bool) -> int:
    node.call = _compat.describe(eqn)
    if node.call and eqn.primitive.name == "scan" and node.call.repeats == 1 and node.movable:
        node.call = spellings.without_a_loop(node.call)
    traced = [b.body for b in node.call.branches] if node.call else _compat.hidden_bodies(eqn)
    bodies, products = [], 0
    for body in traced:
        graph, count = (
            _build(body, labelled) if node.call else _build(_with_constants(body), labelled)
        )
        if node.site and node.site.backward and graph.holds_products:
            graph = paths.in_backward_pass(graph)
        bodies.append(paths.placed(graph, "", products) if products else graph)
        products += count
    if not node.call:
        node.movable = node.movable and not _compat.runs_own_code(eqn)
    if node.call or any(body.holds_products for body in bodies):
        kept = node.kept or (None if node.call else Reason.NOT_ENTERED)
        node.bodies = [paths.kept_whole(body, kept) if kept else body for body in bodies]
    if node.name != "call_hi_primitive":
        return products
    # Stored policies do not count these products, so a scope tells them from the later ones.
    scope = "/" + _compat.high_level_name(eqn)
    node.bodies = [paths.placed(body, scope, 0) for body in node.bodies]
    return 0


def _with_constants(body: Body) -> Body:
    """A jaxpr that comes without the values of its constants takes them as inputs."""
    jaxpr, consts = _compat.open_body(body)
    return body if len(consts) == len(jaxpr.constvars) else _compat.constants_as_inputs(jaxpr)


def _is_inlined(node: Node) -> bool:
    if node.call is None or node.call.kind is not Kind.FUNCTION:
        return False
    return not node.holds_products and len(node.bodies[0].nodes) <= _MAX_INLINED_NODES


def inline_call(builder: Builder, call: Node, operands: Sequence[Value]) -> list[Value]:
    """Adds the body of a call in the call's place."""
    assert call.call is not None and call.site is not None
    outer, function = call.site, _compat.open_body(call.call.branches[0].body)[0].debug_info
    # JAX's own functions are traced once, and their tracebacks are those of the first caller.
    by_jax = _compat.is_defined_by_jax(function)

    def relocate(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        site = node.site and node.site.inside(outer)
        if site and by_jax:
            site = site._replace(traceback=outer.traceback)
        if call.note and (by_jax or not node.note):  # Labels do not reach into a cached trace.
            site = outer._replace(op=node.name)
            return builder.copy(node, inputs, site=site, note=call.note)
        return builder.copy(node, inputs, site=site)

    return builder.inline(call.bodies[0], operands, relocate)


def add_traced(
    builder: Builder,
    fun: Callable[..., jax.Array],
    operands: Sequence[Value],
    site: Site | None,
    kept: Reason | None = None,
) -> Value:
    """Adds the ops of a function of arrays, as made for this site."""
    assert site is not None
    with site.context.manager:
        graph = trace(lambda *xs: [fun(*xs)], [v.aval for v in operands])

    def copy(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        own = site._replace(op=node.name, fusion=None, remarks=())
        return builder.copy(node, inputs, site=own, kept=kept)

    return builder.inline(graph, operands, copy)[0]


def inlined(graph: Graph, calls: Iterable[Node]) -> Graph:
    return replacing(graph, calls, inline_call)


def opened(graph: Graph, is_wanted: Callable[[Graph, Node], bool]) -> Graph:
    """Inlines the wanted functions and checkpoints, and then those that were inside them."""
    calls = (n for n in graph.nodes if n.is_inlinable and is_wanted(graph, n))
    return graph if (new := inlined(graph, calls)) is graph else opened(new, is_wanted)
