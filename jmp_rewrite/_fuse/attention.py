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
from jmp_rewrite._ir.graph import Graph, Node, Value
from jmp_rewrite._kernels.attention.steps import Hide, Opaque, Refused
from jmp_rewrite._kernels.rows import Rows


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
    unrepeated: tuple[Factored, Factored]  # Keys and values, before a repeat for groups of heads.
    layouts: Mapping[Value, Layout]  # Of each node's result.
    edits: Sequence[Edit] = ()  # Of the scores, before the softmax.
    after: Sequence[Node] = ()  # What changes the weights.

    def without_repeats(self) -> "Attention":
        k, v = self.unrepeated
        return self._replace(k=k, v=v, roles=self.roles.for_operands(self.q.layout, k.layout))

    @property
    def result(self) -> Factored:
        (value,) = self.nodes[-1].outputs
        return Factored(value, self.layouts[value])

    def places(self, axis: Axis) -> dict[Value, Rows]:
        """In those of the nodes' results that have it as an axis of its own."""
        found = self.layouts.items()
        return {v: Rows(layout.index(axis)) for v, layout in found if axis and axis in layout}


def match(
    graph: Graph, chain: Sequence[Node], softmax: Node, masks: Masks, half: np.dtype
) -> Attention:
    """Raises `Refused` if it is no attention, or one that no route takes."""
    sizes = (n for dot in (chain[0], chain[-1]) for v in dot.inputs for n in v.shape)
    if not all(isinstance(n, int) and n for n in sizes):
        raise Refused("a size is symbolic or zero")
    nodes, middle = chains.with_branches(graph, chain, softmax), chain.index(softmax)
    found, branches = _by_its_axes(nodes, softmax), [node for node in nodes if node not in chain]
    if any(_joins_a_branch(node, nodes) for node in chain[middle + 1 : -1]):
        raise Refused("its weights are combined with its scores")
    changes = lambda node: _changes(node, masks) and not precision.is_identity(node, half)
    after = list(filter(changes, chain[middle + 1 : -1]))

    def with_rows(rows: Axis) -> Attention:
        roles = found.roles._replace(rows=rows).for_operands(found.q.layout, found.k.layout)
        reader, edits = ScoreReader(roles, masks, half), []
        for previous, node in itertools.pairwise(chain[:middle]):
            (operand,) = previous.outputs
            if _joins_a_branch(node, nodes):
                edits.append(Edit(Opaque(node.name, scores.may_hide([*branches, node], nodes))))
            elif changes(node):
                edits += reader.edits_of(node, operand, found.layouts[operand])
        return found._replace(roles=roles, edits=edits, after=after)

    # Rows and groups of heads are both the queries' alone. Only a mask or a size tells them apart.
    candidates: list[Axis] = [(factor,) for factor in reversed(found.roles.groups)] or [()]
    return max(map(with_rows, candidates), key=_likeness_to_rows)


def _by_its_axes(nodes: list[Node], softmax: Node) -> Attention:
    """Its edits are still unread, and its rows still count among its groups."""
    factors, second = Factors(), nodes[-1]
    layouts = _follow(nodes[:-1], factors)
    (product,), (weights,) = nodes[0].outputs, nodes[-2].outputs
    keys = flat(layouts[softmax.outputs[0]][a] for a in softmax.params["axes"])
    side = second.inputs.index(weights)
    *operands, result = _factored(second, side, layouts[weights], factors)
    v, layouts[result.value] = operands[1 - side], result.layout
    if not keys or factors.of(layouts[weights]) - factors.of(result.layout) != factors.of((keys,)):
        raise NoAttention("the second product does not sum over the axis of the softmax")
    k, q, _ = _factored(nodes[0], 2, layouts[product], factors)
    q, k = (q, k) if factors.of((keys,)) <= factors.of(k.layout) else (k, q)
    in_q, in_k, in_v, in_scores = map(factors.of, (q.layout, k.layout, v.layout, layouts[product]))
    if in_k & in_scores != in_v & in_scores or in_k - in_q != factors.of((keys,)):
        raise Refused("its keys and values are not batched alike")
    features, value_features = (
        tuple(f for f in factors.final(*x.layout) if f not in in_scores) for x in (k, v)
    )
    fewer_k, fewer_v = _unrepeated(q, k, v, (keys, features, value_features), factors)

    # No factor is split from here on.
    final = lambda layout: tuple(map(factors.final, layout))
    q, k, v, fewer_k, fewer_v = (
        Factored(x.value, final(x.layout)) for x in (q, k, v, fewer_k, fewer_v)
    )
    layouts = {value: final(layout) for value, layout in layouts.items()}
    keys, features, value_features = final((keys, features, value_features))
    roles = Roles(tuple(factors.sizes), keys, features, value_features)
    roles = roles.for_operands(q.layout, k.layout)
    return Attention(nodes, softmax, roles, q, k, v, (fewer_k, fewer_v), layouts)


def _follow(nodes: Sequence[Node], factors: Factors) -> dict[Value, Layout]:
    """The layout of each one's result. The first is the product."""
    (product,) = nodes[0].outputs
    layouts = {product: tuple(map(factors.new, product.shape))}
    for node in nodes[1:]:
        position, operand = next((i, v) for i, v in enumerate(node.inputs) if v in layouts)
        result, found = node.outputs[0], None
        if rearranges(node) or (only_multiplies(node) and result.size == operand.size):
            found = factors.follow(node, position, layouts[operand])
        if not found and (len(node.outputs) > 1 or result.shape != operand.shape):
            raise Refused(f"{node.name} joins or splits its scores")
        layouts[result] = found[-1] if found else layouts[operand]
    return layouts


def _factored(dot: Node, position: int, layout: Layout, factors: Factors) -> list[Factored]:
    """A product's operands and result, from the layout of one of them."""
    layouts = factors.follow(dot, position, layout) or []
    return list(map(Factored, [*dot.inputs, *dot.outputs], layouts))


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
        is_a_move = rearranges(node) or node.name == "broadcast_in_dim"
        if not is_a_move or not (layouts := factors.follow(node, 1, operand.layout)):
            break
        operand = Factored(node.inputs[0], layouts[0])
        found += [operand] if operand.value.size < found[-1].value.size else []
    return found


def _joins_a_branch(node: Node, nodes: Sequence[Node]) -> bool:
    return len({v for v in node.inputs if v.node in nodes}) > 1


def _changes(node: Node, masks: Masks) -> bool:
    """Whether it does more to the scores than move them."""
    if node.name == "mul" or only_multiplies(node):
        return all(masks.scalar(v) != 1 for v in node.inputs)
    return not rearranges(node)


def _likeness_to_rows(found: Attention) -> tuple[bool, int]:
    """Whether a mask compares the rows with the keys, and then how many they are."""
    hiding = (edit.step for edit in found.edits if isinstance(edit.step, Hide))
    is_compared = any(bound.row for step in hiding for bound in step.bounds)
    return is_compared, found.roles.size(found.roles.rows)
