"""`diagnose`: where values leave half's range, and what mends it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.display import Table
from jmp_rewrite._inspection.errors import all_finite, output_error
from jmp_rewrite._inspection.program import Subject, check_runnable
from jmp_rewrite._inspection.ranges import Range, RangeMeter
from jmp_rewrite._inspection.simulation import Sample, Simulation
from jmp_rewrite._policy import Policy, half_dtype

_ROWS = 5
_SCALE_HEADROOM = 4
_LARGE_ERROR = 4  # In units of the half dtype's epsilon. Ordinary layers stay below it.
_MAX_SCALE_EXPONENT = 32  # The default ceiling of `DynamicLossScale`.


@dataclasses.dataclass(frozen=True)
class Value:
    primitive: str
    dtype: Any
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


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(display.Displayed):
    """What `diagnose` found. Print it, or show it in a notebook."""

    policy: Policy
    values: Sequence[Value]
    error: float  # Of the rewritten function's outputs against float32.
    keep_float32: tuple[str, ...]  # The entries that mend every forward overflow, or the harm.
    loss_scale: float | None  # The one to use, if it would help.
    advice: str

    @property
    def overflows(self) -> list[Value]:
        """The values whose float32 magnitude is beyond half's range, in program order."""
        return [value for value in self.values if value.headroom < 1]

    def to_records(self) -> list[dict[str, Any]]:
        """The values as plain dicts, for JSON or a data frame."""
        return display.records(self.values)

    def plot(self, ax: Any = None) -> Any:
        """Draws each layer's range against the dtype's limits, and returns the matplotlib axes."""
        from jmp_rewrite._inspection.plotting import plot_ranges

        return plot_ranges(self.values, half_dtype(self.policy).name, ax)

    def _blocks(self) -> list[str | Table]:
        outputs = "are not finite" if math.isinf(self.error) else f"differ by {self.error:.1e}"
        lines = [f"{self.policy.dtype}: outputs {outputs}; {len(self.values)} values in half."]
        for first in self.overflows[:1]:
            lines.append(
                f"First overflow: {first.role} of {first.path} reaches {first.max_abs:.3g}, and the"
                f" limit is {float(jnp.finfo(first.dtype).max):.5g}.\n  at {first.source}"
            )
        lines.append(self.advice)
        tightest = sorted(self.values, key=lambda value: value.headroom)
        lossy = sorted(filter(_is_lossy, self.values), key=lambda value: -value.rounding_error)
        float8 = [value for value in self.values if value.dtype.itemsize == 1]
        return [
            "\n".join(lines),
            _table("Overflows", self.overflows) if self.overflows else _table("Largest", tightest),
            _table("In float8", sorted(float8, key=lambda value: -value.rounding_error)),
            _table("Losing precision to underflow", lossy),
        ]


def diagnose(
    fun: Callable[..., Any], *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> Callable[..., Diagnosis]:
    """Runs `fun` in float32, and measures each value that `autocast` would store in half.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> amp.diagnose(lambda x: x @ x, dtype="float16")(jnp.full((8, 8), 1e5)).keep_float32
        ('/dot_general:0',)

    `fun` is float32 code, or a function that calls `autocast`, whose arguments are the defaults.
    Pass `jax.grad(autocast(loss))` or a whole train step to cover the backward pass, and to learn
    whether a loss scale can help.

    Returns:
        A function of `fun`'s arguments that gives the diagnosis.
    """
    subject = Subject.of(fun, dtype, policy)

    def run(*args: Any, **kwargs: Any) -> Diagnosis:
        found, program, graph = subject.look(args, kwargs)
        check_runnable(program, "diagnose")
        inputs, meter = program.traced.inputs, RangeMeter(graph)
        expected = found.reference(args, kwargs).compiled()(program.arguments)
        error = output_error(found.trace(args, kwargs).compiled()(program.arguments), expected)
        ranges = meter(inputs)
        overflows = [r.rounding.visit for r in ranges if r.headroom < 1]
        entries = tuple(dict.fromkeys(v.path for v in overflows if not v.site.backward))
        loss_scale, advice = _advise(ranges, entries, lambda scale: meter(inputs, scale))
        if not all_finite(expected):
            advice = "The outputs are not finite in float32 either: mend that first."
        elif ranges and not overflows and not loss_scale and _is_large(error, ranges):
            entries, advice = _blame(Simulation([Sample(graph, inputs, expected)]), error)
        values = [
            _row(r) for r in ranges if r.rounding.first and not r.rounding.visit.site.recomputed
        ]
        return Diagnosis(program.policy, values, error, entries, loss_scale, advice)

    return run


def _is_large(error: float, ranges: Sequence[Range]) -> bool:
    return error > _LARGE_ERROR * max(float(jnp.finfo(r.rounding.dtype).eps) for r in ranges)


def _blame(simulation: Simulation, error: float) -> tuple[tuple[str, ...], str]:
    path, remaining = simulation.culprit()
    visit = simulation.visits[path]
    if remaining < error / 2:
        return (path,), (
            f"Nothing overflows, but rounding at {path} does the harm.\n  at {visit.source}\n"
            f"Without it the error would be about {remaining:.1e}. Put that line inside "
            f"full_precision(), or mend it with Policy(keep_float32={[path]})."
        )
    return (), (
        f"Nothing overflows, and several roundings share the harm. The worst is at {path}.\n"
        f"  at {visit.source}\nUse calibrate to find the fewest ops to keep in float32."
    )


def _advise(
    ranges: Sequence[Range], entries: Sequence[str], rescaled: Callable[[float], list[Range]]
) -> tuple[float | None, str]:
    cotangents = [
        r for r in ranges if r.rounding.cotangent and r.max_abs and not r.rounding.is_float8
    ]
    if entries:
        advice = f"Mend it with Policy(keep_float32={list(entries)}), or with calibrate."
        return None, ("No loss scale can help the forward pass. " if cotangents else "") + advice
    if not cotangents:
        return None, "Nothing overflows."
    headroom = min(r.headroom for r in cotangents)
    exponent = min(math.floor(math.log2(headroom / _SCALE_HEADROOM)), _MAX_SCALE_EXPONENT)
    before = max(r.rounding_error for r in cotangents)
    if before <= float(
        jnp.finfo(cotangents[0].rounding.dtype).eps
    ):  # Rounding in range stays below it.
        return None, f"Nothing overflows, and no loss scale is needed. Up to 2**{exponent} is safe."
    after = max(r.rounding_error for r in rescaled(2.0**exponent) if r.rounding.cotangent)
    if after >= before / 2:
        return None, "Gradients underflow, but span too wide a range for any loss scale: calibrate."
    floor = ", which needs DynamicLossScale(min_scale=...)" if exponent < 0 else ""
    return 2.0**exponent, (
        f"Gradients {'overflow' if headroom < 1 else 'underflow'}. A loss scale of 2**{exponent}"
        f" helps{floor}: their worst rounding error goes from {before:.1e} to {after:.1e}."
    )


def _is_lossy(value: Value) -> bool:
    return float(jnp.finfo(value.dtype).eps) < value.rounding_error < math.inf


def _row(measured: Range) -> Value:
    rounding, visit = measured.rounding, measured.rounding.visit
    return Value(
        primitive=visit.site.op,
        dtype=rounding.dtype,
        reason=visit.reason,
        path=visit.path,
        source=visit.source,
        role="result" if rounding.operand is None else f"operand {rounding.operand}",
        backward=rounding.cotangent,
        max_abs=measured.max_abs,
        rms=measured.rms,
        headroom=measured.headroom,
        underflow=measured.underflow,
        rounding_error=measured.rounding_error,
    )


def _table(title: str, values: Sequence[Value]) -> Table:
    header = ["path", "value", "max", "headroom", "underflow", "error", "source"]
    rows = [
        [
            v.path,
            v.role + (" (backward)" if v.backward else ""),
            f"{v.max_abs:.3g}",
            f"{v.headroom:.3g}x",
            f"{v.underflow:.1%}",
            f"{v.rounding_error:.1e}",
            display.short(v.source),
        ]
        for v in values
    ]
    return Table(title, header, rows, _ROWS)
