"""The range of each half value, measured on float32 data. Only statistics leave the device."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite._inspection.iterations import Iteration, moment
from jmp_rewrite._inspection.probe import Probed, Rounding
from jmp_rewrite._inspection.program import Program

_SHORTEST_ROW = 256  # The device sums up each row, and the host the rows.
_TINY = np.finfo(np.float32).tiny


@dataclasses.dataclass(frozen=True)
class ValueRow:
    primitive: str
    dtype: np.dtype
    reason: str
    path: str
    source: str
    role: str  # "operand 0", "operand 1" or "result".
    backward: bool  # It is a cotangent.
    max_abs: float
    rms: float  # Of the nonzero elements.
    headroom: float  # The factor by which it could grow. Below one, it overflows.
    underflow: float  # The share of nonzero elements that round to zero.
    rounding_error: float  # Of storing it, relative to its norm.
    # Its index in each scan around it, where it first overflows, or else where it is largest.
    iteration: tuple[int, ...] = ()

    @property
    def is_lossy(self) -> bool:
        """Whether it loses more than rounding does in range."""
        return self.rounding_error > float(jnp.finfo(self.dtype).eps)


class Range(NamedTuple):
    rounding: Rounding
    row: ValueRow


class _Statistics(NamedTuple):
    """Of each row. Squares are relative to its peak, to stay finite."""

    peak: jax.Array
    nonzero: jax.Array
    flushed: jax.Array
    squares: jax.Array
    error_squares: jax.Array


class _Seen(NamedTuple):
    """One run of an op, on one device."""

    iteration: Iteration
    peak: float
    sums: list[float]  # Of the other statistics, with squares that are no longer relative.

    @classmethod
    def of(cls, indices: Sequence[jax.Array], rows: _Statistics) -> "_Seen":
        peak, nonzero, flushed, squares, error_squares = (np.asarray(x, float) for x in rows)
        terms = nonzero, flushed, squares * peak**2, error_squares * peak**2
        return cls(tuple(map(int, indices)), float(peak.max()), [float(x.sum()) for x in terms])


def measure(
    program: Program, batches: Iterable[Sequence[jax.Array]]
) -> tuple[list[Range], float | None]:
    """The ranges over all the batches, and the scale of the program's own `scaled`, if any."""
    seen: dict[Rounding, list[_Seen]] = defaultdict(list)

    def probe(x: jax.Array, rounding: Rounding, iteration: Sequence[jax.Array]) -> jax.Array:
        runs = seen[rounding]
        record = lambda indices, rows: runs.append(_Seen.of(indices, rows))
        jax.debug.callback(record, iteration, _statistics(x, rounding))
        return x

    probed = Probed(program, probe)
    for arguments in batches:
        probed(arguments)
    return [Range(r, _row(r, seen[r])) for r in probed.roundings], probed.loss_scale


def _row(rounding: Rounding, runs: Sequence[_Seen]) -> ValueRow:
    visit, runs = rounding.visit, runs or [_Seen((), 0.0, [0.0] * 4)]  # A branch may never run.
    nonzero, flushed, squares, error_squares = np.sum([run.sums for run in runs], 0).tolist()
    largest = max(runs, key=lambda run: run.peak)
    limit = math.inf if rounding.saturates else rounding.limit
    beyond = [run.iteration for run in runs if run.peak > limit]
    return ValueRow(
        primitive=visit.site.op,
        dtype=rounding.dtype,
        reason=visit.reason,
        path=visit.path,
        source=visit.source,
        role="result" if rounding.operand is None else f"operand {rounding.operand}",
        backward=rounding.cotangent,
        max_abs=largest.peak,
        rms=math.sqrt(squares / max(nonzero, 1)),
        headroom=limit / largest.peak if largest.peak else math.inf,
        underflow=flushed / max(nonzero, 1),
        rounding_error=math.inf if beyond else math.sqrt(error_squares / (squares or 1)),
        iteration=min(beyond, key=lambda at: moment(rounding.scans, at), default=largest.iteration),
    )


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
