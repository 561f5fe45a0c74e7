"""From an attention's edits in the graph, to steps and arrays in the layout that kernels know."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jmp_rewrite._fuse.conditions import Index, Test
from jmp_rewrite._fuse.layouts import Axis, Factors, Layout, arranged
from jmp_rewrite._fuse.matching import Match
from jmp_rewrite._fuse.scores import Added, Edit, Hidden, Other
from jmp_rewrite._ir.graph import Value
from jmp_rewrite._kernels.attention.steps import Bias, Hide, Refused, Step


class Bound(NamedTuple):
    """An `Index` with a slope for each factor that has one."""

    slopes: tuple[tuple[int, int], ...]
    offset: int


class Roles(NamedTuple):
    """The factors of the scores."""

    sizes: tuple[int, ...]
    batch: Layout
    heads: Axis
    groups: Axis  # Of the heads that share their keys.
    rows: Axis
    keys: Axis

    @classmethod
    def of(cls, match: Match) -> "Roles":
        final, sizes = match.factors.final, tuple(match.factors.sizes)
        q, k, features = final(*match.q.layout), final(*match.k.layout), final(match.features)
        shared = tuple(f for f in q if f in k and f not in features)
        own = [f for f in q if f not in k]
        hiding = (edit for edit in match.edits if isinstance(edit, Hidden))
        bounded = {
            f for edit in hiding for bound in bounds_of(edit, match) for f, _ in bound.slopes
        }
        rows = tuple(sorted(own, key=lambda f: (f in bounded, sizes[f]))[-1:])
        heads = shared[-1:] if len(shared) > 1 or shared != q[:1] else ()
        batch = tuple((f,) for f in shared if f not in heads)
        return cls(
            sizes, batch, heads, tuple(f for f in own if f not in rows), rows, final(match.keys)
        )

    @property
    def scores(self) -> Layout:
        return *self.batch, self.heads, self.groups, self.rows, self.keys

    def size(self, axis: Axis) -> int:
        return math.prod(self.sizes[factor] for factor in axis)

    def as_scores(self, x: Any, factors: Axis) -> Any:
        return arranged(x, factors, self.scores, self.sizes)

    def value_of(self, bound: Bound) -> Any:
        positions = lambda f: self.as_scores(jnp.arange(self.sizes[f], dtype=jnp.int32), (f,))
        return sum((slope * positions(f) for f, slope in bound.slopes), bound.offset)


# How each array of the steps is made. All but `_Within` read one operand.


@dataclasses.dataclass(frozen=True)
class _Within:
    bound: Bound

    def make(self, roles: Roles, operands: Iterator[Any]) -> Any:
        if self.bound.slopes == tuple((f, -1) for f in roles.keys[:1]) and len(roles.keys) == 1:
            return roles.as_scores(jnp.int32(self.bound.offset + 1), ())
        return roles.value_of(self.bound) >= 0


@dataclasses.dataclass(frozen=True)
class _Tested:
    factors: Axis
    against: float | Bound
    holds: bool

    def make(self, roles: Roles, operands: Iterator[Any]) -> Any:
        x, bound = roles.as_scores(jnp.asarray(next(operands)), self.factors), self.against
        if not isinstance(bound, Bound):
            return (x == jnp.asarray(bound, x.dtype)) == self.holds
        counts_keys = len(roles.keys) == 1 and bound.slopes == ((roles.keys[0], 1),)
        if counts_keys and self.holds and x.shape[-4:] == (1,) * 4 and x.dtype.itemsize >= 4:
            x = jnp.clip(x, bound.offset, bound.offset + roles.size(roles.keys))
            return (x - bound.offset).astype(jnp.int32)
        return (x > roles.value_of(bound)) == self.holds


@dataclasses.dataclass(frozen=True)
class _Floats:
    factors: Axis
    sign: int

    def make(self, roles: Roles, operands: Iterator[Any]) -> Any:
        x = roles.as_scores(jnp.asarray(next(operands), jnp.float32), self.factors)
        return x if self.sign == 1 else -x


class Form(NamedTuple):
    roles: Roles
    steps: tuple[Step, ...]
    recipes: tuple[_Within | _Tested | _Floats, ...]

    def arrays(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [recipe.make(self.roles, remaining) for recipe in self.recipes]


def form_of(match: Match, edits: Sequence[Edit]) -> tuple[Form, list[Value]]:
    """Also gives the operands that the arrays are made from."""
    roles, factors = Roles.of(match), match.factors
    steps: list[Step] = []
    recipes: list[Any] = []
    operands: list[Value] = []
    for edit in edits:
        start = len(recipes)
        if isinstance(edit, Other):
            raise Refused(f"its scores pass through {edit.node.name}, which no kernel takes")
        if isinstance(edit, Added):
            operands.append(edit.operand)
            own = (edit.layout[a] for a, size in enumerate(edit.operand.shape) if size > 1)
            recipes.append(_Floats(factors.final(*own), edit.sign))
            fill = edit.presumed_fill
            steps.append(Bias(start) if fill is None else Hide(fill, True, arrays=(start,)))
        elif isinstance(edit, Hidden):
            band, others = _band(bounds_of(edit, match), roles)
            tests = [c for c in edit.conditions if isinstance(c, Test)]
            operands += [test.array for test in tests]
            recipes += [*map(_Within, others), *(_tested(t, edit.layout, factors) for t in tests)]
            arrays = tuple(range(start, len(recipes)))
            steps.append(Hide(edit.fill, edit.additive, arrays=arrays, **band))
        else:
            steps.append(edit)
    return Form(roles, tuple(steps), tuple(recipes)), operands


def bounds_of(edit: Hidden, match: Match) -> list[Bound]:
    return [_bound(c, edit.layout, match.factors) for c in edit.conditions if isinstance(c, Index)]


def _bound(index: Index, layout: Layout, factors: Factors) -> Bound:
    slopes = []
    for slope, axis in zip(index.slopes, layout, strict=True):
        parts = factors.final(axis) if slope else ()
        slopes += [(f, slope * factors.size(parts[i + 1 :])) for i, f in enumerate(parts)]
    return Bound(tuple(sorted(slopes)), index.offset)


def _tested(test: Test, layout: Layout, factors: Factors) -> _Tested:
    own, against = factors.final(*(layout[a] for a in test.axes if a is not None)), test.against
    return _Tested(
        own, _bound(against, layout, factors) if isinstance(against, Index) else against, test.holds
    )


def _band(bounds: Sequence[Bound], roles: Roles) -> tuple[dict[str, Any], list[Bound]]:
    """The fields of a causal mask or a window, and the bounds that those leave."""
    rows, keys = roles.rows, roles.keys
    if len(rows) != 1 or len(keys) != 1 or roles.size(rows) != roles.size(keys):
        return {}, list(bounds)
    behind, ahead = (tuple(sorted([(rows[0], sign), (keys[0], -sign)])) for sign in (1, -1))
    if Bound(behind, 0) not in bounds:
        return {}, list(bounds)
    windows = [bound for bound in bounds if bound.slopes == ahead and bound.offset >= 0]
    implied = [bound for bound in bounds if bound.slopes == behind and bound.offset >= 0]
    band = dict(causal=True, window=min((bound.offset for bound in windows), default=None))
    return band, [bound for bound in bounds if bound not in windows + implied]
