"""The cheapest set of values to save for the backward pass, as a minimum cut.

Each value that the derivative reads is saved, or recomputed from values that are. Costs are bytes
of memory traffic, on the model that XLA fuses elementwise ops into their readers.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params
from scipy.sparse import csgraph, csr_array

from jmp_rewrite._rewrite import op_classes as ops
from jmp_rewrite._rewrite.residuals.graph import Node, Value, is_half, is_widening, needed_for

VIEWS = {"reshape", "squeeze", "stop_gradient"}

# What holding a byte is worth, in bytes of traffic. Above 2, an activation that a product reads is
# recomputed from a half tensor that is saved anyway. Below 3, it is not from a float32 one.
_MEMORY_WEIGHT = 2.5
# Writing such activations again may add this share to the traffic of a training step, which is
# about six times that of its forward products.
_TRAFFIC_BUDGET = 0.02 * 6
_FUSED_OP = 1e-3  # Breaks ties toward less recomputation.
_MAX_SOURCES = 8  # Reading more tensors than this is never the cheapest, so stop counting.
_CAPACITY = 2**30  # SciPy's flows are int32.


class _Cost(NamedTuple):
    saving: float
    recomputing: float = math.inf


def choose_saved(outputs: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
    linear = [node for node in needed_for(tangents) if node.linear]
    residuals = list(dict.fromkeys(v for node in linear for v in _data(node) if not v.linear))
    if not residuals:
        return []
    forward = needed_for(outputs)
    operands = {_viewed(v) for n in linear if n.name in ops.UNFUSED_READERS for v in n.inputs}
    costs = _costs(residuals, _in_memory(forward, outputs), operands, set(filter(is_half, outputs)))
    saved = _minimum_cut(costs, residuals)

    products = (node for node in forward if _holds_product(node))
    budget = _TRAFFIC_BUDGET * sum(_bytes(v) for n in products for v in (*n.inputs, *n.outputs))
    recomputed = {v for node in needed_for(residuals, set(saved)) for v in node.outputs}
    too_dear = []
    for v in (v for node in forward for v in node.outputs if v in recomputed and v in operands):
        extra = costs[v].recomputing - _bytes(v)  # The earliest are held longest, so they go first.
        if extra <= budget:
            budget -= extra
        else:
            too_dear.append(v)
    costs.update({v: _Cost(costs[v].saving) for v in too_dear})
    return _minimum_cut(costs, residuals) if too_dear else saved


def _in_memory(forward: Sequence[Node], outputs: Sequence[Value]) -> set[Value]:
    """The values that the forward pass writes out, whether or not they are saved."""
    written = list(outputs)
    depth: dict[Value, int] = defaultdict(int)
    read_at: dict[Value, set[int]] = defaultdict(set)
    for node in forward:
        written += [] if _fuses(node) else node.outputs
        written += node.inputs if node.name in ops.UNFUSED_READERS or _holds_product(node) else []
        ready = max((depth[v] for v in node.inputs), default=0)
        depth.update(dict.fromkeys(node.outputs, ready + (not _recomputable(node))))
        for v in node.inputs:
            read_at[v.node.inputs[0] if v.node and is_widening(v) else v].add(ready)
    # One reader before a product and another after it, like a residual stream.
    written += [v for v, depths in read_at.items() if len(depths) > 1]
    return set(map(_viewed, written))


def _costs(
    residuals: Sequence[Value], in_memory: set[Value], operands: set[Value], held: set[Value]
) -> dict[Value, _Cost]:
    def saving(v: Value) -> float:
        if v.node is None or v in held:  # The caller or a later product holds it anyway.
            return _bytes(v)
        return _bytes(v) * (_MEMORY_WEIGHT + (1 if _viewed(v) in in_memory else 2))

    costs = {v: _Cost(saving(v)) for v in residuals}
    sources: dict[Value, list[Value]] = {}  # The tensors that a kernel making it would read.
    for node in needed_for(residuals):
        costs.update({v: _Cost(saving(v)) for v in _data(node) if v not in costs})
        if not _recomputable(node):
            continue
        reads = (s for v in _data(node) for s in ([v] if v in in_memory else sources.get(v, [v])))
        read = sorted(dict.fromkeys(reads), key=_bytes, reverse=True)[:_MAX_SOURCES]
        for v in node.outputs:
            sources[v] = read
            recomputing = _FUSED_OP * _bytes(v)
            if v in operands:  # Written again, then read by the product.
                recomputing += 2 * _bytes(v) + sum(map(_bytes, read))
            elif (v in in_memory and node.name not in VIEWS) or not _fuses(node):
                recomputing += sum(map(_bytes, read))
            costs[v] = _Cost(saving(v), recomputing)
    return costs


def _minimum_cut(costs: dict[Value, _Cost], residuals: Sequence[Value]) -> list[Value]:
    """Vertex `2i` is on the sink's side if value `i` is recomputed, and `2i + 1` if it is read."""
    index = {v: 2 * i for i, v in enumerate(costs)}
    source, sink = 2 * len(costs), 2 * len(costs) + 1
    edges = {(index[v] + 1, sink): math.inf for v in residuals}
    for v, (saving, recomputing) in costs.items():
        edges[index[v], index[v] + 1] = saving
        edges[source, index[v]] = recomputing
        if v.node and recomputing < math.inf:
            edges.update({(index[u] + 1, index[v]): math.inf for u in _data(v.node)})
    # Saving every residual is one cut, so no flow exceeds its cost.
    unit = (1 + sum(costs[v].saving for v in residuals)) / (_CAPACITY / 2)
    capacities = np.clip(np.array(list(edges.values())) / unit, 1, _CAPACITY).astype(np.int32)
    ends = tuple(np.array(list(edges), np.int32).T)
    network = csr_array((capacities, ends), shape=(sink + 1, sink + 1))
    has_slack = network - csgraph.maximum_flow(network, source, sink).flow > 0
    reached = set(csgraph.breadth_first_order(has_slack, source, return_predecessors=False))
    return [v for v, i in index.items() if i in reached and i + 1 not in reached]


def _data(node: Node) -> list[Value]:
    return [v for v in node.inputs if v.constant is None]


def _bytes(value: Value) -> int:
    return value.size * getattr(value.dtype, "itemsize", 1)


def _viewed(value: Value) -> Value:
    while value.node and value.node.name in VIEWS:
        value = value.node.inputs[0]
    return value


def _recomputable(node: Node) -> bool:
    if node.name in ("eq", "ne") and jnp.issubdtype(node.inputs[0].dtype, jnp.floating):
        # Finding a maximum again by equality would fail on a difference in the last bit.
        return len(_data(node)) == 1
    return _names(node) <= ops.RECOMPUTABLE


def _fuses(node: Node) -> bool:
    return _names(node) <= ops.FUSIBLE


def _holds_product(node: Node) -> bool:
    return not ops.PRODUCTS.isdisjoint(_names(node))


def _names(node: Node) -> set[str]:
    return _primitives(node.eqn) if node.name == "custom_jvp_call" else {node.name}


def _primitives(eqn: JaxprEqn) -> set[str]:
    if eqn.primitive.name not in ("custom_jvp_call", "jit"):
        return {eqn.primitive.name}
    bodies = jaxprs_in_params(eqn.params)
    return {name for body in bodies for inner in body.eqns for name in _primitives(inner)}
