"""The range of each half value, measured on float32 data. Only statistics leave the device."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite._inspection.iterations import Iteration, moment
from jmp_rewrite._inspection.probe import Probed, Rounding, rounded
from jmp_rewrite._ir.graph import Graph

_SHORTEST_ROW = 256  # The device sums up each row, and the host the rows.
_TINY = np.finfo(np.float32).tiny


class _Statistics(NamedTuple):
    """Squares are relative to the peak, to stay finite."""

    peak: Any
    nonzero: Any
    flushed: Any
    squares: Any
    error_squares: Any


@dataclasses.dataclass
class Range:
    rounding: Rounding
    peaks: dict[Iteration, float] = dataclasses.field(default_factory=dict)
    nonzero: float = 0.0
    flushed: float = 0.0
    squares: float = 0.0
    error_squares: float = 0.0

    def add(self, iteration: Iteration, rows: _Statistics) -> None:
        rows = _Statistics(*(np.asarray(x, float) for x in rows))
        self.peaks[iteration] = max(self.peaks.get(iteration, 0.0), float(rows.peak.max()))
        self.nonzero += float(rows.nonzero.sum())
        self.flushed += float(rows.flushed.sum())
        self.squares += float((rows.squares * rows.peak**2).sum())
        self.error_squares += float((rows.error_squares * rows.peak**2).sum())

    @property
    def max_abs(self) -> float:
        return max(self.peaks.values(), default=0.0)

    @property
    def iteration(self) -> Iteration:
        """The first in which it overflows, or else the one in which it is largest."""
        limit = float(jnp.finfo(self.rounding.dtype).max)
        if self.headroom < 1:
            beyond = (iteration for iteration, peak in self.peaks.items() if peak > limit)
            return min(beyond, key=lambda iteration: moment(self.rounding.scans, iteration))
        return max(self.peaks, key=self.peaks.__getitem__, default=())

    @property
    def headroom(self) -> float:
        """The factor by which the values could grow. Below one, they overflow."""
        room = (
            float(jnp.finfo(self.rounding.dtype).max) / self.max_abs if self.max_abs else math.inf
        )
        return math.inf if self.rounding.saturates else room

    @property
    def underflow(self) -> float:
        return self.flushed / max(self.nonzero, 1)

    @property
    def rounding_error(self) -> float:
        if self.headroom < 1:
            return math.inf
        return math.sqrt(self.error_squares / self.squares) if self.squares else 0.0

    @property
    def is_lossy(self) -> bool:
        """Whether it loses more than rounding does in range."""
        return self.rounding_error > float(jnp.finfo(self.rounding.dtype).eps)

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.nonzero, 1))


class RangeMeter:
    def __init__(self, program: Graph) -> None:
        self._probed = Probed(program, _measure)

    def __call__(self, inputs: Sequence[Any]) -> list[Range]:
        ranges = list(map(Range, self._probed.roundings))
        lock = threading.Lock()  # Devices report at once.

        def record(index: int, iteration: Iteration, rows: _Statistics) -> None:
            with lock:
                ranges[index].add(iteration, rows)

        self._probed(inputs, record=record)
        return ranges

    @property
    def loss_scale(self) -> float | None:
        """The scale of the program's own `scaled` in the last run, if it has one."""
        return self._probed.loss_scale if self._probed.has_scaled else None


def _measure(x: Any, rounding: Rounding) -> tuple[Any, _Statistics]:
    """One reduction for all the statistics: each one more is kernels to compile for every value."""
    half = rounding.dtype
    magnitude = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)  # A mask's -inf is the same in half.
    limit = jnp.inf if rounding.is_float8 else float(jnp.finfo(half).max)  # float8 is scaled.
    stored = rounded(jnp.minimum(magnitude, limit), rounding)
    nonzero = magnitude > 0
    elements = _Statistics(
        peak=magnitude,
        nonzero=nonzero.astype(np.int32),
        flushed=(nonzero & (stored == 0)).astype(np.int32),
        squares=nonzero.astype(x.dtype),
        error_squares=jnp.square((stored - magnitude) / jnp.maximum(magnitude, _TINY)),
    )
    long_enough = (n for n in range(x.ndim) if math.prod(x.shape[n:]) >= _SHORTEST_ROW)
    axes = range(max(long_enough, default=0), x.ndim)
    zeros = _Statistics(*(np.zeros((), term.dtype) for term in elements))
    return x, lax.reduce(elements, zeros, _merged, tuple(axes))


def _merged(a: _Statistics, b: _Statistics) -> _Statistics:
    peak = lax.max(a.peak, b.peak)
    shrink = lax.square(lax.min(a.peak, b.peak) / lax.max(peak, _TINY))
    total = lambda x, y: lax.select(a.peak >= b.peak, x + y * shrink, x * shrink + y)
    return _Statistics(
        peak,
        a.nonzero + b.nonzero,
        a.flushed + b.flushed,
        total(a.squares, b.squares),
        total(a.error_squares, b.error_squares),
    )
