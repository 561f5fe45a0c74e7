"""Splits a plan into stretches: runs of pure steps that choose their residuals together."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, Var

from jmp_rewrite import _compat
from jmp_rewrite._rewrite import calls
from jmp_rewrite._rewrite.plan import Plan, Step


class Stretch(NamedTuple):
    steps: Sequence[Step]
    inputs: list[Var]
    outputs: list[Var]
    last_read: list[Var]  # Inputs that nothing reads later.
    simple: bool  # Otherwise it is calls and effects, which JAX differentiates as they stand.


def split(jaxpr: Jaxpr, plan: Plan) -> list[Stretch]:
    groups = [(simple, list(steps)) for simple, steps in itertools.groupby(plan.steps, _is_simple)]
    stretches, read_later = [], {v for v in jaxpr.outvars if isinstance(v, Var)}
    for simple, steps in reversed(groups):
        made = dict.fromkeys(v for step in steps for v in step.eqn.outvars)
        read = dict.fromkeys(v for step in steps for v in step.eqn.invars if isinstance(v, Var))
        inputs, outputs = [v for v in read if v not in made], [v for v in made if v in read_later]
        last_read = [v for v in inputs if v not in read_later]
        stretches.append(Stretch(steps, inputs, outputs, last_read, simple))
        read_later.update(inputs)
    return stretches[::-1]


def _is_simple(step: Step) -> bool:
    """Loops and calls with products choose their own residuals, and effects must stay in place."""
    eqn = step.eqn
    if step.frozen or eqn.effects:
        return False
    if any(_compat.dtype_of(v) is None for v in (*eqn.invars, *eqn.outvars)):
        return False
    if eqn.primitive.name == "custom_jvp_call" or (
        eqn.primitive.name == "jit" and _compat.is_plain_jit(eqn)
    ):
        inner = (inner for body in step.bodies for inner in body.steps)
        return not calls.count_products(eqn) and all(map(_is_simple, inner))
    return not step.bodies and not _compat.is_opaque_call(eqn)
