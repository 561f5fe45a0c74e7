"""Computes `x @ W + h @ B` as one product, `[x, h] @ [W; B]`, where its sum is rounded to half.

Apart, the large product must write float32 for the sum to be rounded once. Joined, the sum is made
in the accumulator, on any device and whatever XLA fuses. The price is a copy of `x` and of `W`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite._cost.roofline import joining_pays
from jmp_rewrite._ir import build, spellings
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, pruned, transform
from jmp_rewrite._ir.reasons import Reason


class _Sum(NamedTuple):
    base: Node
    adapter: Node
    factor: float  # On the adapter.


def join_adapters(graph: Graph) -> Graph:
    sums = {node: found for node in graph.nodes if node.rounds and (found := _sum(graph, node))}
    if not sums:
        return graph
    operands: dict[Node, Sequence[Value]] = {}

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        operands[node] = inputs
        if node not in sums:
            return builder.copy(node, inputs)
        (base, adapter, factor), (result,) = sums[node], node.outputs
        # float16 has room to enlarge a weight such as `B`, and to shrink an activation.
        weight = int(_follows_a_product(adapter.inputs[0]))
        scaled = weight if abs(factor) > 1 else 1 - weight
        joined = [
            _add_joined(builder, base, pair, axis, factor if i == scaled else 1)
            for i, ((axis,), *pair) in enumerate(
                zip(_dimensions(base)[0], operands[base], operands[adapter], strict=True)
            )
        ]
        params = {**base.params, "dtype": result.dtype}
        return builder.copy(base, joined, [result.aval], params=params)

    return pruned(transform(graph, visit))


def _follows_a_product(value: Value) -> bool:
    node = value.node
    return bool(node and node.inputs and (node.is_product or _follows_a_product(node.inputs[0])))


def _add_joined(
    builder: Builder, base: Node, pair: Sequence[Value], axis: int, factor: float
) -> Value:
    def join(large: jax.Array, small: jax.Array) -> jax.Array:
        if factor != 1:
            small = (small.astype(jnp.float32) * factor).astype(small.dtype)
        return lax.concatenate([large, small], axis)

    return build.add_traced(builder, join, pair, base.site)


def _sum(graph: Graph, rounding: Node) -> _Sum | None:
    (result,) = rounding.outputs
    total = rounding.inputs[0].made_by("add")
    if not total or Reason.ADAPTER_SUM not in total.remarks:
        return None
    terms = [_scaled_product(graph, v) for v in total.inputs]
    if graph.only_reader(total.outputs[0]) is not rounding or not (terms[0] and terms[1]):
        return None
    is_base = lambda term: Reason.ADAPTED in term[0].remarks
    (adapter, factor), (base, one) = sorted(filter(None, terms), key=is_base)
    if one != 1 or _dimensions(base) != _dimensions(adapter) or len(_dimensions(base)[0][0]) != 1:
        return None
    copied = sum(v.bytes for v in base.inputs)
    if result.may_be_sharded or not joining_pays(copied, result.bytes):
        return None
    return _Sum(base, adapter, factor)


def _scaled_product(graph: Graph, value: Value) -> tuple[Node, float] | None:
    """The half matmul of which `value` is a constant multiple, if nothing else reads either."""
    factor = 1.0
    while (node := value.node) and graph.only_reader(value):
        if node.name == "dot_general" and "product" in node.params:
            return None if node.params["product"].quantized else (node, factor)
        if node.widens:
            value = node.inputs[0]
        elif multiple := spellings.multiple(node):
            value, factor = multiple[0], factor * multiple[1]
        else:
            break
    return None


def _dimensions(product: Node) -> lax.DotDimensionNumbers:
    return dict(product.params["product"].params)["dimension_numbers"]
