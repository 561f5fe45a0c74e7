"""What code does to attention's scores, step by step, and the normal form that kernels take.

Steps name their arrays by position. Each array broadcasts to `[*batch, heads, groups, rows, keys]`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

HIGHEST_FILL = -1e4  # BERT's. Rounding the operands has ruined a softmax of scores this large.
LARGEST_SCORE = 1e8  # Beyond it, float32 has no bits left for a softmax.
_LARGEST_SHIFT = 1e3  # Added to a score, it leaves more bits than half has.


class Refused(Exception):
    """This attention cannot take a route. The message says why, and what to change."""


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float


@dataclasses.dataclass(frozen=True)
class Shift:
    amount: float


@dataclasses.dataclass(frozen=True)
class Tanh:
    pass


@dataclasses.dataclass(frozen=True)
class Bias:
    array: int


@dataclasses.dataclass(frozen=True)
class Hide:
    """Replaces some scores by `fill`, or adds it to them.

    A score is kept where the band and all the arrays keep it. Booleans keep where they are true,
    and integers count the leading keys that they keep. Floats are what the code adds: they are
    presumed to be zero or `fill`, which is checked when they are known.
    """

    fill: float
    additive: bool = False
    causal: bool = False
    window: int | None = None  # How many earlier keys a causal row sees.
    arrays: tuple[int, ...] = ()


Step = Scale | Shift | Tanh | Bias | Hide


class Spec(NamedTuple):
    """The parameter of attention's primitives."""

    steps: tuple[Step, ...]
    kernel: str = ""
    device: Any = None  # That the kernel was chosen for.

    @property
    def moving(self) -> tuple[int, ...]:
        """The operands that a kernel has gradients for: the queries, keys, values and biases."""
        return (0, 1, 2, *(3 + step.array for step in self.steps if isinstance(step, Bias)))

    @property
    def masks(self) -> set[int]:
        """The operands that say what is hidden."""
        return {3 + i for step in self.steps if isinstance(step, Hide) for i in step.arrays}


class Mask(NamedTuple):
    step: Hide
    fill: float  # As the softmax sees it.
    swallows: float = 0  # An addition leaves no bit of a score that is smaller than this.

    @property
    def holds_up_to(self) -> float:
        """How large scores may be, for the hidden ones to have no weight."""
        is_sure = self.fill <= (-LARGEST_SCORE if self.step.additive else HIGHEST_FILL)
        return math.inf if is_sure else -self.fill / 4


class NormalForm(NamedTuple):
    """`cap * tanh(scale * s / cap) + shift + biases`, over the keys that every mask keeps.

    A row that keeps some key gets the weights that the steps give it.
    """

    scale: float = 1
    cap: float | None = None
    shift: float = 0
    biases: tuple[tuple[int, float], ...] = ()  # Each array, and its factor.
    masks: tuple[Mask, ...] = ()

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "NormalForm":
        form = cls()
        for step in steps:
            form = form.then(step)
        if abs(form.shift) > _LARGEST_SHIFT:
            raise Refused(f"{form.shift:g} is added to all its scores, which rounds them")
        if any(mask.fill > HIGHEST_FILL / 32 for mask in form.masks):
            raise Refused("its mask's constant is scaled down until it no longer hides")
        return form

    def then(self, step: Step) -> "NormalForm":
        match step:
            case Scale(factor):
                masks = (
                    Mask(m.step, _float32(m.fill * factor), m.swallows * factor) for m in self.masks
                )
                return NormalForm(
                    self.scale * factor,
                    self.cap and self.cap * factor,
                    self.shift * factor,
                    tuple((array, old * factor) for array, old in self.biases),
                    tuple(masks),
                )
            case Shift(amount):
                masks = (m._replace(fill=_float32(m.fill + amount)) for m in self.masks)
                return self._replace(shift=self.shift + amount, masks=tuple(masks))
            case Bias(array):
                return self._replace(biases=(*self.biases, (array, 1.0)))
            case Hide():
                return self._replace(masks=(*self.masks, Mask(step, step.fill, _swallowed(step))))
        if self != NormalForm(self.scale):
            raise Refused("its soft cap follows another edit of the scores")
        return self._replace(cap=1.0)

    @property
    def causal(self) -> bool:
        return any(mask.step.causal for mask in self.masks)

    @property
    def window(self) -> int | None:
        windows = (mask.step.window for mask in self.masks)
        return min((window for window in windows if window is not None), default=None)

    @property
    def mask_arrays(self) -> list[int]:
        return [array for mask in self.masks for array in mask.step.arrays]

    @property
    def hides_with_infinity(self) -> bool:
        """Whether a row that keeps no key is NaN."""
        return all(mask.fill == -math.inf for mask in self.masks)

    @property
    def selects_one_constant(self) -> bool:
        """Whether a row that keeps no key weighs all keys alike, whatever its scores."""
        kinds = {(mask.fill, mask.step.additive) for mask in self.masks}
        return not self.biases and len(kinds) == 1 and not self.masks[0].step.additive


def _swallowed(step: Hide) -> float:
    if not step.additive or math.isinf(step.fill):
        return math.inf
    return (float(np.nextafter(np.float32(step.fill), np.float32(0))) - step.fill) / 2


def _float32(x: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(x))
