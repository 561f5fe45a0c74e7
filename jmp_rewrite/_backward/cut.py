"""The cheapest set of values to save for the backward pass, as a minimum cut.

Each value that the derivative reads is saved, or recomputed from values that are. No product is
recomputed, so all time is traffic. Prices are in bytes moved, and `_cost` says which values move.
Dequantized weights are always made again, or all layers' would be held at once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from jmp_rewrite._backward.derive import Derivative
from jmp_rewrite._cost.fusion import buffer_of, cost_of, fuses, is_a_view, reads_from_memory, stored
from jmp_rewrite._ir import expansions
from jmp_rewrite._ir.graph import Graph, Node, Value, live, needed_for
from jmp_rewrite._ir.ops import Cost

# Bytes of traffic that holding one byte is worth. Above 2, an activation that a product reads is
# recomputed from a half tensor that is saved anyway. Below 3, it is not from a float32 one.
_TRAFFIC_PER_BYTE_HELD = 2.5
# The share of a training step's traffic that writing such activations again may add.
_EXTRA_TRAFFIC = 0.02
# A step's bytes over those of its forward products, in the benchmarks compiled for an H100.
_STEP_TRAFFIC_PER_PRODUCT_BYTE = 6
_TRAFFIC_PER_FUSED_BYTE = 1e-3  # Breaks ties toward less recomputation.
_MAX_SOURCES = 8  # Reading more tensors than this is never the cheapest, so stop counting.
_MAX_CHAIN = 48  # Ops in a row. Each product recomputes its own, so this keeps tracing linear.
_CAPACITY = 2**30  # SciPy's flows are int32.


class _Price(NamedTuple):
    saving: float
    recomputing: float = math.inf


def choose_saved(derivative: Derivative) -> list[Value]:
    tangents = filter(None, derivative.out_tangents)
    linear = [n for n in live(derivative.nodes, tangents) if n.outputs[0] in derivative.linear]
    reads = (v for node in linear for v in _data(node) if v not in derivative.linear)
    expanded = expansions.find(derivative.nodes)
    reads = (s for v in reads for s in (expansions.recipe(v).inputs if v in expanded else [v]))
    if not (wanted := list(dict.fromkeys(reads))):
        return []
    forward = live(derivative.nodes, derivative.outputs)
    operands = {buffer_of(v) for n in linear if reads_from_memory(n) for v in n.inputs}
    in_memory = stored(Graph(derivative.inputs, forward, derivative.outputs))
    prices = _prices(wanted, in_memory, operands, {v for v in derivative.outputs if v.is_half})
    saved = _minimum_cut(prices, wanted)

    product_bytes = sum(v.bytes for n in forward if n.is_product for v in (*n.inputs, *n.outputs))
    allowance = _EXTRA_TRAFFIC * _STEP_TRAFFIC_PER_PRODUCT_BYTE * product_bytes
    recomputed = {v for node in needed_for(wanted, set(saved)) for v in node.outputs}
    too_dear = []
    for v in (v for node in forward for v in node.outputs if v in recomputed and v in operands):
        extra = prices[v].recomputing - v.bytes  # The earliest are held longest, so they go first.
        if extra <= allowance:
            allowance -= extra
        else:
            too_dear.append(v)
    prices.update({v: _Price(prices[v].saving) for v in too_dear})
    return _minimum_cut(prices, wanted) if too_dear else saved


def _prices(
    wanted: Sequence[Value], in_memory: set[Value], operands: set[Value], held: set[Value]
) -> dict[Value, _Price]:
    def saving(v: Value) -> float:
        if v.node is None or v in held:  # The caller or a later product holds it anyway.
            return v.bytes
        return v.bytes * (_TRAFFIC_PER_BYTE_HELD + (1 if buffer_of(v) in in_memory else 2))

    prices = {v: _Price(saving(v)) for v in wanted}
    sources: dict[Value, list[Value]] = {}  # The tensors that a kernel making it would read.
    chain: dict[Value, int] = {}
    for node in needed_for(wanted):
        prices.update({v: _Price(saving(v)) for v in _data(node) if v not in prices})
        length = 1 + max([chain.get(v, 0) for v in node.inputs], default=0)
        if not _recomputable(node) or (length > _MAX_CHAIN and node.outputs[0] in in_memory):
            continue
        reads = (s for v in _data(node) for s in ([v] if v in in_memory else sources.get(v, [v])))
        read = sorted(dict.fromkeys(reads), key=lambda v: v.bytes, reverse=True)[:_MAX_SOURCES]
        for v in node.outputs:
            sources[v], chain[v] = read, length
            recomputing = _TRAFFIC_PER_FUSED_BYTE * v.bytes
            if v in operands:  # Written again, then read by the product.
                recomputing += 2 * v.bytes + sum(source.bytes for source in read)
            elif (v in in_memory and not is_a_view(node)) or not fuses(node):
                recomputing += sum(source.bytes for source in read)
            prices[v] = _Price(saving(v), recomputing)
    return prices


def _minimum_cut(prices: dict[Value, _Price], wanted: Sequence[Value]) -> list[Value]:
    """Vertex `2i` is on the sink's side if value `i` is recomputed, and `2i + 1` if it is read."""
    index = {v: 2 * i for i, v in enumerate(prices)}
    source, sink = 2 * len(prices), 2 * len(prices) + 1
    edges = {(index[v] + 1, sink): math.inf for v in wanted}
    for v, (saving, recomputing) in prices.items():
        edges[index[v], index[v] + 1] = saving
        edges[source, index[v]] = recomputing
        if v.node and recomputing < math.inf:
            edges.update({(index[u] + 1, index[v]): math.inf for u in _data(v.node)})
    # Saving all that is wanted is one cut, so no flow exceeds its cost.
    unit = (1 + sum(prices[v].saving for v in wanted)) / (_CAPACITY / 2)
    capacities = np.clip(np.array(list(edges.values())) / unit, 1, _CAPACITY).astype(np.int32)
    ends = tuple(np.array(list(edges), np.int32).T)
    network = csr_array((capacities, ends), shape=(sink + 1, sink + 1))
    has_slack = network - csgraph.maximum_flow(network, source, sink).flow > 0
    reached = set(csgraph.breadth_first_order(has_slack, source, return_predecessors=False))
    return [v for v, i in index.items() if i in reached and i + 1 not in reached]


def _data(node: Node) -> list[Value]:
    return [v for v in node.inputs if v.constant is None]


def _recomputable(node: Node) -> bool:
    if node.name in ("eq", "ne") and node.inputs[0].is_inexact:
        # Finding a maximum again by equality would fail on a difference in the last bit.
        return len(_data(node)) == 1
    return cost_of(node) <= Cost.REDUCTION
