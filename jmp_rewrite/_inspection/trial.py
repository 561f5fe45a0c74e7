"""A function on sample batches, under one policy. Each measurement is made once, on demand."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.errors import output_error
from jmp_rewrite._inspection.program import Program, Subject, check_runnable
from jmp_rewrite._inspection.ranges import Range, RangeMeter
from jmp_rewrite._inspection.simulation import Sample, Simulation
from jmp_rewrite._inspection.walk import half_flop_fraction
from jmp_rewrite._ir.graph import Graph
from jmp_rewrite._policy import Policy


class Arguments(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Batch(NamedTuple):
    signature: int  # Batches of the same shapes have the same, and share what is compiled.
    arguments: list[jax.Array]
    expected: list[jax.Array]  # The outputs in float32.


@dataclasses.dataclass
class Trial:
    tool: str  # Its name, for messages.
    subject: Subject
    examples: list[Arguments]  # One for each signature, as are the programs.
    programs: list[Program]
    batches: list[Batch]

    @classmethod
    def first(cls, tool: str, subject: Subject, calls: Iterable[Arguments]) -> "Trial":
        trial = cls(tool, subject, [], [], [])
        signatures: dict[Hashable, int] = {}
        references: list[Callable[[Sequence[jax.Array]], list[jax.Array]]] = []
        for number, call in enumerate(calls):
            trial.progress(f"running batch {number} in float32")
            reference = trial.subject.reference(*call)
            n = signatures.setdefault(_signature(call, reference.arguments), len(signatures))
            if n == len(references):
                trial.subject, program, _ = trial.subject.look(*call)
                check_runnable(program, tool)
                trial.examples.append(call)
                trial.programs.append(program)
                references.append(reference.compiled())
            trial.batches.append(Batch(n, reference.arguments, references[n](reference.arguments)))
        return trial

    @property
    def policy(self) -> Policy:
        return self.programs[0].policy

    def under(self, **fields: Any) -> "Trial":
        """The same batches, with these fields of the policy changed."""
        subject = self.subject.with_policy(dataclasses.replace(self.policy, **fields))
        with warnings.catch_warnings(action="ignore"):  # They are about a policy of our own.
            programs = [subject.look(*call)[1] for call in self.examples]
        return dataclasses.replace(self, subject=subject, programs=programs)

    def keeping(self, paths: Sequence[str], field: str = "keep_float32") -> "Trial":
        what = paths[0] if len(paths) == 1 else f"{len(paths)} ops"
        self.progress(f"trying {what} in {field.removeprefix('keep_')}")
        return self.under(**{field: (*getattr(self.policy, field), *paths)})

    def progress(self, message: str, transient: bool = False) -> None:
        display.progress(self.tool, message, transient)

    def error(self, factor: float = 1) -> float:
        """The worst batch's, with the loss scale `factor` times larger.

        Only the user can put `scaled` inside their gradient, so another scale is simulated.
        """
        if factor == 1:
            return self._real_error
        return self.simulation.error(self.simulation.flops, loss_scale=factor)

    @functools.cached_property
    def _real_error(self) -> float:
        self.progress(f"running in {self.policy.dtype}")
        with warnings.catch_warnings(action="ignore"):  # The first trace has given them.
            runs = [self.subject.trace(*call).compiled() for call in self.examples]
        return max(output_error(runs[n](x), expected) for n, x, expected in self.batches)

    @property
    def ranges(self) -> list[Range]:
        """Of each half value in each batch."""
        return self._measured[0]

    @property
    def loss_scale(self) -> float | None:
        """That of the function's own `scaled`, if it has one."""
        return self._measured[1]

    @functools.cached_property
    def _measured(self) -> tuple[list[Range], float | None]:
        self.progress("measuring each half value")
        meters = {graph: RangeMeter(graph) for graph in self._graphs}
        ranges = [r for sample in self.samples for r in meters[sample.program](sample.inputs)]
        return ranges, meters[self._graphs[0]].loss_scale

    @functools.cached_property
    def _graphs(self) -> list[Graph]:
        return [program.with_derivatives() for program in self.programs]

    @property
    def samples(self) -> list[Sample]:
        return [
            Sample(self._graphs[n], self.programs[n].inputs(arguments), expected)
            for n, arguments, expected in self.batches
        ]

    @functools.cached_property
    def simulation(self) -> Simulation:
        return Simulation(self.samples)

    @property
    def half_flop_fraction(self) -> float:
        return half_flop_fraction(self._graphs[0])


def _signature(call: Arguments, arguments: Sequence[jax.Array]) -> Hashable:
    leaves, tree = jax.tree.flatten(call)
    others = (
        x if isinstance(x, Hashable) else id(x) for x in leaves if not isinstance(x, jax.Array)
    )
    return tree, tuple(others), tuple(map(jax.typeof, arguments))
