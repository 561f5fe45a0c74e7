"""The schedules for a `scan`: its body's, in all iterations or in the first ones, and nested."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite._budget import pieces, profiles
from jmp_rewrite._budget.profiles import Profile, Role
from jmp_rewrite._budget.schedules import END, MAX_DEPTH, Schedule, frontier
from jmp_rewrite._compat import Call, NewBody
from jmp_rewrite._cost.roofline import seconds_to_move
from jmp_rewrite._plan.plan import Plan, Step

_MOST_SPLITS = 16
_GROUPS = (0.5, 0.7, 1, 1.4, 2)  # The sizes to try, as multiples of the length's square root.


class _Run(NamedTuple):
    """Iterations in a row that are treated alike."""

    length: int
    body: Schedule
    group: int = 0  # If not zero, so many at a time are recomputed as one.


def body_roles(call: Call, operands: Sequence[Role]) -> tuple[Role, ...]:
    """Only its state is the body's to save. The caller holds the other operands, whole."""
    moves = any(role.moves for role in operands)
    return tuple(
        Role(counted=True, moves=moves)
        if i in call.carried
        else Role(counted=False, varies=i not in call.summed, moves=role.moves)
        for i, role in enumerate(operands)
    )


def profile(
    plan: Plan, operands: Sequence[Role], body: Profile, body_with: Callable[[Schedule], Plan]
) -> Profile:
    """Of a plan that is one `scan`, from that of its body."""
    (step,), (bodies, traits) = plan.steps, body
    node, call = step.node, _call_of(step)
    length, stacked = call.repeats, len(call.summed) + len(call.carried)
    sizes = [pieces.bytes_in(plan, v) for v in node.inputs]
    counted = [
        size * role.counted * role.varies for size, role in zip(sizes, operands, strict=True)
    ]
    held = sum(size for i, size in enumerate(counted) if i not in call.carried)
    state = sum(sizes[i] for i in call.carried)
    results = sum(pieces.bytes_in(plan, v) for v in node.outputs[len(call.carried) :])
    sliced = sum(sizes[stacked:]) // max(length, 1)
    outputs = compress(step.bodies[0].graph.outputs, traits.holds_outputs)
    own_results = sum(pieces.bytes_in(step.bodies[0], v) for v in outputs)

    def cost(run: _Run) -> Schedule:
        """A loop's stacks stay whole until its backward pass ends."""
        each = run.body.saved + own_results * (not run.body.depth)
        saved, seconds, copied = run.length * each, run.body.seconds, each
        meanwhile = run.body.peak - min(state, run.body.saved)  # It reads that from the stack.
        peak = saved + meanwhile
        if run.group:  # A group's operands are copied, and so are their gradients.
            saved = run.length // run.group * state
            peak = saved + run.group * (each + 2 * sliced) + meanwhile
            seconds, copied = seconds + traits.forward, copied + 2 * sliced
        if run.length < length:  # Likewise those of a part, until all the parts are done.
            saved += run.length * sliced
            peak += (run.length + length) * sliced
            copied += 2 * sliced
        seconds = run.length * (seconds + seconds_to_move(2 * copied, profiles.gpu_of(plan)))
        return Schedule(saved, peak, seconds, run.body.bottleneck, run.body.depth + bool(run.group))

    def in_runs(runs: Sequence[_Run]) -> Schedule:
        total = functools.reduce(Schedule.then, map(cost, runs)).holding(held, 2 * held + results)
        return total._replace(makers=(lambda: [_with_runs(step, runs, body_with)],))

    plain = in_runs([_Run(length, bodies[0])])
    found = [plain, *map(in_runs, _splits(length, bodies, traits.repeatable))]
    best = frontier([(schedule, END) for schedule in found], only_peak=False)
    # Each iteration's results are needed, and what it saves is stacked apart from them.
    own_traits = traits._replace(
        not_rerun=0,
        holds_inputs=tuple(i not in call.carried for i in range(len(node.inputs))),
        holds_outputs=(False,) * len(node.outputs),
    )
    return Profile([plain, *(s for s in best.schedules() if s.depth)], own_traits)


def _splits(length: int, bodies: Sequence[Schedule], repeatable: bool) -> list[list[_Run]]:
    shallow = [body for body in bodies if body.depth < MAX_DEPTH]
    plain, least = bodies[0], min(shallow, key=lambda body: (body.saved, body.seconds))
    found = [[_Run(length, body)] for body in bodies[1:]]
    for first in range(1, length, math.ceil(length / _MOST_SPLITS) or 1):
        found += [
            [_Run(first, early), _Run(length - first, late)]
            for late in shallow
            for early in shallow
            if early.saved < late.saved and (early is least or late is plain)
        ]
    divisors = (n for n in range(2, length) if length % n == 0)
    groups = {*divisors, *(round(times * math.sqrt(length)) for times in _GROUPS)}
    for group in (n for n in sorted(groups) if repeatable and 1 < n < length):
        for first in range(length - length % group, 0, -group * math.ceil(length / group / 4)):
            rest = [_Run(length - first, least)] * (first < length)
            found += [[_Run(first, body, group), *rest] for body in shallow]
    return found


def _call_of(step: Step) -> Call:
    assert step.node.call is not None
    return step.node.call


def _with_runs(step: Step, runs: Sequence[_Run], body_with: Callable[[Schedule], Plan]) -> Step:
    bodies, call = tuple(body_with(run.body) for run in runs), _call_of(step)
    if len(runs) > 1 or runs[0].group:
        shape = [(run.length, run.group) for run in runs]
        bind = functools.partial(_bind, call, step.node.params, shape)
        call = call._replace(branches=[*call.branches] * len(runs), bind=bind)
    node = dataclasses.replace(step.node, call=call, bodies=[body.graph for body in bodies])
    return step._replace(node=node, bodies=bodies)


def _bind(
    call: Call,
    params: Any,
    runs: Sequence[tuple[int, int]],
    bodies: Sequence[NewBody],
    operands: Sequence[Any],
) -> list[Any]:
    start, end = len(call.summed), len(call.summed) + len(call.carried)
    constants, state, stacks = operands[:start], list(operands[start:end]), operands[end:]
    reverse, unroll = params["reverse"], params["unroll"]
    in_order = slice(None, None, -1 if reverse else 1)
    lengths = [length for length, _ in runs][in_order]
    parts = [lax.split(x, lengths)[in_order] if len(runs) > 1 else [x] for x in stacks]

    def loop(body: NewBody, length: int, state: list[Any], inputs: list[Any]) -> Any:
        def step(state: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = body(*constants, *state, *inputs)
            return outputs[: len(state)], outputs[len(state) :]

        return lax.scan(step, state, inputs, length, reverse, min(unroll, length))

    results = []
    for body, (length, group), *inputs in zip(bodies, runs, *parts, strict=True):
        if group:
            inputs = [x.reshape(length // group, group, *x.shape[1:]) for x in inputs]
            inner = jax.checkpoint(functools.partial(loop, body, group))
            state, outputs = lax.scan(inner, state, inputs, length // group, reverse)
            outputs = [y.reshape(length, *y.shape[2:]) for y in outputs]
        else:
            state, outputs = loop(body, length, state, inputs)
        results.append(outputs)
    return [*state, *(jnp.concatenate(ys[in_order]) for ys in zip(*results, strict=True))]
