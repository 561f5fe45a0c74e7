"""Refuses gradients from a `scaled` function that keeps the scale of an earlier step.

An overflow would lower the optimizer's scale but not that one, and every later step be skipped.
"""

import dataclasses
import gc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from jmp_rewrite import _compat
from jmp_rewrite._loss_scaling import unscaled
from jmp_rewrite._loss_scaling.primitive import scale_cotangent_p

_MESSAGE = (
    "This scaled function was made outside the train step, so it keeps its first loss scale and "
    "never recovers from an overflow. Call scaled(loss_fn, opt_state) inside the step, on that "
    "step's state. If a trainer owns the step, fix the scale: with_loss_scaling(optimizer, 2**12)."
)


@dataclasses.dataclass(eq=False)
class ScaleReading:
    """The scale that one `scaled` function read. It lives as long as that function."""

    scale: jax.Array
    used: bool = False  # Since the last update.
    compiled: bool = False  # A `jit` holds it, and can use it again unseen.
    outdated: bool = False  # A compiled update has followed its use.

    def note_use(self) -> None:
        if self.outdated:
            raise ValueError(_MESSAGE)
        self.used, self.compiled = True, self.compiled or _compat.is_inside_jit()


_readings: weakref.WeakSet[ScaleReading] = weakref.WeakSet()


def read(scale: jax.Array) -> ScaleReading | None:
    """`None` for a traced scale, which cannot outlive its step."""
    if isinstance(scale, jax.core.Tracer):
        return None
    _readings.add(reading := ScaleReading(scale))
    return reading


class Guard:
    """Watches the gradients that reach one optimizer with a dynamic scale."""

    def __init__(self) -> None:
        self._issued = weakref.WeakValueDictionary[int, jax.Array]()

    def note_issued(self, scale: jax.Array) -> None:
        if isinstance(scale, jax.Array) and not isinstance(scale, jax.core.Tracer):
            self._issued[id(scale)] = scale

    def check(self, grads: Any, scale: jax.Array) -> None:
        self.note_issued(scale)  # It may have been restored.
        eqns, (scale_var, *outputs) = _compat.traced_so_far([scale, *jax.tree.leaves(grads)])
        makers = unscaled.makers(eqns, outputs)
        if unscalings := {id(eqn) for eqn, _ in makers if eqn.primitive is scale_cotangent_p}:
            fixed = _compat.inputs_fixed_across_steps()
            is_stale = bool(unscalings & set(map(id, _with_fixed_scale(eqns, fixed))))
            is_stale &= scale_var is not None and not _is_fixed(scale_var, fixed)
        else:  # The gradients were made elsewhere, so ask the functions.
            if is_stale := self._has_stale_reading(scale):
                gc.collect()  # One that only a cycle holds will not be called again.
                is_stale = self._has_stale_reading(scale)
        for reading in self._readings():
            reading.outdated |= reading.used and isinstance(scale, jax.core.Tracer)
            reading.used = False
        if is_stale:
            raise ValueError(_MESSAGE)

    def _readings(self) -> list[ScaleReading]:
        return [reading for reading in _readings if id(reading.scale) in self._issued]

    def _has_stale_reading(self, scale: jax.Array) -> bool:
        if isinstance(scale, jax.core.Tracer):
            return any(reading.compiled for reading in self._readings())
        in_use = (r.scale for r in self._readings() if r.used or r.compiled)
        return any(
            old is not scale and (old.is_deleted() or (old != scale).any()) for old in in_use
        )


def _with_fixed_scale(eqns: Sequence[JaxprEqn], fixed: set[Any]) -> Iterator[JaxprEqn]:
    """The `scale_cotangent`s whose scale is made of `fixed` alone, which gains all such values."""
    for eqn in eqns:
        given = [_is_fixed(atom, fixed) for atom in eqn.invars]
        if eqn.primitive is scale_cotangent_p and given[1]:
            yield eqn
        if all(given) and not eqn.effects:
            fixed.update(eqn.outvars)
        if (call := _compat.describe(eqn)) is None:
            continue
        for branch in call.branches:
            body = _compat.open_body(branch.body)[0]
            pairs = zip(body.invars, branch.operands, strict=True)
            inner = {*body.constvars, *(v for v, i in pairs if given[i] and i not in call.carried)}
            yield from _with_fixed_scale(body.eqns, inner)
            if len(call.branches) == 1:
                results = zip(eqn.outvars, body.outvars, strict=True)
                fixed.update(v for v, result in results if _is_fixed(result, inner))


def _is_fixed(atom: Any, fixed: set[Any]) -> bool:
    return isinstance(atom, Literal) or atom in fixed
