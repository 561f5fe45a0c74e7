"""Follows axes through transposes and reshapes, by the factors that each is made of."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node

Axis = tuple[int, ...]  # Its factors, from major to minor. An axis of size one has none.
Layout = tuple[Axis, ...]


def times_ones(node: Node) -> int | None:
    """The other operand of a product that only multiplies by ones, as BERT's head mask does."""
    if node.name != "dot_general" or products.contracting_axes(node)[0]:
        return None
    ones = (i for i in (0, 1) if node.inputs[i].scalar == 1 and not products.free_axes(node, i))
    return next((1 - i for i in ones), None)


class Factors:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._parts: dict[int, Axis] = {}

    def new(self, size: int) -> Axis:
        if size == 1:
            return ()
        self.sizes.append(size)
        return (len(self.sizes) - 1,)

    def size(self, axis: Axis) -> int:
        return math.prod(self.sizes[factor] for factor in axis)

    def final(self, *axes: Axis) -> Axis:
        """The factors of these axes, after every split so far."""
        factors = (factor for axis in axes for factor in axis)
        return tuple(
            part
            for f in factors
            for part in (self.final(self._parts[f]) if f in self._parts else (f,))
        )

    def through(self, node: Node, layout: Layout) -> Layout | None:
        """The layout of a node's result, or `None` if it is not a transpose or a reshape."""
        if node.name == "transpose":
            return tuple(layout[a] for a in node.params["permutation"])
        if (side := times_ones(node)) is not None:
            order = (*products.batch_axes(node)[side], *products.free_axes(node, side))
            return tuple(layout[a] for a in order)
        reshapes = node.name == "reshape" and node.params["dimensions"] is None
        if not reshapes and node.name not in ("squeeze", "broadcast_in_dim"):
            return None
        pending, axes = list(self.final(*layout)), []
        for size in node.outputs[0].shape:
            axis: Axis = ()
            while (rest := size // self.size(axis)) > 1:
                factor = pending.pop(0)
                if self.sizes[factor] > rest and self.sizes[factor] % rest == 0:
                    parts = self._parts[factor] = self.new(rest) + self.new(
                        self.sizes[factor] // rest
                    )
                    pending[:0] = parts
                elif rest % self.sizes[factor] == 0:
                    axis += (factor,)
                else:
                    return None
            axes.append(axis)
        return tuple(axes)


def arranged(x: Any, have: Axis, want: Layout, sizes: Sequence[int]) -> Any:
    """Moves an array with these factors to a layout. An axis that it lacks wholly has size one."""
    want = tuple(axis if set(axis) & set(have) else () for axis in want)
    order = [factor for axis in want for factor in axis]
    x = x.reshape([sizes[f] for f in have]).transpose([have.index(f) for f in order if f in have])
    if len(order) != len(have):
        x = x.reshape([sizes[f] if f in have else 1 for f in order])
        x = jnp.broadcast_to(x, [sizes[f] for f in order])
    return x.reshape([math.prod(sizes[f] for f in axis) for axis in want])
