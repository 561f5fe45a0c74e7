"""The range of each half value, measured on float32 data. Only statistics leave the device."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmp_rewrite._inspection.probe import Probed, Rounding, rounded
from jmp_rewrite._ir.graph import Graph


@dataclasses.dataclass
class Range:
    rounding: Rounding
    max_abs: float = 0.0
    nonzero: float = 0.0
    flushed: float = 0.0
    squares: float = 0.0
    error_squares: float = 0.0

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
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.nonzero, 1))


class RangeMeter:
    def __init__(self, program: Graph) -> None:
        self._probed = Probed(program, _measure)

    def __call__(self, inputs: Sequence[Any], loss_scale: float = 1) -> list[Range]:
        """The ranges with every cotangent multiplied by `loss_scale`."""
        ranges = list(map(Range, self._probed.roundings))
        lock = threading.Lock()  # Devices report at once.

        def record(index: int, row: Any) -> None:
            peak, nonzero, flushed, squares, error_squares = map(float, row)
            with lock:
                total = ranges[index]
                total.max_abs = max(total.max_abs, peak)
                total.nonzero += nonzero
                total.flushed += flushed
                total.squares += squares * peak**2
                total.error_squares += error_squares * peak**2

        scales = [loss_scale if rounding.cotangent else 1 for rounding in self._probed.roundings]
        self._probed(inputs, scales, record)
        return ranges


def _measure(x: Any, scale: Any, half: np.dtype) -> tuple[Any, Any]:
    # A mask's -inf is the same in half. Squares are taken relative to the peak, to stay finite.
    magnitude = jnp.where(jnp.isfinite(x), jnp.abs(x), 0) * scale
    limit = jnp.inf if half.itemsize == 1 else float(jnp.finfo(half).max)  # float8 is scaled.
    stored = rounded(jnp.minimum(magnitude, limit), half)
    peak = jnp.max(magnitude)
    unit = jnp.where(peak > 0, peak, 1)
    terms = [
        magnitude > 0,
        (magnitude > 0) & (stored == 0),
        jnp.square(magnitude / unit),
        jnp.square((stored - magnitude) / unit),
    ]
    return x, jnp.stack([peak, *(jnp.sum(term, dtype=jnp.float32) for term in terms)])
