"""The plan: each equation's dtypes and the reason, as data.

Emit executes it, and the inspection tools read it, so a report cannot disagree with the program.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jmp_rewrite import _compat
from jmp_rewrite._compat import Atom
from jmp_rewrite._rewrite import calls, paths, uses
from jmp_rewrite._rewrite.facts import (
    UNKNOWN,
    Analysis,
    Fact,
    Op,
    Origin,
    Rules,
    analyze,
    is_float32,
)
from jmp_rewrite._rewrite.op_classes import KERNELS, PRODUCTS, OpClass
from jmp_rewrite._rewrite.uses import Uses


class Context(NamedTuple):
    """What a body is planned from. A custom rule is planned late, from its primal's."""

    rules: Rules
    kept: paths.Kept
    in_facts: tuple[Fact, ...]
    in_half: tuple[bool, ...]
    out_uses: tuple[Uses, ...]
    out_angles: tuple[bool, ...]


class Step(NamedTuple):
    eqn: JaxprEqn
    reason: str
    runs_in_half: bool
    reads_half: tuple[bool, ...]  # For each operand.
    makes_half: tuple[bool, ...]  # For each result, as the op returns it.
    stores_half: tuple[bool, ...]  # For each result, as readers get it.
    follows: bool = False  # A clear op on half operands, which rounds nothing.
    frozen: bool = False  # It runs as written, and so does its derivative.
    saturates: bool = False  # Storing clamps finite values to half's range.
    pins: bool = False  # XLA must not skip the store and hold the result in float32.
    bodies: tuple["Plan", ...] = ()
    context: Context | None = None  # Of a custom derivative's primal.


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Plans that make the same decisions for one jaxpr are one object, and are emitted once."""

    half: np.dtype
    in_half: tuple[bool, ...]
    steps: tuple[Step, ...]
    out_half: tuple[bool, ...]
    out_facts: tuple[Fact, ...]
    has_half_product: bool
    product_reasons: tuple[str, ...]


def plan_function(jaxpr: Jaxpr, rules: Rules, kept: paths.Kept) -> Plan:
    """Plans a function whose inputs and outputs are the user's, at their traced dtypes."""
    inputs, outputs = len(jaxpr.invars), len(jaxpr.outvars)
    boundary = (UNKNOWN,) * inputs, (False,) * inputs, (uses.OUTPUT,) * outputs, (False,) * outputs
    return plan(jaxpr, Context(rules, kept, *boundary))


@_compat.cache_on_jaxpr
def plan(jaxpr: Jaxpr, context: Context) -> Plan:
    analysis = analyze(jaxpr, context.rules, context.kept, context.in_facts, context.out_angles)
    planner = _Planner(analysis, context)
    steps = tuple(map(planner.step, analysis.ops))
    products = [step for step in steps if step.eqn.primitive.name in PRODUCTS]
    bodies = dict.fromkeys(body for step in steps for body in step.bodies)
    reasons = [step.reason for step in products] + [r for b in bodies for r in b.product_reasons]
    if any(not step.bodies and calls.count_products(step.eqn) for step in steps) and not reasons:
        reasons = ["they are inside ops that run as traced"]
    result = Plan(
        context.rules.half,
        context.in_half,
        steps,
        tuple(map(planner.is_half, jaxpr.outvars)),
        tuple(map(analysis.fact, jaxpr.outvars)),
        any(step.runs_in_half for step in products) or any(b.has_half_product for b in bodies),
        tuple(dict.fromkeys(reasons)),
    )
    decisions = (result.half, result.in_half, result.out_facts, *(step[1:] for step in steps))
    return _plans_of(jaxpr).setdefault(decisions, result)


@_compat.cache_on_jaxpr
def _plans_of(jaxpr: Jaxpr) -> dict[Any, Plan]:
    return {}


class _Planner:
    def __init__(self, analysis: Analysis, context: Context) -> None:
        self.analysis = analysis
        self.uses = uses.find_uses(analysis, context.out_uses)
        self.half = {v for v, half in zip(analysis.invars, context.in_half, strict=True) if half}

    def is_half(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.half

    def step(self, op: Op) -> Step:
        step = self._call(op, op.call) if op.call else self._primitive(op)
        if op.op_class is not None or op.call:
            step = self._store(step, op.op_class is OpClass.DENY)
        results = zip(op.eqn.outvars, step.stores_half, strict=True)
        self.half.update(v for v, half in results if half)
        return step

    def _primitive(self, op: Op) -> Step:
        eqn, reason = op.eqn, op.reason
        reads, makes = tuple(map(is_float32, eqn.invars)), tuple(map(is_float32, eqn.outvars))
        if op.op_class is OpClass.ALLOW and eqn.primitive.name in PRODUCTS:
            reads = (True, True) + (False,) * len(reads[2:])  # An int8 operand is cast too.
            if why := self._why_return_float32(eqn):
                makes, reason = (False,), f"{reason}; returns float32: {why}"
        elif op.op_class is OpClass.INFER and eqn.primitive.name in KERNELS:
            return self._kernel(op)
        elif op.op_class is OpClass.INFER and self._is_shared_sum_of_halves(eqn):
            reason = "a sum of two half values with several readers, stored in half"
        elif op.op_class is not OpClass.ALLOW and not self._follows_half_operands(op):
            reads, makes = (False,) * len(reads), (False,) * len(makes)
        follows = any(reads) and op.op_class is OpClass.CLEAR
        return Step(eqn, reason, any(reads), reads, makes, makes, follows, op.frozen)

    def _kernel(self, op: Op) -> Step:
        """XLA cannot fuse a cast into a kernel, so the kernel reads and writes what is stored."""
        reads, (result,) = tuple(map(self.is_half, op.eqn.invars)), op.eqn.outvars
        if op.eqn.primitive.name.endswith("_backward"):  # A cotangent has its primal's dtype.
            half = reads[0]
        else:
            half = is_float32(result) and self.uses[result] & uses.READERS == uses.PRODUCT
        return Step(op.eqn, f"{op.reason}, in one kernel", False, reads, (half,), (half,))

    def _why_return_float32(self, eqn: JaxprEqn) -> str | None:
        (result,) = eqn.outvars
        # cuDNN has no half convolution with a float32 result: XLA would widen the operands.
        if eqn.primitive.name == "conv_general_dilated":
            return None
        # Transposing a float32 tangent would give products of float32 and half.
        if self.analysis.fact(result).tangent or not is_float32(result):
            return None
        return _why_unrounded(self.uses[result])

    def _is_shared_sum_of_halves(self, eqn: JaxprEqn) -> bool:
        """One half addition rounds like a float32 one, and can be part of a product's kernel."""
        if eqn.primitive.name != "add":
            return False
        (result,) = eqn.outvars
        use = self.uses[result]
        return (
            all(self.is_half(v) and self.analysis.is_full_size(v, result) for v in eqn.invars)
            and self.analysis.fact(result).bounded
            and use & (uses.SHARED | uses.COMPUTED | uses.EXACT) == uses.SHARED | uses.COMPUTED
            and not _why_unrounded(use)
        )

    def _follows_half_operands(self, op: Op) -> bool:
        if op.op_class is not OpClass.CLEAR or not any(map(self.is_half, op.eqn.invars)):
            return False
        return uses.can_follow_operands(self.analysis, op.eqn) and all(
            self.is_half(v) or self.analysis.fact(v).origin is Origin.EXACT
            for v in op.eqn.invars
            if is_float32(v)
        )

    def _call(self, op: Op, call: calls.Call) -> Step:
        eqn = op.eqn
        reads = tuple(
            self.is_half(v) and i not in call.carried and i not in call.summed
            for i, v in enumerate(eqn.invars)
        )
        results = [self.uses[v] for v in eqn.outvars]
        contexts = [
            Context(
                body.rules,
                body.kept,
                tuple(map(body.fact, body.invars)),
                tuple(reads[i] for i in branch.operands),
                uses.branch_outputs(call, branch, results),
                body.out_angles,
            )
            for branch, body in zip(call.branches, op.bodies, strict=True)
        ]
        bodies = tuple(plan(b.jaxpr, c) for b, c in zip(call.branches, contexts, strict=True))
        returning = [body for body, b in zip(bodies, call.branches, strict=True) if b.returns]
        makes = tuple(
            i not in call.carried_results and _all_return_half(returning, i)
            for i in range(len(eqn.outvars))
        )
        context = contexts[0] if call.bind is None else None
        return Step(eqn, op.reason, False, reads, makes, makes, bodies=bodies, context=context)

    def _store(self, step: Step, denied: bool) -> Step:
        """Rounds float32 results where that is safe and keeps them out of memory as float32."""
        results = zip(step.eqn.outvars, step.makes_half, strict=True)
        reasons = {
            v: why for v, half in results if not half and (why := self._why_store(v, denied))
        }
        if not reasons or step.eqn.primitive.name in PRODUCTS:
            return step
        results = zip(step.eqn.outvars, step.makes_half, strict=True)
        return step._replace(
            reason=f"{step.reason}; stored in half: {next(iter(reasons.values()))}",
            stores_half=tuple(half or v in reasons for v, half in results),
            pins=any(_is_stream(self.uses[v]) for v in reasons),
            saturates=_MASKS_SATURATE in reasons.values(),
        )

    def _why_store(self, v: Var, denied: bool) -> str | None:
        use, fact = self.uses[v], self.analysis.fact(v)
        in_memory = use & uses.STORED or _is_stream(use)
        if not in_memory or use & uses.EXACT or not is_float32(v):
            return None
        if _why_unrounded(use):
            return None  # It is on its way from a product that returned float32 for this reason.
        readers = use & uses.READERS
        if readers == uses.PRODUCT and fact.origin is Origin.DATA:
            return "only products read it" if use & uses.STORED else None
        if denied or not fact.narrow or not readers:
            return None
        if fact.bounded:
            return "its inputs were"
        if readers == uses.PRODUCT | uses.SUMMED:
            return "only products read it, directly or through sums"
        return _MASKS_SATURATE if self.analysis.rules.half == "bfloat16" else None


# bfloat16 holds all of float32's range but the very ends, which is where masks are.
_MASKS_SATURATE = "its full-size inputs were"


def _is_stream(use: Uses) -> bool:
    """Whether a value is read at once, and added to or computed with again after a product."""
    return bool(use & uses.WAITS and use & uses.SHARED and use & (uses.SUMMED | uses.COMPUTED))


def _why_unrounded(use: Uses) -> str | None:
    if use & uses.STREAM == uses.JOINS:
        return "it joins a float32 stream"
    return "it gives the logits of a log-sum-exp" if use & uses.LOGITS else None


def _all_return_half(bodies: Sequence[Plan], i: int) -> bool:
    return any(body.out_half[i] for body in bodies) and all(
        body.out_half[i] or body.out_facts[i].origin is Origin.EXACT for body in bodies
    )
