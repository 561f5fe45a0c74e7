"""Finds the chain of ops that leads from a product to a softmax, and on to another product."""

from collections.abc import Callable, Iterator, Sequence

from jmp_rewrite._fuse import activations
from jmp_rewrite._fuse.layouts import contracts
from jmp_rewrite._ir.graph import Graph, Node, Value, needed_for
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.outcomes import SoftmaxRole

_MAX_CHAIN = 24  # Ops between a softmax and either product.

_Passes = Callable[[Node, Value], bool]  # Whether a chain goes through this operand of the node.


def is_unexamined(node: Node) -> bool:
    return node.name == "softmax" and node.params["role"] is SoftmaxRole.UNEXAMINED


def unexamined_softmaxes(graph: Graph) -> Iterator[Node]:
    """Each is a softmax node, or the division of one whose parts are read elsewhere."""
    for node in graph.nodes:
        is_new = is_unexamined(node) or activations.ends_a_shared_softmax(graph, node)
        if is_new and node.inputs[0].shape:
            yield node


def through(graph: Graph, softmax: Node) -> list[Node] | None:
    """From product to product. The scores keep their size on it, or else are joined or split."""
    before, after = (
        _search(graph, softmax, step, _keeps_size) or _search(graph, softmax, step, _joins)
        for step in (_makers, _readers)
    )
    if not before or not after or {before[-1].name, after[-1].name} != {"dot_general"}:
        return None
    return [*reversed(before), softmax, *after]


def with_branches(graph: Graph, chain: Sequence[Node], softmax: Node) -> list[Node]:
    """The chain, and the elementwise branches that its score function has, in order."""
    reached = list(chain[: chain.index(softmax)])
    after = chain[len(reached) + 1 :]
    for node in reached:
        readers = (reader for v in node.outputs for reader in filter(None, graph.readers[v]))
        new = [reader for reader in readers if reader.op.elementwise and reader not in reached]
        reached += dict.fromkeys(new) if len(reached) < 2 * _MAX_CHAIN else ()
    outside = {v for node in (*reached, softmax) for v in node.inputs if v.node not in reached}
    given = {*outside, *chain[0].outputs} - {*softmax.outputs}
    return [chain[0], *needed_for(softmax.outputs, given), *after]


def calls_around(graph: Graph, softmax: Node) -> list[Node]:
    """The calls that its operand comes from or its result goes to, with no product between."""
    ends = lambda node: contracts(node) or bool(node.call)
    paths = (_search(graph, softmax, step, _keeps_size, ends) for step in (_makers, _readers))
    return [path[-1] for path in paths if path and path[-1].call]


def is_open(graph: Graph, softmax: Node) -> bool:
    """Whether a product on either side of it could be in the graph's caller."""
    return not all(_search(graph, softmax, step, _keeps_size) for step in (_makers, _readers))


def _keeps_size(node: Node, operand: Value) -> bool:
    return bool(node.outputs) and operand.size == node.outputs[0].size


def _joins(node: Node, operand: Value) -> bool:
    cuts = node.op.family is Family.MOVE and not node.op.repeats_elements
    return _keeps_size(node, operand) or cuts


def _makers(graph: Graph, node: Node, passes: _Passes) -> Iterator[Node]:
    return (v.node for v in node.inputs if v.node and v.is_inexact and passes(node, v))


def _readers(graph: Graph, node: Node, passes: _Passes) -> Iterator[Node]:
    for v in (v for v in node.outputs if v.is_inexact):
        yield from (r for r in graph.readers[v] if r and (r.holds_products or passes(r, v)))


def _search(
    graph: Graph,
    start: Node,
    step: Callable[[Graph, Node, _Passes], Iterator[Node]],
    passes: _Passes,
    ends: Callable[[Node], bool] = contracts,
) -> list[Node]:
    """The shortest path to a node that `ends`, without the start. Empty if there is none."""
    paths: dict[Node, list[Node]] = {start: []}
    pending = [start]
    for node in pending:
        for found in step(graph, node, passes) if len(paths[node]) < _MAX_CHAIN else ():
            if ends(found):
                return [*paths[node], found]
            if found not in paths:
                paths[found] = [*paths[node], found]
                pending.append(found)
    return []
