"""Sums in float32 the gradient of what every iteration of a loop reads, at any order.

JAX sums it in the operand's dtype, and a long sum in half stops growing. So the loop reads a half
operand's values as they are, and its tangent from a float32 stand-in. That leaves an outer
derivative, as of a gradient penalty. It would find a half operand, or a cast that JAX has hoisted,
so it takes a detour through a loop that rounds float32 operands anew in each iteration.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat
from jmp_rewrite._emit import detour
from jmp_rewrite._ir.graph import FLOAT32, Builder, Graph, Node, Site, Value, dependents, memoized
from jmp_rewrite._ir.interpreter import Runnable
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._kernels.casts import cast
from jmp_rewrite._plan.plan import Plan, Step

_Read = Callable[[int, Sequence[Array]], Array]  # From an operand's position and a body's inputs.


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
    loop: Callable[..., list[Array]] = call.bind  # That of a loop takes any functions as bodies.
    shared = [i for i in call.summed if node.inputs[i].is_float32]
    dtypes = [v.dtype for v in bodies[0].graph.inputs]
    floats = [n for n, v in enumerate(node.outputs) if v.is_inexact]

    def rounded(i: int, x: Array) -> Array:
        return _rounded(x, dtypes[i], node.site, i) if i in shared and x.dtype != dtypes[i] else x

    def run(chosen: Sequence[int], read: _Read, *operands: Array) -> list[Array]:
        """The loop on these operands in float32. `read` makes of each what the body takes."""

        def step(body: Runnable, *inputs: Array) -> list[Array]:
            return body(*(read(i, inputs) if i in chosen else x for i, x in enumerate(inputs)))

        given = [
            x.astype(FLOAT32) if i in chosen else rounded(i, x) for i, x in enumerate(operands)
        ]
        return loop([functools.partial(step, body) for body in bodies], given)

    def exact(*operands: Array) -> list[Array]:
        def rounded_anew(i: int, inputs: Sequence[Array]) -> Array:
            varying = [x for n, x in enumerate(inputs) if n not in call.summed]
            return cast(_after(inputs[i], varying), dtypes[i])

        results = run(shared, rounded_anew, *operands)
        return [results[n] for n in floats]

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        trained = [i for i in shared if i in moving and dtypes[i] != FLOAT32]

        def first_order(*operands: Array) -> list[Array]:
            values = {i: rounded(i, lax.stop_gradient(operands[i])) for i in trained}
            read = lambda i, inputs: _with_tangent_of(values[i], inputs[i])
            return run(trained, read, *operands)

        fixed = [lax.stop_gradient(x) if i in shared else x for i, x in enumerate(primals)]
        results, out_tangents = _compat.jvp_of_nonzeros(first_order, fixed, tangents)

        avals = [jax.typeof(results[n]) for n in floats]
        given = [*primals, *(tangents[i] for i in moving)]
        zeros = detour.zeros(detour.primal_of(exact, moving), primals, shared, avals)
        zero_tangents = detour.zeros(detour.tangent_of(exact, moving), given, shared, avals)
        for n, zero, zero_tangent in zip(floats, zeros, zero_tangents, strict=True):
            results[n] += zero
            if not isinstance(out_tangents[n], SymbolicZero):
                out_tangents[n] += zero_tangent
        return results, out_tangents

    def autocast(*operands: Array) -> list[Array]:
        return loop(bodies, [rounded(i, x) for i, x in enumerate(operands)])

    return _compat.with_jvp(autocast, jvp)(*operands)


def _rounded(x: Array, dtype: np.dtype, site: Site | None, operand: int) -> Array:
    """As a node, so that reports know the cast for the rewrite's."""
    builder, given = Builder(), Value(jax.typeof(x))
    half = builder.cast(given, dtype, site, Note(Reason.CALL, added=True, operand=operand))
    return Runnable(Graph([given], builder.nodes, [half]))(x)[0]


def _after(x: Array, others: Sequence[Array]) -> Array:
    """`x`, which JAX now takes to depend on the others. A barrier would change its varying axes."""
    aval = jax.typeof(x)
    nothing = lambda *_: [_compat.zeros(aval)]
    return x + detour.zeros(nothing, lax.stop_gradient(others), (), [aval])[0]


@jax.custom_jvp
def _with_tangent_of(half: Array, wide: Array) -> Array:
    return half


_with_tangent_of.defjvp(lambda xs, tangents: (xs[0], cast(tangents[1], xs[0].dtype)))
