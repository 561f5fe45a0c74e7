"""Sums in float32 the gradient of what every iteration of a loop reads, at any order.

JAX sums it in the operand's dtype, and a long sum in half stops growing. So a half operand is
widened if it has a tangent, and a frozen one is not. That leaves an outer derivative, as of a
gradient penalty. It would find the frozen operand, or a cast that JAX has hoisted out of the loop,
so it takes a detour through a loop that rounds float32 operands anew in each iteration.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat
from jmp_rewrite._compat import Call
from jmp_rewrite._emit import detour
from jmp_rewrite._ir.graph import (
    FLOAT32,
    Builder,
    Function,
    Graph,
    Node,
    Site,
    Value,
    dependents,
    memoized,
)
from jmp_rewrite._ir.interpreter import Runnable, run
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._plan.plan import Plan, Step

_NOTE = Note(Reason.GRADIENT_SUMMED, added=True)


def needs_a_rule(step: Step) -> bool:
    call, body = step.node.call, step.bodies[0]
    if not call or not body.rules.gives_a_rule_to(step.node):
        return False
    return _holds_in_half(body, tuple(i in call.summed for i in range(len(step.operands))))


@memoized
def _holds_in_half(plan: Plan, is_shared: tuple[bool, ...]) -> bool:
    """Whether a shared input is half at any depth, or what is computed from those alone."""
    graph = plan.graph
    shared = list(compress(graph.inputs, is_shared))
    fixed = dependents(graph.nodes, shared) - dependents(graph.nodes, {*graph.inputs} - {*shared})

    def is_held_by(step: Step) -> bool:
        node = step.node
        halves = compress([*node.inputs, *node.outputs], step.operands + step.held)
        calls = zip(step.bodies, node.call.branches if node.call else (), strict=False)
        return not fixed.isdisjoint(halves) or any(
            _holds_in_half(body, tuple(node.inputs[i] in fixed for i in branch.operands))
            for body, branch in calls
        )

    return any(compress(plan.in_formats, is_shared)) or any(map(is_held_by, plan.steps))


def bind(node: Node, bodies: Sequence[Runnable], operands: Sequence[Array]) -> list[Array]:
    """`node` is the loop as it was traced."""
    call = node.call
    assert call is not None and call.bind is not None
    loop, shared = call.bind, tuple(i for i in call.summed if node.inputs[i].is_float32)
    halves = [i for i in shared if bodies[0].graph.inputs[i].is_half]
    floats = [n for n, v in enumerate(node.outputs) if v.is_inexact]

    def autocast(*operands: Array, wide: Sequence[int] = (), anew: bool = False) -> list[Array]:
        graphs = [_rounding(b.graph, call, tuple(wide), anew) if wide else b.graph for b in bodies]
        given = [_widened(x, node.site) if i in wide else x for i, x in enumerate(operands)]
        return loop(list(map(Runnable, graphs)), given)

    def exact(*operands: Array) -> list[Array]:
        results = autocast(*operands, wide=shared, anew=True)
        return [results[n] for n in floats]

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        fixed = [lax.stop_gradient(x) if i in shared else x for i, x in enumerate(primals)]
        fast = functools.partial(autocast, wide=[i for i in halves if i in moving])
        results, out_tangents = _compat.jvp_of_nonzeros(fast, fixed, tangents)

        avals = [jax.typeof(results[n]) for n in floats]
        given = [*primals, *(tangents[i] for i in moving)]
        zeros = detour.zeros(exact, primals, shared, avals)
        zero_tangents = detour.zeros(detour.tangent_of(exact, moving), given, shared, avals)
        for n, zero, zero_tangent in zip(floats, zeros, zero_tangents, strict=True):
            results[n] += zero
            if not isinstance(out_tangents[n], SymbolicZero):
                out_tangents[n] += zero_tangent
        return results, out_tangents

    return _compat.with_jvp(lambda *operands: autocast(*operands), jvp)(*operands)


def _widened(x: Array, site: Site | None) -> Array:
    """As a node, so that `explain` shows it with its reason."""
    builder, given = Builder(), Value(jax.typeof(x))
    wide = builder.cast(given, FLOAT32, site, Note(Reason.GRADIENT_SUMMED))
    return run(Graph([given], builder.nodes, [wide]), [x])[0]


def _rounding(body: Graph, loop: Call, wide: tuple[int, ...], anew: bool) -> Graph:
    """Takes these inputs in float32. With `anew`, JAX cannot hoist what is made of them."""
    builder = Builder()
    inputs = [Value(v.aval_in(FLOAT32) if i in wide else v.aval) for i, v in enumerate(body.inputs)]
    given, varying = list(inputs), [v for i, v in enumerate(inputs) if i not in loop.summed]
    for i in wide:
        if anew:
            (given[i],) = builder.add(_AFTER, [given[i], *varying], [given[i].aval], None, _NOTE)
        given[i] = builder.cast(given[i], body.inputs[i].dtype, None, _NOTE)
    outputs = builder.inline(body, given)
    return Graph(inputs, builder.nodes, outputs)


def _after(x: Array, *others: Array) -> list[Array]:
    """`x`, which JAX now takes to depend on the others. A barrier would change its varying axes."""
    aval = jax.typeof(x)
    nothing = lambda *_: [_compat.zeros(aval)]
    return [x + detour.zeros(nothing, lax.stop_gradient(others), (), [aval])[0]]


_AFTER = Function("after", _after)
