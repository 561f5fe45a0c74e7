"""The schedules for a `scan`: its body's, in all iterations or in the first ones, and nested."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_rewrite._budget import pieces, profiles
from jmp_rewrite._budget.profiles import Profile, Role
from jmp_rewrite._budget.schedules import END, MAX_DEPTH, Schedule, frontier
from jmp_rewrite._compat import Call, NewBody
from jmp_rewrite._cost.roofline import seconds_to_move
from jmp_rewrite._plan.plan import Plan, Step

BodyWith = Callable[[Schedule], Plan]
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
    plan: Plan, call: Call, roles: Sequence[Role], body: Profile, body_with: BodyWith
) -> Profile:
    """Of a plan that is one `scan`, from that of its body."""
    (step,), (bodies, traits) = plan.steps, body
    node, length, stacked = step.node, call.repeats, len(call.summed) + len(call.carried)
    sizes = [pieces.bytes_in(plan, v) for v in node.inputs]
    counted = [size * r.counted * r.varies for size, r in zip(sizes, roles, strict=True)]
    held = sum(size for i, size in enumerate(counted) if i not in call.carried)
    state = sum(sizes[i] for i in call.carried)
    results = sum(pieces.bytes_in(plan, v) for v in node.outputs[len(call.carried) :])
    sliced = sum(sizes[stacked:]) // max(length, 1)
    outputs = traits.holds - set(step.bodies[0].graph.inputs)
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
        return total._replace(makers=(lambda: [_with_runs(step, call, runs, body_with)],))

    plain = in_runs([_Run(length, bodies[0])])
    found = [plain, *map(in_runs, _splits(length, bodies, traits.repeatable))]
    best = frontier([(schedule, END) for schedule in found], only_peak=False)
    # Each iteration's results are needed, and what it saves is stacked apart from them.
    holds = {v for i, v in enumerate(node.inputs) if i not in call.carried}
    traits = traits._replace(not_rerun=0, holds=holds)
    return Profile([plain, *(s for s in best.schedules() if s.depth)], traits)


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


def _with_runs(step: Step, call: Call, runs: Sequence[_Run], body_with: BodyWith) -> Step:
    bodies = tuple(body_with(run.body) for run in runs)
    if len(runs) > 1 or runs[0].group:
        shape = [(run.length, run.group) for run in runs]
        bind = functools.partial(_bind, call, step.node.params["reverse"], shape)
        call = call._replace(branches=[*call.branches] * len(runs), bind=bind)
    node = dataclasses.replace(step.node, call=call, bodies=[body.graph for body in bodies])
    return step._replace(node=node, bodies=bodies)


def _bind(
    call: Call,
    reverse: bool,
    runs: Sequence[tuple[int, int]],
    bodies: Sequence[NewBody],
    operands: Sequence[Array],
) -> list[Array]:
    shared, carried = len(call.summed), len(call.carried)
    state, stacks = operands[shared:][:carried], operands[shared:][carried:]
    in_order = slice(None, None, -1 if reverse else 1)
    lengths = [length for length, _ in runs][in_order]
    parts = [lax.split(x, lengths)[in_order] if len(runs) > 1 else [x] for x in stacks]

    def loop(body: NewBody, length: int, *operands: Array) -> list[Array]:
        assert call.bind_with_length is not None
        return call.bind_with_length(length, [body], operands)

    results = []
    for body, (length, group), *inputs in zip(bodies, runs, *parts, strict=True):
        if group:
            body, length = jax.checkpoint(functools.partial(loop, body, group)), length // group
            inputs = [x.reshape(length, group, *x.shape[1:]) for x in inputs]
        outputs = loop(body, length, *operands[:shared], *state, *inputs)
        state, stacked = outputs[:carried], outputs[carried:]
        results.append([lax.collapse(y, 0, 2) if group else y for y in stacked])
    return [*state, *(jnp.concatenate(ys[in_order]) for ys in zip(*results, strict=True))]
