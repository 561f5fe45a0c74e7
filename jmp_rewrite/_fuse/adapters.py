"""Finds `x @ W + x @ A @ B`, so that the sum is rounded once.

A young adapter is smaller than a rounding step of `x @ W`. Added to the rounded product and rounded
again, most of it is lost. Added to the float32 accumulator, it is kept on average.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jmp_rewrite._compat import Kind
from jmp_rewrite._fuse import precision
from jmp_rewrite._ir import build, products, spellings
from jmp_rewrite._ir.graph import FLOAT32, Builder, Graph, Node, Value, pruned, remarked, transform
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.reasons import Reason

_NARROWING = 2  # An adapter's rank is at most half of its input's width, and of its output's.
_SMALL_CALL = 32  # Ops. A dense layer or an adapter under its own `jit` has fewer.


class _Term(NamedTuple):
    """A product's result, after moves, factors and sums."""

    path: tuple[Node, ...]  # From the product on.
    number: int  # Later products have larger ones.
    rank: int  # The product's contraction.
    is_low_rank: bool

    def then(self, node: Node) -> "_Term":
        return self._replace(path=(*self.path, node))


def round_sums_once(graph: Graph, half: np.dtype) -> Graph:
    """Marks each adapted product and its sum. In half code, the ops between become float32."""
    paths = _adapted(graph)
    if calls := set(filter(_is_a_small_call, graph.nodes)):
        opened = build.inlined(graph, calls)
        if len(more := _adapted(opened)) > len(paths):
            graph, paths = opened, more
    if not paths:
        return graph
    remarks: dict[Node, Reason] = {}
    widened: set[Node] = set()
    for path in paths:
        floats = [v for node in path for v in (*node.inputs, *node.outputs) if v.is_inexact]
        if not products.can_return_float32(path[0]):
            remarks[path[0]] = Reason.ADAPTED_TOO_LATE
        elif all(v.dtype in (half, FLOAT32) for v in floats) and not _is_kept(path):
            for node in path:  # Of several adapters, only the last one's sum is rounded.
                remarks.pop(node, None)
            remarks |= {path[0]: Reason.ADAPTED, path[-1]: Reason.ADAPTER_SUM}
            widened.update(path if any(node.outputs[0].is_half for node in path) else ())
    wide: dict[Value, Value] = {}  # For the half copy of each widened result.

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        marked = remarked(node, remarks[node]) if node in remarks else node
        if node not in widened:
            return builder.copy(marked, inputs)
        widen = lambda v: wide.get(v) or builder.cast(v, FLOAT32, node.site, None)
        inputs, (old,) = [widen(v) if v.is_half else v for v in inputs], node.outputs
        (result,) = precision.in_float32(builder, marked, inputs, half)
        if old.is_float32:
            return [result]
        wide[rounded := builder.cast(result, half, node.site, None)] = result
        return [rounded]

    marked = transform(graph, visit)
    return pruned(marked) if widened else marked


def _is_kept(path: Sequence[Node]) -> bool:
    return any(node.kept for node in path) or bool(products.asked_precision(path[0]))


def _adapted(graph: Graph) -> list[tuple[Node, ...]]:
    """The path from each adapted product to the sum that adds an adapter to it."""
    terms: dict[Value, _Term] = {}
    depths: dict[Value, int] = {}  # The contraction that a value is an elementwise function of.
    found = []
    for number, node in enumerate(graph.nodes):
        if len(node.outputs) != 1 or not (result := node.outputs[0]).is_inexact:
            continue
        if node.is_product:
            rank = depths[result] = products.contraction_size(node)
            terms[result] = _Term((node,), number, rank, _widens_a_bottleneck(node, depths))
            continue
        full_size = [v for v in node.inputs if v.size == result.size]
        if node.op.elementwise or spellings.is_rearrangement(node):
            depths[result] = max([0, *(depths.get(v, 0) for v in full_size)])
        if not (given := [terms[v] for v in full_size if v in terms]):
            continue
        if node.op.family is Family.ADD:
            small, large = sorted([given[0], given[-1]], key=lambda term: term.rank)
            is_narrower = not large.is_low_rank or _NARROWING * small.rank <= large.rank
            if len(given) == 2 and small.is_low_rank and is_narrower:
                terms[result] = large.then(node)
                found.append(terms[result].path)
            elif len(given) == len(full_size) or not small.is_low_rank:
                terms[result] = max(given, key=lambda term: term.number).then(node)
        elif len(given) == 1 and _is_linear(node, terms):
            terms[result] = given[0].then(node)
    return found


def _widens_a_bottleneck(product: Node, depths: dict[Value, int]) -> bool:
    rank = products.contraction_size(product)
    return any(
        _NARROWING * rank <= min(depths.get(v, 0), rank * product.outputs[0].size / max(v.size, 1))
        for v in product.inputs[:2]
    )


def _is_linear(node: Node, terms: dict[Value, _Term]) -> bool:
    if node.name == "div":
        return node.inputs[0] in terms
    return node.name in ("mul", "neg", "select_n") or spellings.is_rearrangement(node)


def _is_a_small_call(node: Node) -> bool:
    is_function = node.call is not None and node.call.kind is Kind.FUNCTION and not node.kept
    return is_function and node.holds_products and len(node.bodies[0].nodes) <= _SMALL_CALL
