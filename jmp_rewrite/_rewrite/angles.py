"""Which values are angles. An error of 2**-9 in an angle of 1000 is a third of a turn."""

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jmp_rewrite import _compat
from jmp_rewrite._rewrite import calls
from jmp_rewrite._rewrite import op_classes as ops

_PASSES_ANGLES = (
    ops.ARITHMETIC
    | ops.LAYOUT
    | ops.REPEATING
    | {"concatenate", "stack", "select_n", "name", "rem", "cumsum", "complex"}
)


@_compat.cache_on_jaxpr
def find_angles(jaxpr: Jaxpr, outputs: tuple[bool, ...]) -> frozenset[Var]:
    """The variables that reach a sine or cosine through arithmetic, given which outputs do."""
    marked = zip(jaxpr.outvars, outputs, strict=True)
    angles = {v for v, is_angle in marked if is_angle and isinstance(v, Var)}
    for eqn in reversed(jaxpr.eqns):
        operands = []
        if call := calls.describe(eqn):
            for branch in call.branches:
                inner = find_angles(branch.jaxpr, branch_angles(eqn, branch, angles))
                inputs = zip(branch.operands, branch.jaxpr.invars, strict=True)
                operands += [eqn.invars[i] for i, v in inputs if v in inner]
        elif _is_periodic(eqn) or (
            eqn.primitive.name in _PASSES_ANGLES and not angles.isdisjoint(eqn.outvars)
        ):
            operands = eqn.invars
        angles.update(v for v in operands if isinstance(v, Var))
    return frozenset(angles)


def branch_angles(
    eqn: JaxprEqn, branch: calls.Branch, angles: set[Var] | frozenset[Var]
) -> tuple[bool, ...]:
    if not branch.returns:
        return (False,) * len(branch.jaxpr.outvars)
    return tuple(v in angles for v in eqn.outvars)


def _is_periodic(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "exp":
        return jnp.issubdtype(_compat.dtype_of(eqn.outvars[0]), jnp.complexfloating)
    return eqn.primitive.name in ops.PERIODIC
