"""The settings of the loss scale, and how it moves from one step to the next."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jmp_rewrite._loss_scaling.state import LossScaleState

# For each setting, a test and what it asks for.
_Rule = tuple[Callable[[float], bool], str]
_COUNT: _Rule = (
    lambda x: x.is_integer() and 1 <= x < 2**31,
    "a whole number of steps from 1 to 2**31 - 1",
)
# Beyond these a scale or its reciprocal is subnormal in float32, and XLA flushes it to zero.
_SCALE: _Rule = (
    lambda x: 2.0**-126 <= x <= 2.0**126,
    "positive and finite, from 2**-126 to 2**126, and is best a power of two such as 2**15",
)
_RULES: dict[str, _Rule] = {
    "growth_factor": (lambda x: 1 < x < math.inf, "finite and above 1, such as 2"),
    "backoff_factor": (lambda x: 0 < x < 1, "between 0 and 1, such as 0.5"),
    **dict.fromkeys(["growth_interval", "hysteresis"], _COUNT),
    **dict.fromkeys(["initial", "min_scale", "max_scale"], _SCALE),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicLossScale:
    """Settings for a loss scale that stays just below overflow. It holds no state.

    Attributes:
      initial: The scale of the first step.
      growth_interval: How many finite steps in a row raise the scale.
      growth_factor: What the scale is then multiplied by. Above 1.
      backoff_factor: What an overflow multiplies the scale by. Between 0 and 1.
      min_scale: The floor of the scale.
      max_scale: The ceiling of the scale.
      hysteresis: How many overflows in a row lower the scale. Each further one in that row lowers
        it again. Every overflow is skipped, whether or not it lowers the scale.
    """

    initial: float = 2.0**15
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    min_scale: float = 1.0
    max_scale: float = 2.0**32
    hysteresis: int = 1

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), rule))
        if not self.min_scale <= self.initial <= self.max_scale:
            raise ValueError(
                f"The bounds are inconsistent: got min_scale={self.min_scale}, "
                f"initial={self.initial} and max_scale={self.max_scale}. Choose them so that "
                "min_scale <= initial <= max_scale."
            )


def as_settings(loss_scale: str | float | DynamicLossScale) -> DynamicLossScale:
    """Parses a `loss_scale` argument. A fixed scale is one whose floor is its ceiling."""
    if isinstance(loss_scale, DynamicLossScale):
        return loss_scale
    if isinstance(loss_scale, str) and loss_scale == "dynamic":
        return DynamicLossScale()
    if not _is_number(loss_scale):
        raise (ValueError if isinstance(loss_scale, str) else TypeError)(
            f'loss_scale must be "dynamic", a DynamicLossScale(...) or a number; got '
            f"{loss_scale!r}."
        )
    scale = _checked("loss_scale", loss_scale, _SCALE)
    return DynamicLossScale(initial=scale, min_scale=scale, max_scale=scale)


def initial_state(settings: DynamicLossScale, inner_state: optax.OptState) -> LossScaleState:
    # One buffer for each field, so that the state can be donated.
    return LossScaleState(
        loss_scale=jnp.array(settings.initial, jnp.float32),
        good_steps=jnp.array(0, jnp.int32),
        finite=jnp.array(True),
        skipped=jnp.array(0, jnp.int32),
        consecutive_skips=jnp.array(0, jnp.int32),
        stalled=jnp.array(False),
        inner_state=inner_state,
    )


def advance(settings: DynamicLossScale, state: LossScaleState, finite: jax.Array) -> LossScaleState:
    """The scale and the counters after a step whose gradients were `finite`, or not."""
    good_steps = jnp.where(finite, optax.safe_increment(state.good_steps), 0)
    consecutive_skips = jnp.where(finite, 0, optax.safe_increment(state.consecutive_skips))
    grow = good_steps >= settings.growth_interval
    back_off = consecutive_skips >= settings.hysteresis

    old_scale = jnp.asarray(state.loss_scale)
    scale = jnp.where(grow, old_scale * settings.growth_factor, old_scale)
    scale = jnp.where(back_off, old_scale * settings.backoff_factor, scale)
    return state._replace(
        loss_scale=jnp.clip(scale, settings.min_scale, settings.max_scale),
        good_steps=jnp.where(grow, 0, good_steps),
        finite=finite,
        skipped=jnp.where(finite, state.skipped, optax.safe_increment(state.skipped)),
        consecutive_skips=consecutive_skips,
        stalled=~finite & (old_scale <= settings.min_scale),
    )


def _is_number(value: object) -> bool:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.shape == () and jnp.isdtype(value.dtype, ("integral", "real floating"))
    return isinstance(value, int | float) and not isinstance(value, bool)


def _checked(name: str, value: Any, rule: _Rule) -> float:
    """The value as a Python number, which can be hashed."""
    is_valid, wanted = rule
    if not _is_number(value):
        raise TypeError(f"{name} must be a real number; got {value!r}.")
    if not is_valid(float(value)):
        raise ValueError(f"{name} must be {wanted}; got {value!r}.")
    return int(value) if rule is _COUNT else float(value)
