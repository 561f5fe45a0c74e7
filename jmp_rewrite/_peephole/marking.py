"""Marks for a faster form the matmuls that are half as they were written."""

import functools
from typing import Any

import jax
from jax.extend.core import primitives

from jmp_rewrite._ir.graph import Builder, Function, Graph, Node, replacing
from jmp_rewrite._kernels import product_forms


def mark_half_code(graph: Graph) -> Graph:
    mark = functools.partial(Builder.copy, primitive=_MARKED)
    return replacing(graph, filter(_is_half_as_written, graph.nodes), mark)


def reading_an_expansion(product: Node) -> dict[str, Any]:
    """What to change in a product for its mark to say so."""
    if product.primitive is primitives.dot_general_p:
        return dict(primitive=_MARKED, params={**product.params, "expanded": True})
    is_rewritten = isinstance(product.primitive, Function) and "product" in product.params
    return dict(params={**product.params, "expanded": True}) if is_rewritten else {}


def _is_half_as_written(node: Node) -> bool:
    return node.primitive is primitives.dot_general_p and all(v.is_half for v in node.inputs)


def _multiply(*operands: jax.Array, expanded: bool = False, **params: Any) -> list[jax.Array]:
    result = primitives.dot_general_p.bind(*operands, **params)
    return [product_forms.marked(primitives.dot_general_p, result, operands, expanded)]


_MARKED = Function("dot_general", _multiply)
