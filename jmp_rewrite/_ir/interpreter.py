"""Runs a graph, by binding each node's primitive."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import source_info_util

from jmp_rewrite import _compat
from jmp_rewrite._compat import Body
from jmp_rewrite._ir import marks
from jmp_rewrite._ir.graph import Function, Graph, Node, Value, memoized


def run(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    env = dict(zip(graph.inputs, inputs, strict=True))

    def read(v: Value) -> Any:
        return env[v] if v.constant is None else v.constant

    for node, dead in zip(graph.nodes, _last_reads(graph), strict=True):
        env.update(
            zip(node.outputs, _bind_at_site(node, list(map(read, node.inputs))), strict=True)
        )
        for v in dead:  # Lets an eager call free them.
            del env[v]
    return list(map(read, graph.outputs))


def bind(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    if node.call and node.call.bind:
        return node.call.bind([Runnable(body) for body in node.bodies], operands)
    if isinstance(node.primitive, Function):
        return node.primitive.fun(*operands, **node.params)
    return _compat.bind(node.primitive, operands, node.params)


@dataclasses.dataclass(frozen=True)
class Runnable:
    """A graph as a function, and as the body of a call."""

    graph: Graph

    def __call__(self, *operands: Any) -> list[Any]:
        return run(self.graph, operands)

    def traced(self, like: Body | None = None) -> Body:
        # The key leaves out `like`, which would then never be freed.
        key: Any = (Runnable, type(like), _compat.trace_context())
        memo = self.graph.memo
        if key not in memo:
            memo[key] = _compat.trace_body(self, [v.aval for v in self.graph.inputs], like)
        return memo[key]


def _bind_at_site(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    """Keeps scopes and source lines, so that profiles and errors point at the user's code."""
    if (site := node.site) is None:
        return bind(node, operands)
    names = source_info_util.current_name_stack() + site.name_stack
    metadata = marks.metadata_for(node, site.context.xla_metadata or {})
    with (
        source_info_util.user_context(site.traceback, name_stack=names),
        site.context.manager,
        set_xla_metadata(**metadata),
    ):
        return bind(node, operands)


@memoized
def _last_reads(graph: Graph) -> list[list[Value]]:
    later, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        dead = [v for v in dict.fromkeys(node.inputs) if v not in later and v.constant is None]
        later.update(dead)
        found.append(dead)
    return found[::-1]
