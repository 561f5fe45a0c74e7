"""Runs one plan unless JAX differentiates the call, and else one for the inputs that have tangents.

Neither is known while a function is traced. A loop can round a weight once, or hold a cache in
half, only if no gradient is summed through it. Under a memory budget, frozen weights save less.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat
from jmp_rewrite._plan.plan import Plan

Planner = Callable[[tuple[bool, ...]], Plan]  # From whether each input has a tangent.


def run(
    run_plan: Callable[..., list[Array]], plain: Plan, planner: Planner, inputs: Sequence[Array]
) -> list[Array]:
    """`run_plan` takes a plan and the inputs."""

    def autocast(*inputs: Array) -> list[Array]:
        return run_plan(plain, *inputs)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        plan = planner(tuple(not isinstance(t, SymbolicZero) for t in tangents))
        return _compat.jvp_of_nonzeros(functools.partial(run_plan, plan), primals, tangents)

    return _compat.with_jvp(autocast, jvp)(*inputs)
