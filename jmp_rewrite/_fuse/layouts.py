"""Follows axes through transposes and reshapes, by the factors that each is made of."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jmp_rewrite._fuse.conditions import Index
from jmp_rewrite._ir import axes, products
from jmp_rewrite._ir.graph import Node

Axis = tuple[int, ...]  # Its factors, from major to minor. An axis of size one has none.
Layout = tuple[Axis, ...]


def only_multiplies(node: Node) -> bool:
    """A `dot_general` that contracts nothing is a multiplication, as in BERT's head mask."""
    return node.name == "dot_general" and not products.contracting_axes(node)[0]


def contracts(node: Node) -> bool:
    return node.holds_products and not only_multiplies(node)


def rearranges(node: Node) -> bool:
    """Whether it has each element of its operand once, in another shape or order."""
    moves = axes.is_a_reshape(node) or node.name in ("transpose", "squeeze", "broadcast_in_dim")
    return moves and node.inputs[0].size == node.outputs[0].size


def flat(layout: Iterable[Axis]) -> Axis:
    return tuple(factor for axis in layout for factor in axis)


class Factors:
    """The factors of one attention. A reshape may split one into two."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._parts: dict[int, Axis] = {}

    def new(self, size: int) -> Axis:
        if size == 1:
            return ()
        self.sizes.append(size)
        return (len(self.sizes) - 1,)

    def of(self, layout: Layout) -> set[int]:
        return set(self.final(*layout))

    def size(self, axis: Axis) -> int:
        return math.prod(self.sizes[factor] for factor in axis)

    def final(self, *layout: Axis) -> Axis:
        """The factors of these axes, after every split so far."""
        return tuple(
            part
            for f in flat(layout)
            for part in (self.final(self._parts[f]) if f in self._parts else (f,))
        )

    def follow(self, node: Node, position: int, layout: Layout) -> list[Layout] | None:
        """The layouts of a product's or a layout op's operands and result, from one of them.

        An axis which that one lacks gets a new factor. `None` if a reshape cuts across factors.
        """
        shapes = [v.shape for v in (*node.inputs, *node.outputs)]
        if axes.is_a_reshape(node):
            if (other := self._reshaped(layout, shapes[1 - position])) is None:
                return None
            return [other, layout] if position else [layout, other]
        found: list[list[Axis]] = [[()] * len(shape) for shape in shapes]
        for shared in axes.shared_axes(node):
            places = [(i, a) for i, a in enumerate(shared) if a is not None]
            (i, a), given = places[0], shared[position]
            axis = self.new(shapes[i][a]) if given is None else layout[given]
            for i, a in places:
                found[i][a] = axis
        return list(map(tuple, found))

    def _reshaped(self, layout: Layout, shape: Sequence[int]) -> Layout | None:
        pending, found = list(self.final(*layout)), []
        for size in shape:
            axis: Axis = ()
            while (rest := size // self.size(axis)) > 1:
                factor = pending.pop(0)
                if self.sizes[factor] > rest and self.sizes[factor] % rest == 0:
                    self._parts[factor] = self.new(rest) + self.new(self.sizes[factor] // rest)
                    pending[:0] = self._parts[factor]
                elif rest % self.sizes[factor] == 0:
                    axis += (factor,)
                else:
                    return None
            found.append(axis)
        return tuple(found)


class Roles(NamedTuple):
    """What each factor is to an attention, once none is split any further."""

    sizes: tuple[int, ...]
    keys: Axis
    features: Axis
    value_features: Axis
    rows: Axis = ()
    batch: Layout = ()
    heads: Axis = ()
    groups: Axis = ()  # Of the heads that share their keys.

    def for_operands(self, q: Layout, k: Layout) -> "Roles":
        """With the batch, the heads and the groups of these queries and keys."""
        in_q, in_k = flat(q), flat(k)
        shared = tuple(f for f in in_q if f in in_k and f not in self.features)
        heads = shared[-1:] if len(shared) > 1 or shared != in_q[:1] else ()
        return self._replace(
            batch=tuple((f,) for f in shared if f not in heads),
            heads=heads,
            groups=tuple(f for f in in_q if f not in in_k and f not in self.rows),
        )

    @property
    def scores(self) -> Layout:
        return *self.batch, self.heads, self.groups, self.rows, self.keys

    @property
    def kernel_layouts(self) -> tuple[Layout, ...]:
        """Of the queries, keys, values and result."""
        queries = *self.batch, self.rows, self.heads, self.groups
        keys, d, e = (*self.batch, self.keys, self.heads), self.features, self.value_features
        return (*queries, d), (*keys, d), (*keys, e), (*queries, e)

    def size(self, axis: Axis) -> int:
        return math.prod(self.sizes[factor] for factor in axis)

    def position(self, axis: Axis) -> Index:
        """An element's number along the axis, with a slope for each factor."""
        strides = {factor: self.size(axis[i + 1 :]) for i, factor in enumerate(axis)}
        return Index(tuple(strides.get(f, 0) for f in range(len(self.sizes))), 0)

    def by_factor(self, index: Index, layout: Layout) -> Index:
        """From an index with a slope for each axis of the layout."""
        total = self.position(())._replace(offset=index.offset)
        for slope, axis in zip(index.slopes, layout, strict=True):
            total = total.plus(self.position(axis), slope)
        return total

    def value_of(self, index: Index) -> Array:
        """Of an index by factor, in the layout of the scores."""
        numbers = lambda f: self.as_scores(jnp.arange(self.sizes[f], dtype=jnp.int32), (f,))
        terms = (slope * numbers(f) for f, slope in enumerate(index.slopes) if slope)
        return sum(terms, jnp.int32(index.offset))

    def as_scores(self, x: Array, have: Axis) -> Array:
        return self.arranged(x, have, self.scores)

    def arranged(self, x: Array, have: Axis, want: Layout) -> Array:
        """Moves an array with these factors to a layout. An axis that it lacks has size one."""
        want = tuple(axis if set(axis) & set(have) else () for axis in want)
        sizes, order = self.sizes, flat(want)
        x = x.reshape([sizes[f] for f in have])
        x = x.transpose([have.index(f) for f in order if f in have])
        if len(order) != len(have):
            x = x.reshape([sizes[f] if f in have else 1 for f in order])
            x = jnp.broadcast_to(x, [sizes[f] for f in order])
        return x.reshape([self.size(axis) for axis in want])
