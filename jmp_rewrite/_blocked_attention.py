"""Finds attention that JAX differentiated before `autocast` saw it, which cannot be fused.

The backward pass reads the softmax's parts, so there may be no softmax node for `_fuse` to find.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jmp_rewrite._compat import Kind
from jmp_rewrite._ir import build, products
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, memoized, transform


def blocked_bytes(graph: Graph, least: int) -> int:
    """The size of all such attentions' scores, or zero if that is under `least`."""
    cotangent_sizes = {
        v.size
        for node in graph.walk()
        if node.name == "dot_general" and _computes_cotangents(node) and not node.kept
        for v in node.outputs
    }
    if not cotangent_sizes:
        return 0
    found = _scores(_without_calls(graph), 1)
    total = sum(repeats * v.bytes for v, repeats in found if v.size in cotangent_sizes)
    return total if total >= least else 0


def _scores(graph: Graph, repeats: int) -> Iterator[tuple[Value, int]]:
    for node in (node for node in graph.nodes if not node.kept):
        for body in node.bodies if node.call else ():
            yield from _scores(body, repeats * (node.call.repeats if node.call else 1))
        if _could_make_scores(node) and _is_blocked(graph, node.outputs[0]):
            yield node.outputs[0], repeats


def _could_make_scores(node: Node) -> bool:
    return (
        node.name == "dot_general"
        and not _computes_cotangents(node)
        and not products.asked_precision(node)
        and all(v.is_float32 and v.size < node.outputs[0].size for v in node.inputs)
    )


def _is_blocked(graph: Graph, scores: Value) -> bool:
    """Whether they are normalized and weigh values, and a backward pass can read them too."""
    chain, is_normalized, weighs_values, escapes = [scores], False, False, False
    for value in chain:
        for reader in graph.readers[value]:
            is_foreign = reader is None or _computes_cotangents(reader)
            escapes |= is_foreign
            if reader and reader.is_product:  # Under `checkpoint`, only a backward one is left.
                weighs_values |= any(v.size < scores.size for v in reader.inputs)
            elif reader and not is_foreign:
                sums_powers = reader.name == "reduce_sum" and bool(value.made_by("exp"))
                is_normalized |= sums_powers or reader.name == "softmax"
                chain += [v for v in reader.outputs if v.size == scores.size and v not in chain]
    return is_normalized and weighs_values and escapes


def _computes_cotangents(node: Node) -> bool:
    return bool(node.site and node.site.backward and not node.site.recomputed)


@memoized
def _without_calls(graph: Graph) -> Graph:
    """Inlines functions and checkpoints, which an attention may cross."""

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.kept or not node.call:
            return builder.copy(node, inputs)
        bodies = list(map(_without_calls, node.bodies))
        if node.call.kind in (Kind.FUNCTION, Kind.CHECKPOINT):
            return build.inline_call(builder, dataclasses.replace(node, bodies=bodies), inputs)
        return builder.copy(node, inputs, bodies=bodies)

    return transform(graph, visit)
