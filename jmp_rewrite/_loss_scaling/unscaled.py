"""Notices gradients that reach `with_loss_scaling` from a float16 backward pass with no `scaled`.

It reads the equations that made those very gradients, so other models, earlier steps and cached
traces cannot mislead it. Gradients that were made outside the current `jit` are taken on trust.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jmp_rewrite import _compat
from jmp_rewrite._ir import marks, ops
from jmp_rewrite._loss_scaling.primitive import scale_cotangent_p
from jmp_rewrite._loss_scaling.schedule import DynamicLossScale
from jmp_rewrite._warn_once import warn_once

MESSAGE = (
    "with_loss_scaling got float16 gradients that were taken without its scale, so small ones have "
    "underflowed. Differentiate the scaled loss: jax.grad(scaled(loss_fn, opt_state))."
)

_undecided: contextvars.ContextVar[list[JaxprEqn]] = contextvars.ContextVar("undecided")


@contextlib.contextmanager
def undecided() -> Iterator[list[JaxprEqn]]:
    """Collects the unscaled float32 products of a step that `autocast` has yet to rewrite."""
    token = _undecided.set([])
    try:
        yield _undecided.get()
    finally:
        _undecided.reset(token)


def check(grads: Any, scale: jax.Array, settings: DynamicLossScale, warned: set[str]) -> None:
    if warned or settings.min_scale == settings.max_scale == 1:
        return
    eqns, (scale_var, *outputs) = _compat.traced_so_far([scale, *jax.tree.leaves(grads)])
    found = [x for x in makers(eqns, outputs) if x[0].primitive is not scale_cotangent_p]
    operands = (atom for eqn, backward in found if not backward for atom in eqn.invars)
    if any(atom is scale_var or _is_number(atom, settings.initial) for atom in operands):
        return  # The scale is divided out by hand.
    products = [eqn for eqn, backward in found if backward and _is_product(eqn)]
    if any(_reads(eqn, "float16") for eqn in products):
        warn_once(MESSAGE, warned)
    _undecided.get([]).extend(p for p in products if _reads(p, "float32") and not marks.mark_of(p))


def makers(eqns: Sequence[JaxprEqn], atoms: Sequence[Any]) -> Iterator[tuple[JaxprEqn, bool]]:
    wanted = {v: False for v in atoms if v is not None and not isinstance(v, Literal)}
    return _makers(eqns, wanted, False)


def _makers(
    eqns: Sequence[JaxprEqn], wanted: dict[Any, bool], transposed: bool
) -> Iterator[tuple[JaxprEqn, bool]]:
    """The equations behind `wanted`, last first, and whether each is in a backward pass.

    The search ends at `scaled`, and where a backward pass reads its forward pass. `wanted` gains
    the variables on the way, each with whether only a backward pass reads it.
    """
    for eqn in reversed(eqns):
        read = {i: wanted[v] for i, v in enumerate(eqn.outvars) if v in wanted}
        backward = transposed or _compat.is_transposed(eqn.source_info.name_stack)
        if not read or (all(read.values()) and not backward):
            continue
        yield eqn, backward
        if eqn.primitive is scale_cotangent_p:
            continue
        if not (call := _compat.describe(eqn)):
            _want(wanted, eqn.invars, backward)
            continue
        for branch in (branch for branch in call.branches if branch.returns):
            body, inner = _compat.open_body(branch.body)[0], dict[Any, bool]()
            for i, in_backward_pass in read.items():
                _want(inner, [body.outvars[i]], in_backward_pass)
            yield from _makers(body.eqns, inner, backward)
            for v, i in zip(body.invars, branch.operands, strict=True):
                if v in inner:
                    _want(wanted, [eqn.invars[i]], inner[v])


def _want(wanted: dict[Any, bool], atoms: Sequence[Any], in_backward_pass: bool) -> None:
    for atom in atoms:
        if not isinstance(atom, Literal):
            wanted[atom] = wanted.get(atom, True) and in_backward_pass


def _is_product(eqn: JaxprEqn) -> bool:
    return ops.record_of(eqn.primitive.name, eqn.params).family is ops.Family.PRODUCT


def _reads(eqn: JaxprEqn, dtype: str) -> bool:
    return any(getattr(atom.aval, "dtype", None) == dtype for atom in eqn.invars)


def _is_number(atom: Any, number: float) -> bool:
    """Whether it is that constant, other than 1, or its reciprocal."""
    is_scalar = isinstance(atom, Literal) and number != 1 and np.ndim(atom.val) == 0
    return is_scalar and atom.val in (number, 1 / number)
