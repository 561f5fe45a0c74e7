"""The best schedules for a plan, as a chain of pieces that are each kept or recomputed."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jmp_rewrite import _compat
from jmp_rewrite._budget import loops, pieces, profiles
from jmp_rewrite._budget.pieces import Piece
from jmp_rewrite._budget.profiles import Profile, Role, Traits
from jmp_rewrite._budget.schedules import END, MAX_DEPTH, NOTHING, Bottleneck, Schedule, frontier
from jmp_rewrite._compat import Kind
from jmp_rewrite._emit.program import emit
from jmp_rewrite._ir import interpreter
from jmp_rewrite._ir.graph import Value
from jmp_rewrite._plan.plan import Plan, Step

_MOST_PIECES = 32  # In one checkpoint. It keeps the search linear in a model's depth.
_MANY_READERS = 3  # A value that this many pieces read, such as a mask, is taken to be saved once.
_SAMPLED_PIECES = 8


class Solution(NamedTuple):
    schedules: Sequence[Schedule]  # The first recomputes nothing.
    traits: Traits


class Solver:
    """Finds the schedules of plans. Pieces that are alike are measured once."""

    def __init__(self) -> None:
        self._profiles: dict[Hashable, Profile] = {}
        self._bodies: dict[Hashable, Solution] = {}
        self._made: dict[Hashable, Plan] = {}

    def of_piece(self, plan: Plan, piece: Piece, roles: tuple[Role, ...]) -> Solution:
        if pieces.is_entered(piece.steps[0]):
            return self._of_call(plan, piece, roles)
        part = pieces.plan_of(plan, piece)
        if (key := (profiles.signature(part), roles)) not in self._profiles:
            self._profiles[key] = profiles.profile(part, roles)
        saved, peak, seconds, traits = self._profiles[key]
        named = next((step for step in piece.steps if step.node.holds_products), piece.steps[0])
        bottleneck = Bottleneck(named.node.site, peak)
        kept = Schedule(saved, peak, seconds, bottleneck, makers=(lambda: piece.steps,))
        return Solution([kept], traits)

    def _of_call(self, plan: Plan, piece: Piece, roles: tuple[Role, ...]) -> Solution:
        (step,), role_of = piece.steps, dict(zip(piece.inputs, roles, strict=True))
        node, (body,) = step.node, step.bodies
        assert node.call is not None
        given = [role_of.get(v, profiles.CONSTANT) for v in node.inputs]
        operands = node.call.branches[0].operands
        body_with = functools.partial(self._body_with, body)
        if node.call.kind is Kind.LOOP:
            inner = self._of_body(step, loops.body_roles(step, given))
            schedules = loops.schedules(plan, step, given, inner.schedules, inner.traits, body_with)
            traits = loops.traits(step, inner.traits)
        else:
            inner = self._of_body(step, tuple(given[i] for i in operands))
            schedules = [_on_each(step, schedule, body_with) for schedule in inner.schedules]
            traits = inner.traits
        holds = [*itertools.compress((node.inputs[i] for i in operands), traits.holds_inputs)]
        holds += itertools.compress(node.outputs, traits.holds_outputs)
        traits = traits._replace(
            forward=node.call.repeats * traits.forward,
            not_rerun=node.call.repeats * traits.not_rerun,
            holds_inputs=tuple(v in holds for v in piece.inputs),
            holds_outputs=tuple(v in holds for v in piece.outputs),
        )
        return Solution([_located(schedule, step) for schedule in schedules], traits)

    def _of_body(self, step: Step, roles: tuple[Role, ...]) -> Solution:
        if (key := (step.bodies[0], roles)) not in self._bodies:
            self._bodies[key] = _inside(step, lambda: Chain(self, *key).solve(only_peak=False))
        return self._bodies[key]

    def _body_with(self, body: Plan, schedule: Schedule) -> Plan:
        """Calls that make the same schedule share one body, which is traced once."""
        if not schedule.depth:
            return body
        if schedule.makers not in self._made:
            self._made[schedule.makers] = pieces.with_steps(body, schedule.steps())
        return self._made[schedule.makers]


def _inside(step: Step, find: Callable[[], Solution]) -> Solution:
    """A body's collectives can only be traced where its `shard_map` binds their axes."""
    if step.node.name != "shard_map":
        return find()
    call: Any = step.node.call
    found = []

    def body(*blocks: Any) -> list[Any]:
        found.append(find())
        return interpreter.run(emit(step.bodies[0], step.results, True), blocks)

    pairs = zip(step.node.inputs, step.operands, strict=True)
    avals = [v.aval_in(format.dtype) if format else v.aval for v, format in pairs]
    _compat.trace_flat(lambda *operands: call.bind([body], operands), avals)
    return found[0]


def _on_each(step: Step, schedule: Schedule, body_with: Callable[[Schedule], Plan]) -> Schedule:
    """A body's schedule as that of its call. A `shard_map` runs it on each device."""
    maker = lambda: [step._replace(bodies=(body_with(schedule),))]
    devices = step.node.call.repeats if step.node.call else 1
    saved, peak, seconds = (devices * cost for cost in schedule[:3])
    bottleneck = schedule.bottleneck._replace(bytes=devices * schedule.bottleneck.bytes)
    return Schedule(int(saved), int(peak), seconds, bottleneck, schedule.depth, (maker,))


def _located(schedule: Schedule, call: Step) -> Schedule:
    site, outer = schedule.bottleneck.site, call.node.site
    site = site.inside(outer) if site and outer else outer
    return schedule._replace(bottleneck=schedule.bottleneck._replace(site=site))


def _all_kept(links: Sequence[Solution]) -> Schedule:
    return functools.reduce(Schedule.then, (link.schedules[0] for link in links), NOTHING)


@dataclasses.dataclass
class Chain:
    """A plan's pieces in a row. A value that several pieces save counts for the first of them."""

    solver: Solver
    plan: Plan
    roles: Sequence[Role]

    def __post_init__(self) -> None:
        self.pieces = pieces.split(self.plan)
        self.role = profiles.roles_in(self.plan, self.roles)
        self.readers: dict[Value, list[int]] = defaultdict(list)
        for i, piece in enumerate(self.pieces):
            for v in piece.inputs:
                self.readers[v].append(i)
        self.saver: dict[Value, int] = {}
        self.links = [self._link(i, piece) for i, piece in enumerate(self.pieces)]
        self.links = self._with_passing_values()
        self._nested = list(map(self._inside_a_checkpoint, range(len(self.links))))

    def unlimited_peak(self) -> int:
        """The peak if nothing is recomputed.

        Cut as a whole, a backward pass may save less than its pieces add up to. Tracing it all
        would take as long as the gradient itself, so the ratio is measured on the first pieces.
        """
        sample = self.pieces[:_SAMPLED_PIECES]
        read_later = {v for piece in self.pieces[_SAMPLED_PIECES:] for v in piece.inputs}
        steps = [step for piece in sample for step in piece.steps]
        joined = pieces.piece_of(steps, read_later.union(self.plan.graph.outputs))
        roles = [self.role[v] for v in joined.inputs]
        together = profiles.of_gradient(pieces.plan_of(self.plan, joined), roles)
        apart, peak = _all_kept(self.links[: len(sample)]).peak, _all_kept(self.links).peak
        return peak * together.peak // apart if together and together.peak < apart else peak

    def solve(self, only_peak: bool) -> Solution:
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
        return Solution([_all_kept(links), *(s for s in best[0].schedules() if s.depth)], traits)

    def _link(self, i: int, piece: Piece) -> Solution:
        roles = tuple(
            self.role[v]._replace(counted=False) if v in self.saver else self.role[v]
            for v in piece.inputs
        )
        solution = self.solver.of_piece(self.plan, piece, roles)
        shared = 0
        for v, holds in zip(piece.inputs, solution.traits.holds_inputs, strict=True):
            if v not in self.saver and (holds or len(self.readers[v]) >= _MANY_READERS):
                self.saver[v] = i
                shared += 0 if holds else self._bytes(v)
        return solution._replace(
            schedules=[schedule.holding(shared) for schedule in solution.schedules]
        )

    def _bytes(self, value: Value) -> int:
        role = self.role[value]
        return pieces.bytes_in(self.plan, value) if role.counted and role.varies else 0

    def _held_outputs(self) -> set[Value]:
        pairs = zip(self.pieces, self.links, strict=True)
        return {v for p, m in pairs for v in itertools.compress(p.outputs, m.traits.holds_outputs)}

    def _with_passing_values(self) -> list[Solution]:
        """Adds the results that only their maker saves, and the cotangents of skip connections."""
        alone = self._held_outputs() - self.saver.keys() - set(self.plan.graph.outputs)
        passing = {v for v in self.plan.graph.inputs if self.readers[v]}
        links = []
        for i, (piece, link) in enumerate(zip(self.pieces, self.links, strict=True)):
            passing.difference_update(v for v in piece.inputs if self.readers[v][-1] == i)
            saved = sum(self._bytes(v) for v in piece.outputs if v in alone)
            skipping = sum(self._bytes(v) for v in passing if self.role[v].moves)
            links.append(
                link._replace(schedules=[c.holding(saved, skipping) for c in link.schedules])
            )
            passing.update(v for v in piece.outputs if self.readers[v])
            passing = {v for v in passing if self._bytes(v)}
        return links

    def _checkpoints(self, start: int) -> Iterator[tuple[int, Schedule]]:
        """The ways to recompute some pieces from `start` on as one, each with where it ends.

        Inside the checkpoint, all pieces keep their values, or each is recomputed again on its own.
        """
        kept = nested = NOTHING
        forward, operand_bytes, seen, outlasting = 0.0, 0, set[Value](), set[Value]()
        for end, link in enumerate(self.links[start : start + _MOST_PIECES], start + 1):
            if not link.traits.repeatable:
                return
            piece = self.pieces[end - 1]
            operands = (v for v in piece.inputs if v not in seen and self._is_new(v, start))
            operand_bytes += sum(map(self._bytes, operands))
            seen.update(piece.inputs, piece.outputs)
            # What it makes, and saves for later pieces too, must outlast it.
            outlasting.update(v for v in piece.outputs if v in self.saver)
            outlasting = {v for v in outlasting if end <= self.readers[v][-1]}
            saved = operand_bytes + sum(self._bytes(v) for v in outlasting if self.saver[v] < end)
            kept, forward = kept.then(link.schedules[0]), forward + link.traits.forward
            peaking_least, saving_least = self._nested[end - 1]
            for inner in kept, nested.then(peaking_least):
                yield end, self._recomputed(start, end, inner, saved, forward)
            nested = nested.then(saving_least)

    def _inside_a_checkpoint(self, i: int) -> tuple[Schedule, Schedule]:
        """A piece's schedule for when it is the last in one, and for when it is not."""
        link = self.links[i]
        shallow = [schedule for schedule in link.schedules if schedule.depth < MAX_DEPTH]
        operand_bytes = sum(self._bytes(v) for v in self.pieces[i].inputs if self._is_new(v, i))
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
            made = {v for piece in self.pieces[start:end] for v in piece.outputs}
            wanted = {v for v in made if max(self.readers[v], default=end) >= end}
            wanted |= made.intersection(self.plan.graph.outputs)
            return [pieces.checkpoint(self.plan, pieces.piece_of(inner.steps(), wanted))]

        peak = max(inner.peak, saved)
        seconds = inner.seconds + forward - self.links[end - 1].traits.not_rerun
        return Schedule(saved, peak, seconds, inner.bottleneck, inner.depth + 1, (make,))
