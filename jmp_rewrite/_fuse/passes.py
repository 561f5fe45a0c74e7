"""The order of the passes, and which calls are inlined so that a match can cross them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from jmp_rewrite._compat import Kind
from jmp_rewrite._fuse import activations, adapters, chains, dropout, routes, scales, tiles
from jmp_rewrite._fuse.masks import Known, Masks
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import (
    Builder,
    Graph,
    Node,
    Value,
    memoized,
    pruned,
    replacing,
    with_fields,
)
from jmp_rewrite._ir.outcomes import Route, SoftmaxRole

_MAX_CALLS_CROSSED = 6


def fuse(graph: Graph, options: Options, known: Mapping[int, Any] = MappingProxyType({})) -> Graph:
    """`known` holds, by position, the inputs that are concrete or that the caller knows of."""

    def masks_of(graph: Graph) -> Masks:
        return Masks({graph.inputs[i]: x for i, x in known.items()})

    def with_attention(graph: Graph) -> Graph:
        if not any(chains.unexamined_softmaxes(graph)):
            return graph
        graph = pruned(graph)
        return routes.fuse_attention(graph, options, masks_of(graph))

    graph = _with_fused_bodies(graph, options, masks_of(graph))
    graph = activations.recognize_softmax(graph, options.overridden)
    graph = _across_calls(graph, with_attention, _splitting_attention)
    graph = dropout.merge(graph, options, lambda softmax: dropout.follows(graph, softmax, options))
    graph = scales.move_to_operands(graph) if options.moves_scales else graph
    graph = adapters.round_sums_once(graph, options.half) if options.guards else graph
    if limit := options.tile_bytes:
        graph = _across_calls(
            graph, lambda g: tiles.tile(g, limit, options.half), lambda g: _passing_large(g, limit)
        )
    return graph


@memoized
def _fuse_body(body: Graph, options: Options, known: tuple[tuple[int, Known], ...]) -> Graph:
    return fuse(body, options, dict(known))


def _with_fused_bodies(graph: Graph, options: Options, masks: Masks) -> Graph:
    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        assert node.call is not None
        bodies = []
        for body, branch in zip(node.bodies, node.call.branches, strict=True):
            known = (
                (n, masks.for_a_body(node.inputs[i], body.inputs[n].shape))
                for n, i in enumerate(branch.operands if body.holds_products else ())
                if i not in node.call.carried
            )
            bodies.append(_fuse_body(body, options, tuple((n, k) for n, k in known if k)))
        return activations.recognize_call(builder, node, inputs, bodies)

    return replacing(graph, (node for node in graph.nodes if node.call and not node.kept), visit)


def _across_calls(
    graph: Graph, apply: Callable[[Graph], Graph], obstacles: Callable[[Graph], list[Node]]
) -> Graph:
    """Applies a pass, and again with calls inlined if that lets it find more."""
    best = opened = apply(graph)
    drops_a_checkpoint = False
    for _ in range(_MAX_CALLS_CROSSED):
        if not (calls := {node for node in obstacles(opened) if _can_inline(node)}):
            break
        drops_a_checkpoint |= any(n.call and n.call.kind is Kind.CHECKPOINT for n in calls)
        inlined = build.inlined(opened, calls)
        opened = apply(inlined)
        gained = _count_rewritten(opened) > _count_rewritten(inlined)
        if gained or (not drops_a_checkpoint and len(opened.fusions()) > len(inlined.fusions())):
            best = opened
    return best if best is opened else _with_roles_of(best, opened)


def _with_roles_of(graph: Graph, opened: Graph) -> Graph:
    """An attention that a checkpoint cuts in two, and that no route takes, keeps float32 scores.

    `opened` is the same code with that checkpoint inlined. A traceback tells which softmax it is:
    its own, or its call's if the checkpoint is around one of JAX's functions.
    """
    found = {node.site.traceback for node in opened.walk() if node.weighs_values and node.site}

    @functools.cache
    def marked(body: Graph, is_in_one: bool) -> Graph:
        def changes(node: Node) -> dict[str, Any]:
            is_one = is_in_one or bool(node.site and node.site.traceback in found)
            if is_one and chains.is_unexamined(node):
                return dict(params=activations.with_role(node, SoftmaxRole.ATTENTION).params)
            return dict(bodies=[marked(inner, is_one) for inner in node.bodies])

        return with_fields(body, changes) if any(map(chains.is_unexamined, body.walk())) else body

    return marked(graph, False) if found else graph


def _count_rewritten(graph: Graph) -> int:
    return sum(outcome.route is not Route.AS_WRITTEN for outcome in graph.fusions())


def _can_inline(node: Node) -> bool:
    if node.kept or not node.call:
        return False
    # This rule only speeds up the derivative that its function has anyway.
    is_logsumexp = (node.call.jax_function or "").startswith("logsumexp")
    return is_logsumexp or node.is_inlinable


def _splitting_attention(graph: Graph) -> list[Node]:
    around = (chains.calls_around(graph, node) for node in chains.unexamined_softmaxes(graph))
    holding = [
        node for node in graph.nodes if _can_inline(node) and _has_open_softmax(node.bodies[0])
    ]
    return [*holding, *(call for calls in around for call in calls)]


@memoized
def _has_open_softmax(graph: Graph) -> bool:
    inner = (_has_open_softmax(node.bodies[0]) for node in graph.nodes if _can_inline(node))
    return any(chains.is_open(graph, s) for s in chains.unexamined_softmaxes(graph)) or any(inner)


def _passing_large(graph: Graph, limit: int) -> list[Node]:
    """The calls that return a large value from smaller ones, or the reverse."""

    def largest(values: Sequence[Value]) -> int:
        return max([0, *(v.bytes * (1 + v.is_half) for v in values if v.node)])

    sizes = ((n, largest(n.inputs), largest(n.outputs)) for n in graph.nodes if n.call)
    return [
        node
        for node, *both in sizes
        if max(both) > max(limit, 2 * min(both)) or (not node.holds_products and max(both) > limit)
    ]
