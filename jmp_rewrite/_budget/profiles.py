"""What the gradient of one piece costs, read off the derivative that JAX really makes of it."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax import lax

from jmp_rewrite import _compat
from jmp_rewrite._budget import pieces
from jmp_rewrite._budget.timeline import Span, buffer_of, timeline
from jmp_rewrite._compat import Kind
from jmp_rewrite._emit.program import emit
from jmp_rewrite._ir import build, interpreter, marks
from jmp_rewrite._ir.graph import Graph, Node, dependents, memoized, needed_for
from jmp_rewrite._plan.plan import Plan


class Role(NamedTuple):
    """What an input is to the memory of the piece that reads it."""

    counted: bool  # Otherwise it is an argument, or the memory of another piece.
    varies: bool = True  # Between a loop's iterations. JAX saves once what does not.
    moves: bool = True  # It may have a gradient.


class Traits(NamedTuple):
    """What is true of a piece, whichever of its choices is taken."""

    forward: float  # The work of its forward pass.
    unsaved: float  # The part of that which only makes results, and is not run again.
    holds_inputs: tuple[bool, ...]  # For the backward pass, if nothing is recomputed.
    holds_outputs: tuple[bool, ...]
    repeatable: bool


class Profile(NamedTuple):
    saved: int  # Without its outputs, which their readers may save too.
    peak: int
    work: float
    traits: Traits


def profile(plan: Plan, roles: Sequence[Role]) -> Profile:
    program = emit(plan, plan.out_formats, True)
    try:
        graph = _gradient(program, [role.moves for role in roles])
    except (NotImplementedError, TypeError, ValueError, jax.errors.UnexpectedTracerError):
        # JAX has no gradient for it, so a program that works asks for none.
        roles = [role._replace(moves=False) for role in roles]
        graph = _gradient(program, [False] * len(roles))
    role_of, whole = dict(zip(plan.graph.inputs, roles, strict=True)), pieces.parts_of_inputs(plan)
    counted = [v not in whole or role_of[whole[v]].counted for v in plan.graph.outputs]
    return _measured(graph, roles, counted)


@memoized
def signature(plan: Plan) -> Hashable:
    """Equal for plans that cost the same, as those of a model's layers do."""
    numbers = {v: i for i, v in enumerate(plan.graph.inputs)}
    rows: list[Hashable] = [tuple(v.aval for v in plan.graph.inputs), plan.in_formats]
    for step in plan.steps:
        node = step.node
        bodies = tuple(map(signature, step.bodies))
        types = tuple(v.aval for v in node.outputs), step.operands, step.held
        rows.append((node.name, tuple(map(numbers.get, node.inputs)), types, bodies, _unseen(node)))
        numbers.update({v: len(numbers) + i for i, v in enumerate(node.outputs)})
    return (*rows, tuple(map(numbers.get, plan.graph.outputs)))


def _unseen(node: Node) -> Hashable:
    """Stands for the code that a node runs besides its bodies."""
    if not (call := node.call):
        return node.movable
    has_users_rule = call.kind in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP) and not call.rule_by_jax
    return id(node.params) if has_users_rule else (call.repeats, id(node.params.get("policy")))


def _gradient(program: Graph, moving: Sequence[bool]) -> Graph:
    """From inputs, cotangents and a flag, to the flag, outputs and gradients.

    The flag passes through a barrier between the two passes, and stands in for what is missing.
    """
    count, flag = len(program.inputs), jax.typeof(False)
    chosen = [i for i, v in enumerate(program.inputs) if moving[i] and v.is_inexact]
    floats = [v.is_inexact for v in program.outputs]

    def both_passes(*args: Any) -> list[Any]:
        def forward(*values: Any) -> tuple[list[Any], list[Any]]:
            given = dict(zip(chosen, values, strict=True))
            outputs = interpreter.run(program, [given.get(i, args[i]) for i in range(count)])
            pairs = zip(outputs, program.outputs, strict=True)
            return [*compress(outputs, floats)], [0 if v.dtype is None else x for x, v in pairs]

        _, pull_back, outputs = jax.vjp(forward, *(args[i] for i in chosen), has_aux=True)
        outputs, (*cotangents, turn) = lax.optimization_barrier((outputs, args[count:]))
        gradients = dict(zip(chosen, pull_back([*compress(cotangents, floats)]), strict=True))
        return [turn, *outputs, *(gradients.get(i, turn) for i in range(count))]

    avals = [v.aval for v in program.inputs]
    avals += [v.aval.to_ct_aval() if v.is_inexact else flag for v in program.outputs]
    with marks.labelling(False):
        jaxpr, consts = _compat.trace_flat(both_passes, [*avals, flag])
    return build.closed(build.build(jaxpr), consts)


def _measured(gradient: Graph, roles: Sequence[Role], counted_outputs: Sequence[bool]) -> Profile:
    line = timeline(gradient)
    graph, spans, results = line.graph, dict(line.spans), len(counted_outputs)
    inputs, cotangents = graph.inputs[: len(roles)], graph.inputs[len(roles) : -1]
    turn = graph.nodes.index(graph.outputs[0].node)
    outputs = list(map(buffer_of, graph.outputs[1 : 1 + results]))
    gradients = list(map(buffer_of, graph.outputs[1 + results :]))

    spans.update({v: Span(turn, max(turn, spans[v].end)) for v in cotangents})
    held = {v for v, span in spans.items() if span.start < turn < span.end}
    spans.update({v: Span(spans[v].start, len(graph.nodes)) for v in gradients if v in spans})
    counted = [*(role.counted for role in roles), *counted_outputs]
    for *both, counts in zip([*inputs, *outputs], [*gradients, *cotangents], counted, strict=True):
        for v in () if counts else both:
            spans.pop(v, None)
    varying = dependents(graph.nodes, [v for v, r in zip(inputs, roles, strict=True) if r.varies])
    own = (held & varying & spans.keys()) - (set(outputs) - set(inputs))

    forward = dict(zip(graph.nodes[:turn], line.work, strict=False))
    again = set(needed_for(held))
    traits = Traits(
        forward=sum(forward.values()),
        unsaved=sum(work for node, work in forward.items() if node not in again),
        holds_inputs=tuple(v in held for v in inputs),
        holds_outputs=tuple(v in held and v not in inputs for v in outputs),
        repeatable=all(map(pieces.is_repeatable, forward)),
    )
    return Profile(sum(v.bytes for v in own), line.peak(spans), sum(line.work), traits)
