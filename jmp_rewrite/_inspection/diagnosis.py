"""`diagnose`: where values leave half's range, and what mends it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_rewrite._inspection import display, iterations
from jmp_rewrite._inspection.advice import Repair
from jmp_rewrite._inspection.display import Table
from jmp_rewrite._inspection.probe import Rounding
from jmp_rewrite._inspection.program import Subject
from jmp_rewrite._inspection.ranges import ValueRow
from jmp_rewrite._inspection.trial import Trial
from jmp_rewrite._policy import Policy, half_dtype

_ROWS = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(display.Displayed):
    """What `diagnose` found. Print it, or show it in a notebook."""

    policy: Policy
    values: Sequence[ValueRow]
    error: float  # Of the rewritten function's outputs against float32.
    keep_float32: tuple[str, ...]  # The entries that mend every forward overflow, or the harm.
    loss_scale: float | None  # The one to use, if it would help.
    advice: str
    overflows: list[ValueRow]  # Those beyond half's range, in the order in which they get there.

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
            where = f"{first.role} of {first.path}{iterations.phrase(first.iteration)}"
            limit = float(jnp.finfo(first.dtype).max)
            lines.append(
                f"First overflow: {where}. It reaches {first.max_abs:.3g}, and the limit is "
                f"{limit:.5g}.\n  at {first.source}"
            )
        lines.append(self.advice)
        tightest = sorted(self.values, key=lambda value: value.headroom)
        worst = sorted(self.values, key=lambda value: -value.rounding_error)
        lossy = [value for value in worst if value.is_lossy and value.headroom >= 1]
        return [
            "\n".join(lines),
            _table("Overflows", self.overflows) if self.overflows else _table("Largest", tightest),
            _table("In float8", [value for value in worst if value.dtype.itemsize == 1]),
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
    whether a loss scale can help. Advice is tried before it is given, the cheapest first. Progress
    goes to stderr.

    Returns:
        A function of `fun`'s arguments that gives the diagnosis.
    """
    subject = Subject.of(fun, dtype, policy)

    def run(*args: Any, **kwargs: Any) -> Diagnosis:
        trial = Trial.first("diagnose", subject, [(args, kwargs)])
        repair, ranges = Repair(trial), trial.ranges
        values = {i: row for i, (rounding, row) in enumerate(ranges) if _is_shown(rounding)}
        when = lambda i: (*iterations.moment(ranges[i].rounding.scans, values[i].iteration), i)
        overflows = [values[i] for i in sorted(values, key=when) if values[i].headroom < 1]
        advice = repair.advise()
        remedies = repair.entries, repair.loss_scale, advice
        return Diagnosis(trial.policy, list(values.values()), trial.error, *remedies, overflows)

    return run


def _is_shown(rounding: Rounding) -> bool:
    """Others repeat a value that is shown."""
    return rounding.first and (rounding.cotangent or not rounding.visit.site.recomputed)


def _table(title: str, values: Sequence[ValueRow]) -> Table:
    header = ["path", "value", "max", "headroom", "underflow", "error", "source"]
    rows = [
        [
            v.path,
            v.role + " (backward)" * v.backward + iterations.phrase(v.iteration, short=True),
            f"{v.max_abs:.3g}",
            f"{v.headroom:.3g}x",
            f"{v.underflow:.1%}",
            f"{v.rounding_error:.1e}",
            display.short(v.source),
        ]
        for v in values
    ]
    return Table(title, header, rows, _ROWS)
