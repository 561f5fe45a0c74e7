"""The JVP rule that saves the chosen values and recomputes the rest."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat
from jmp_rewrite._rewrite.op_classes import UNFUSED_READERS
from jmp_rewrite._rewrite.residuals import cut, graph, replay, shortcuts
from jmp_rewrite._rewrite.residuals.graph import Node, Value

_Flat = Callable[..., list[Any]]


def with_cheap_residuals(fun: _Flat) -> _Flat:
    """`fun`, a pure function of flat arrays, with a backward pass that holds less memory."""
    custom = jax.custom_jvp(fun)
    custom.defjvp(functools.partial(_jvp, fun), symbolic_zeros=True)
    return custom


def _jvp(fun: _Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    arguments = [*primals, *(tangents[i] for i in moving)]

    def with_tangents(*args: Any) -> list[Any]:
        def of_moving(*values: Any) -> list[Any]:
            replaced = dict(zip(moving, values, strict=True))
            return fun(*(replaced.get(i, x) for i, x in enumerate(args[: len(primals)])))

        out, out_tangents = jax.jvp(of_moving, tuple(args[i] for i in moving), args[len(primals) :])
        return [*out, *out_tangents]

    info = jax.api_util.debug_info("autocast", fun, (), {}).with_unknown_names()
    jaxpr, consts = _compat.trace_flat(with_tangents, list(map(jax.typeof, arguments)), info)
    first_tangent = len(consts) + len(primals)
    inputs = [Value(v.aval, linear=i >= first_tangent) for i, v in enumerate(jaxpr.invars)]
    values = graph.build(jaxpr, inputs)
    count = len(values) // 2
    outputs, nonzero = values[:count], [v for v in values[count:] if v.linear]
    if jaxpr.effects or any(v.linear for v in outputs):
        # A user's rule has effects, or a loop that computes primals and tangents together.
        results = _compat.eval_jaxpr(jaxpr, *consts, *arguments)
        out = results[:count]
        out_tangents = [t for t, v in zip(results[count:], values[count:], strict=True) if v.linear]
    else:
        given = dict(zip(inputs, [*consts, *arguments], strict=True))
        out, out_tangents = _save_and_recompute(outputs, nonzero, given)
    remaining = iter(out_tangents)
    return out, [
        next(remaining) if v.linear else SymbolicZero(jax.typeof(x).to_tangent_aval())
        for x, v in zip(out, values[count:], strict=True)
    ]


def _save_and_recompute(
    outputs: list[Value], tangents: list[Value], given: dict[Value, Any]
) -> tuple[list[Any], list[Any]]:
    shortcuts.apply(outputs, tangents)
    in_order = cut.choose_saved(outputs, tangents)
    saved = set(in_order)
    _round_like_the_backward_pass(outputs, _recomputed_from(tangents, saved))
    for node in graph.needed_for(tangents, saved):
        if node.linear and node.name in UNFUSED_READERS:
            _recompute_just_in_time(node, saved)
    # Without a barrier, XLA would merge the recomputation with the forward pass again.
    hidden = _recomputed_from(tangents, saved)
    results = replay.evaluate([*outputs, *in_order], given)
    linear = [v for v in given if v.linear]

    def derivative(residuals: list[Any], in_tangents: list[Any]) -> list[Any]:
        env = dict(zip([*in_order, *linear], [*residuals, *in_tangents], strict=True))
        env.update({v: lax.optimization_barrier(env[v]) for v in in_order if v in hidden})
        return replay.evaluate(tangents, env)

    arguments = results[len(outputs) :], [given[v] for v in linear]
    return results[: len(outputs)], _compat.checkpoint(derivative, *arguments, prevent_cse=False)


def _recomputed_from(tangents: list[Value], saved: set[Value]) -> set[Value]:
    recomputed = [node for node in graph.needed_for(tangents, saved) if not node.linear]
    return {v for node in recomputed for v in node.inputs if v in saved and v.size > 1}


def _recompute_just_in_time(node: Node, saved: set[Value]) -> None:
    """Gives a product that reads a recomputed tensor a checkpoint of its own.

    Its barrier holds the recomputation back until the cotangent arrives. XLA would otherwise do
    it early, and keep its float32 intermediates for other readers.
    """
    steps = graph.needed_for([v for v in node.inputs if not v.linear], saved)
    if all(step.name in cut.VIEWS for step in steps):
        return
    # They take the product's scopes. Other readers keep the originals.
    copies: dict[Value, Value] = {}
    inner = [dataclasses.replace(step, scopes=node.scopes[:0]) for step in (*steps, node)]
    for copy in inner:
        copy.inputs = [copies.get(v, v) for v in copy.inputs]
        copies.update({v: Value(v.aval, copy, v.linear) for v in copy.outputs})
        copy.outputs = [copies[v] for v in copy.outputs]
    reads = (v for step in inner for v in step.inputs)
    sources = list(dict.fromkeys(v for v in reads if v.linear or v in saved))

    def run(args: Sequence[Any]) -> list[Any]:
        return replay.evaluate(inner[-1].outputs, dict(zip(sources, args, strict=True)))

    checkpointed = functools.partial(_compat.checkpoint, run, prevent_cse=True)
    node.edit(replay.signature(inner, sources), checkpointed, sources)


def _round_like_the_backward_pass(outputs: list[Value], saved: set[Value]) -> None:
    """XLA may skip the rounding of a half value that is widened at once, but not of its saved copy.

    The two passes would then disagree, and `exp(x - max(x))` would magnify the difference.
    """
    for node in graph.needed_for(outputs):
        if graph.is_widening(node.outputs[0]) and node.inputs[0] in saved:
            bits = jnp.finfo(node.inputs[0].dtype).nmant
            node.edit("rounded", functools.partial(_widen_rounded, node.run, bits))


def _widen_rounded(widen: Callable[..., Any], bits: int, args: Sequence[Any]) -> list[Any]:
    return [lax.reduce_precision(widen(args)[0], exponent_bits=8, mantissa_bits=bits)]
