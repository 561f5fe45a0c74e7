"""The JVP rule that saves the chosen values and recomputes the rest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat
from jmp_rewrite._rewrite.residuals import cut, graph, pinning, replay, shortcuts
from jmp_rewrite._rewrite.residuals.graph import Value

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
    pinning.round_like_the_backward_pass(outputs, pinning.recomputed_from(tangents, saved))
    pinning.recompute_just_in_time(tangents, saved)
    hidden = pinning.behind_barriers(tangents, saved)
    results = replay.evaluate([*outputs, *in_order], given)
    linear = [v for v in given if v.linear]

    def derivative(residuals: list[Any], in_tangents: list[Any]) -> list[Any]:
        env = dict(zip([*in_order, *linear], [*residuals, *in_tangents], strict=True))
        env.update({v: lax.optimization_barrier(env[v]) for v in in_order if v in hidden})
        return replay.evaluate(tangents, env)

    arguments = results[len(outputs) :], [given[v] for v in linear]
    return results[: len(outputs)], _compat.checkpoint(derivative, *arguments, prevent_cse=False)
