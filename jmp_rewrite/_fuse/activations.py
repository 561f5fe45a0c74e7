"""Makes one node of each relu and softmax, which have cheaper derivatives than their parts."""

import dataclasses
from collections.abc import Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_rewrite._ir import ops
from jmp_rewrite._ir.axes import moved_axes
from jmp_rewrite._ir.graph import Builder, Function, Graph, Node, Value, pruned, spliced
from jmp_rewrite._ir.outcomes import SoftmaxRole


def _softmax(
    x: Array, factor: Array | None = None, *, axes: tuple[int, ...], shifted: bool, **_: object
) -> list[Array]:
    if shifted:
        x = x - lax.stop_gradient(jnp.max(x, axes, keepdims=True, initial=-jnp.inf))
    powers = jnp.exp(x)
    weights = powers / jnp.sum(powers, axes, keepdims=True)
    return [weights if factor is None else weights * factor]


RELU = Function("relu", lambda x: [jax.nn.relu(x)])
SOFTMAX = Function("softmax", _softmax)


class _SoftmaxParts(NamedTuple):
    operand: Value
    axes: tuple[int, ...]
    shifted: bool
    nodes: list[Node]  # The division first.


def recognize_call(
    builder: Builder, call: Node, inputs: Sequence[Value], bodies: Sequence[Graph]
) -> Sequence[Value]:
    """Adds a call with these bodies, or one node if it is JAX's own relu or softmax."""
    assert call.call is not None and call.site is not None
    body, site = pruned(bodies[0]), call.site
    names = [node.name for node in body.nodes if node.name != "transpose"]  # `vmap` adds those.
    if call.call.rule_by_jax and len(inputs) == 1 and not any(node.kept for node in body.nodes):
        if names == ["softmax"]:
            at_the_call = lambda n, xs: builder.copy(n, xs, site=site._replace(op=n.site.op))
            return builder.inline(body, inputs, at_the_call)
        if [n.name for n in body.nodes] == ["max"] and body.nodes[0].inputs[1].scalar == 0:
            return builder.add(RELU, inputs, [call.outputs[0].aval], site._replace(op="max"))
    return builder.copy(call, inputs, bodies=bodies)


def recognize_softmax(graph: Graph, overridden: Set[str]) -> Graph:
    """Finds `e / sum(e)` with `e = exp(x - max(x))` or `e = exp(x)`."""
    new = {}
    for node in graph.nodes:
        match = _match_softmax(graph, node)
        if not match or any(part.kept or part.name in overridden for part in match.nodes):
            continue
        if _is_private(graph, match.nodes):
            params = dict(axes=match.axes, shifted=match.shifted, role=SoftmaxRole.UNEXAMINED)
            op, operands = ops.OPS["softmax"], [match.operand]
            new[node] = [Node("softmax", SOFTMAX, params, op, node.site, operands, node.outputs)]
    return spliced(graph, new) if new else graph


def with_role(softmax: Node, role: SoftmaxRole) -> Node:
    return dataclasses.replace(softmax, params={**softmax.params, "role": role})


def ends_a_shared_softmax(graph: Graph, node: Node) -> bool:
    """Whether it is the division of a softmax whose parts are read too, as by a backward pass."""
    match = _match_softmax(graph, node)
    return bool(match and not node.kept and not _is_private(graph, match.nodes))


def _match_softmax(graph: Graph, quotient: Node) -> _SoftmaxParts | None:
    if quotient.name != "div" or not (
        quotient.outputs[0].is_float32 or quotient.outputs[0].is_half
    ):
        return None
    exp = quotient.inputs[0].made_by("exp")
    if not exp or not (total := _reduction_of_the_other(quotient, "reduce_sum")):
        return None
    (exponent,), (axes, summing) = exp.inputs, total
    nodes, shift = [quotient, exp, *summing], exponent.made_by("sub")
    peak = shift and _reduction_of_the_other(shift, "reduce_max")
    if shift and peak and peak[0] == axes and _is_private(graph, [exp, shift, *peak[1]]):
        return _SoftmaxParts(shift.inputs[0], axes, True, [*nodes, shift, *peak[1]])
    return _SoftmaxParts(exponent, axes, False, nodes)


def _is_private(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Whether only the first of these is read by other nodes."""
    return all(reader in nodes for node in nodes[1:] for reader in graph.readers[node.outputs[0]])


def _reduction_of_the_other(node: Node, name: str) -> tuple[tuple[int, ...], list[Node]] | None:
    """If a node is `x ? reduce(x, axes, keepdims=True)`: the axes, and the nodes that reduce."""
    x, value = node.inputs
    if x.shape != node.outputs[0].shape or len(value.shape) != len(x.shape):
        return None
    places: Sequence[int | None] = range(len(x.shape))  # Of `value`'s axes, in `x`.
    nodes = []
    while (step := value.node) and step.name != name:
        nodes.append(step)
        if step.name != "slice" and (moved := moved_axes(step)) is not None:
            value, places = step.inputs[0], [None if a is None else places[a] for a in moved]
        elif (x.is_half and step.rounds) or (name, step.name) == ("reduce_max", "stop_gradient"):
            value = step.inputs[0]
        elif name == "reduce_max" and step.name == "max" and step.inputs[0].scalar == -jnp.inf:
            value = step.inputs[1]
        else:
            return None
    if not step or step.name != name:
        return None
    source, order = step.inputs[0], list(range(len(x.shape)))
    if x.is_half and source.node and source.node.widens:  # `jnp.sum` adds up in float32.
        nodes.append(source.node)
        source = source.node.inputs[0]
    if x is not source and (turn := x.made_by("transpose")) and turn.inputs[0] is source:
        x, order = source, [turn.params["permutation"].index(a) for a in order]
    kept = [a for a in range(len(source.shape)) if a not in step.params["axes"]]
    if x is not source or any(
        source.shape[a] != 1 and order[a] != p for a, p in zip(kept, places, strict=True)
    ):
        return None
    return tuple(sorted(order[a] for a in step.params["axes"])), [*nodes, step]
