"""A budget is applied when JAX differentiates the function, and says which inputs have gradients.

Frozen weights make a layer save less, and a call that is never differentiated needs no plan.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat
from jmp_rewrite._budget import search
from jmp_rewrite._plan.plan import Plan
from jmp_rewrite._warn_once import warn_once


@dataclasses.dataclass(frozen=True)
class Budget:
    share: float
    planned: Plan  # Without the budget.
    fused: search.Fused | None  # `None` if the user chose the tiles.
    can_wait: bool  # Whether the function may have a custom rule. Otherwise every input may move.
    _plans: dict[tuple[bool, ...], Plan] = dataclasses.field(default_factory=dict)
    _warned: set[str] = dataclasses.field(default_factory=set)

    def run(self, run: Callable[..., list[Any]], plain: Plan, inputs: Sequence[Any]) -> list[Any]:
        """`run` takes a plan and the inputs. It gets `plain` unless there is a derivative."""
        if not self.can_wait:
            return run(self._fitted((True,) * len(inputs)), *inputs)

        def autocast(*inputs: Any) -> list[Any]:
            return run(plain, *inputs)

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            plan = self._fitted(tuple(not isinstance(t, SymbolicZero) for t in tangents))
            return _compat.jvp_of_nonzeros(functools.partial(run, plan), primals, tangents)

        return _compat.with_jvp(autocast, jvp)(*inputs)

    def _fitted(self, moving: tuple[bool, ...]) -> Plan:
        if moving not in self._plans:
            self._plans[moving], warning = search.fit(self.planned, self.share, moving, self.fused)
            if warning:
                warn_once(warning, self._warned)
        return self._plans[moving]
