"""`custom_jvp` and `custom_vjp`: the user's rule stays the rule, and is rewritten like the primal.

JAX traces a rule only when it is differentiated, so it is planned then, from the context that its
primal was planned in.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn

from jmp_rewrite import _compat
from jmp_rewrite._rewrite import marks, paths, uses
from jmp_rewrite._rewrite.facts import HALF, UNKNOWN, Fact
from jmp_rewrite._rewrite.plan import Context, Plan, Step, plan

_Rewrite = Callable[[Jaxpr, Plan, tuple[bool, ...]], Callable[..., list[Any]]]


def bind(
    step: Step, primal: Callable[..., list[Any]], operands: Sequence[Any], rewrite: _Rewrite
) -> list[Any]:
    assert step.context is not None
    rule = _Rule(step.eqn, step.context, step.makes_half, rewrite)

    def fun(*args: Any) -> list[Any]:
        return primal(*args)

    fun.__name__ = rule.primal.debug_info.func_name
    if step.eqn.primitive.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(fun)
        with_jvp.defjvp(rule.jvp, symbolic_zeros=step.eqn.params["symbolic_zeros"])
        return with_jvp(*operands)
    with_vjp = jax.custom_vjp(fun)
    with_vjp.defvjp(rule.forward, rule.backward, symbolic_zeros=True)
    return with_vjp(*operands)


def _check_closure(consts: Sequence[Any], primal: Jaxpr) -> None:
    if any(map(_compat.is_stale, consts)):
        raise jax.errors.UnexpectedTracerError(
            f"The derivative rule of {primal.debug_info.func_src_info} closes over a traced value. "
            "Under autocast, as under jax.grad(jax.jit(f)), a rule runs after that trace has "
            "ended. Pass the value as an argument, or wrap the gradient: autocast(jax.grad(f))."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Pullback:
    """What the backward rule needs to know besides the residuals' values."""

    tree: Any
    avals: Sequence[Any]
    facts: tuple[Fact, ...]
    half: tuple[bool, ...]
    perturbed: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    eqn: JaxprEqn
    context: Context
    out_half: tuple[bool, ...]
    rewrite: _Rewrite
    pullbacks: list[_Pullback] = dataclasses.field(default_factory=list)

    @property
    def primal(self) -> Jaxpr:
        return _compat.open_body(self.eqn.params["call_jaxpr"])[0]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        context = self.context
        # The leading operands are closed-over values, which JAX does not pass to a rule.
        given = range(self.eqn.params["num_consts"], len(primals))
        zeros = [isinstance(tangents[i], SymbolicZero) for i in given]
        moving = [i for i, zero in zip(given, zeros, strict=True) if not zero]
        with marks.tracing():
            jaxpr, consts, out_zeros = _compat.custom_jvp_rule(self.eqn, zeros)
        _check_closure(consts, self.primal)
        outputs = [*range(len(out_zeros)), *(i for i, zero in enumerate(out_zeros) if not zero)]
        tangent_facts = [_fact(context.in_half[i])._replace(tangent=True) for i in moving]
        rule = self._plan(
            jaxpr,
            in_facts=[context.in_facts[i] for i in given] + tangent_facts,
            in_half=[context.in_half[i] for i in [*given, *moving]],
            out_uses=[context.out_uses[i] for i in outputs],
            out_angles=[context.out_angles[i] for i in outputs],
        )
        results = self.rewrite(jaxpr, rule, tuple(self.out_half[i] for i in outputs))(
            *consts, *(primals[i] for i in given), *(tangents[i] for i in moving)
        )
        out, nonzero = results[: len(out_zeros)], iter(results[len(out_zeros) :])
        return out, [
            SymbolicZero(jax.typeof(x).to_tangent_aval()) if zero else next(nonzero)
            for x, zero in zip(out, out_zeros, strict=True)
        ]

    def forward(self, *operands: Any) -> tuple[list[Any], tuple[list[Any], Any]]:
        # A rule that sees which operands are perturbed may refuse to be given others. For any
        # other rule, take them all, so that its residuals are the same in every call.
        params = self.eqn.params
        given = range(params["num_consts"], 0 if params["symbolic_zeros"] else len(operands))
        perturbed = [
            i
            for i, operand in enumerate(operands)
            if operand.perturbed
            or (i in given and jnp.issubdtype(operand.value.dtype, jnp.inexact))
        ]
        tree: Any = None

        def with_residuals(*args: Any) -> list[Any]:
            nonlocal tree

            def fun(*moving: Any) -> list[Any]:
                replaced = dict(zip(perturbed, moving, strict=True))
                return _compat.bind(self.eqn, [replaced.get(i, x) for i, x in enumerate(args)])

            out, pullback = jax.vjp(fun, *(args[i] for i in perturbed))
            residuals, tree = jax.tree.flatten(pullback)
            return [*out, *residuals]

        jaxpr, consts = self._trace(with_residuals, [v.aval for v in self.eqn.invars])
        context, count = self.context, len(self.out_half)
        saved = jaxpr.outvars[count:]
        rule = self._plan(
            jaxpr,
            in_facts=context.in_facts,
            in_half=context.in_half,
            out_uses=context.out_uses + (uses.COMPUTED | uses.ELSEWHERE,) * len(saved),
            out_angles=context.out_angles + (False,) * len(saved),
        )
        half = rule.out_half[count:]
        results = self.rewrite(jaxpr, rule, self.out_half + half)(
            *consts, *(operand.value for operand in operands)
        )
        facts = tuple(fact._replace(narrow=False) for fact in rule.out_facts[count:])
        # JAX keeps only the latest residual tree of an equation that several calls share, so an
        # empty array's shape says which pullback is this call's.
        number = jnp.zeros((0, len(self.pullbacks)), bool)
        self.pullbacks.append(_Pullback(tree, [v.aval for v in saved], facts, half, perturbed))
        return results[:count], (results[count:], number)

    def backward(self, saved: tuple[list[Any], Any], cotangents: Sequence[Any]) -> Any:
        residuals, pullback = saved[0], self.pullbacks[saved[1].shape[-1]]
        given = [i for i, ct in enumerate(cotangents) if not isinstance(ct, SymbolicZero)]
        ct_avals = [v.aval.to_ct_aval() for v in self.eqn.outvars]

        def pull_back(*args: Any) -> Sequence[Any]:
            nonzero = dict(zip(given, args[len(residuals) :], strict=True))
            cts = [nonzero[i] if i in nonzero else _compat.zeros(a) for i, a in enumerate(ct_avals)]
            return pullback.tree.unflatten(args[: len(residuals)])(cts)

        jaxpr, consts = self._trace(pull_back, [*pullback.avals, *(ct_avals[i] for i in given)])
        rule = self._plan(
            jaxpr,
            in_facts=pullback.facts + (UNKNOWN,) * len(given),
            in_half=pullback.half + tuple(self.out_half[i] for i in given),
            out_uses=[uses.OUTPUT] * len(jaxpr.outvars),
            out_angles=[False] * len(jaxpr.outvars),
        )
        out_half = tuple(self.context.in_half[i] for i in pullback.perturbed)
        results = self.rewrite(jaxpr, rule, out_half)(
            *consts, *residuals, *(cotangents[i] for i in given)
        )
        gradients = dict(zip(pullback.perturbed, results, strict=True))
        return tuple(gradients.get(i) for i in range(len(self.eqn.invars)))

    def _trace(self, fun: Callable[..., Any], avals: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
        debug_info = self.primal.debug_info.with_unknown_names()
        with marks.tracing():
            jaxpr, consts = _compat.trace_flat(fun, avals, debug_info)
        _check_closure(consts, self.primal)
        return jaxpr, consts

    def _plan(
        self,
        jaxpr: Jaxpr,
        in_facts: Sequence[Fact],
        in_half: Sequence[bool],
        out_uses: Sequence[uses.Uses],
        out_angles: Sequence[bool],
    ) -> Plan:
        consts = len(jaxpr.invars) - len(in_facts)
        context = Context(
            self.context.rules,
            paths.kept_in_rule(jaxpr, self.primal, self.context.kept),
            (UNKNOWN,) * consts + tuple(in_facts),
            (False,) * consts + tuple(in_half),
            tuple(out_uses),
            tuple(out_angles),
        )
        return plan(jaxpr, context)


def _fact(half: bool) -> Fact:
    return HALF if half else UNKNOWN
