"""The forward analysis: each op's class, and what is known of each value from how it was made."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jmp_rewrite import _compat
from jmp_rewrite._compat import Atom, dtype_of, shape_of
from jmp_rewrite._rewrite import calls, marks, paths
from jmp_rewrite._rewrite import op_classes as ops
from jmp_rewrite._rewrite.angles import branch_angles, find_angles
from jmp_rewrite._rewrite.op_classes import OpClass

FLOAT32 = np.dtype("float32")


class Rules(NamedTuple):
    """The part of a policy that does not depend on where an op is."""

    half: np.dtype
    overrides: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, dtype: str, overrides: Mapping[str, str]) -> "Rules":
        return cls(jnp.dtype(dtype), tuple(overrides.items()))


class Origin(enum.IntEnum):
    """What a value is made from. Mixing two gives the later one."""

    EXACT = enum.auto()  # A constant that half holds exactly.
    IN_RANGE = enum.auto()  # A constant that half holds after rounding.
    CONSTANT = enum.auto()  # Any other constant, such as a mask's -1e9 or an epsilon.
    POSITIONS = enum.auto()  # Arithmetic on iota.
    DATA = enum.auto()


class Fact(NamedTuple):
    origin: Origin = Origin.DATA
    narrow: bool = False  # All its full-size inputs were half, so it may be stored in half.
    bounded: bool = False  # No input can be a mask or an epsilon outside half's range.
    small: bool = False  # Made by broadcasting, or from booleans: it does not count as full-size.
    tangent: bool = False  # In a custom JVP rule, it is linear in the tangents.


UNKNOWN = Fact()
HALF = Fact(narrow=True, bounded=True)


class Op(NamedTuple):
    eqn: JaxprEqn
    op_class: OpClass | None  # None for calls, and for ops that run as traced.
    reason: str
    call: calls.Call | None = None
    bodies: tuple["Analysis", ...] = ()
    frozen: bool = False  # The user asked for it to run as written.


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    rules: Rules
    kept: paths.Kept
    invars: Sequence[Var]
    outvars: Sequence[Atom]
    out_angles: tuple[bool, ...]
    ops: list[Op]
    facts: dict[Var, Fact]

    def fact(self, atom: Atom) -> Fact:
        if isinstance(atom, Literal):
            return _literal_fact(atom, self.rules.half)
        return self.facts.get(atom, UNKNOWN)

    def is_full_size(self, atom: Atom, result: Var) -> bool:
        """Whether an operand is data with an element for each of the result's."""
        fact = self.fact(atom)
        return fact.origin is Origin.DATA and not fact.small and shape_of(atom) == shape_of(result)


def is_float32(atom: Atom) -> bool:
    dtype = dtype_of(atom)
    return dtype is not None and dtype == FLOAT32


@_compat.cache_on_jaxpr
def analyze(
    jaxpr: Jaxpr,
    rules: Rules,
    kept: paths.Kept,
    inputs: tuple[Fact, ...],
    out_angles: tuple[bool, ...],
) -> Analysis:
    facts = dict(zip(jaxpr.invars, inputs, strict=True))
    analysis = Analysis(rules, kept, jaxpr.invars, jaxpr.outvars, out_angles, [], facts)
    angles, overrides = find_angles(jaxpr, out_angles), dict(rules.overrides)
    kept_calls = dict(kept.calls)
    for index, eqn in enumerate(jaxpr.eqns):
        override = overrides.get(eqn.primitive.name)
        frozen = (
            kept.everything or marks.mark_of(eqn) or (paths.KEPT if index in kept.ops else None)
        )
        if call := calls.describe(eqn):
            frozen = frozen or ("its call is denied by Policy.ops" if override else None)
            default = [paths.Kept(frozen)] * len(call.branches)
            inner = default if frozen else kept_calls.get(index, default)
            op, results = _analyze_call(analysis, eqn, call, inner, angles)
        else:
            op = (
                Op(eqn, None, frozen, frozen=True)
                if frozen
                else _classify(analysis, eqn, override, angles)
            )
            results = _result_facts(analysis, op)
        if any(analysis.fact(v).tangent for v in eqn.invars):
            results = [fact._replace(tangent=True) for fact in results]
        analysis.ops.append(op)
        facts.update(zip(eqn.outvars, results, strict=True))
    return analysis


def _analyze_call(
    analysis: Analysis,
    eqn: JaxprEqn,
    call: calls.Call,
    kept: Sequence[paths.Kept],
    angles: frozenset[Var],
) -> tuple[Op, list[Fact]]:
    operands = [analysis.fact(v) for v in eqn.invars]
    for i in call.carried:
        operands[i] = Fact(tangent=any(fact.tangent for fact in operands))
    bodies = tuple(
        analyze(
            branch.jaxpr,
            analysis.rules,
            branch_kept,
            tuple(operands[i] for i in branch.operands),
            branch_angles(eqn, branch, angles),
        )
        for branch, branch_kept in zip(call.branches, kept, strict=True)
    )
    returning = [body for body, b in zip(bodies, call.branches, strict=True) if b.returns]
    results = [
        UNKNOWN if i in call.carried_results else _either([b.fact(b.outvars[i]) for b in returning])
        for i in range(len(eqn.outvars))
    ]
    return Op(eqn, None, "a nested call", call, bodies), results


def _classify(
    analysis: Analysis, eqn: JaxprEqn, override: str | None, angles: frozenset[Var]
) -> Op:
    name = eqn.primitive.name
    op_class = OpClass(override) if override else ops.OP_CLASSES.get(name)
    if op_class is None:
        return Op(eqn, None, "not in the op table: runs as traced")
    if name in ops.PRODUCTS and op_class is OpClass.ALLOW:
        if reason := _why_product_stays(analysis, eqn, angles):
            return Op(eqn, None, reason)
    elif name == "convert_element_type" and not is_float32(eqn.outvars[0]):
        return Op(eqn, None, "the function's own cast")
    elif op_class is OpClass.ALLOW and not any(map(is_float32, eqn.invars)):
        return Op(eqn, None, "no float32 operand")
    return Op(eqn, op_class, f"{op_class} by Policy.ops" if override else _REASONS[op_class])


_REASONS = {
    OpClass.ALLOW: "a product",
    OpClass.CLEAR: "exact in any dtype: follows its operands",
    OpClass.INFER: "float32 arithmetic",
    OpClass.DENY: "needs float32's range or precision",
}


def _why_product_stays(analysis: Analysis, eqn: JaxprEqn, angles: frozenset[Var]) -> str | None:
    operands, result, half = eqn.invars[:2], eqn.outvars[0], analysis.rules.half
    if not any(map(is_float32, operands)):
        return "no float32 operand"
    for v in [*operands, result]:
        if dtype_of(v) not in (FLOAT32, half) and not _fits(dtype_of(v), half):
            return f"it mixes float32 with {dtype_of(v)}, which {half} cannot hold"
    precision = eqn.params["precision"]
    if isinstance(precision, tuple) and lax.Precision.HIGHEST in precision:
        return "precision=HIGHEST was asked for"
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset) and (
        precision != lax.DotAlgorithmPreset.DEFAULT
    ):
        return "a dot algorithm was asked for as its precision"
    if eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][0][0]:
        return "no contracting axes: nothing to gain"
    if any(analysis.fact(v).origin is Origin.POSITIONS for v in operands):
        return "an operand is a table of positions"
    if result in angles:
        return "its result is the angle of a sine or cosine"
    return None


def _fits(dtype: np.dtype, half: np.dtype) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype.itemsize == 1 and float(jnp.finfo(dtype).max) <= float(jnp.finfo(half).max)
    return dtype.itemsize == 1


def _result_facts(analysis: Analysis, op: Op) -> list[Fact]:
    eqn, name = op.eqn, op.eqn.primitive.name
    if name == "iota":
        return [Fact(Origin.POSITIONS)]
    if op.op_class is OpClass.ALLOW:
        return [HALF] * len(eqn.outvars)
    if not eqn.invars or name in ops.PRODUCTS or (name not in ops.OP_CLASSES and not op.op_class):
        return [UNKNOWN] * len(eqn.outvars)
    if op.op_class is OpClass.CLEAR:
        return [_moved(analysis, eqn, result) for result in eqn.outvars]
    return [_computed(analysis, op, result) for result in eqn.outvars]


def _moved(analysis: Analysis, eqn: JaxprEqn, result: Var) -> Fact:
    """What is known of a clear op's result, whose elements are its operands' own."""
    source = analysis.fact(eqn.invars[0])
    if eqn.primitive.name == "convert_element_type" and not is_float32(eqn.invars[0]):
        dtype = dtype_of(eqn.invars[0])
        if dtype == np.bool_:
            return Fact(bounded=True, small=True)
        if dtype == analysis.rules.half:
            return HALF
        return Fact(source.origin, bounded=source.bounded, small=source.small)
    values = [v for v in eqn.invars if dtype_of(v) == dtype_of(result)] or eqn.invars
    sized = values
    if eqn.primitive.name in ("max", "min", "clamp"):  # These broadcast.
        sized = [v for v in values if shape_of(v) == shape_of(result)]
    fact = _either([*map(analysis.fact, values), fill_fact(analysis, eqn)])
    small = all(analysis.fact(v).small for v in sized) or expands(eqn)
    if any(analysis.fact(v).origin is Origin.DATA for v in eqn.invars) and (
        fact.origin is Origin.POSITIONS
    ):
        fact = fact._replace(origin=Origin.DATA)
    return fact._replace(small=small)


def fill_fact(analysis: Analysis, eqn: JaxprEqn) -> Fact:
    """What is known of the constant that a gather returns out of bounds. Zero for other ops."""
    fill = eqn.params.get("fill_value") if is_float32(eqn.outvars[0]) else None
    return _constant_fact(float(fill or 0), analysis.rules.half)


def expands(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("broadcast_in_dim", "tile"):
        return False
    return math.prod(shape_of(eqn.invars[0])) != math.prod(shape_of(eqn.outvars[0]))


def _either(facts: Sequence[Fact]) -> Fact:
    """What is known of a value whose elements come from any of these."""
    data = [fact for fact in facts if fact.origin > Origin.CONSTANT]
    return Fact(
        origin=max(fact.origin for fact in facts),
        narrow=bool(data) and all(fact.narrow for fact in data),
        bounded=all(fact.bounded for fact in facts),
        small=all(fact.small for fact in facts),
    )


def _computed(analysis: Analysis, op: Op, result: Var) -> Fact:
    eqn, name = op.eqn, op.eqn.primitive.name
    if dtype_of(result) == np.bool_:
        return UNKNOWN  # A comparison of positions is a mask or a one-hot matrix.
    origin = max(Origin.CONSTANT, *(analysis.fact(v).origin for v in eqn.invars))
    full_size = [v for v in eqn.invars if analysis.is_full_size(v, result)]
    if name == "reduce_window_sum" and op.op_class is OpClass.DENY:
        # The sum itself is never stored in half, but an average pool's result may be.
        return analysis.fact(eqn.invars[0])._replace(origin=origin)
    if op.op_class is not OpClass.INFER:
        elementwise = all(shape_of(v) in ((), shape_of(result)) for v in eqn.invars)
        return Fact(origin, small=elementwise and not full_size)
    # A square or a reciprocal of a value in range need not be in range.
    grows = (name == "mul" and eqn.invars[0] is eqn.invars[1]) or (
        name == "div" and analysis.fact(eqn.invars[1]).origin is Origin.DATA
    )
    return Fact(
        origin,
        narrow=bool(full_size) and all(analysis.fact(v).narrow for v in full_size),
        bounded=not grows and all(analysis.fact(v).bounded for v in eqn.invars),
        small=not full_size,
    )


def _literal_fact(literal: Literal, half: np.dtype) -> Fact:
    if shape_of(literal):
        return UNKNOWN
    if dtype_of(literal).kind not in "fiu":
        return Fact(Origin.CONSTANT, small=True)
    return _constant_fact(float(np.asarray(literal.val, dtype_of(literal))), half)


@functools.lru_cache(maxsize=1024)
def _constant_fact(value: float, half: np.dtype) -> Fact:
    info = jnp.finfo(half)
    if value == 0 or not math.isfinite(value):
        origin = Origin.EXACT
    elif not float(info.tiny) <= abs(value) <= float(info.max):
        origin = Origin.CONSTANT
    else:
        origin = Origin.EXACT if float(half.type(value)) == value else Origin.IN_RANGE
    return Fact(origin, bounded=origin < Origin.CONSTANT, small=True)
