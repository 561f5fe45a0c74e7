"""What the gradient of one piece costs, read off the derivative that JAX really makes of it."""

from collections.abc import Hashable, Sequence, Set
from itertools import compress
from typing import NamedTuple

import jax
from jax import lax

from jmp_rewrite import _compat
from jmp_rewrite._budget import pieces
from jmp_rewrite._budget.schedules import Schedule
from jmp_rewrite._compat import Kind
from jmp_rewrite._cost.fusion import buffer_of
from jmp_rewrite._cost.timeline import Span, peak_bytes, timeline
from jmp_rewrite._devices import Gpu
from jmp_rewrite._emit.program import emit
from jmp_rewrite._ir import build, interpreter, marks
from jmp_rewrite._ir.graph import Graph, Node, Value, dependents, live, memoized, needed_for
from jmp_rewrite._plan.plan import Plan
from jmp_rewrite._primitives import function_of


class Role(NamedTuple):
    """What an input is to the memory of the piece that reads it."""

    counted: bool  # Otherwise it is an argument, or the memory of another piece.
    varies: bool = True  # Between a loop's iterations. JAX saves once what does not.
    moves: bool = True  # It may have a gradient.


CONSTANT = Role(counted=False, varies=False, moves=False)


class Traits(NamedTuple):
    """What is true of a piece, whichever of its schedules is taken."""

    forward: float  # The seconds of its forward pass.
    not_rerun: float  # The part of those that only makes results, which a checkpoint skips.
    holds: Set[Value]  # The inputs and outputs that its backward pass reads, if all is kept.
    repeatable: bool

    def renamed(self, old: Sequence[Value], new: Sequence[Value]) -> "Traits":
        return self._replace(holds={v for o, v in zip(old, new, strict=True) if o in self.holds})


class Profile(NamedTuple):
    # The first recomputes nothing. They leave out the outputs, which their readers may save too.
    schedules: Sequence[Schedule]
    traits: Traits


def ends(graph: Graph) -> list[Value]:
    return [*graph.inputs, *graph.outputs]


def gpu_of(plan: Plan) -> Gpu:
    return plan.rules.fusing.device.model


def roles_in(plan: Plan, of_inputs: Sequence[Role]) -> dict[Value, Role]:
    """Those of all its values. One moves if it lies between a moving input and an output."""
    graph, whole = plan.graph, pieces.parts_of_inputs(plan)
    roles = dict(zip(graph.inputs, of_inputs, strict=True))
    varying = _varying(graph.nodes, graph.inputs, of_inputs)
    smooth = [
        node
        for node in graph.nodes
        if node.name != "stop_gradient" and any(v.is_inexact for v in node.outputs)
    ]
    moving = dependents(smooth, (v for v, role in roles.items() if role.moves))
    moving &= {*graph.outputs, *(v for node in live(smooth, graph.outputs) for v in node.inputs)}
    return {
        v: Role(
            v not in whole or roles[whole[v]].counted, v in varying, v in moving and v.is_inexact
        )
        for v in (*graph.inputs, *(v for node in graph.nodes for v in node.outputs))
    }


def _varying(nodes: Sequence[Node], inputs: Sequence[Value], roles: Sequence[Role]) -> set[Value]:
    if all(role.varies for role in roles):  # As outside any loop, where constants count too.
        return {*inputs, *(v for node in nodes for v in node.outputs)}
    return dependents(nodes, compress(inputs, (role.varies for role in roles)))


def profile(plan: Plan, roles: Sequence[Role]) -> Profile:
    """Of its forward pass alone if it has no gradient: a program that works then asks for none."""
    return of_gradient(plan, roles) or _measured(plan, roles, _gradient(plan, [False] * len(roles)))


def of_gradient(plan: Plan, roles: Sequence[Role]) -> Profile | None:
    try:
        gradient = _gradient(plan, [role.moves for role in roles])
    except Exception:  # Users' rules may raise anything, and will again if the gradient is needed.
        return None
    return _measured(plan, roles, gradient)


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
        return pieces.is_repeatable(node)
    has_users_rule = call.kind in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP) and not call.rule_by_jax
    return id(node.params) if has_users_rule else (call.repeats, id(node.params.get("policy")))


def _gradient(plan: Plan, moving: Sequence[bool]) -> Graph:
    """From inputs, cotangents and a flag, to the flag, outputs and gradients.

    The flag passes through a barrier between the two passes, and stands in for what is missing.
    """
    program = emit(plan, plan.out_formats, True)
    count, flag = len(program.inputs), jax.typeof(False)
    chosen = [i for i, v in enumerate(program.inputs) if moving[i] and v.is_inexact]
    floats = [v.is_inexact for v in program.outputs]

    def forward(*inputs: jax.Array) -> tuple[list[jax.Array], list[jax.Array | int]]:
        outputs = interpreter.run(program, inputs)
        pairs = zip(outputs, program.outputs, strict=True)
        return [*compress(outputs, floats)], [0 if v.dtype is None else x for x, v in pairs]

    def both_passes(*args: jax.Array) -> list[jax.Array]:
        fun, values = function_of(forward, args[:count], chosen)
        _, pull_back, outputs = jax.vjp(fun, *values, has_aux=True)
        outputs, (*cotangents, turn) = lax.optimization_barrier((outputs, args[count:]))
        gradients = dict(zip(chosen, pull_back([*compress(cotangents, floats)]), strict=True))
        return [turn, *outputs, *(gradients.get(i, turn) for i in range(count))]

    avals = [v.aval for v in program.inputs]
    avals += [v.aval.to_ct_aval() if v.is_inexact else flag for v in program.outputs]
    with marks.labelling(False):
        jaxpr, consts = _compat.trace_flat(both_passes, [*avals, flag])
    return build.closed(build.build(jaxpr), consts)


def _measured(plan: Plan, roles: Sequence[Role], gradient: Graph) -> Profile:
    line = timeline(gradient, gpu_of(plan))
    graph, spans, results = line.graph, dict(line.spans), len(plan.graph.outputs)
    inputs, cotangents = [*graph.inputs[: len(roles)]], [*graph.inputs[len(roles) : -1]]
    turn = graph.nodes.index(graph.outputs[0].node)
    outputs = list(map(buffer_of, graph.outputs[1 : 1 + results]))
    gradients = list(map(buffer_of, graph.outputs[1 + results :]))

    spans.update({v: Span(0, spans[v].end) for v in inputs})
    spans.update({v: Span(turn, max(turn, spans[v].end)) for v in cotangents})
    held = {v for v, span in spans.items() if span.start < turn < span.end}
    spans.update({v: Span(spans[v].start, len(graph.nodes)) for v in gradients if v in spans})
    role_of = roles_in(plan, roles)
    for end, v, derivative in zip(
        ends(plan.graph), inputs + outputs, gradients + cotangents, strict=True
    ):
        role = role_of.get(end, CONSTANT)
        if not role.counted:
            spans.pop(v, None)
        if not (role.counted and role.moves):  # A weight's gradient is no activation either.
            spans.pop(derivative, None)
            if (total := line.overwritten.get(derivative)) and total not in held:
                spans.pop(total, None)  # Nor is the sum that a loop makes of it.
    varying = _varying(graph.nodes, inputs, roles)
    own = (held & varying & spans.keys()) - (set(outputs) - set(inputs))

    forward = dict(zip(graph.nodes[:turn], line.seconds, strict=False))
    again = set(needed_for(held))
    holds = [v in held for v in inputs] + [v in held and v not in inputs for v in outputs]
    traits = Traits(
        forward=sum(forward.values()),
        not_rerun=sum(seconds for node, seconds in forward.items() if node not in again),
        holds=set(compress(ends(plan.graph), holds)),
        repeatable=all(map(pieces.is_repeatable, graph.nodes)),
    )
    kept = Schedule(sum(v.bytes for v in own), peak_bytes(spans), sum(line.seconds))
    return Profile([kept], traits)
