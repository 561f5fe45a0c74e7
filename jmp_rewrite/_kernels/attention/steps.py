"""What code does to attention's scores, step by step, and the one formula that kernels take.

To add a step, write a `ScoreStep` and give it a case in `of_op`.

Steps take their arrays in turn. Each array broadcasts to `[*batch, heads, groups, rows, keys]`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_rewrite._devices import Device

# BERT's -1e4, as bfloat16 holds it. Rounding the operands has ruined a softmax of such scores.
HIGHEST_FILL = -9984.0
LARGEST_SCORE = 1e8  # Beyond it, float32 has no bits left for a softmax.
_LARGEST_SHIFT = 1e3  # Added to a score, it leaves more bits than half has.


class Refused(Exception):
    """This attention cannot take a route. The message says why, and what to change."""


class Bound(NamedTuple):
    """Keeps the scores for which `row * row_number + key * key_number + offset >= 0`."""

    row: int
    key: int  # Never zero.
    offset: int

    def keeps(self, rows: Array, keys: int) -> Array:
        """`[rows, keys]`, or `[1, keys]` if all rows are alike."""
        by_row = self.row * rows[:, None] if self.row else 0
        return by_row + self.key * positions(keys)[None] + self.offset >= 0


CAUSAL = Bound(1, -1, 0)


class ScoreStep:
    """By default a step reads no array, and may be any function that hides no key."""

    array_count = 0
    is_affine = False  # A hidden score stays far below the others.
    saturates = False  # No earlier step can hide a key through it.
    may_hide = False  # It could lower a score as far as a mask does.

    def apply(self, scores: Array, arrays: Sequence[Array], rows: Array) -> Array:
        """Its meaning. `rows` holds the numbers of the scores' rows."""
        raise NotImplementedError

    def fold(self, formula: "Formula") -> "Formula":
        """The formula with this step after it. Raises `Refused` if there is none."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Scale(ScoreStep):
    factor: float
    is_affine = True

    def apply(self, scores: Array, arrays: Sequence[Array], rows: Array) -> Array:
        return scores * self.factor

    def fold(self, formula: "Formula") -> "Formula":
        by = self.factor
        return formula._replace(
            scale=formula.scale * by,
            cap=formula.cap and formula.cap * by,
            shift=formula.shift * by,
            biases=tuple((array, factor * by) for array, factor in formula.biases),
            masks=tuple(
                mask._replace(fill=_float32(mask.fill * by), swallows=mask.swallows * by)
                for mask in formula.masks
            ),
        )


@dataclasses.dataclass(frozen=True)
class Shift(ScoreStep):
    amount: float
    is_affine = True

    def apply(self, scores: Array, arrays: Sequence[Array], rows: Array) -> Array:
        return scores + self.amount

    def fold(self, formula: "Formula") -> "Formula":
        masks = (mask._replace(fill=_float32(mask.fill + self.amount)) for mask in formula.masks)
        return formula._replace(shift=formula.shift + self.amount, masks=tuple(masks))


@dataclasses.dataclass(frozen=True)
class Tanh(ScoreStep):
    saturates = True

    def apply(self, scores: Array, arrays: Sequence[Array], rows: Array) -> Array:
        return jnp.tanh(scores)

    def fold(self, formula: "Formula") -> "Formula":
        if formula != Formula(formula.steps, formula.scale):
            raise Refused("its soft cap follows another edit of the scores")
        return formula._replace(cap=1.0)


@dataclasses.dataclass(frozen=True)
class Bias(ScoreStep):
    """Adds an array. One that looks like `(1 - mask) * fill` is taken for that, and checked."""

    presumed_fill: float | None = None
    array_count, is_affine, may_hide = 1, True, True

    def apply(self, scores: Array, arrays: Sequence[Array], rows: Array) -> Array:
        return scores + arrays[0]

    def fold(self, formula: "Formula") -> "Formula":
        if self.presumed_fill is not None:
            return Hide(self.presumed_fill, additive=True, array_count=1).fold(formula)
        return formula._replace(biases=(*formula.biases, (formula.array_count, 1.0)))


@dataclasses.dataclass(frozen=True)
class Hide(ScoreStep):
    """Replaces a score by `fill`, or adds that to it, unless all the bounds and arrays keep it."""

    fill: float
    additive: bool = False
    bounds: tuple[Bound, ...] = ()
    array_count: int = 0
    is_affine, may_hide = True, True

    def apply(self, scores: Array, arrays: Sequence[Array], rows: Array) -> Array:
        kept = kept_by(arrays, self.bounds, rows, scores.shape[-1])
        return jnp.where(all_of(kept), scores, scores + self.fill if self.additive else self.fill)

    def fold(self, formula: "Formula") -> "Formula":
        swallows = math.inf
        if self.additive and math.isfinite(self.fill):  # Half of the gap to the next float32.
            swallows = (float(np.nextafter(np.float32(self.fill), np.float32(0))) - self.fill) / 2
        mask = Mask(self, formula.array_count, self.fill, swallows)
        return formula._replace(masks=(*formula.masks, mask))


@dataclasses.dataclass(frozen=True)
class Opaque(ScoreStep):
    """Any other op. Blocks run it as it is written."""

    op: str
    may_hide: bool = False

    def fold(self, formula: "Formula") -> "Formula":
        raise Refused(f"its scores pass through {self.op}, which no kernel takes")


def of_op(op: str, position: int, number: float | None) -> ScoreStep | None:
    """For an op with the scores at this position, and at most a constant `number` beside them."""
    match op, position:
        case ("mul", _) | ("div", 0) if number and 0 < number < math.inf:
            return Scale(number if op == "mul" else 1 / number)
        case ("add" | "add_any", _) | ("sub", 0) if number is not None:
            return Shift(-number if op == "sub" else number)
        case "tanh", _:
            return Tanh()
    return None


class Mask(NamedTuple):
    """A `Hide`, after the steps that follow it."""

    step: Hide
    first_array: int
    fill: float  # As the softmax sees it.
    swallows: float  # It leaves no bit of a hidden score that is smaller than this.

    @property
    def arrays(self) -> range:
        return range(self.first_array, self.first_array + self.step.array_count)

    @property
    def holds_up_to(self) -> float:
        """How large scores may be, for the hidden ones to have no weight."""
        is_sure = self.fill <= (-LARGEST_SCORE if self.step.additive else HIGHEST_FILL)
        return math.inf if is_sure else -self.fill / 4


class Band(NamedTuple):
    """Bounds, in the terms of kernels."""

    causal: bool
    window: int | None  # How many earlier keys a causal row sees.
    others: tuple[Bound, ...] = ()  # A kernel needs a mask for these.

    @property
    def bounds(self) -> list[Bound]:
        """Those of the causal mask and the window."""
        window = [] if self.window is None else [Bound(-1, 1, self.window)]
        return [CAUSAL, *window] if self.causal else []


class Formula(NamedTuple):
    """Steps as `cap * tanh(scale * s / cap) + shift + biases`, over the keys that all masks keep.

    A row that keeps some key gets from it the weights that the steps give.
    """

    steps: tuple[ScoreStep, ...] = ()
    scale: float = 1
    cap: float | None = None
    shift: float = 0
    biases: tuple[tuple[int, float], ...] = ()  # Each array's position, and its factor.
    masks: tuple[Mask, ...] = ()

    @classmethod
    def of(cls, steps: Iterable[ScoreStep]) -> "Formula":
        formula = cls()
        for step in steps:
            formula = step.fold(formula)._replace(steps=(*formula.steps, step))
        if abs(formula.shift) > _LARGEST_SHIFT:
            raise Refused(f"{formula.shift:g} is added to all its scores, which rounds them")
        if any(mask.fill > HIGHEST_FILL / 32 for mask in formula.masks):
            raise Refused("its mask's constant is scaled down until it no longer hides")
        return formula

    @property
    def array_count(self) -> int:
        return sum(step.array_count for step in self.steps)

    @property
    def mask_arrays(self) -> list[int]:
        return [array for mask in self.masks for array in mask.arrays]

    @property
    def bounds(self) -> list[Bound]:
        return [bound for mask in self.masks for bound in mask.step.bounds]

    def band(self, rows: int, keys: int) -> Band:
        bounds = self.bounds
        if rows != keys or CAUSAL not in bounds:
            return Band(False, None, tuple(bounds))
        windows = [b for b in bounds if (b.row, b.key) == (-1, 1) and b.offset >= 0]
        implied = [b for b in bounds if (b.row, b.key) == (1, -1) and b.offset >= 0]
        others = tuple(b for b in bounds if b not in windows + implied)
        return Band(True, min((b.offset for b in windows), default=None), others)

    def summed_bias(self, arrays: Sequence[Array]) -> Array | None:
        terms = [arrays[i] if factor == 1 else factor * arrays[i] for i, factor in self.biases]
        return functools.reduce(operator.add, terms) if terms else None


class Spec(NamedTuple):
    """The parameter of attention's primitives, whose operands are q, k, v and the arrays."""

    formula: Formula
    kernel: str
    device: Device  # That the kernel was chosen for.

    @property
    def moving(self) -> tuple[int, ...]:
        """The operands that a kernel has gradients for: the queries, keys, values and biases."""
        return (0, 1, 2, *(3 + i for i, _ in self.formula.biases))


def kept_by(
    arrays: Iterable[Array], bounds: Iterable[Bound], rows: Array, keys: int
) -> list[Array]:
    """The booleans of a mask's arrays and bounds.

    Integers count the leading keys that they keep. Floats are a presumed mask, and keep where zero.
    """

    def as_booleans(x: Array) -> Array:
        if x.dtype == jnp.int32:
            return positions(keys) < x
        return x if x.dtype == bool else x == 0

    return [*map(as_booleans, arrays), *(bound.keeps(rows, keys) for bound in bounds)]


def key_limits(bounds: Iterable[Bound], rows: range, keys: int) -> tuple[np.ndarray, np.ndarray]:
    """The first key that the bounds keep for each row, and the one after the last."""
    numbers = np.arange(rows.start, rows.stop)
    start, stop = np.zeros_like(numbers), np.full_like(numbers, keys)
    for row, key, offset in bounds:
        if key > 0:
            start = np.maximum(start, -((row * numbers + offset) // key))
        else:
            stop = np.minimum(stop, (row * numbers + offset) // -key + 1)
    return start, stop


def positions(count: int) -> Array:
    return lax.iota(jnp.int32, count)


def all_of(conditions: Iterable[Array]) -> Array:
    return functools.reduce(operator.and_, conditions)


def _float32(x: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(x))
