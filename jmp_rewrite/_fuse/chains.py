"""Finds the ops that lead from a product to a softmax, and from there to another product."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jmp_rewrite._fuse.layouts import only_multiplies
from jmp_rewrite._ir.graph import Graph, Node, Value, needed_for
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.outcomes import SoftmaxRole

_MAX_CHAIN = 24  # Ops between a softmax and either product.

_Link = tuple[Node, Value]
_Step = Callable[[Node], Iterator[_Link]]


class Chain(NamedTuple):
    """From the first product to the second: each node, and its operand that holds the scores."""

    first: Node
    softmax: Node
    links: list[_Link]
    nodes: list[Node]  # Those, in order, with the branches that a score function has.

    @property
    def second(self) -> Node:
        return self.links[-1][0]

    def is_read_elsewhere(self, graph: Graph) -> bool:
        readers = (graph.readers[v] for node in self.nodes[:-1] for v in node.outputs)
        inside = all(reader in self.nodes for found in readers for reader in found)
        return not inside or all(v.node in self.nodes for v in self.second.inputs)


def unclaimed_softmaxes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if (
            node.name == "softmax"
            and node.params["role"] is SoftmaxRole.UNEXAMINED
            and node.inputs[0].shape
        ):
            yield node


def through(graph: Graph, softmax: Node) -> Chain | None:
    """One on which the scores keep their size, or else one that joins or splits them."""
    ends = lambda node: node.holds_products and not only_multiplies(node)
    before, after = (
        _search(softmax, step(graph, _keeps_size), ends)
        or _search(softmax, step(graph, _joins), ends)
        for step in (_makers, _readers)
    )
    if not before or not after or {before[-1][0].name, after[-1][0].name} != {"dot_general"}:
        return None
    readers = [softmax, *(node for node, _ in before[:-1])]
    links = [(reader, v) for reader, (_, v) in zip(readers, before, strict=True)]
    first, links = before[-1][0], [*reversed(links), *after]
    nodes = [first, *_score_function(graph, first, softmax, links), *(node for node, _ in after)]
    return Chain(first, softmax, links, nodes)


def _score_function(graph: Graph, first: Node, softmax: Node, links: list[_Link]) -> list[Node]:
    """The nodes that lead from the product to the softmax: one path, and elementwise branches."""
    path = [node for node, _ in links]
    reached = [first, *path[: path.index(softmax)]]
    for node in reached:
        readers = (reader for v in node.outputs for reader in filter(None, graph.readers[v]))
        new = [reader for reader in readers if reader.op.elementwise and reader not in reached]
        reached += dict.fromkeys(new) if len(reached) < 2 * _MAX_CHAIN else ()
    outside = {v for node in (*reached, softmax) for v in node.inputs if v.node not in reached}
    return needed_for(softmax.outputs, {*outside, *first.outputs})


def calls_around(graph: Graph, softmax: Node) -> list[Node]:
    """The calls that its operand comes from or its result goes to, with no product between."""
    ends = lambda node: (node.holds_products and not only_multiplies(node)) or bool(node.call)
    paths = (_search(softmax, step(graph, _keeps_size), ends) for step in (_makers, _readers))
    return [path[-1][0] for path in paths if path and path[-1][0].call]


def is_open(graph: Graph, softmax: Node) -> bool:
    """Whether a product on either side of it could be in the graph's caller."""
    ends = lambda node: node.holds_products and not only_multiplies(node)
    return not all(_search(softmax, step(graph, _keeps_size), ends) for step in (_makers, _readers))


def _keeps_size(node: Node, operand: Value) -> bool:
    return bool(node.outputs) and operand.size == node.outputs[0].size


def _joins(node: Node, operand: Value) -> bool:
    cuts = node.op.family is Family.MOVE and not node.op.repeats_elements
    return _keeps_size(node, operand) or cuts


def _makers(graph: Graph, passes: Callable[[Node, Value], bool]) -> _Step:
    return lambda node: (
        (v.node, v) for v in node.inputs if v.node and v.is_inexact and passes(node, v)
    )


def _readers(graph: Graph, passes: Callable[[Node, Value], bool]) -> _Step:
    return lambda node: (
        (reader, v)
        for v in node.outputs
        for reader in filter(None, graph.readers[v])
        if v.is_inexact and (reader.holds_products or passes(reader, v))
    )


def _search(start: Node, step: _Step, ends: Callable[[Node], bool]) -> list[_Link]:
    """The shortest path to a node that `ends`, with the value that links each node to the last."""
    paths: dict[Node, list[_Link]] = {start: []}
    pending = [start]
    for node in pending:
        for link in step(node) if len(paths[node]) < _MAX_CHAIN else ():
            if ends(link[0]):
                return [*paths[node], link]
            if link[0] not in paths:
                paths[link[0]] = [*paths[node], link]
                pending.append(link[0])
    return []
