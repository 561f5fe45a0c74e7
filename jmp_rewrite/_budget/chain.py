"""The best schedules for a plan, as a chain of pieces that are each kept or recomputed."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress

import jax

from jmp_rewrite import _compat
from jmp_rewrite._budget import loops, pieces, profiles
from jmp_rewrite._budget.profiles import Profile, Role, Traits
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
        self._profiles: dict[Hashable, Profile] = {}
        self._made: dict[Hashable, Plan] = {}

    def of_piece(self, piece: Plan, roles: tuple[Role, ...]) -> Profile:
        if pieces.is_entered(piece.steps[0]):
            return self._of_call(piece, roles)
        if (key := (profiles.signature(piece), roles)) not in self._profiles:
            self._profiles[key] = profiles.profile(piece, roles)
        (kept,), traits = self._profiles[key]
        named = next((step for step in piece.steps if step.node.holds_products), piece.steps[0])
        bottleneck = Bottleneck(named.node.site, kept.peak)
        return Profile(
            [kept._replace(bottleneck=bottleneck, makers=(lambda: piece.steps,))], traits
        )

    def _of_call(self, piece: Plan, roles: tuple[Role, ...]) -> Profile:
        (step,), role_of = piece.steps, dict(zip(piece.graph.inputs, roles, strict=True))
        node, call, (body,) = step.node, step.node.call, step.bodies
        assert call is not None
        operands = [node.inputs[i] for i in call.branches[0].operands]
        given = tuple(role_of.get(v, profiles.CONSTANT) for v in operands)
        inner = loops.body_roles(call, given) if call.kind is Kind.LOOP else given
        if (key := (body, inner)) not in self._profiles:
            solve = lambda: Chain(self, body, inner).solve(only_peak=False)
            self._profiles[key] = _inside(step, call, solve)
        schedules, traits = self._profiles[key]
        body_with = functools.partial(self._body_with, body)
        if call.kind is Kind.LOOP:
            schedules, traits = loops.profile(piece, given, self._profiles[key], body_with)
        else:
            schedules = [_on_each(step, call, schedule, body_with) for schedule in schedules]
        holds = {*compress([*operands, *node.outputs], traits.holds_inputs + traits.holds_outputs)}
        traits = traits._replace(
            forward=call.repeats * traits.forward,
            not_rerun=call.repeats * traits.not_rerun,
            holds_inputs=tuple(v in holds for v in piece.graph.inputs),
            holds_outputs=tuple(v in holds for v in piece.graph.outputs),
        )
        return Profile([_located(schedule, step) for schedule in schedules], traits)

    def _body_with(self, body: Plan, schedule: Schedule) -> Plan:
        """Calls that make the same schedule share one body, which is traced once."""
        if (key := (body, schedule.makers)) not in self._made:
            self._made[key] = pieces.scheduled(body, schedule)
        return self._made[key]


def _inside(step: Step, call: Call, find: Callable[[], Profile]) -> Profile:
    """A body's collectives can only be traced where its `shard_map` binds their axes."""
    if step.node.name != "shard_map":
        return find()
    found = []

    def body(*blocks: jax.Array) -> list[jax.Array]:
        found.append(find())
        return interpreter.run(emit(step.bodies[0], step.results, True), blocks)

    pairs = zip(step.node.inputs, step.operands, strict=True)
    avals = [v.aval_in(format.dtype) if format else v.aval for v, format in pairs]
    _compat.trace_flat(lambda *operands: call.bind([body], operands), avals)  # type: ignore
    return found[0]


def _on_each(
    step: Step, call: Call, schedule: Schedule, body_with: Callable[[Schedule], Plan]
) -> Schedule:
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
        calls = Counter(piece.steps[0].bodies for piece in self.pieces)
        self.repeated = {
            piece
            for piece in self.pieces
            if (b := piece.steps[0].bodies) and calls[b] >= _MANY_CALLS
        }
        self.readers: dict[Value, list[int]] = defaultdict(list)
        for i, piece in enumerate(self.pieces):
            for v in piece.graph.inputs:
                self.readers[v].append(i)
        self.saver: dict[Value, int] = {}
        self.links = [self._link(i, piece) for i, piece in enumerate(self.pieces)]
        self.links = self._with_passing_values()
        self._nested = list(map(self._inside_a_checkpoint, range(len(self.links))))

    def unlimited_peak(self) -> int:
        """The peak if nothing is recomputed.

        Cut as a whole, a backward pass may save less than its pieces add up to. Tracing it all
        would take as long as the gradient itself, so the ratio is measured on the first pieces.
        Repeated layers are cut one by one anyway.
        """
        sample, peak = self.pieces[:_SAMPLED_PIECES], _all_kept(self.links).peak
        if not self.repeated.isdisjoint(sample):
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
        links = self.links
        best = {len(links): END}
        for start in reversed(range(len(links))):
            starts = [(schedule, best[start + 1]) for schedule in links[start].schedules]
            starts += [(schedule, best[end]) for end, schedule in self._checkpoints(start)]
            best[start] = frontier(starts, only_peak)
        held = self.saver.keys() | self._held_outputs()
        traits = Traits(
            forward=sum(link.traits.forward for link in links),
            not_rerun=links[-1].traits.not_rerun if links else 0,
            holds_inputs=tuple(v in self.saver for v in self.plan.graph.inputs),
            holds_outputs=tuple(v in held and v not in self.saver for v in self.plan.graph.outputs),
            repeatable=all(link.traits.repeatable for link in links),
        )
        return Profile([_all_kept(links), *(s for s in best[0].schedules() if s.depth)], traits)

    def _link(self, i: int, piece: Plan) -> Profile:
        roles = tuple(
            self.role[v]._replace(counted=False) if v in self.saver else self.role[v]
            for v in piece.graph.inputs
        )
        schedules, traits = self.solver.of_piece(piece, roles)
        if piece in self.repeated:  # JAX traces the body anew for each schedule that is taken.
            schedules = corners(schedules)
        shared = 0
        for v, holds in zip(piece.graph.inputs, traits.holds_inputs, strict=True):
            if v not in self.saver and (holds or len(self.readers[v]) >= _MANY_READERS):
                self.saver[v] = i
                shared += 0 if holds else self._bytes(v)
        return Profile([schedule.holding(shared) for schedule in schedules], traits)

    def _bytes(self, value: Value) -> int:
        role = self.role[value]
        return pieces.bytes_in(self.plan, value) if role.counted and role.varies else 0

    def _held_outputs(self) -> set[Value]:
        pairs = zip(self.pieces, self.links, strict=True)
        return {v for p, m in pairs for v in compress(p.graph.outputs, m.traits.holds_outputs)}

    def _with_passing_values(self) -> list[Profile]:
        """Adds the results that only their maker saves, and the cotangents of skip connections."""
        alone = self._held_outputs() - self.saver.keys() - set(self.plan.graph.outputs)
        passing = {v for v in self.plan.graph.inputs if self.readers[v]}
        links = []
        for i, (piece, link) in enumerate(zip(self.pieces, self.links, strict=True)):
            passing.difference_update(v for v in piece.graph.inputs if self.readers[v][-1] == i)
            saved = sum(self._bytes(v) for v in piece.graph.outputs if v in alone)
            skipping = sum(self._bytes(v) for v in passing if self.role[v].moves)
            links.append(
                link._replace(schedules=[c.holding(saved, skipping) for c in link.schedules])
            )
            passing.update(v for v in piece.graph.outputs if self.readers[v])
            passing = {v for v in passing if self._bytes(v)}
        return links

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
            outlasting = {v for v in outlasting if end <= self.readers[v][-1]}
            saved = operand_bytes + sum(self._bytes(v) for v in outlasting if self.saver[v] < end)
            kept, forward = kept.then(link.schedules[0]), forward + link.traits.forward
            peaking_least, saving_least = self._nested[end - 1]
            if end - start <= stride or (end - start) % stride == 0:
                for inner in kept, nested.then(peaking_least):
                    yield end, self._recomputed(start, end, inner, saved, forward)
            nested = nested.then(saving_least)

    def _inside_a_checkpoint(self, i: int) -> tuple[Schedule, Schedule]:
        """A piece's schedule for when it is the last in one, and for when it is not."""
        link = self.links[i]
        shallow = [schedule for schedule in link.schedules if schedule.depth < MAX_DEPTH]
        operand_bytes = sum(
            self._bytes(v) for v in self.pieces[i].graph.inputs if self._is_new(v, i)
        )
        alone = self._recomputed(i, i + 1, link.schedules[0], operand_bytes, link.traits.forward)
        return (
            min(shallow, key=lambda schedule: schedule.peak),
            min([*shallow, alone], key=lambda schedule: (schedule.saved, schedule.seconds)),
        )

    def _is_new(self, value: Value, start: int) -> bool:
        """Whether no piece before `start` saves it."""
        return self.saver.get(value, start) >= start

    def _recomputed(
        self, start: int, end: int, inner: Schedule, saved: int, forward: float
    ) -> Schedule:
        def make() -> list[Step]:
            made = {v for piece in self.pieces[start:end] for v in piece.graph.outputs}
            wanted = {v for v in made if max(self.readers[v], default=end) >= end}
            wanted |= made.intersection(self.plan.graph.outputs)
            return [pieces.checkpoint(pieces.piece_of(self.plan, inner.steps(), wanted))]

        peak = max(inner.peak, saved)
        seconds = inner.seconds + forward - self.links[end - 1].traits.not_rerun
        return Schedule(saved, peak, seconds, inner.bottleneck, inner.depth + 1, (make,))
