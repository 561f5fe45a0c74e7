"""The best schedules for a plan, as a chain of pieces that are each kept or recomputed."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jmp_rewrite import _compat
from jmp_rewrite._budget import loops, pieces, profiles
from jmp_rewrite._budget.profiles import Profile, Role, Traits, ends
from jmp_rewrite._budget.schedules import (
    END,
    MAX_DEPTH,
    NOTHING,
    Bottleneck,
    Schedule,
    corners,
    frontier,
)
from jmp_rewrite._compat import Call, Kind
from jmp_rewrite._emit.program import emit
from jmp_rewrite._ir import interpreter
from jmp_rewrite._ir.graph import Value
from jmp_rewrite._plan.plan import Plan, Step

_MOST_PIECES = 32  # In one checkpoint. It keeps the search linear in a model's depth.
_PIECES_PER_STRIDE = 80  # In a longer chain, only some lengths of checkpoint are tried.
_MANY_READERS = 3  # A value that this many pieces read, such as a mask, is taken to be saved once.
_MANY_CALLS = 8  # Of one body, as for a model's layers.
_SAMPLED_PIECES = 8


class Solver:
    """Finds the schedules of plans. Pieces that are alike are measured once."""

    def __init__(self) -> None:
        self._measured: dict[Hashable, tuple[Plan, Profile]] = {}
        self._bodies: dict[Hashable, Profile] = {}
        self._made: dict[Hashable, Plan] = {}

    def of_piece(self, piece: Plan, roles: tuple[Role, ...]) -> Profile:
        if (call := piece.steps[0].node.call) and pieces.is_entered(piece.steps[0]):
            return self._of_call(piece, call, roles)
        if (key := (profiles.signature(piece), roles)) not in self._measured:
            self._measured[key] = piece, profiles.profile(piece, roles)
        alike, ((kept,), traits) = self._measured[key]
        named = next((step for step in piece.steps if step.node.holds_products), piece.steps[0])
        bottleneck = Bottleneck(named.node.site, kept.peak)
        kept = kept._replace(bottleneck=bottleneck, makers=(lambda: piece.steps,))
        return Profile([kept], traits.renamed(ends(alike.graph), ends(piece.graph)))

    def _of_call(self, piece: Plan, call: Call, roles: tuple[Role, ...]) -> Profile:
        (step,), role_of = piece.steps, dict(zip(piece.graph.inputs, roles, strict=True))
        operands = [step.node.inputs[i] for i in call.branches[0].operands]
        given = tuple(role_of.get(v, profiles.CONSTANT) for v in operands)
        (body,), is_a_loop = step.bodies, call.kind is Kind.LOOP
        inner = loops.body_roles(call, given) if is_a_loop else given
        if (key := (body, inner)) not in self._bodies:
            solve = lambda: Chain(self, body, inner).solve(only_peak=False)
            self._bodies[key] = _inside(step, solve)
        found, body_with = self._bodies[key], functools.partial(self._body_with, body)
        if is_a_loop:
            schedules, traits = loops.profile(piece, call, given, found, body_with)
        else:
            schedules = [_on_each(step, call, schedule, body_with) for schedule in found.schedules]
            traits = found.traits.renamed(ends(body.graph), [*operands, *step.node.outputs])
        forward, not_rerun = call.repeats * traits.forward, call.repeats * traits.not_rerun
        traits = traits._replace(forward=forward, not_rerun=not_rerun)
        return Profile([_located(schedule, step) for schedule in schedules], traits)

    def _body_with(self, body: Plan, schedule: Schedule) -> Plan:
        """Calls that make the same schedule share one body, which is traced once."""
        if (key := (body, schedule.makers)) not in self._made:
            self._made[key] = pieces.scheduled(body, schedule)
        return self._made[key]


def _inside(step: Step, find: Callable[[], Profile]) -> Profile:
    """A body's collectives can only be traced where its `shard_map` binds their axes."""
    if step.node.name != "shard_map":
        return find()
    call: Any = step.node.call
    found = []

    def body(*blocks: jax.Array) -> list[jax.Array]:
        found.append(find())
        return interpreter.run(emit(step.bodies[0], step.results, True), blocks)

    pairs = zip(step.node.inputs, step.operands, strict=True)
    avals = [v.aval_in(format.dtype) if format else v.aval for v, format in pairs]
    _compat.trace_flat(lambda *operands: call.bind([body], operands), avals)
    return found[0]


def _on_each(step: Step, call: Call, schedule: Schedule, body_with: loops.BodyWith) -> Schedule:
    """A body's schedule as that of its call. A `shard_map` runs it on each device."""
    maker = lambda: [step._replace(bodies=(body_with(schedule),))]
    saved, peak, seconds = (call.repeats * cost for cost in schedule[:3])
    bottleneck = schedule.bottleneck._replace(bytes=call.repeats * schedule.bottleneck.bytes)
    return Schedule(int(saved), int(peak), seconds, bottleneck, schedule.depth, (maker,))


def _located(schedule: Schedule, call: Step) -> Schedule:
    site, outer = schedule.bottleneck.site, call.node.site
    site = site.inside(outer) if site and outer else outer
    return schedule._replace(bottleneck=schedule.bottleneck._replace(site=site))


def _all_kept(links: Sequence[Profile]) -> Schedule:
    return functools.reduce(Schedule.then, (link.schedules[0] for link in links), NOTHING)


class Chain:
    """A plan's pieces in a row. A value that several pieces save counts for the first of them."""

    def __init__(self, solver: Solver, plan: Plan, roles: Sequence[Role]) -> None:
        self.solver, self.plan, self.role = solver, plan, profiles.roles_in(plan, roles)
        self.pieces = pieces.split(plan)
        calls = Counter(body for step in plan.steps for body in step.bodies[:1])
        self.repeated = {body for body, count in calls.items() if count >= _MANY_CALLS}
        self.readers: dict[Value, list[int]] = defaultdict(list)
        for i, piece in enumerate(self.pieces):
            for v in piece.graph.inputs:
                self.readers[v].append(i)
        self.saver: dict[Value, int] = {}
        links = [self._link(i, piece) for i, piece in enumerate(self.pieces)]
        # The results that only their maker saves.
        self.own = {v for link in links for v in link.traits.holds if v not in self.saver}
        self.links = list(self._with_passing_values(links))
        self._nested = list(map(self._inside_a_checkpoint, range(len(self.links))))

    def unlimited_peak(self) -> int:
        """The peak if nothing is recomputed.

        Cut as a whole, a backward pass may save less than its pieces add up to. Tracing it all
        would take as long as the gradient itself, so the ratio is measured on the first pieces.
        Repeated layers are cut one by one anyway.
        """
        sample, peak = self.pieces[:_SAMPLED_PIECES], _all_kept(self.links).peak
        if any(map(self._is_repeated, sample)):
            return peak
        read_later = {v for piece in self.pieces[_SAMPLED_PIECES:] for v in piece.graph.inputs}
        steps = [step for piece in sample for step in piece.steps]
        joined = pieces.piece_of(self.plan, steps, read_later.union(self.plan.graph.outputs))
        measured = profiles.of_gradient(joined, [self.role[v] for v in joined.graph.inputs])
        apart = _all_kept(self.links[: len(sample)]).peak
        together = measured.schedules[0].peak if measured else apart
        return peak * together // apart if together < apart else peak

    def solve(self, only_peak: bool) -> Profile:
        """From the last piece to the first, so that the best ways to run the rest are known."""
        links, inputs, outputs = self.links, self.plan.graph.inputs, self.plan.graph.outputs
        best = {len(links): END}
        for start in reversed(range(len(links))):
            starts = [(schedule, best[start + 1]) for schedule in links[start].schedules]
            starts += [(schedule, best[end]) for end, schedule in self._checkpoints(start)]
            best[start] = frontier(starts, only_peak)
        traits = Traits(
            forward=sum(link.traits.forward for link in links),
            not_rerun=links[-1].traits.not_rerun if links else 0,
            holds=self.own.intersection(outputs) | (self.saver.keys() & inputs),
            repeatable=all(link.traits.repeatable for link in links),
        )
        return Profile([_all_kept(links), *(s for s in best[0].schedules() if s.depth)], traits)

    def _link(self, i: int, piece: Plan) -> Profile:
        roles = tuple(
            self.role[v]._replace(counted=False) if v in self.saver else self.role[v]
            for v in piece.graph.inputs
        )
        schedules, traits = self.solver.of_piece(piece, roles)
        if self._is_repeated(piece):  # JAX traces the body anew for each schedule that is taken.
            schedules = corners(schedules)
        shared = 0
        for v in piece.graph.inputs:
            if v not in self.saver and (v in traits.holds or len(self.readers[v]) >= _MANY_READERS):
                self.saver[v] = i
                shared += 0 if v in traits.holds else self._bytes(v)
        return Profile([schedule.holding(shared) for schedule in schedules], traits)

    def _bytes(self, value: Value) -> int:
        role = self.role[value]
        return pieces.bytes_in(self.plan, value) if role.counted and role.varies else 0

    def _is_repeated(self, piece: Plan) -> bool:
        return not self.repeated.isdisjoint(piece.steps[0].bodies)

    def _with_passing_values(self, links: Sequence[Profile]) -> Iterator[Profile]:
        """Adds the results that only their maker saves, and the cotangents of skip connections."""
        alone = self.own.difference(self.plan.graph.outputs)
        passing = set(self.plan.graph.inputs)
        for i, (piece, (schedules, traits)) in enumerate(zip(self.pieces, links, strict=True)):
            passing = {v for v in passing if self._bytes(v) and self._is_read_from(v, i + 1)}
            saved = sum(self._bytes(v) for v in piece.graph.outputs if v in alone)
            skipping = sum(self._bytes(v) for v in passing if self.role[v].moves)
            yield Profile([schedule.holding(saved, skipping) for schedule in schedules], traits)
            passing.update(piece.graph.outputs)

    def _checkpoints(self, start: int) -> Iterator[tuple[int, Schedule]]:
        """The ways to recompute some pieces from `start` on as one, each with where it ends.

        Inside the checkpoint, all pieces keep their values, or each is recomputed again on its own.
        """
        kept = nested = NOTHING
        stride = math.ceil(len(self.links) / _PIECES_PER_STRIDE)
        forward, operand_bytes, seen, outlasting = 0.0, 0, set[Value](), set[Value]()
        for end, link in enumerate(self.links[start : start + _MOST_PIECES], start + 1):
            if not link.traits.repeatable:
                return
            piece = self.pieces[end - 1]
            operands = (v for v in piece.graph.inputs if v not in seen and self._is_new(v, start))
            operand_bytes += sum(map(self._bytes, operands))
            seen.update(piece.graph.inputs, piece.graph.outputs)
            # What it makes, and saves for later pieces too, must outlast it.
            outlasting.update(v for v in piece.graph.outputs if v in self.saver)
            outlasting = {v for v in outlasting if self._is_read_from(v, end)}
            saved = operand_bytes + sum(self._bytes(v) for v in outlasting if self.saver[v] < end)
            kept, forward = kept.then(link.schedules[0]), forward + link.traits.forward
            peaking_least, saving_least = self._nested[end - 1]
            if end - start <= stride or (end - start) % stride == 0:
                for inner in kept, nested.then(peaking_least):
                    yield end, self._recomputed(start, end, inner, saved, forward)
            nested = nested.then(saving_least)

    def _inside_a_checkpoint(self, i: int) -> tuple[Schedule, Schedule]:
        """A piece's schedule for when it is the last in one, and for when it is not."""
        piece, link = self.pieces[i], self.links[i]
        shallow = [schedule for schedule in link.schedules if schedule.depth < MAX_DEPTH]
        operand_bytes = sum(self._bytes(v) for v in piece.graph.inputs if self._is_new(v, i))
        alone = self._recomputed(i, i + 1, link.schedules[0], operand_bytes, link.traits.forward)
        return (
            min(shallow, key=lambda schedule: schedule.peak),
            min([*shallow, alone], key=lambda schedule: (schedule.saved, schedule.seconds)),
        )

    def _is_new(self, value: Value, start: int) -> bool:
        """Whether no piece before `start` saves it."""
        return self.saver.get(value, start) >= start

    def _is_read_from(self, value: Value, start: int) -> bool:
        """Whether that piece or a later one reads it."""
        return max(self.readers[value], default=-1) >= start

    def _recomputed(
        self, start: int, end: int, inner: Schedule, saved: int, forward: float
    ) -> Schedule:
        def make() -> list[Step]:
            made = (v for piece in self.pieces[start:end] for v in piece.graph.outputs)
            wanted = {*self.plan.graph.outputs, *(v for v in made if self._is_read_from(v, end))}
            return [pieces.checkpoint(pieces.piece_of(self.plan, inner.steps(), wanted))]

        peak = max(inner.peak, saved)
        seconds = inner.seconds + forward - self.links[end - 1].traits.not_rerun
        return Schedule(saved, peak, seconds, inner.bottleneck, inner.depth + 1, (make,))
