"""Reads each op between attention's first product and its softmax as a step, with its arrays.

Nothing is folded here: a step is the op itself, with its operands understood.
"""

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_rewrite._fuse import precision
from jmp_rewrite._fuse.conditions import Condition, Index, Test
from jmp_rewrite._fuse.layouts import Axis, Layout, Roles, flat
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._kernels.attention import steps
from jmp_rewrite._kernels.attention.steps import HIGHEST_FILL, Bias, Bound, Hide, Opaque, ScoreStep


@dataclasses.dataclass(frozen=True)
class _MaskSource:
    """A `Test` of an operand with these factors. An index has a slope for each factor."""

    factors: Axis
    against: float | Index
    holds: bool

    def array(self, operand: Array, roles: Roles) -> Array:
        x, index = roles.as_scores(jnp.asarray(operand), self.factors), self.against
        if not isinstance(index, Index):
            return (x == jnp.asarray(index, x.dtype)) == self.holds
        counts_keys = self.holds and index.slopes == roles.position(roles.keys).slopes
        if counts_keys and x.shape[-4:] == (1,) * 4 and x.dtype.itemsize >= 4:
            x = jnp.clip(x, index.offset, index.offset + roles.size(roles.keys))
            return (x - index.offset).astype(jnp.int32)
        return (x > roles.value_of(index)) == self.holds


@dataclasses.dataclass(frozen=True)
class _BiasSource:
    factors: Axis
    sign: int

    def array(self, operand: Array, roles: Roles) -> Array:
        x = roles.as_scores(jnp.asarray(operand, jnp.float32), self.factors)
        return x if self.sign == 1 else -x


Source = _MaskSource | _BiasSource  # How one of a step's arrays is made from an operand.


class Edit(NamedTuple):
    """A step, with the source and the operand of each of its arrays."""

    step: ScoreStep
    sources: Sequence[Source] = ()
    operands: Sequence[Value] = ()


def joined(edits: Sequence[Edit]) -> tuple[steps.Formula, tuple[Source, ...], list[Value]]:
    """Raises `Refused` if the steps have no formula."""
    return (
        steps.Formula.of(edit.step for edit in edits),
        tuple(source for edit in edits for source in edit.sources),
        [v for edit in edits for v in edit.operands],
    )


def arrays(sources: Iterable[Source], operands: Iterable[Array], roles: Roles) -> list[Array]:
    return [source.array(x, roles) for source, x in zip(sources, operands, strict=True)]


def may_hide(nodes: Sequence[Node], of_scores: Container[Node | None]) -> bool:
    """Whether these take a logarithm, or bring in a number that may be as low as a mask's."""
    combining = (node for node in nodes if node.op.family is not Family.SCALE)
    given = (
        v for node in combining for v in node.inputs if v.is_inexact and v.node not in of_scores
    )
    is_low = any(v.scalar is None or abs(v.scalar) >= -HIGHEST_FILL / 2 for v in given)
    return is_low or any(node.op.family is Family.LOG for node in nodes)


class ScoreReader(NamedTuple):
    roles: Roles
    masks: Masks
    half: np.dtype

    def edits_of(self, node: Node, scores: Value, layout: Layout) -> list[Edit]:
        position = node.inputs.index(scores)
        other = node.inputs[-1 if position == 0 else 0]
        if node.inputs.count(scores) == 1:
            number = self.masks.scalar(other) if other is not scores else None
            if step := steps.of_op(node.name, position, number):
                return [Edit(step)]
            if node.name in ("add", "add_any") or (node.name, position) == ("sub", 0):
                return self._added(other, -1 if node.name == "sub" else 1, scores.shape, layout)
            if node.name == "select_n" and position and other.dtype == bool:
                return self._selected(node, scores, position, layout)
        return [_opaque(node, scores)]

    def _selected(self, node: Node, scores: Value, position: int, layout: Layout) -> list[Edit]:
        masks, which, keeps = self.masks, node.inputs[0], position == 2
        fill = masks.scalar(node.inputs[3 - position])
        if masks.scalar(which) == keeps:
            return []
        if fill is None or not fill <= HIGHEST_FILL or masks.scalar(which) is not None:
            return [_opaque(node, scores)]
        found = masks.two_valued(which, scores.shape)
        kept = found and found.with_on(keeps)
        conditions = kept.conditions if kept else [Test.of(which, keeps)]
        return [self._hidden(conditions, layout, fill, additive=False)]

    def _added(self, term: Value, sign: int, shape: Sequence[int], layout: Layout) -> list[Edit]:
        if (number := self.masks.scalar(term)) is not None:
            return [Edit(steps.Shift(sign * number))]
        found = self.masks.two_valued(term, shape)
        if (kept := found and found.with_on(0)) and sign * kept.off <= HIGHEST_FILL:
            return [self._hidden(kept.conditions, layout, sign * kept.off, additive=True)]
        if parts := self._with_a_mask_apart(term, sign, shape, layout):
            return parts
        pairs = (sorted(sign * x for x in values) for values in self.masks.presumed_values(term))
        fills = (pair[0] for pair in pairs if pair[0] <= HIGHEST_FILL and pair[-1] == 0)
        factors = flat(layout[a] for a, size in enumerate(term.shape) if size > 1)
        return [Edit(Bias(next(fills, None)), [_BiasSource(factors, sign)], [term])]

    def _with_a_mask_apart(
        self, term: Value, sign: int, shape: Sequence[int], layout: Layout
    ) -> list[Edit]:
        """The parts of a sum of a mask, and another mask or a bias. Otherwise none."""
        while node := term.made_by("convert_element_type", "broadcast_in_dim"):
            axes = node.params.get("broadcast_dimensions", range(len(term.shape)))
            term, shape = node.inputs[0], [shape[a] for a in axes]
            layout = tuple(layout[a] for a in axes)
            if node.kept or not precision.may_fuse(term, self.half):
                return []
        if not (total := term.made_by("add")):
            return []
        parts = [edit for v in total.inputs for edit in self._added(v, sign, shape, layout)]
        # The mask goes first, so that its constant swallows a bias as it does in the sum.
        parts.sort(key=lambda edit: not isinstance(edit.step, Hide))
        return parts if isinstance(parts[0].step, Hide) else []

    def _hidden(
        self, conditions: Iterable[Condition], layout: Layout, fill: float, additive: bool
    ) -> Edit:
        bounds, tests = [], []
        for condition in conditions:
            if isinstance(condition, Test):
                tests.append(condition)
            elif bound := self._bound(self.roles.by_factor(condition, layout)):
                bounds.append(bound)
            else:  # `index >= 0` is `not 0 > index`.
                zero = build.constant(jax.core.ShapedArray((), np.int32), np.int32(0))
                tests.append(Test.of(zero, condition).negated())
        step = Hide(fill, additive, tuple(bounds), len(tests))
        return Edit(step, [self._source_of(t, layout) for t in tests], [t.array for t in tests])

    def _bound(self, index: Index) -> Bound | None:
        """If it depends on the key's number, and otherwise only on the row's."""
        rows, keys, position = self.roles.rows, self.roles.keys, self.roles.position
        row, key = (index.slopes[axis[-1]] if axis else 0 for axis in (rows, keys))
        rest = index.plus(position(rows), -row).plus(position(keys), -key)
        return Bound(row, key, index.offset) if key and not any(rest.slopes) else None

    def _source_of(self, test: Test, layout: Layout) -> _MaskSource:
        against = test.against
        against = self.roles.by_factor(against, layout) if isinstance(against, Index) else against
        return _MaskSource(flat(layout[a] for a in test.axes if a is not None), against, test.holds)


def _opaque(node: Node, scores: Value) -> Edit:
    """A product that only multiplies is like `mul`: it hides nothing."""
    return Edit(Opaque(node.name, not node.is_product and may_hide([node], [scores.node])))
