"""Finds differences of like terms, from what each side is made of.

`|a|^2 + |b|^2 - 2 a.b`, `a.T @ b / n - outer(mean(a), mean(b))` and
`logsumexp(h @ w.T) - (h * w[label]).sum()` are small differences of large terms. Each sets a
product against another multiplication of its own operands, and only the product would be rounded.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jmp_rewrite._ir import spellings
from jmp_rewrite._ir.graph import Node
from jmp_rewrite._ir.ops import Family

_MOST_TRACKED = 32  # Keeps a long chain of elementwise ops linear to plan.


class Monomial(NamedTuple):
    """One multiplication of arrays, by a product or elementwise."""

    name: Hashable
    roots: tuple[Hashable, ...]  # Of both factors.
    sign: int
    is_layer: bool = False
    is_square: bool = False
    is_summed: bool = False
    in_stream: bool = False
    within: tuple[Hashable, ...] = ()  # The monomials that a layer's own operands hold.


class Provenance(NamedTuple):
    """What a value is made from with no layer between. A root is an input or a layer's result."""

    roots: tuple[Hashable, ...] = ()
    monomials: tuple[Monomial, ...] = ()

    def renamed(self, rename: Callable[[Hashable], Hashable]) -> "Provenance":
        each = lambda names: tuple(map(rename, names))
        monomials = (
            m._replace(name=rename(m.name), roots=each(m.roots), within=each(m.within))
            for m in self.monomials
        )
        return Provenance(each(self.roots), tuple(monomials))

    def times(self, factor: float) -> "Provenance":
        return self._with(lambda m: m._replace(sign=-m.sign)) if factor < 0 else self

    def _with(self, change: Callable[[Monomial], Monomial]) -> "Provenance":
        return Provenance(self.roots, tuple(map(change, self.monomials)))


def union(parts: Sequence[Provenance]) -> Provenance:
    if len(parts := [part for part in parts if part.roots or part.monomials]) == 1:
        return parts[0]
    # In a fixed order, so that calls which are alike get equal facts.
    roots = dict.fromkeys(root for part in parts for root in part.roots)
    monomials: dict[Hashable, Monomial] = {}
    for m in (m for part in parts for m in part.monomials):
        if m.sign >= monomials.get(m.name, m).sign:  # `x - max(x)` still grows with `x`.
            monomials[m.name] = m
    return Provenance(tuple(roots), tuple(monomials.values()))


def of_layer(node: Node, operands: Sequence[Provenance], sign: int) -> Provenance:
    name, both = node.outputs[0], union(operands[:2])
    within = tuple(m.name for m in both.monomials)
    return Provenance((name,), (Monomial(name, both.roots, sign, is_layer=True, within=within),))


def of_result(node: Node, operands: Sequence[Provenance], sign: int, is_square: bool) -> Provenance:
    """For any other op. `sign` is that of a multiplication's two factors together."""
    # One number, such as a temperature, may scale one side before the product and the other after.
    is_array = node.outputs[0].size > 1
    parts = [
        Provenance((), p.monomials) if is_array and v.size == 1 else p
        for v, p in zip(node.inputs, operands, strict=True)
        if v.is_inexact
    ]
    if multiple := spellings.multiple(node):
        return union(parts).times(multiple[1])
    if node.op.family is Family.ADD and len(parts) == 2:
        parts = list(map(Provenance.times, parts, spellings.signs(node)))
    elif node.name == "div" and len(parts) == 2:
        parts[1] = Provenance(parts[1].roots)
    found = union(parts)
    if node.op.family is Family.SQUASH or (spellings.exponent(node) or 0) < 0:
        return Provenance(found.roots)  # It does not grow with its operand.
    if is_square:
        found = found._with(lambda m: m._replace(sign=sign))
    multiplies = (node.name == "mul" or node.is_product) and all(p.roots for p in parts)
    if multiplies or (is_square and found.roots):
        monomial = Monomial(node.outputs[0], found.roots, sign, is_square=is_square)
        found = Provenance(found.roots, (*found.monomials, monomial))
    if node.op.family is Family.SUM or node.is_product:
        found = found._with(lambda m: m._replace(is_summed=True))
    is_long = len(found.roots) + len(found.monomials) > _MOST_TRACKED
    return Provenance((node.outputs[0],)) if is_long else found


def of_stream(node: Node, joined: Provenance) -> Provenance:
    """A stream is a root, and holds only its newest terms, so that all its layers look alike."""
    newest = (m._replace(in_stream=True) for m in joined.monomials if not m.in_stream)
    return Provenance((node.outputs[0],), tuple(newest))


def cancels_a_product(node: Node, operands: Sequence[Provenance], side: int) -> bool:
    """Whether one side of a sum holds a layer that is one of two like terms."""
    signed = list(map(Provenance.times, operands, spellings.signs(node)))
    # What both sides hold, as in `x - mean(x)`, is rounded alike in both.
    shared = set.intersection(*({m.name for m in p.monomials} for p in signed))
    own, other = (
        [m for m in signed[i].monomials if m.name not in shared] for i in (side, 1 - side)
    )
    is_array = node.outputs[0].size > 1
    return any(
        _are_like(a, b, is_array) or _are_like(b, a, is_array)
        for a, b in itertools.product(own, other)
        if a.is_layer
    )


def _are_like(layer: Monomial, other: Monomial, is_array: bool) -> bool:
    if not layer.is_layer or other.name in layer.within or not other.roots:
        return False
    # A squared norm is part of a distance, or else of one number: a penalty on the weights.
    opposed = is_array if other.is_square and other.is_summed else layer.sign != other.sign
    return opposed and set(other.roots) <= set(layer.roots)
