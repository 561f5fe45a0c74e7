"""Refuses a `custom_vjp` whose backward rule the loss scale would change, such as one that clips.

A value has degree `d` if multiplying the cotangents by `s` multiplies it by `s**d`. Gradients need
degree 1. A rule that cannot be followed, as through a loop or a kernel, is taken on trust.
"""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._compat import Body, Kind
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Graph, Node, Value
from jmp_rewrite._ir.ops import UNKNOWN, Family


class _Special(enum.Enum):
    ANY = enum.auto()  # Zero, infinity and NaN, which no scale changes.
    NONE = enum.auto()  # Such as `min(cotangent, 1)`.
    UNKNOWN = enum.auto()


_Degree = float | _Special
_EPSILON = 1e-10  # A smaller constant only guards a division, and counts as zero.
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "neg": 1, "sign": 0, "is_finite": 0}
_KEEP_DEGREE = (Family.MOVE, Family.CLIP, Family.ADD, Family.SUM, Family.COMPARE)


@_compat.cache_on_jaxpr
def check_backward_rules(body: Body) -> None:
    for eqn in _compat.open_body(body)[0].eqns:
        if (call := _compat.describe(eqn)) is None:
            continue
        if call.kind is not Kind.CUSTOM_VJP:
            for branch in call.branches:
                check_backward_rules(branch.body)
        elif not _commutes_with_scaling(eqn, call.closed_over):
            name = _compat.open_body(call.branches[0].body)[0].debug_info.func_name
            raise ValueError(
                f"The backward rule of {name} is not linear in its cotangents, so under scaled the "
                "loss scale would change its gradients. Apply it outside the scaled function, clip "
                "in the optimizer, or use bfloat16 without scaled."
            )


def _commutes_with_scaling(eqn: JaxprEqn, closed_over: int) -> bool:
    avals = [v.aval for v in eqn.invars]
    is_float = lambda aval: jnp.issubdtype(aval.dtype, jnp.inexact)
    fun = lambda *xs: list(filter(is_float, _compat.bind(eqn.primitive, xs, eqn.params)))
    moving = [i for i in range(closed_over, len(avals)) if is_float(avals[i])]

    def pull_back(*args: jax.Array) -> Sequence[jax.Array]:
        partial, primals = _primitives.function_of(fun, args[: len(avals)], moving)
        return jax.vjp(partial, *primals)[1](list(args[len(avals) :]))

    try:
        cotangents = [v.aval.to_ct_aval() for v in eqn.outvars if is_float(v.aval)]
        with eqn.ctx.manager:
            graph = build.trace(pull_back, [*avals, *cotangents])
    except Exception:  # The rule may refuse these operands. If it matters, JAX raises it again.
        return True
    found = _degrees(graph, [0] * len(avals) + [1] * len(cotangents))
    return all(degree in (1, _Special.ANY, _Special.UNKNOWN) for degree in found)


def _degrees(graph: Graph, inputs: Sequence[_Degree]) -> list[_Degree]:
    known = dict(zip(graph.inputs, inputs, strict=True))

    def degree(v: Value) -> _Degree:
        number = v.scalar if v.constant is None or v.scalar is not None else v.constant
        is_number = number is not None and not isinstance(number, jax.core.Tracer) and v.is_inexact
        if is_number and not np.any(np.isfinite(x := np.asarray(number)) & (np.abs(x) > _EPSILON)):
            return _Special.ANY
        return known.get(v, 0)

    for node in graph.nodes:
        operands = list(map(degree, node.inputs))
        if node.call and node.call.kind not in (Kind.LOOP, Kind.REGION):
            results = _degrees(node.bodies[0], operands)
        elif node.name == "optimization_barrier":
            results = operands
        else:
            results = [_degree_of_result(node, operands) for _ in node.outputs]
        known.update(zip(node.outputs, results, strict=True))
    return list(map(degree, graph.outputs))


def _degree_of_result(node: Node, operands: Sequence[_Degree]) -> _Degree:
    family = node.op.family
    if _Special.UNKNOWN in operands or node.op is UNKNOWN or node.name == "complex":
        return _Special.UNKNOWN
    if node.name == "select_and_scatter_add":  # Its second operand only picks the places.
        return operands[0]
    if family in _KEEP_DEGREE or node.name in ("saturating_cast", "reduce_precision"):
        # Masks and indices do not count, unless the scale changes them.
        pairs = zip(node.inputs, operands, strict=True)
        common = {d for v, d in pairs if v.is_inexact or d != 0} - {_Special.ANY}
        if len(common) > 1 or _Special.NONE in common:
            return _Special.NONE
        if not node.outputs[0].is_inexact:
            return 0
        has_floats = any(v.is_inexact for v in node.inputs)
        return next(iter(common), _Special.ANY if has_floats else 0)
    power = node.params["y"] if node.name == "integer_pow" else _POWERS.get(node.name)
    if power is None and family not in (Family.SCALE, Family.PRODUCT):
        if set(operands) <= {0}:
            return 0
        return _Special.NONE if family is Family.SQUASH else _Special.UNKNOWN
    numbers = [d for d in operands if not isinstance(d, _Special)]
    if len(numbers) < len(operands):
        return _Special.ANY if _Special.ANY in operands else _Special.NONE
    if node.name == "div":
        return numbers[0] - numbers[1]
    return sum(numbers) if power is None else power * numbers[0]
