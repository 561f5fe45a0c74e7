"""Executes a plan: binds each equation again, at the planned dtypes."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jmp_rewrite import _compat
from jmp_rewrite._compat import Atom, Aval, Body, dtype_of
from jmp_rewrite._rewrite import calls, custom_rules, stretches
from jmp_rewrite._rewrite.casts import cast, float32_product, saturating_cast
from jmp_rewrite._rewrite.facts import FLOAT32, is_float32
from jmp_rewrite._rewrite.location import located_at
from jmp_rewrite._rewrite.op_classes import KERNELS, PRODUCTS
from jmp_rewrite._rewrite.plan import Plan, Step
from jmp_rewrite._rewrite.residuals import with_cheap_residuals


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
        half_readers = Counter(
            v
            for step in self.plan.steps
            for v, half in zip(step.eqn.invars, step.reads_half, strict=True)
            if half and isinstance(v, Var)
        )
        start = functools.partial(_Values, self.plan.half, half_readers)
        values = start([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands])
        if not self.economical:
            values.run(self.plan.steps, keep=jaxpr.outvars)
        for stretch in stretches.split(jaxpr, self.plan) if self.economical else ():
            run = _as_function(stretch, start)
            run = with_cheap_residuals(run) if stretch.economical else run
            results = run(*(values.stored[v] for v in stretch.inputs))
            values.stored.update(zip(stretch.outputs, results, strict=True))
            values.forget(stretch.last_read)
        return list(map(values.read, jaxpr.outvars, self.out_half))

    def traced(self) -> Body:
        return _trace(self.body, self.plan, self.out_half, self.economical)


def _as_function(stretch: stretches.Stretch, start: Callable[..., "_Values"]) -> Callable[..., Any]:
    def autocast(*inputs: Any) -> list[Any]:
        values = start(stretch.inputs, inputs)
        values.run(stretch.steps, keep=stretch.outputs)
        return [values.stored[v] for v in stretch.outputs]

    return autocast


@_compat.cache_on_jaxpr
def _trace(body: Body, plan: Plan, out_half: tuple[bool, ...], economical: bool) -> Body:
    inputs = zip(_compat.open_body(body)[0].invars, plan.in_half, strict=True)
    avals = [_in_half(v.aval, plan.half) if half else v.aval for v, half in inputs]
    return _compat.trace_body(Rewritten(body, plan, out_half, economical), avals, like=body)


def _in_half(aval: Aval, half: np.dtype) -> Aval:
    return aval.update(dtype=half, weak_type=False)


class _Values:
    """The rewritten program's values.

    Casts are placed so that the gradients from a value's readers add up in float32: a cast to
    float32 is shared by all readers, and a cast to half is made again for each.
    """

    def __init__(
        self,
        half: np.dtype,
        half_readers: Counter[Var],
        inputs: Sequence[Var],
        values: Sequence[Any],
    ) -> None:
        self.half, self.half_readers = half, half_readers
        self.stored = dict(zip(inputs, values, strict=True))
        self.widened: dict[Var, Any] = {}

    def read(self, atom: Atom, half: bool) -> Any:
        if isinstance(atom, Literal):
            return cast(atom.val, self.half) if half else atom.val
        value = self.stored[atom]
        if not is_float32(atom) or value.dtype != self.half:
            return cast(value, self.half) if half and value.dtype != self.half else value
        if half and self.half_readers[atom] <= 2:
            return value
        if atom not in self.widened:
            self.widened[atom] = cast(value, FLOAT32)
        return cast(self.widened[atom], self.half) if half else self.widened[atom]

    def forget(self, variables: Iterable[Var]) -> None:
        for v in variables:
            self.stored.pop(v, None)
            self.widened.pop(v, None)

    def run(self, steps: Sequence[Step], keep: Sequence[Atom]) -> None:
        """Runs the steps, and drops each value after its last reader, so that eager calls free it."""
        reads = [[v for v in step.eqn.invars if isinstance(v, Var)] for step in steps]
        last_reader = {v: i for i, variables in enumerate(reads) for v in variables}
        last_reader.update({v: len(steps) for v in keep if isinstance(v, Var)})
        for i, step in enumerate(steps):
            with located_at(step.eqn):
                self._step(step)
            self.forget(v for v in reads[i] if last_reader[v] == i)

    def _step(self, step: Step) -> None:
        results = _bind(step, list(map(self.read, step.eqn.invars, step.reads_half)), self.half)
        store = saturating_cast if step.saturates else cast
        for v, x, half in zip(step.eqn.outvars, results, step.stores_half, strict=True):
            self.stored[v] = store(x, self.half) if half and x.dtype != self.half else x


def _bind(step: Step, operands: Sequence[Any], half: np.dtype) -> list[Any]:
    eqn = step.eqn
    if call := calls.describe(eqn):
        economical = call.bind is not None and (call.in_memory or not stretches.is_simple(step))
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
