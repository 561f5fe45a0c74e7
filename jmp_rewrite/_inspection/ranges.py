"""The range of each half value, measured on float32 data. Only statistics leave the device."""

import dataclasses
import math
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite._inspection.iterations import Iteration, moment
from jmp_rewrite._inspection.probe import Probed, Rounding
from jmp_rewrite._inspection.program import Program

_LOCK = threading.Lock()  # Devices report at once.
_SHORTEST_ROW = 256  # The device sums up each row, and the host the rows.
_TINY = np.finfo(np.float32).tiny


class _Statistics(NamedTuple):
    """Squares are relative to the peak, to stay finite."""

    peak: jax.Array
    nonzero: jax.Array
    flushed: jax.Array
    squares: jax.Array
    error_squares: jax.Array


@dataclasses.dataclass
class Range:
    rounding: Rounding
    peaks: dict[Iteration, float] = dataclasses.field(default_factory=dict)
    nonzero: float = 0.0
    flushed: float = 0.0
    squares: float = 0.0
    error_squares: float = 0.0

    def add(self, indices: Sequence[jax.Array], rows: _Statistics) -> None:
        iteration, rows = tuple(map(int, indices)), jax.tree.map(np.float64, jax.device_get(rows))
        with _LOCK:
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
        if self.headroom < 1:
            beyond = (at for at, peak in self.peaks.items() if peak > self.rounding.limit)
            return min(beyond, key=lambda iteration: moment(self.rounding.scans, iteration))
        return max(self.peaks, key=self.peaks.__getitem__, default=())

    @property
    def headroom(self) -> float:
        """The factor by which the values could grow. Below one, they overflow."""
        if self.rounding.saturates or not self.max_abs:
            return math.inf
        return self.rounding.limit / self.max_abs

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


def measure(
    program: Program, batches: Iterable[Sequence[jax.Array]]
) -> tuple[list[Range], float | None]:
    """The ranges over all the batches, and the scale of the program's own `scaled`, if any."""

    def probe(x: jax.Array, rounding: Rounding, iteration: Sequence[jax.Array]) -> jax.Array:
        jax.debug.callback(ranges[rounding].add, iteration, _statistics(x, rounding))
        return x

    probed = Probed(program, probe)
    ranges = {rounding: Range(rounding) for rounding in probed.roundings}
    for arguments in batches:
        probed(arguments)
    return list(ranges.values()), probed.loss_scale


def _statistics(x: jax.Array, rounding: Rounding) -> _Statistics:
    """One reduction for them all: each one more is kernels to compile for every value."""
    magnitude = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)  # A mask's -inf is the same in half.
    stored = rounding.apply(jnp.minimum(magnitude, rounding.limit))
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
    zeros = jax.tree.map(lambda term: np.zeros((), term.dtype), elements)
    return lax.reduce(elements, zeros, _merged, tuple(axes))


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
