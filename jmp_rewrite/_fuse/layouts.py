"""Follows axes through transposes and reshapes, by the factors that each is made of."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node

Axis = tuple[int, ...]  # Its factors, from major to minor. An axis of size one has none.
Layout = tuple[Axis, ...]


def only_multiplies(node: Node) -> bool:
    """A `dot_general` that contracts nothing is a multiplication, as in BERT's head mask."""
    return node.name == "dot_general" and not products.contracting_axes(node)[0]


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

    def through(self, node: Node, operand: int, layout: Layout) -> Layout | None:
        """The layout of a node's result, or `None` if the node does not just move the operand."""
        if node.name == "transpose":
            return tuple(layout[a] for a in node.params["permutation"])
        if only_multiplies(node) and not products.free_axes(node, 1 - operand):
            order = (*products.batch_axes(node)[operand], *products.free_axes(node, operand))
            return tuple(layout[a] for a in order)
        return self._reshaped(layout, node.outputs[0].shape) if _reshapes(node) else None

    def before(self, node: Node, layout: Layout) -> Layout | None:
        """The layout of a node's operand, if the node only moves or repeats that."""
        if node.name == "transpose":
            return tuple(layout[node.params["permutation"].index(a)] for a in range(len(layout)))
        if node.name == "broadcast_in_dim":
            dims = zip(node.params["broadcast_dimensions"], node.inputs[0].shape, strict=True)
            return tuple(layout[a] if size > 1 else () for a, size in dims)
        return self._reshaped(layout, node.inputs[0].shape) if _reshapes(node) else None

    def _reshaped(self, layout: Layout, shape: Sequence[int]) -> Layout | None:
        pending, axes = list(self.final(*layout)), []
        for size in shape:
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


def _reshapes(node: Node) -> bool:
    if node.name == "reshape":
        return node.params["dimensions"] is None
    same_size = node.name == "broadcast_in_dim" and node.inputs[0].size == node.outputs[0].size
    return same_size or node.name == "squeeze"


def arranged(x: Any, have: Axis, want: Layout, sizes: Sequence[int]) -> Any:
    """Moves an array with these factors to a layout. An axis that it lacks wholly has size one."""
    want = tuple(axis if set(axis) & set(have) else () for axis in want)
    order = [factor for axis in want for factor in axis]
    x = x.reshape([sizes[f] for f in have]).transpose([have.index(f) for f in order if f in have])
    if len(order) != len(have):
        x = x.reshape([sizes[f] if f in have else 1 for f in order])
        x = jnp.broadcast_to(x, [sizes[f] for f in order])
    return x.reshape([math.prod(sizes[f] for f in axis) for axis in want])
