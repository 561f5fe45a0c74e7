"""Every step of a plan at any depth, with its path, source line and cost."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jmp_rewrite import _compat
from jmp_rewrite._compat import dtype_of, shape_of
from jmp_rewrite._rewrite import calls, paths
from jmp_rewrite._rewrite.facts import Rules
from jmp_rewrite._rewrite.op_classes import PRODUCTS
from jmp_rewrite._rewrite.plan import Plan, Step, plan_function

_FRAMEWORK_FILE = re.compile(
    r"[/\\](flax|haiku|equinox|keras|optax|chex|diffrax|einops|jaxtyping|opt_einsum)[/\\]"
    r"|[/\\]jmp_rewrite[/\\]_"
)


class Visit(NamedTuple):
    step: Step
    position: tuple[int, ...]  # Of the equation in its jaxpr, after that of each call and branch.
    place: paths.Place
    source: str
    dtype: Any  # That of a product's operands, or the one that another op computes in.
    half_operands: tuple[bool, ...]  # As they are stored, before the op reads them.
    repeats: int
    backward: bool

    @property
    def path(self) -> str:
        return self.place.path(self.step.eqn)

    @property
    def flops(self) -> int:
        return self.repeats * _flops(self.step.eqn)


def walk(jaxpr: Jaxpr, plan: Plan) -> Iterator[Visit]:
    """In program order. A call comes after its body, as its results do."""
    return _walk(jaxpr, plan, paths.Place(), (), None)


def _walk(
    jaxpr: Jaxpr, plan: Plan, start: paths.Place, prefix: tuple[int, ...], call: Visit | None
) -> Iterator[Visit]:
    half = {v for v, is_half in zip(jaxpr.invars, plan.in_half, strict=True) if is_half}
    located = zip(plan.steps, paths.locate(jaxpr, start), strict=True)
    for index, (step, (eqn, place)) in enumerate(located):
        recomputed = "rematted_computation" in _compat.scope_names(eqn)
        visit = Visit(
            step,
            (*prefix, index),
            place,
            _source(eqn.source_info.traceback) or (call.source if call else "unknown"),
            plan.half if step.runs_in_half else _traced_dtype(eqn),
            tuple(isinstance(v, Var) and v in half for v in eqn.invars),
            call.repeats if call else 1,
            not recomputed and (_compat.is_transposed(eqn) or bool(call and call.backward)),
        )
        bodies, plans, repeats = _bodies(step, plan)
        caller = visit._replace(repeats=visit.repeats * repeats)
        for branch, (body, body_start) in enumerate(paths.locate_bodies(bodies, place)):
            yield from _walk(body, plans[branch], body_start, (*visit.position, branch), caller)
        yield visit
        half.update(v for v, is_half in zip(eqn.outvars, step.stores_half, strict=True) if is_half)


def _bodies(step: Step, plan: Plan) -> tuple[list[Jaxpr], list[Plan], int]:
    eqn = step.eqn
    if call := calls.describe(eqn):
        return [branch.jaxpr for branch in call.branches], list(step.bodies), call.repeats
    if not calls.count_products(eqn):
        return [], [], 1
    kept = paths.Kept(f"inside {eqn.primitive.name}, which runs as traced")
    bodies = list(jaxprs_in_params(eqn.params))
    return bodies, [plan_function(body, Rules(plan.half, ()), kept) for body in bodies], 1


@functools.lru_cache(maxsize=4096)
def _source(traceback: Any) -> str | None:
    for file, line in _compat.user_frames(traceback):
        if re.search(r"jmp_rewrite[/\\]_boundary[/\\]tracing", file):
            return None  # Frames further out are those of the inspection's caller.
        if not _FRAMEWORK_FILE.search(file):
            return f"{file}:{line}"
    return None


def _traced_dtype(eqn: JaxprEqn) -> Any:
    dtypes = [dtype for v in (*eqn.outvars, *eqn.invars) if (dtype := dtype_of(v)) is not None]
    if eqn.primitive.name in PRODUCTS:
        return max(map(dtype_of, eqn.invars[:2]), key=lambda dtype: dtype.itemsize)
    return dtypes[0] if dtypes else None


def _flops(eqn: JaxprEqn) -> int:
    """Of a product: two for each multiplication."""
    name, params = eqn.primitive.name, eqn.params
    if name not in PRODUCTS:
        return 0
    lhs, rhs = map(shape_of, eqn.invars[:2])
    if name == "conv_general_dilated":
        features = params["dimension_numbers"].rhs_spec[0]
        return 2 * math.prod((*shape_of(eqn.outvars[0]), *rhs[:features], *rhs[features + 1 :]))
    if name == "dot_general":
        ((_, contracting), (_, batch)), groups = params["dimension_numbers"], ()
    else:
        ragged = params["ragged_dot_dimension_numbers"]
        (_, contracting), (_, batch) = ragged.dot_dimension_numbers
        groups = ragged.rhs_group_dimensions
    shared = {*contracting, *batch, *groups}
    return 2 * math.prod((*lhs, *(size for axis, size in enumerate(rhs) if axis not in shared)))
