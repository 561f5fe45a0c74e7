"""The range of each half value, measured on float32 data. Only statistics leave the device."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jmp_rewrite._inspection.probe import Probed, Site, rounded
from jmp_rewrite._rewrite.plan import Plan


@dataclasses.dataclass
class Range:
    site: Site
    half: np.dtype
    max_abs: float = 0.0
    nonzero: float = 0.0
    flushed: float = 0.0
    squares: float = 0.0
    error_squares: float = 0.0

    @property
    def headroom(self) -> float:
        """The factor by which the values could grow. Below one, they overflow."""
        room = float(jnp.finfo(self.half).max) / self.max_abs if self.max_abs else math.inf
        clamped = self.site.role == "result" and self.site.visit.step.saturates
        return math.inf if clamped else room

    @property
    def underflow(self) -> float:
        return self.flushed / max(self.nonzero, 1)

    @property
    def rounding_error(self) -> float:
        if self.headroom < 1:
            return math.inf
        return math.sqrt(self.error_squares / self.squares) if self.squares else 0.0

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.nonzero, 1))


class RangeMeter:
    def __init__(self, jaxpr: Jaxpr, plan: Plan) -> None:
        self._probed = Probed(jaxpr, plan, functools.partial(_measure, half=plan.half))
        self._half = plan.half

    def __call__(
        self, inputs: Sequence[Any], loss_scale: float = 1
    ) -> tuple[list[Any], list[Range]]:
        """The float32 outputs, and the ranges with every cotangent multiplied by `loss_scale`."""
        ranges = [Range(site, self._half) for site in self._probed.sites]
        lock = threading.Lock()  # Devices report at once.

        def record(site: int, row: Any) -> None:
            peak, nonzero, flushed, squares, error_squares = map(float, row)
            with lock:
                total = ranges[site]
                total.max_abs = max(total.max_abs, peak)
                total.nonzero += nonzero
                total.flushed += flushed
                total.squares += squares * peak**2
                total.error_squares += error_squares * peak**2

        scales = [loss_scale if site.backward else 1 for site in self._probed.sites]
        return self._probed(inputs, scales, record), ranges


def _measure(x: Any, scale: Any, half: np.dtype) -> tuple[Any, Any]:
    # A mask's -inf is the same in half. Squares are taken relative to the peak, to stay finite.
    magnitude = jnp.where(jnp.isfinite(x), jnp.abs(x), 0) * scale
    stored = rounded(jnp.minimum(magnitude, float(jnp.finfo(half).max)), half)
    peak = jnp.max(magnitude)
    unit = jnp.where(peak > 0, peak, 1)
    terms = [
        magnitude > 0,
        (magnitude > 0) & (stored == 0),
        jnp.square(magnitude / unit),
        jnp.square((stored - magnitude) / unit),
    ]
    return x, jnp.stack([peak, *(jnp.sum(term, dtype=jnp.float32) for term in terms)])


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The distance between all floating outputs, over their norm. Infinite if one is not finite."""
    distance = norm = 0.0
    for a, e in zip(actual, expected, strict=True):
        if jnp.issubdtype(e.dtype, jnp.inexact):
            wide = np.asarray(e).astype(complex if jnp.iscomplexobj(e) else float)
            with np.errstate(invalid="ignore"):
                distance += np.sum(np.abs(np.asarray(a).astype(wide.dtype) - wide) ** 2)
            norm += np.sum(np.abs(wide) ** 2)
    if distance == 0:
        return 0.0
    return math.sqrt(distance / norm) if math.isfinite(distance) and norm else math.inf


def all_finite(outputs: Sequence[Any]) -> bool:
    floats = (x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact))
    return all(np.isfinite(np.asarray(x)).all() for x in floats)
