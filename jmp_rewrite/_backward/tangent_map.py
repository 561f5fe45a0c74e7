"""One linear primitive for a stretch's whole derivative, from saved values and tangents.

JAX saves an equation's known operands for its transpose, so these are exactly what is kept. Under
reverse mode the tangents are never computed, nor even traced.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad, partial_eval

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._backward import cotangents, transpose
from jmp_rewrite._ir import build, marks
from jmp_rewrite._ir.graph import Graph, pruned
from jmp_rewrite._ir.interpreter import Runnable, run


def _compute(*operands: Any, graph: Graph, **_: Any) -> list[Any]:
    return run(graph, operands)


def _jvp(primals: Any, tangents: Any, *, graph: Graph, **_: Any) -> tuple[Any, Any]:
    """For second derivatives, which are left to JAX."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    fun, values = _primitives.function_of(Runnable(graph), primals, moving)
    return jax.jvp(fun, values, [tangents[i] for i in moving])


def _transpose(
    given: Sequence[Any], *operands: Any, graph: Graph, computed: tuple[bool, ...], half: np.dtype
) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    avals = [None if isinstance(ct, ad.Zero) else jax.typeof(ct) for ct in given]
    backward, found = transpose.transpose(graph, linear, computed, avals)
    saved = [x for x in operands if not ad.is_undefined_primal(x)]
    backward = cotangents.round_in_memory(backward, backward.inputs[len(saved) :], half)
    results = iter(run(backward, [*saved, *(ct for ct in given if not isinstance(ct, ad.Zero))]))
    return [next(results) if has_one else None for has_one in found]


def _batch(axis: Any, operands: Any, dims: Any, *, graph: Graph, **params: Any) -> tuple[Any, Any]:
    with marks.labelling(True):
        batched, out_dims = _compat.batch_body(Runnable(graph).traced(), axis, dims)
    return tangent_map_p.bind(*operands, graph=build.restore(batched), **params), out_dims


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """A tangent that nothing needs must die: that of a `custom_vjp` raises if it is computed."""
    eqn = rest[-1]  # JAX 0.12.2 passes more before it.
    graph = eqn.params["graph"]
    outputs = list(compress(graph.outputs, used))
    graph = pruned(Graph(graph.inputs, graph.nodes, outputs))
    read = [bool(graph.readers[v]) for v in graph.inputs]
    if all(used) and all(read):
        return read, eqn
    graph = Graph(list(compress(graph.inputs, read)), graph.nodes, outputs)
    params = dict(eqn.params, graph=graph, computed=tuple(compress(eqn.params["computed"], read)))
    invars, outvars = list(compress(eqn.invars, read)), list(compress(eqn.outvars, used))
    return read, eqn.replace(invars=invars, outvars=outvars, params=params) if outputs else None


tangent_map_p = _primitives.define(
    "tangent_map",
    abstract_eval=lambda *_, graph, **__: [v.aval for v in graph.outputs],
    impl=_compute,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    multiple_results=True,
)
partial_eval.dce_rules[tangent_map_p] = _drop_unused
