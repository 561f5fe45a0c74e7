"""Reads a chain as attention, by the roles of its axes."""

from collections.abc import Sequence
from typing import NamedTuple

from jmp_rewrite._fuse import scores
from jmp_rewrite._fuse.chains import Chain
from jmp_rewrite._fuse.layouts import Axis, Factors, Layout, only_multiplies
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.scores import Edit, Other
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._kernels.attention.steps import Refused

_NO_EFFECT = ("convert_element_type", "copy", "name", "sharding_constraint")


class NoAttention(Refused):
    """A softmax between two products that is something else."""


class Operand(NamedTuple):
    value: Value
    layout: Layout


class Match(NamedTuple):
    chain: Chain
    factors: Factors
    q: Operand
    k: Operand
    v: Operand
    scores: Layout  # As the first product returns them.
    result: Layout
    keys: Axis
    features: Axis
    value_features: Axis
    edits: list[Edit]
    after: list[tuple[Node, Value]]  # What changes the weights, and its operand that holds them.

    def without_repeats(self) -> "Match":
        """With the keys and values as they were before both were repeated for groups of heads."""
        k, v = (_sources(self.factors, x) for x in (self.k, self.v))
        final = self.factors.final
        fixed = {*final(self.keys, self.features, self.value_features), *final(*self.q.layout)[:1]}
        lacks = lambda x, whole: set(final(*whole.layout)) - set(final(*x.layout))
        pairs = (
            (a, b)
            for a in reversed(k)
            for b in reversed(v)
            if lacks(a, self.k) == lacks(b, self.v) and lacks(a, self.k).isdisjoint(fixed)
        )
        keys, values = next(pairs)
        return self._replace(k=keys, v=values)


def match(chain: Chain, masks: Masks) -> Match:
    first, (second, weights) = chain.first, chain.links[-1]
    sizes = (n for dot in (first, second) for v in dot.inputs for n in v.shape)
    if not all(isinstance(n, int) and n for n in sizes):
        raise Refused("a size is symbolic or zero")
    factors = Factors()
    start: Layout = tuple(map(factors.new, first.outputs[0].shape))
    features = _new_axes(factors, first.inputs[0], products.contracting_axes(first)[0])
    layout, keys, edits, after = _follow(chain, factors, start, masks)

    side = second.inputs.index(weights)
    summed, batch, free = (
        tuple(layout[a] for a in axes)
        for axes in (
            products.contracting_axes(second)[side],
            products.batch_axes(second)[side],
            products.free_axes(second, side),
        )
    )
    final = factors.final
    if not keys or set(final(*summed)) != set(final(keys)):
        raise NoAttention("the second product does not sum over the axis of the softmax")
    value_features = _new_axes(
        factors, second.inputs[1 - side], products.free_axes(second, 1 - side)
    )
    result = batch + (free + value_features if side == 0 else value_features + free)
    v = _operand(second, 1 - side, result, summed)
    k, q = (_operand(first, i, start, features) for i in (0, 1))
    q, k = (q, k) if set(final(keys)) <= set(final(*k.layout)) else (k, q)
    in_q, in_k, in_v = (set(final(*x.layout)) for x in (q, k, v))
    d, e = final(*features), final(*value_features)
    if in_k - set(d) != in_v - set(e) or in_k - in_q != set(final(keys)):
        raise Refused("its keys and values are not batched alike")
    return Match(chain, factors, q, k, v, start, result, keys, d, e, edits, after)


def _follow(
    chain: Chain, factors: Factors, layout: Layout, masks: Masks
) -> tuple[Layout, Axis, list[Edit], list[tuple[Node, Value]]]:
    """The weights' layout, the softmax's axis, and what is done before and after it."""
    keys: Axis | None = None
    edits: list[Edit] = []
    after: list[tuple[Node, Value]] = []
    for node, value in chain.links[:-1]:
        if node is chain.softmax:
            keys = factors.final(*(layout[a] for a in node.params["axes"]))
            continue
        moved = factors.through(node, node.inputs.index(value), layout)
        if moved is None and (len(node.outputs) > 1 or node.outputs[0].shape != value.shape):
            raise Refused(f"{node.name} joins or splits its scores")
        if node.name == "mul" or only_multiplies(node):
            changes = all(masks.scalar(v) != 1 for v in node.inputs)
        else:
            changes = moved is None and not (node.name in _NO_EFFECT and node.outputs[0].is_float32)
        joins = [v.node for v in node.inputs if v is not value and v.node in chain.nodes]
        if keys is not None and joins:
            raise Refused("its weights are combined with its scores")
        if changes and keys is not None:
            after.append((node, value))
        elif joins:
            on_the_path = {chain.first, *(linked for linked, _ in chain.links)}
            branches = [branch for branch in chain.nodes if branch not in on_the_path]
            edits.append(Other(node, scores.may_hide([*branches, node], chain.nodes)))
        elif changes:
            edits += [Other(node, False)] if moved else scores.edits_of(node, value, layout, masks)
        layout = layout if moved is None else moved
    assert keys is not None
    return layout, keys, edits, after


def _new_axes(factors: Factors, value: Value, axes: Sequence[int]) -> Layout:
    return tuple(factors.new(value.shape[a]) for a in axes)


def _operand(dot: Node, operand: int, result: Layout, contracted: Layout) -> Operand:
    batch, free = products.batch_axes(dot)[operand], products.free_axes(dot, operand)
    start = len(batch) + (len(products.free_axes(dot, 0)) if operand else 0)
    axes = dict(zip(products.contracting_axes(dot)[operand], contracted, strict=True))
    axes.update(zip(batch, result, strict=False))
    axes.update(zip(free, result[start:], strict=False))
    return Operand(dot.inputs[operand], tuple(axes[a] for a in sorted(axes)))


def _sources(factors: Factors, operand: Operand) -> list[Operand]:
    """It, and each smaller array that it repeats."""
    found = [operand]
    while (node := operand.value.node) and not node.kept:
        if (layout := factors.before(node, operand.layout)) is None:
            break
        operand = Operand(node.inputs[0], layout)
        found += [operand] if operand.value.size < found[-1].value.size else []
    return found
