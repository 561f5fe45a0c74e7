"""Checks that `diagnose` finds a float16 overflow in real weights, and that `calibrate` mends it.

Run it as `python -m benchmarks.accuracy --repair`. It needs the `accuracy` extra.
"""

import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jmp_rewrite as amp
from benchmarks import pretrained

DEFAULT_MODELS = ("distilgpt2", "flan-t5-base")
DTYPE = "float16"
MAX_ERROR = 1e-2
MIN_HALF_FLOP_FRACTION = 0.9
BLOCK = "3"
FACTOR = 2.0**18  # A power of two, so the float32 function does not change.
OTHER_SENTENCES = (
    "The train to the coast leaves at seven, so we should pack tonight.",
    "He has played the violin since he was a small boy.",
    "Scientists have found a new species of frog in the mountains of Peru.",
    "Please turn off the lights when you leave the office.",
)

Metric = Callable[[Any, Any], float]


def inflate_values(params: pretrained.Params) -> None:
    """Scales one GPT-2 block's attention values up, and the projection after them down."""
    attention = params["transformer"]["h"][BLOCK]["attn"]
    fused = attention["c_attn"]
    # Its rows are the queries, the keys and the values.
    factors = np.repeat(np.float32([1, 1, FACTOR]), len(fused["bias"]) // 3)
    fused["kernel"] = fused["kernel"] * factors[:, None]
    fused["bias"] = fused["bias"] * factors
    attention["c_proj"]["kernel"] = attention["c_proj"]["kernel"] / FACTOR


class Case(NamedTuple):
    model: str
    edit: Callable[[pretrained.Params], None] | None = None
    culprit: str | None = None  # The scope that must hold the first overflow.


# Other models run as published.
EDITED = {"distilgpt2": Case("distilgpt2", inflate_values, f"/h/{BLOCK}/attn/c_attn/")}


@dataclasses.dataclass(frozen=True)
class Row:
    """One case's figures. Errors are on inputs that `calibrate` did not see."""

    model: str
    first_overflow: str | None
    first_overflow_max_abs: float | None
    least_headroom: float
    error_before: float | None  # `None` if the outputs are not finite.
    error_after: float | None
    half_flop_fraction: float
    keep_float32: tuple[str, ...]
    diagnose_seconds: float
    calibrate_seconds: float

    def misses(self, culprit: str | None) -> list[str]:
        checks = {
            f"the first overflow is not in {culprit}": (
                culprit is None or culprit in (self.first_overflow or "")
            ),
            f"outputs are not finite, or not within {MAX_ERROR} of float32": (
                self.error_after is not None and self.error_after <= MAX_ERROR
            ),
            f"under {MIN_HALF_FLOP_FRACTION:.0%} of product FLOPs are in half": (
                self.half_flop_fraction >= MIN_HALF_FLOP_FRACTION
            ),
        }
        return [f"{self.model}: {miss}" for miss, passed in checks.items() if not passed]

    def text(self) -> str:
        before, after = (
            "not finite" if error is None else f"{error:.2e}"
            for error in (self.error_before, self.error_after)
        )
        first = "none"
        if self.first_overflow:
            first = f"{self.first_overflow} reaches {self.first_overflow_max_abs:.3g}"
        lines = [
            f"first overflow: {first}",
            f"least headroom: {self.least_headroom:.3g}x",
            f"error on other sentences: {before} before calibrate, {after} after",
            f"product FLOPs in half: {self.half_flop_fraction:.1%}",
            f"diagnose: {self.diagnose_seconds:.0f} s, calibrate: {self.calibrate_seconds:.0f} s",
            f"entries: {len(self.keep_float32)}",
            *(f"  {entry}" for entry in self.keep_float32),
        ]
        return "\n  ".join([self.model, *lines])


def measure(case: Case, relative_error: Metric, excess_precision: bool) -> Row:
    # Tokenized together, so that both batches have one shape.
    count = len(OTHER_SENTENCES)
    model = pretrained.load(case.model, pretrained.SENTENCES[:count] + OTHER_SENTENCES)
    seen = jax.tree.map(lambda x: jax.device_put(x[:count]), model.batch)
    unseen = jax.tree.map(lambda x: jax.device_put(x[count:]), model.batch)
    loss_fn, params = model.loss_fn(), model.params

    def logits(params: pretrained.Params, batch: pretrained.Batch) -> jax.Array:
        return loss_fn(params, batch)[1]

    # Taken before the edit, so an edit that changed the function would show as error.
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(logits)(params, unseen)
    if case.edit:
        case.edit(params)

    @functools.cache  # `calibrate` may change nothing.
    def error(policy: amp.Policy) -> float | None:
        options = {"xla_allow_excess_precision": excess_precision}
        rewritten = jax.jit(amp.autocast(logits, policy=policy), compiler_options=options)
        distance = relative_error(rewritten(params, unseen), expected)
        return distance if math.isfinite(distance) else None

    start = time.perf_counter()
    diagnosis = amp.diagnose(logits, dtype=DTYPE)(params, seen)
    diagnosed = time.perf_counter()
    policy = amp.calibrate(logits, [(params, seen)], dtype=DTYPE, rtol=MAX_ERROR)
    calibrated = time.perf_counter()
    first = next(iter(diagnosis.overflows), None)
    return Row(
        model=case.model,
        first_overflow=first and first.path,
        first_overflow_max_abs=first and first.max_abs,
        least_headroom=min(value.headroom for value in diagnosis.values),
        error_before=error(amp.Policy(dtype=DTYPE)),
        error_after=error(policy),
        half_flop_fraction=amp.explain(logits, policy=policy)(params, unseen).half_flop_fraction,
        keep_float32=policy.keep_float32,
        diagnose_seconds=diagnosed - start,
        calibrate_seconds=calibrated - diagnosed,
    )


def run(
    names: Sequence[str], relative_error: Metric, excess_precision: bool
) -> tuple[list[dict[str, Any]], bool]:
    """Prints each case, and returns the records and whether every bound was met."""
    records, misses = [], []
    for name in names:
        case = EDITED.get(name, Case(name))
        row = measure(case, relative_error, excess_precision)
        print(row.text(), end="\n\n", flush=True)
        missed = row.misses(case.culprit)
        records.append(dataclasses.asdict(row) | {"passed": not missed})
        misses += missed
    for miss in misses:
        print(miss, file=sys.stderr)
    return records, not misses
