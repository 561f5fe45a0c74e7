"""Reads a chain of ops as an attention, by the roles of its axes. Every route starts from that."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jmp_rewrite._fuse import chains, precision, scores
from jmp_rewrite._fuse.layouts import (
    Axis,
    Factors,
    Layout,
    Roles,
    flat,
    only_multiplies,
    rearranges,
)
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.scores import Edit, ScoreReader
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Graph, Node, Value
from jmp_rewrite._kernels.attention.steps import Hide, Opaque, Refused


class NoAttention(Refused):
    """A softmax between two products that is something else."""


class Factored(NamedTuple):
    """A value, and the factors of its axes."""

    value: Value
    layout: Layout


class Attention(NamedTuple):
    nodes: list[Node]  # From the first product to the second.
    softmax: Node
    roles: Roles
    q: Factored
    k: Factored
    v: Factored
    scores: Factored  # As the first product returns them.
    result: Factored
    edits: list[Edit]  # Of the scores, before the softmax.
    after: list[tuple[Node, Value]]  # What changes the weights, and its operand that holds them.
    unrepeated: tuple[Factored, Factored]  # Keys and values, before a repeat for groups of heads.

    def without_repeats(self) -> "Attention":
        k, v = self.unrepeated
        return self._replace(k=k, v=v, roles=self.roles.for_operands(self.q.layout, k.layout))


def match(
    graph: Graph, chain: Sequence[Node], softmax: Node, masks: Masks, half: np.dtype
) -> Attention:
    """Raises `Refused` if it is no attention, or one that no route takes."""
    first, second = chain[0], chain[-1]
    sizes = (n for dot in (first, second) for v in dot.inputs for n in v.shape)
    if not all(isinstance(n, int) and n for n in sizes):
        raise Refused("a size is symbolic or zero")
    factors = Factors()
    reads = _follow(chain, factors)
    start, keys = reads[chain[1]], flat(reads[softmax].layout[a] for a in softmax.params["axes"])
    features = factors.of_axes(first.inputs[0], products.contracting_axes(first)[0])
    v, result, value_features = _second_product(second, reads[second], keys, factors)
    k, q = (_operand(first, i, start.layout, features) for i in (0, 1))
    q, k = (q, k) if factors.of([keys]) <= factors.of(k.layout) else (k, q)
    batch_and_keys = factors.of(k.layout) - factors.of(features)
    is_like_v = batch_and_keys == factors.of(v.layout) - factors.of(value_features)
    if not is_like_v or batch_and_keys - factors.of(q.layout) != factors.of([keys]):
        raise Refused("its keys and values are not batched alike")
    fewer_k, fewer_v = _unrepeated(q, k, v, (keys, *features, *value_features), factors)

    # No factor is split from here on.
    final = lambda x: Factored(x.value, tuple(map(factors.final, x.layout)))
    q, k, v, start, result = map(final, (q, k, v, start, result))
    reads = {node: final(operand) for node, operand in reads.items()}
    axes = factors.final(keys), factors.final(*features), factors.final(*value_features)
    roles = Roles(tuple(factors.sizes), *axes).for_operands(q.layout, k.layout)

    nodes, middle = chains.with_branches(graph, chain, softmax), chain.index(softmax)
    after = [(node, reads[node].value) for node in chain[middle + 1 : -1]]
    if any(_joins_a_branch(node, weights, nodes) for node, weights in after):
        raise Refused("its weights are combined with its scores")
    changes = lambda node: _changes(node, masks) and not precision.is_identity(node, half)
    after = [(node, weights) for node, weights in after if changes(node)]

    # Rows and groups of heads are both the queries' alone. Only a mask or a size tells them apart.
    rows: list[Axis] = [(factor,) for factor in reversed(roles.groups)] or [()]
    candidates = (roles._replace(rows=axis).for_operands(q.layout, k.layout) for axis in rows)
    links = [n for n in chain[1:middle] if changes(n) or _joins_a_branch(n, reads[n].value, nodes)]
    readings = ((r, _edits(links, reads, nodes, ScoreReader(r, masks, half))) for r in candidates)
    roles, edits = max(readings, key=lambda reading: _likeness_to_rows(*reading))
    unrepeated = final(fewer_k), final(fewer_v)
    return Attention(nodes, softmax, roles, q, k, v, start, result, edits, after, unrepeated)


def _edits(
    links: Sequence[Node],
    reads: Mapping[Node, Factored],
    nodes: Sequence[Node],
    reader: ScoreReader,
) -> list[Edit]:
    """Of the chain's links before the softmax. `nodes` also holds their branches."""
    edits, branches = [], [node for node in nodes[1:] if node not in reads]
    for node in links:
        if _joins_a_branch(node, reads[node].value, nodes):
            edits.append(Edit(Opaque(node.name, scores.may_hide([*branches, node], nodes))))
        else:
            edits += reader.edits_of(node, *reads[node])
    return edits


def _follow(chain: Sequence[Node], factors: Factors) -> dict[Node, Factored]:
    """For each node after the first, the operand that the chain comes in by."""
    scores, reads = chain[0].outputs[0], {}
    layout = factors.of_axes(scores, range(len(scores.shape)))
    for previous, node in itertools.pairwise(chain):
        value = next(v for v in node.inputs if v.node is previous)
        reads[node] = Factored(value, layout)
        if node is chain[-1]:
            break
        if (moved := factors.through(node, node.inputs.index(value), layout)) is not None:
            layout = moved
        elif len(node.outputs) > 1 or node.outputs[0].shape != value.shape:
            raise Refused(f"{node.name} joins or splits its scores")
    return reads


def _second_product(
    dot: Node, weights: Factored, keys: Axis, factors: Factors
) -> tuple[Factored, Factored, Layout]:
    """The values, the result, and the axes of the values' features."""
    side = dot.inputs.index(weights.value)
    summed, batch, free = (
        tuple(weights.layout[a] for a in axes)
        for axes in (
            products.contracting_axes(dot)[side],
            products.batch_axes(dot)[side],
            products.free_axes(dot, side),
        )
    )
    if not keys or factors.of(summed) != factors.of([keys]):
        raise NoAttention("the second product does not sum over the axis of the softmax")
    features = factors.of_axes(dot.inputs[1 - side], products.free_axes(dot, 1 - side))
    result = batch + (free + features if side == 0 else features + free)
    return _operand(dot, 1 - side, result, summed), Factored(dot.outputs[0], result), features


def _operand(dot: Node, operand: int, result: Layout, contracted: Layout) -> Factored:
    batch, free = products.batch_axes(dot)[operand], products.free_axes(dot, operand)
    start = len(batch) + (len(products.free_axes(dot, 0)) if operand else 0)
    axes = dict(zip(products.contracting_axes(dot)[operand], contracted, strict=True))
    axes.update(zip(batch, result, strict=False))
    axes.update(zip(free, result[start:], strict=False))
    return Factored(dot.inputs[operand], tuple(axes[a] for a in sorted(axes)))


def _unrepeated(
    q: Factored, k: Factored, v: Factored, needed: Layout, factors: Factors
) -> list[Factored]:
    """The smallest keys and values that these repeat alike, along no `needed` axis or the batch."""
    keys, values = _repeated_from(k, factors), _repeated_from(v, factors)
    fixed = factors.of(needed) | set(factors.final(*q.layout)[:1])
    lacks = lambda x, whole: factors.of(whole.layout) - factors.of(x.layout)
    return next(
        [a, b]
        for a, b in itertools.product(reversed(keys), reversed(values))
        if lacks(a, k) == lacks(b, v) and lacks(a, k).isdisjoint(fixed)
    )


def _repeated_from(operand: Factored, factors: Factors) -> list[Factored]:
    """It, and each smaller array that it repeats."""
    found = [operand]
    while (node := operand.value.node) and not node.kept:
        if (layout := factors.before(node, operand.layout)) is None:
            break
        operand = Factored(node.inputs[0], layout)
        found += [operand] if operand.value.size < found[-1].value.size else []
    return found


def _joins_a_branch(node: Node, operand: Value, nodes: Sequence[Node]) -> bool:
    return any(v is not operand and v.node in nodes for v in node.inputs)


def _changes(node: Node, masks: Masks) -> bool:
    """Whether it does more to the scores than move them."""
    if node.name == "mul" or only_multiplies(node):
        return all(masks.scalar(v) != 1 for v in node.inputs)
    return not rearranges(node)


def _likeness_to_rows(roles: Roles, edits: Sequence[Edit]) -> tuple[bool, int]:
    """Whether a mask compares the rows with the keys, and then how many they are."""
    hiding = (edit.step for edit in edits if isinstance(edit.step, Hide))
    return any(bound.row for step in hiding for bound in step.bounds), roles.size(roles.rows)
