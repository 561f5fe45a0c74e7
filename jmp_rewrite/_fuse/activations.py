"""Makes one node of each relu and softmax, which have cheaper derivatives than their parts."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite._ir.graph import Builder, Function, Graph, Node, Value


def _softmax(x: Any, *, axes: tuple[int, ...], shifted: bool) -> list[Any]:
    if shifted:
        x = x - lax.stop_gradient(jnp.max(x, axes, keepdims=True, initial=-jnp.inf))
    powers = jnp.exp(x)
    return [powers / jnp.sum(powers, axes, keepdims=True)]


RELU = Function("relu", lambda x: [jax.nn.relu(x)])
SOFTMAX = Function("softmax", _softmax)


class _Softmax(NamedTuple):
    operand: Value
    axes: tuple[int, ...]
    shifted: bool
    nodes: list[Node]


def recognize_call(
    builder: Builder, call: Node, inputs: Sequence[Value], bodies: Sequence[Graph]
) -> Sequence[Value]:
    """Adds a call with these bodies, or one node if it is JAX's own relu or softmax."""
    assert call.call is not None and call.site is not None
    body = bodies[0]
    whole = body.outputs[0].node if call.call.rule_by_jax and len(inputs) == 1 else None
    if whole and whole.site and not whole.kept and len(body.outputs) == 1:
        site = call.site._replace(op=whole.site.op)
        avals = [call.outputs[0].aval]
        if whole.name == "softmax" and whole.inputs[0] is body.inputs[0]:
            return builder.add(SOFTMAX, inputs, avals, site, **whole.params)
        if (
            whole.name == "max"
            and whole.inputs[0] is body.inputs[0]
            and whole.inputs[1].scalar == 0
        ):
            return builder.add(RELU, inputs, avals, site)
    return builder.copy(call, inputs, bodies=bodies)


def recognize_softmax(graph: Graph, overridden: Set[str]) -> Graph:
    """Finds `e / sum(e)` with `e = exp(x - max(x))` or `e = exp(x)`."""
    matches = {
        node: match
        for node in graph.nodes
        if (match := _match_softmax(graph, node))
        and not any(part.kept or part.name in overridden for part in match.nodes)
    }
    if not matches:
        return graph
    parts = {part for match in matches.values() for part in match.nodes}
    new: dict[Value, Value] = {}
    builder = Builder()
    for node in graph.nodes:
        if match := matches.get(node):
            operand, params = new.get(match.operand, match.operand), match._asdict()
            del params["operand"], params["nodes"]
            results = builder.add(SOFTMAX, [operand], [node.outputs[0].aval], node.site, **params)
        elif node in parts:
            continue
        else:
            results = builder.copy(node, [new.get(v, v) for v in node.inputs])
        new.update(zip(node.outputs, results, strict=True))
    return Graph(graph.inputs, builder.nodes, [new.get(v, v) for v in graph.outputs])


def _match_softmax(graph: Graph, quotient: Node) -> _Softmax | None:
    if quotient.name != "div" or not quotient.outputs[0].is_float32:
        return None
    powers, total = quotient.inputs
    if not (exp := powers.made_by("exp")) or not (summed := _reduction(graph, total, "reduce_sum")):
        return None
    if summed[-1].inputs[0] is not powers or len(graph.readers[powers]) != 2:
        return None
    (exponent,), axes = exp.inputs, tuple(map(int, summed[-1].params["axes"]))
    nodes = [quotient, exp, *summed]
    if (shift := exponent.made_by("sub")) and graph.only_reader(exponent):
        x, peak = shift.inputs[0], _reduction(graph, shift.inputs[1], "reduce_max")
        if peak and peak[-1].inputs[0] is x and tuple(peak[-1].params["axes"]) == axes:
            return _Softmax(x, axes, True, [*nodes, shift, *peak])
    return _Softmax(exponent, axes, False, nodes)


def _reduction(graph: Graph, value: Value, name: str) -> list[Node]:
    """The nodes, last first, if `value` is such a reduction with its axes kept. Else none."""
    nodes, kept_shape = [], value.shape
    while (node := value.node) and graph.only_reader(value):
        nodes.append(node)
        if node.name == name:
            shape, axes = node.inputs[0].shape, node.params["axes"]
            expected = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
            return nodes if kept_shape == expected else []
        if node.name == "max" and name == "reduce_max" and node.inputs[0].scalar == -jnp.inf:
            value = node.inputs[1]
        elif (
            node.name in ("broadcast_in_dim", "reshape") and node.inputs[0].size == value.size
        ) or (node.name == "stop_gradient" and name == "reduce_max"):
            value = node.inputs[0]
        else:
            break
    return []
