"""Zeros that have a function's derivative in some operands, and cost nothing until it is taken.

`fast(stop_gradient(w), x) + zeros(exact, [w, x], [0], ...)` is computed by `fast`, and so is each
derivative in `x` alone. One that involves `w`, at any order, is that of `exact`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import ad

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._compat import Aval

_Function = Callable[..., Sequence[Array]]


def zeros(
    fun: _Function, operands: Sequence[Array], wrt: Sequence[int], avals: Sequence[Aval]
) -> list[Array]:
    """`avals` are those of `fun`'s results, which are floats."""
    return zeros_p.bind(*operands, fun=fun, wrt=tuple(wrt), avals=tuple(avals))


def tangent_of(fun: _Function, moving: Sequence[int]) -> _Function:
    """From `fun`'s operands, and then the moving ones' tangents, to its results' tangents."""

    def tangent(*flat: Array) -> Sequence[Array]:
        partial, values = _primitives.function_of(fun, flat[: -len(moving)], moving)
        return jax.linearize(partial, *values)[1](*flat[-len(moving) :])

    return tangent


def primal_of(fun: _Function, moving: Sequence[int]) -> _Function:
    """`fun` as a derivative in these operands runs it: with the forward rule of a `custom_vjp`."""

    def primal(*operands: Array) -> Sequence[Array]:
        partial, values = _primitives.function_of(fun, operands, moving)
        return jax.linearize(partial, *values)[0]

    return primal


def _jvp(
    primals: Any, tangents: Any, *, fun: _Function, wrt: Sequence[int], avals: Sequence[Aval]
) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    terms = []
    if taken := [i for i in moving if i in wrt]:
        terms.append(tangent_of(fun, taken)(*primals, *(tangents[i] for i in taken)))
    if others := [i for i in moving if i not in wrt]:
        operands = [*primals, *(tangents[i] for i in others)]
        terms.append(zeros(tangent_of(fun, others), operands, wrt, avals))
    total = [functools.reduce(lax.add, parts) for parts in zip(*terms, strict=True)]
    return zeros(fun, primals, wrt, avals), total


def _transpose(
    cotangents: Any, *operands: Any, fun: _Function, wrt: Sequence[int], avals: Sequence[Aval]
) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    count = len(operands)

    def pull_back(*flat: Array) -> Sequence[Array]:
        partial, values = _primitives.function_of(fun, flat[:count], list(linear))
        return list(jax.linear_transpose(partial, *values)(list(flat[count:])))

    given = [_compat.zeros(linear[i]) if i in linear else x for i, x in enumerate(operands)]
    given += map(ad.instantiate_zeros, cotangents)
    found = iter(zeros(pull_back, given, wrt, [aval.to_ct_aval() for aval in linear.values()]))
    return [next(found) if i in linear else None for i in range(count)]


def _batch(axis: Any, operands: Any, dims: Any, *, fun: _Function, wrt: Any, avals: Any) -> Any:
    examples = [_compat.sliced(jax.typeof(x), dim) for x, dim in zip(operands, dims, strict=True)]
    batched, out_dims = _compat.batch_body(_compat.trace_body(fun, examples), axis, dims)
    run = functools.partial(_compat.eval_jaxpr, batched)
    return zeros(run, operands, wrt, batched.out_avals), out_dims


zeros_p = _primitives.define(
    "zeros_with_derivative",
    abstract_eval=lambda *_, avals, **__: list(avals),
    impl=lambda *_, avals, **__: list(map(_compat.zeros, avals)),
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    multiple_results=True,
)
