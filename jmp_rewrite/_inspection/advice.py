"""What mends a function. Each remedy is tried before it is given, the cheapest first.

A forward overflow can only be kept in float32. After that a loss scale costs nothing, and only what
it leaves is blamed on roundings, which cost FLOPs to keep.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from jmp_rewrite._inspection import iterations
from jmp_rewrite._inspection.errors import all_finite
from jmp_rewrite._inspection.probe import Pass
from jmp_rewrite._inspection.ranges import Range
from jmp_rewrite._inspection.search import Blame, keep_out_of_range, paths_of
from jmp_rewrite._inspection.trial import Trial
from jmp_rewrite._loss_scaling import DynamicLossScale

_DEFAULTS = DynamicLossScale()
_SCALE_HEADROOM = 4
_LARGE_ERROR = 4  # In units of the half dtype's epsilon. Ordinary layers stay below it.
# The most of the error that a remedy may leave, if it is free and if it is not.
_LEFT_BY_A_SCALE, _LEFT_BY_FLOAT32 = 0.75, 0.5
_CLEAR_GAIN = 0.25
_OVER_ITS_SHARE = 1.1  # Of the error. Only a group of ops that causes more can hold a culprit.
_MAX_LISTED = 6


class Repair:
    """The remedies so far. Each is tried on top of the earlier ones."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.error = trial, trial.error
        self._given = len(trial.policy.keep_float32)
        self.factor = 1.0  # On the function's own loss scale.
        self.loss_scale: float | None = None
        self.sentences: list[str] = []
        epsilons = (float(jnp.finfo(r.rounding.dtype).eps) for r in trial.ranges)
        self.large_error = _LARGE_ERROR * max(epsilons, default=math.inf)

    def advise(self) -> str:
        if not all_finite(self.trial.batches[0].expected):
            return "The outputs are not finite in float32 either: mend that first."
        self._keep_overflows()
        if not self.entries or self.error > self.large_error:
            self._scale_the_loss()
        if self.error > self.large_error and self.trial.ranges:
            self._keep_the_harm()
        return "\n".join(self.sentences)

    @property
    def entries(self) -> tuple[str, ...]:
        return self.trial.policy.keep_float32[self._given :]

    def _keep_overflows(self) -> None:
        ranges = self.trial.ranges
        overflows = lambda r: r.row.headroom < 1 and not r.rounding.scaled
        self.trial = keep_out_of_range(self.trial, overflows, self.large_error)
        self.error = self.trial.error
        if not self.entries:
            if all(r.row.headroom >= 1 for r in ranges):
                self.sentences.append("Nothing overflows.")
            return
        is_inner = any(r.row.headroom < 1 and _is_in_inner_gradient(r) for r in ranges)
        place = "a gradient inside a gradient" if is_inner else "the forward pass"
        has_gradient = any(r.rounding.scaled for r in ranges)
        no_scale = f"No loss scale can help {place}. " if has_gradient else ""
        verb = "Mend it with" if self.error <= self.large_error else "Start with"
        self.sentences.append(f"{no_scale}{verb} {self._policy_and_result()}")

    def _scale_the_loss(self) -> None:
        ranges, own = self.trial.ranges, self.trial.loss_scale
        cotangents = [r for r in ranges if r.rounding.scaled and not r.rounding.is_float8]
        if not any(r.row.max_abs for r in cotangents):
            return
        room = min(r.row.headroom for r in cotangents) / _SCALE_HEADROOM
        largest = 2.0 ** math.floor(math.log2(min(room * (own or 1), _DEFAULTS.max_scale)))
        # Elements that are nothing beside their tensor's norm can still add up, as a softmax's do.
        may_add_up = self.error > self.large_error and self.trial.policy.dtype == "float16"
        if not may_add_up and not any(r.row.is_lossy for r in cotangents):
            in_range = "Gradients are in range: no loss scale is needed"
            verdict = "The loss scale suffices" if own else in_range
            self.sentences.append(f"{verdict}. Up to {_power(largest)} is safe.")
            return

        before, default_fits = self.error, own is None and largest > _DEFAULTS.initial
        for scale in [_DEFAULTS.initial, largest] if default_fits else [largest]:
            self.trial.progress(f"trying a loss scale of {_power(scale)}")
            if scale != own and self._is_a_gain(error := self.trial.error_at(scale / (own or 1))):
                self.error, self.loss_scale, self.factor = error, scale, scale / (own or 1)
                if error <= self.large_error:
                    break

        fault = "overflow" if any(r.row.headroom < 1 for r in cotangents) else "underflow"
        if self.loss_scale is None:
            self.sentences.append(
                f"Some gradients {fault}, but a loss scale of {_power(largest)} does not lower "
                "the error."
            )
        else:
            self.sentences.append(
                f"Gradients {fault}. A loss scale of {_power(self.loss_scale)} takes the error "
                f"from {_number(before)} to {_number(self.error)}: "
                f"{_how_to_scale(self.loss_scale, own)}."
            )

    def _keep_the_harm(self) -> None:
        trial = self.trial
        lossy = [r for r in trial.ranges if r.row.is_lossy and not r.rounding.scaled]
        if any(map(_is_in_inner_gradient, lossy)):
            self.sentences.append(
                "A gradient inside the loss underflows, and no loss scale reaches that one."
            )
        out_of_range = lossy or (not self.loss_scale and any(r.row.is_lossy for r in trial.ranges))
        if trial.policy.dtype == "float16" and out_of_range:
            error = trial.under(dtype="bfloat16").error
            if error < _LEFT_BY_FLOAT32 * self.error:
                self.sentences.append(
                    f"If the device has bfloat16, use that: its error is {_number(error)}."
                )

        blame = Blame(trial, trial.simulation, _OVER_ITS_SHARE * self.error, self.factor)
        enough = _LEFT_BY_FLOAT32 * self.error
        for target in min(self.large_error, enough), enough:
            paths = blame.cheapest_to_keep(target)
            if cause := self._common_cause(paths, lossy):
                mended = trial.keeping(paths)
                if (error := mended.error_at(self.factor)) < enough:
                    self.trial, self.error = mended, error
                    self.sentences.append(f"{cause} {self._policy_and_result()}")
                    return
        self.sentences.append(
            f"Several roundings share the error of {_number(self.error)}. If that is too much, "
            "calibrate finds the fewest ops to keep in float32."
        )

    def _common_cause(self, paths: Sequence[str], lossy: Sequence[Range]) -> str | None:
        """What to tell the user, if it is one rounding or if they all underflow."""
        if paths and set(paths) <= set(paths_of(lossy)):
            kept = (r for r in lossy if r.rounding.visit.path in paths)
            worst = max(kept, key=lambda r: r.row.rounding_error).rounding.visit
            return (
                f"Values underflow, and worst at {worst.path}.\n  at {worst.source}\nMend it with"
            )
        if len(paths) != 1:
            return None
        (path,), simulation = paths, self.trial.simulation
        where = path + iterations.phrase(simulation.worst_iteration(path, self.factor))
        source = simulation.first_at[path].visit.source
        return (
            f"The harm is done by rounding at {where}.\n  at {source}\n"
            "Put that line inside full_precision(), or mend it with"
        )

    def _is_a_gain(self, error: float) -> bool:
        """The simulation differs a little from the real run, which must not count as one."""
        if not error < _LEFT_BY_A_SCALE * self.error:
            return False
        if self.loss_scale or error < _CLEAR_GAIN * self.error < math.inf:
            return True
        simulation = self.trial.simulation
        return error < _LEFT_BY_A_SCALE * simulation.error(simulation.flops)

    def _policy_and_result(self) -> str:
        listed = list(self.entries) if len(self.entries) <= _MAX_LISTED else None
        return (
            f"Policy(keep_float32={listed or 'diagnosis.keep_float32'}): the error is then "
            f"{_number(self.error)}, with {self.trial.half_flop_fraction:.1%} of product FLOPs "
            "in half."
        )


def _is_in_inner_gradient(measured: Range) -> bool:
    return measured.rounding.belongs_to is Pass.INNER_BACKWARD


def _how_to_scale(scale: float, own: float | None) -> str:
    floor = f", min_scale={_power(scale)}" if scale < _DEFAULTS.min_scale else ""
    settings = f"DynamicLossScale(initial={_power(scale)}{floor})"
    if own is not None:
        return f"it is {own:g} now, and {settings} starts there"
    if scale == _DEFAULTS.initial:
        return "use with_loss_scaling(optimizer), whose default that is, and scaled"
    return f"use with_loss_scaling(optimizer, {settings}) and scaled"


def _power(scale: float) -> str:
    return f"2**{round(math.log2(scale))}"


def _number(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "not finite"
