"""A function on sample batches, under one policy. Each measurement is made once, on demand."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.errors import Batch, output_error
from jmp_rewrite._inspection.explanation import half_flop_fraction, op_rows
from jmp_rewrite._inspection.program import Compiled, Program, Subject, compiled
from jmp_rewrite._inspection.ranges import Range, measure
from jmp_rewrite._inspection.simulation import Simulation
from jmp_rewrite._policy import Policy

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@dataclasses.dataclass
class Trial:
    tool: str  # Its name, for messages.
    programs: list[Program]
    batches: list[Batch]

    @classmethod
    def first(cls, tool: str, subject: Subject, calls: Iterable[Arguments]) -> "Trial":
        trial = cls(tool, [], [])
        signatures: dict[Hashable, int] = {}
        references: list[Compiled] = []
        for number, (args, kwargs) in enumerate(calls):
            trial.progress(f"running batch {number} in float32")
            n = signatures.setdefault(_signature((args, kwargs)), len(signatures))
            if n == len(trial.programs):
                trial.programs.append(subject.look(args, kwargs))
                trial.programs[n].check_runnable(tool)
                subject = trial.programs[n].subject
            traced = subject._replace(args=args, kwargs=kwargs).in_float32()
            if n == len(references):
                references.append(compiled(traced))
            trial.batches.append(Batch(n, traced.arguments, references[n](traced.arguments)))
        return trial

    @property
    def policy(self) -> Policy:
        return self.programs[0].policy

    def under(self, **fields: Any) -> "Trial":
        """The same batches, with these fields of the policy changed."""
        policy = dataclasses.replace(self.policy, **fields)
        with warnings.catch_warnings(action="ignore"):  # They are about a policy of our own.
            return Trial(self.tool, [p.under(policy) for p in self.programs], self.batches)

    def keeping(self, paths: Sequence[str], field: str = "keep_float32") -> "Trial":
        what = paths[0] if len(paths) == 1 else f"{len(paths)} ops"
        self.progress(f"trying {what} in {field.removeprefix('keep_')}")
        return self.under(**{field: (*getattr(self.policy, field), *paths)})

    def progress(self, message: str, transient: bool = False) -> None:
        display.progress(self.tool, message, transient)

    @functools.cached_property
    def error(self) -> float:
        """The worst batch's."""
        self.progress(f"running in {self.policy.dtype}")
        with warnings.catch_warnings(action="ignore"):  # The first trace has given them.
            runs = [compiled(p.subject.trace(labelled=False).traced) for p in self.programs]
        return max(output_error(runs[n](x), expected) for n, x, expected in self.batches)

    def error_at(self, factor: float) -> float:
        """With the loss scale `factor` times larger.

        Only the user can put `scaled` inside their gradient, so another scale is simulated.
        """
        return self.error if factor == 1 else self.simulation.error(self.simulation.flops, factor)

    @property
    def ranges(self) -> list[Range]:
        return [found for ranges, _ in self._measured for found in ranges]

    @property
    def loss_scale(self) -> float | None:
        """That of the function's own `scaled`, if it has one."""
        return self._measured[0][1]

    @functools.cached_property
    def _measured(self) -> list[tuple[list[Range], float | None]]:
        self.progress("measuring each half value")
        return [
            measure(program, (batch.arguments for batch in self.batches if batch.program == n))
            for n, program in enumerate(self.programs)
        ]

    @functools.cached_property
    def simulation(self) -> Simulation:
        return Simulation(self.programs, self.batches)

    @property
    def half_flop_fraction(self) -> float:
        return half_flop_fraction(op_rows(self.programs[0]))


def _signature(call: Arguments) -> Hashable:
    leaves, tree = jax.tree.flatten(call)
    types = (jax.typeof(x) if isinstance(x, jax.Array) else x for x in leaves)
    return tree, tuple(x if isinstance(x, Hashable) else id(x) for x in types)
