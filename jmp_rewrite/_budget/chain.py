"""The best choices for a plan, as a chain of pieces that are each kept or recomputed."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jmp_rewrite import _compat
from jmp_rewrite._budget import loops, pieces, profiles
from jmp_rewrite._budget.choices import MAX_DEPTH, NOTHING, Choice, Worst, best_of
from jmp_rewrite._budget.pieces import Piece
from jmp_rewrite._budget.profiles import Profile, Role, Traits
from jmp_rewrite._compat import Kind
from jmp_rewrite._emit.program import emit
from jmp_rewrite._ir import interpreter
from jmp_rewrite._ir.graph import Value
from jmp_rewrite._plan.plan import Plan, Step

_MOST_PIECES = 32  # In one checkpoint. It keeps the search linear in a model's depth.
_SHARED = 3  # Pieces that read a value, from which on it is held for all of them, as a mask is.
_CONSTANT = Role(counted=False, varies=False, moves=False)


class Menu(NamedTuple):
    choices: Sequence[Choice]  # The first recomputes nothing.
    traits: Traits


class Menus:
    """Finds the choices of plans. Pieces that are alike are measured once."""

    def __init__(self) -> None:
        self._profiles: dict[Hashable, Profile] = {}
        self._bodies: dict[Hashable, Menu] = {}
        self._made: dict[Hashable, Plan] = {}

    def of_function(self, plan: Plan, roles: Sequence[Role]) -> Menu:
        return _Chain(self, plan, roles).menu(is_whole=True)

    def of_piece(self, plan: Plan, piece: Piece, roles: tuple[Role, ...]) -> Menu:
        if pieces.is_entered(piece.steps[0]):
            return self._of_call(plan, piece, roles)
        part = pieces.plan_of(plan, piece)
        if (key := (profiles.signature(part), roles)) not in self._profiles:
            self._profiles[key] = profiles.profile(part, roles)
        saved, peak, work, traits = self._profiles[key]
        named = next((step for step in piece.steps if step.node.holds_products), piece.steps[0])
        worst = Worst(named.node.site, peak)
        return Menu([Choice(saved, peak, work, worst, makers=(lambda: piece.steps,))], traits)

    def _of_call(self, plan: Plan, piece: Piece, roles: tuple[Role, ...]) -> Menu:
        (step,), role_of = piece.steps, dict(zip(piece.inputs, roles, strict=True))
        node, (body,) = step.node, step.bodies
        assert node.call is not None
        given = [role_of.get(v, _CONSTANT) for v in node.inputs]
        operands = node.call.branches[0].operands
        made = functools.partial(self._body_with, body)
        if node.call.kind is Kind.LOOP:
            inner = self._of_body(step, loops.body_roles(step, given))
            choices = loops.choices(plan, step, given, inner.choices, inner.traits, made)
            traits = loops.traits(step, inner.traits)
        else:
            inner = self._of_body(step, tuple(given[i] for i in operands))
            choices = [_on_each(step, choice, made) for choice in inner.choices]
            traits = inner.traits
        holds = [*itertools.compress((node.inputs[i] for i in operands), traits.holds_inputs)]
        holds += itertools.compress(node.outputs, traits.holds_outputs)
        traits = traits._replace(
            forward=node.call.repeats * traits.forward,
            unsaved=node.call.repeats * traits.unsaved,
            holds_inputs=tuple(v in holds for v in piece.inputs),
            holds_outputs=tuple(v in holds for v in piece.outputs),
        )
        return Menu([_located(choice, step) for choice in choices], traits)

    def _of_body(self, step: Step, roles: tuple[Role, ...]) -> Menu:
        if (key := (step.bodies[0], roles)) not in self._bodies:
            self._bodies[key] = _inside(step, lambda: _Chain(self, *key).menu(is_whole=False))
        return self._bodies[key]

    def _body_with(self, body: Plan, choice: Choice) -> Plan:
        """Calls that make the same choice share one body, which is traced once."""
        if not choice.depth:
            return body
        if choice.makers not in self._made:
            self._made[choice.makers] = pieces.with_steps(body, choice.steps())
        return self._made[choice.makers]


def _inside(step: Step, find: Callable[[], Menu]) -> Menu:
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


def _on_each(step: Step, choice: Choice, body_with: Callable[[Choice], Plan]) -> Choice:
    """A body's choice as that of its call. A `shard_map` runs it on each device."""
    maker = lambda: [step._replace(bodies=(body_with(choice),))]
    devices = step.node.call.repeats if step.node.call else 1
    saved, peak, work = (devices * cost for cost in choice[:3])
    worst = choice.worst._replace(bytes=devices * choice.worst.bytes)
    return Choice(int(saved), int(peak), work, worst, choice.depth, (maker,))


def _located(choice: Choice, call: Step) -> Choice:
    site, outer = choice.worst.site, call.node.site
    site = site.inside(outer) if site and outer else outer
    return choice._replace(worst=choice.worst._replace(site=site))


@dataclasses.dataclass
class _Chain:
    """A value that several pieces save counts for the first of them that reads it."""

    menus: Menus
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

    def menu(self, is_whole: bool) -> Menu:
        links, count = self._with_passing_values(), len(self.pieces)
        best = {count: [NOTHING]}
        for start in reversed(range(count)):
            pairs = [(links[start].choices, best[start + 1])]
            pairs += [(heads, best[end]) for end, heads in self._checkpoints(links, start)]
            best[start] = best_of(pairs, is_whole)
        plain = functools.reduce(Choice.then, (link.choices[0] for link in links), NOTHING)
        held = self.saver.keys() | self._held_outputs()
        traits = Traits(
            forward=sum(link.traits.forward for link in links),
            unsaved=links[-1].traits.unsaved if links else 0,
            holds_inputs=tuple(v in self.saver for v in self.plan.graph.inputs),
            holds_outputs=tuple(v in held and v not in self.saver for v in self.plan.graph.outputs),
            repeatable=all(link.traits.repeatable for link in links),
        )
        return Menu([plain, *(choice for choice in best[0] if choice.depth)], traits)

    def _link(self, i: int, piece: Piece) -> Menu:
        roles = tuple(
            self.role[v]._replace(counted=False) if v in self.saver else self.role[v]
            for v in piece.inputs
        )
        menu = self.menus.of_piece(self.plan, piece, roles)
        shared = 0
        for v, holds in zip(piece.inputs, menu.traits.holds_inputs, strict=True):
            if v not in self.saver and (holds or len(self.readers[v]) >= _SHARED):
                self.saver[v] = i
                shared += 0 if holds else self._bytes(v)
        return menu._replace(choices=[choice.holding(shared) for choice in menu.choices])

    def _bytes(self, value: Value) -> int:
        role = self.role[value]
        return pieces.bytes_in(self.plan, value) if role.counted and role.varies else 0

    def _held_outputs(self) -> set[Value]:
        pairs = zip(self.pieces, self.links, strict=True)
        return {v for p, m in pairs for v in itertools.compress(p.outputs, m.traits.holds_outputs)}

    def _with_passing_values(self) -> list[Menu]:
        """Adds the results that only their maker saves, and the cotangents of skip connections."""
        alone = self._held_outputs() - self.saver.keys() - set(self.plan.graph.outputs)
        passing = {v for v in self.plan.graph.inputs if self.readers[v]}
        links = []
        for i, (piece, link) in enumerate(zip(self.pieces, self.links, strict=True)):
            passing.difference_update(v for v in piece.inputs if self.readers[v][-1] == i)
            saved = sum(self._bytes(v) for v in piece.outputs if v in alone)
            skipping = sum(self._bytes(v) for v in passing if self.role[v].moves)
            links.append(link._replace(choices=[c.holding(saved, skipping) for c in link.choices]))
            passing.update(v for v in piece.outputs if self.readers[v])
            passing = {v for v in passing if self._bytes(v)}
        return links

    def _checkpoints(self, links: Sequence[Menu], start: int) -> Iterator[tuple[int, list[Choice]]]:
        """For each end, the choices that recompute the pieces up to it as one.

        Inside, it keeps them all, or recomputes each again on its own.
        """
        kept = nested = NOTHING
        forward, taken, made = 0.0, set[Value](), set[Value]()
        for end, link in enumerate(links[start : start + _MOST_PIECES], start + 1):
            if not link.traits.repeatable:
                return
            piece = self.pieces[end - 1]
            taken.update(v for v in piece.inputs if v not in made and self._is_new(v, start))
            made.update(piece.outputs)
            # What it makes and saves for later pieces too must outlast it.
            shared = (v for v in made if self.saver.get(v, end) < end <= self.readers[v][-1])
            saved = sum(map(self._bytes, (*taken, *shared)))
            shallow = [choice for choice in link.choices if choice.depth < MAX_DEPTH]
            kept, forward = kept.then(link.choices[0]), forward + link.traits.forward
            inside = [kept, nested.then(min(shallow, key=lambda choice: choice.peak))]
            work = forward - link.traits.unsaved
            yield end, [self._recomputed(start, end, choice, saved, work) for choice in inside]

            own = sum(self._bytes(v) for v in piece.inputs if self._is_new(v, end - 1))
            work = link.traits.forward - link.traits.unsaved
            shallow.append(self._recomputed(end - 1, end, link.choices[0], own, work))
            nested = nested.then(min(shallow, key=lambda choice: (choice.saved, choice.work)))

    def _is_new(self, value: Value, start: int) -> bool:
        """Whether no piece before `start` saves it."""
        return self.saver.get(value, start) >= start

    def _recomputed(self, start: int, end: int, inner: Choice, saved: int, work: float) -> Choice:
        def make() -> list[Step]:
            made = {v for piece in self.pieces[start:end] for v in piece.outputs}
            wanted = {v for v in made if max(self.readers[v], default=end) >= end}
            wanted |= made.intersection(self.plan.graph.outputs)
            return [pieces.checkpoint(self.plan, pieces.piece_of(inner.steps(), wanted))]

        peak = max(inner.peak, saved)
        return Choice(saved, peak, inner.work + work, inner.worst, inner.depth + 1, (make,))
