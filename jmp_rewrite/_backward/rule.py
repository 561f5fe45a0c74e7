"""The JVP rule that saves the chosen values and recomputes the rest."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat, _peephole
from jmp_rewrite._backward import cut, pinning
from jmp_rewrite._backward.derive import Derivative, derive
from jmp_rewrite._backward.tangent_map import tangent_map_p
from jmp_rewrite._ir.graph import Builder, Graph, Value, live, pruned, subgraph
from jmp_rewrite._ir.interpreter import run


def run_with_derivative(*operands: Any, graph: Graph, half: np.dtype) -> list[Any]:
    """Runs a graph that has no effects, and gives it a backward pass that holds less memory."""

    def autocast(*operands: Any) -> list[Any]:
        return run(_peephole.finished(graph, False), operands)

    return _compat.with_jvp(autocast, functools.partial(_jvp, graph, half))(*operands)


def _jvp(graph: Graph, half: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    derivative = derive(graph, [not isinstance(t, SymbolicZero) for t in tangents])
    tangents = [t for t in tangents if not isinstance(t, SymbolicZero)]
    nonzero = [v for v in derivative.out_tangents if v]
    if all(node.movable for node in derivative.nodes):
        results = _save_and_recompute(derivative, nonzero, primals, tangents, half)
    else:  # A user's rule has effects.
        inputs, outputs = derivative.inputs + derivative.in_tangents, derivative.outputs + nonzero
        whole = Graph(inputs, live(derivative.nodes, outputs), outputs)
        results = run(whole, [*primals, *tangents])
    return _compat.outputs_and_tangents(results, list(map(bool, derivative.out_tangents)))


def _save_and_recompute(
    derivative: Derivative,
    nonzero: list[Value],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    half: np.dtype,
) -> list[Any]:
    saved = cut.choose_saved(derivative)
    nodes = live(derivative.nodes, nonzero, set(saved))
    # What a user's rule closes over must be an operand, where JAX can see it.
    reads = dict.fromkeys(v for node in nodes for v in node.inputs)
    saved += [v for v in reads if isinstance(v.constant, jax.core.Tracer)]
    recomputed = [node for node in nodes if node.outputs[0] not in derivative.linear]

    builder = Builder()
    outputs = derivative.outputs + pinning.weights_in_rows(builder, derivative.nodes, saved)
    forward = pruned(Graph(derivative.inputs, derivative.nodes + builder.nodes, outputs))
    forward = pinning.round_like_the_backward_pass(forward, set(pinning.sources(recomputed)))
    results, count = run(_peephole.finished(forward, True), primals), len(derivative.outputs)
    if not nonzero:
        return results
    graph = subgraph(saved + derivative.in_tangents, nodes, nonzero)
    computed = (*(v.node is not None for v in saved), *[False] * len(tangents))
    params = dict(graph=graph, computed=computed, half=half)
    return [*results[:count], *tangent_map_p.bind(*results[count:], *tangents, **params)]
