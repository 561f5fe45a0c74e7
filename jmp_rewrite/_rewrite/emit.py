"""Executes a plan: binds each equation again, at the planned dtypes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jmp_rewrite import _compat
from jmp_rewrite._compat import Atom, Aval, Body, dtype_of
from jmp_rewrite._rewrite import calls, custom_rules, stretches
from jmp_rewrite._rewrite.casts import cast, float32_product, saturating_cast
from jmp_rewrite._rewrite.facts import FLOAT32, is_float32
from jmp_rewrite._rewrite.location import located_at
from jmp_rewrite._rewrite.op_classes import KERNELS, PRODUCTS
from jmp_rewrite._rewrite.plan import Plan, Step
from jmp_rewrite._rewrite.residuals import with_cheap_residuals
from jmp_rewrite._rewrite.stretches import Stretch
from jmp_rewrite._rewrite.values import Values


def emit_function(jaxpr: Jaxpr, plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    """Runs a planned function, and returns outputs of exactly the traced types."""
    outputs = Rewritten(jaxpr, plan, (False,) * len(jaxpr.outvars), economical=True)(*inputs)
    return [_with_type(x, v.aval) for x, v in zip(outputs, jaxpr.outvars, strict=True)]


def _with_type(x: Any, aval: Aval) -> Any:
    if isinstance(x, jax.Array) and jax.typeof(x).weak_type == aval.weak_type:
        return x
    return cast(x, aval.dtype, aval.weak_type)


@dataclasses.dataclass(frozen=True, eq=False)
class Rewritten:
    """A body and its plan, as a function whose outputs are half where `out_half` says."""

    body: Body
    plan: Plan
    out_half: tuple[bool, ...]
    economical: bool = False  # It chooses its own residuals. Otherwise its caller or a rule does.

    def __call__(self, *operands: Any) -> list[Any]:
        jaxpr, consts = _compat.open_body(self.body)
        inputs = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))
        if not self.economical:
            values = _run_steps(self.plan.steps, self.plan.half, inputs, jaxpr.outvars, False)
        else:
            values = _run_stretches(stretches.split(jaxpr, self.plan), self.plan.half, inputs)
        return list(map(values.read, jaxpr.outvars, self.out_half))

    def traced(self) -> Body:
        return _trace(self.body, self.plan, self.out_half, self.economical)


@_compat.cache_on_jaxpr
def _trace(body: Body, plan: Plan, out_half: tuple[bool, ...], economical: bool) -> Body:
    inputs = zip(_compat.open_body(body)[0].invars, plan.in_half, strict=True)
    avals = [_in_half(v.aval, plan.half) if half else v.aval for v, half in inputs]
    return _compat.trace_body(Rewritten(body, plan, out_half, economical), avals, like=body)


def _in_half(aval: Aval, half: np.dtype) -> Aval:
    return aval.update(dtype=half, weak_type=False)


def _run_stretches(parts: Sequence[Stretch], half: np.dtype, inputs: dict[Var, Any]) -> Values:
    values = Values(half, inputs, (v for stretch in parts for v in stretch.inputs))
    for stretch in parts:
        run = _as_function(stretch, half)
        results = run(*(values.read(v, values.is_narrowed(v)) for v in stretch.inputs))
        values.stored.update(zip(stretch.outputs, results, strict=True))
        values.forget(stretch.last_read)
    return values


def _as_function(stretch: Stretch, half: np.dtype) -> Callable[..., list[Any]]:
    def autocast(*operands: Any) -> list[Any]:
        given = dict(zip(stretch.inputs, operands, strict=True))
        made = _run_steps(stretch.steps, half, given, stretch.outputs, not stretch.simple)
        return [made.stored[v] for v in stretch.outputs]

    return with_cheap_residuals(autocast) if stretch.simple and stretch.outputs else autocast


def _run_steps(
    steps: Sequence[Step],
    half: np.dtype,
    inputs: dict[Var, Any],
    outputs: Sequence[Atom],
    economical_calls: bool,
) -> Values:
    half_reads = (v for s in steps for v in itertools.compress(s.eqn.invars, s.reads_half))
    values = Values(half, inputs, half_reads)
    reads = [[v for v in step.eqn.invars if isinstance(v, Var)] for step in steps]
    last_reader = {v: i for i, variables in enumerate(reads) for v in variables}
    last_reader.update({v: len(steps) for v in outputs if isinstance(v, Var)})
    for i, step in enumerate(steps):
        with located_at(step.eqn):
            operands = list(map(values.read, step.eqn.invars, step.reads_half))
            results = _bind(step, operands, half, economical_calls)
            for v, x, in_half in zip(step.eqn.outvars, results, step.stores_half, strict=True):
                values.stored[v] = _store(step, x, half) if in_half and x.dtype != half else x
        values.forget(v for v in reads[i] if last_reader[v] == i)
    return values


def _store(step: Step, x: Any, half: np.dtype) -> Any:
    x = saturating_cast(x, half) if step.saturates else cast(x, half)
    return jax.lax.optimization_barrier(x) if step.pins else x


def _bind(step: Step, operands: Sequence[Any], half: np.dtype, economical: bool) -> list[Any]:
    eqn = step.eqn
    if call := calls.describe(eqn):
        economical = economical and call.bind is not None
        bodies = [
            Rewritten(
                branch.body, plan, step.makes_half if branch.returns else (False,), economical
            )
            for branch, plan in zip(call.branches, step.bodies, strict=True)
        ]
        if call.bind is None:
            return custom_rules.bind(step, bodies[0], operands, Rewritten)
        return call.bind(bodies, operands)
    if eqn.primitive.name in KERNELS and step.makes_half[0]:
        return _compat.bind(eqn, operands, out_dtype=half)
    if not step.runs_in_half:
        return _compat.bind(eqn, operands)
    if eqn.primitive.name not in PRODUCTS:
        return _compat.bind(eqn, operands, **_half_params(eqn, half))
    product = functools.partial(_product, eqn)
    if step.makes_half[0] or not is_float32(eqn.outvars[0]):
        return [product(half if step.makes_half[0] else dtype_of(eqn.outvars[0]), *operands)]
    return [float32_product(product, *operands)]


def _product(eqn: JaxprEqn, result_dtype: np.dtype, *operands: Any) -> Any:
    return _compat.bind(eqn, operands, precision=None, preferred_element_type=result_dtype)[0]


def _half_params(eqn: JaxprEqn, half: np.dtype) -> dict[str, Any]:
    """The parameters that name float32, for an op that is to run in half."""
    if eqn.primitive.name == "convert_element_type" and is_float32(eqn.outvars[0]):
        return {"new_dtype": half, "weak_type": False}
    if (combiner := eqn.params.get("update_jaxpr")) is None:
        return {}

    def combine(*scalars: Any) -> list[Any]:
        results = _compat.eval_jaxpr(combiner, *(cast(x, FLOAT32) for x in scalars))
        return [cast(x, half) for x in results]

    avals = [_in_half(v.aval, half) for v in combiner.invars]
    return {"update_jaxpr": _compat.trace_body(combine, avals, like=combiner)}
