"""One function and one batch, under one policy. Each measurement is made once, when first asked."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.errors import output_error
from jmp_rewrite._inspection.program import Program, Subject, check_runnable
from jmp_rewrite._inspection.ranges import Range, RangeMeter
from jmp_rewrite._inspection.simulation import Sample, Simulation
from jmp_rewrite._inspection.walk import half_flop_fraction
from jmp_rewrite._policy import Policy

progress = functools.partial(display.progress, "diagnose")


@dataclasses.dataclass
class Trial:
    subject: Subject
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    program: Program  # With labels.
    expected: list[Any]

    def __post_init__(self) -> None:
        self.policy = self.program.policy
        self._graph = self.program.with_derivatives()

    @classmethod
    def first(cls, subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Trial":
        subject, program, _ = subject.look(args, kwargs)
        check_runnable(program, "diagnose")
        progress("running in float32")
        expected = subject.reference(args, kwargs).compiled()(program.arguments)
        progress(f"running in {program.policy.dtype}")
        return cls(subject, args, kwargs, program, expected)

    def under(self, policy: Policy) -> "Trial":
        with warnings.catch_warnings(action="ignore"):  # They are about a policy of our own.
            subject, program, _ = self.subject.with_policy(policy).look(self.args, self.kwargs)
        return Trial(subject, self.args, self.kwargs, program, self.expected)

    def error(self, factor: float = 1) -> float:
        """With the loss scale `factor` times larger.

        Only the user can put `scaled` inside their gradient, so another scale is simulated.
        """
        if factor == 1:
            return self._real_error
        return self.simulation.error(self.simulation.flops, loss_scale=factor)

    @functools.cached_property
    def _real_error(self) -> float:
        with warnings.catch_warnings(action="ignore"):  # The first trace has given them.
            run = self.subject.trace(self.args, self.kwargs).compiled()
        return output_error(run(self.program.arguments), self.expected)

    @property
    def ranges(self) -> list[Range]:
        return self._measured[0]

    @property
    def loss_scale(self) -> float | None:
        """That of the function's own `scaled`, if it has one."""
        return self._measured[1]

    @functools.cached_property
    def _measured(self) -> tuple[list[Range], float | None]:
        progress("measuring each half value")
        meter = RangeMeter(self._graph)
        return meter(self.program.traced.inputs), meter.loss_scale

    @functools.cached_property
    def simulation(self) -> Simulation:
        return Simulation([Sample(self._graph, self.program.traced.inputs, self.expected)])

    @property
    def half_flop_fraction(self) -> float:
        return half_flop_fraction(self._graph)
