"""`custom_jvp` and `custom_vjp`: the user's rule stays, and is rewritten like its function.

JAX traces a rule only when it is differentiated, so it is planned then, from the context that its
function was planned in.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat
from jmp_rewrite._compat import Aval, Call, Kind, NewBody
from jmp_rewrite._fuse import fuse
from jmp_rewrite._ir import build, marks, paths
from jmp_rewrite._ir.graph import Graph, Node, dependents, pruned
from jmp_rewrite._ir.interpreter import run
from jmp_rewrite._plan import facts, uses
from jmp_rewrite._plan.facts import Fact
from jmp_rewrite._plan.plan import Context, Formats, Plan, Step, plan
from jmp_rewrite._plan.uses import Use
from jmp_rewrite._primitives import function_of

_Emit = Callable[[Plan, Formats, bool], Graph]


def bind(step: Step, emit: _Emit, bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
    assert step.node.call is not None and step.context is not None
    rule = _Rule(step.node, step.node.call, step.context, step.results, emit)

    def fun(*args: Any) -> list[Any]:
        return bodies[0](*args)

    fun.__name__ = _compat.open_body(rule.call.branches[0].body)[0].debug_info.func_name
    if rule.call.kind is Kind.CUSTOM_JVP:
        return _compat.with_jvp(fun, rule.jvp)(*operands)
    with_vjp = jax.custom_vjp(fun)
    forward, backward = map(_compat.with_current_axes, (rule.forward, rule.backward))
    with_vjp.defvjp(forward, backward, symbolic_zeros=True)
    return with_vjp(*operands)


@dataclasses.dataclass(frozen=True, eq=False)
class _Pullback:
    """What the backward rule needs to know besides the saved values themselves."""

    tree: Any
    avals: Sequence[Aval]
    facts: tuple[Fact, ...]
    formats: Formats
    perturbed: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    node: Node
    call: Call
    context: Context
    out_formats: Formats
    emit: _Emit
    pullbacks: list[_Pullback] = dataclasses.field(default_factory=list)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        context, count = self.context, len(primals)
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        floats = [i for i, v in enumerate(self.node.outputs) if v.is_inexact]

        def with_tangents(*args: Any) -> list[Any]:
            fun, values = function_of(self._bind, args[:count], moving)
            out, out_tangents = jax.jvp(fun, values, list(args[count:]))
            return [*out, *(out_tangents[i] for i in floats)]

        avals = [v.aval for v in self.node.inputs]
        graph = self._trace(with_tangents, [*avals, *(avals[i].to_tangent_aval() for i in moving)])
        linear, results = dependents(graph.nodes, graph.inputs[count:]), len(self.node.outputs)
        nonzero = {
            i: v for i, v in zip(floats, graph.outputs[results:], strict=True) if v in linear
        }
        graph = pruned(
            Graph(graph.inputs, graph.nodes, [*graph.outputs[:results], *nonzero.values()])
        )
        inputs, outputs = [*range(count), *moving], [*range(results), *nonzero]
        rule = self._plan(
            graph,
            [*context.in_facts, *(context.in_facts[i].of_tangent() for i in moving)],
            [context.in_formats[i] for i in inputs],
            [context.out_uses[i] for i in outputs],
        )
        program = self.emit(rule, tuple(self.out_formats[i] for i in outputs), False)
        out = run(program, [*primals, *(tangents[i] for i in moving)])
        return _compat.outputs_and_tangents(out, [i in nonzero for i in range(results)])

    def forward(self, *operands: Any) -> tuple[list[Any], tuple[list[Any], Any]]:
        # A rule that sees which operands are perturbed may refuse to be given others. For any
        # other rule, take them all, so that it saves the same values in every call.
        given = range(self.call.closed_over, 0 if self.call.rule_sees_zeros else len(operands))
        perturbed = [
            i
            for i, operand in enumerate(operands)
            if operand.perturbed or (i in given and self.node.inputs[i].is_inexact)
        ]
        tree: Any = None

        def with_saved(*args: Any) -> list[Any]:
            nonlocal tree
            fun, values = function_of(self._bind, args, perturbed)
            out, pullback = jax.vjp(fun, *values)
            saved, tree = jax.tree.flatten(pullback)
            return [*out, *saved]

        graph = self._trace(with_saved, [v.aval for v in self.node.inputs])
        context, count = self.context, len(self.out_formats)
        saved = graph.outputs[count:]
        out_uses = context.out_uses + (uses.BY_ARITHMETIC,) * len(saved)
        rule = self._plan(graph, context.in_facts, context.in_formats, out_uses)
        formats = rule.out_formats[count:]
        program = self.emit(rule, self.out_formats + formats, False)
        results = run(program, [operand.value for operand in operands])
        known = tuple(fact._replace(rounded=facts.Rounded.NO) for fact in rule.out_facts[count:])
        # JAX keeps only the latest saved tree of an equation that several calls share, so an
        # empty array's shape says which pullback is this call's.
        number = jnp.zeros((0, len(self.pullbacks)), bool)
        self.pullbacks.append(_Pullback(tree, [v.aval for v in saved], known, formats, perturbed))
        return results[:count], (results[count:], number)

    def backward(self, kept: tuple[list[Any], Any], cotangents: Sequence[Any]) -> Any:
        saved, pullback = kept[0], self.pullbacks[kept[1].shape[-1]]
        given = [i for i, ct in enumerate(cotangents) if not isinstance(ct, SymbolicZero)]
        ct_avals = [v.aval.to_ct_aval() for v in self.node.outputs]

        def pull_back(*args: Any) -> Sequence[Any]:
            nonzero = dict(zip(given, args[len(saved) :], strict=True))
            cts = [nonzero[i] if i in nonzero else _compat.zeros(a) for i, a in enumerate(ct_avals)]
            return pullback.tree.unflatten(args[: len(saved)])(cts)

        graph = self._trace(pull_back, [*pullback.avals, *(ct_avals[i] for i in given)])
        rule = self._plan(
            graph,
            pullback.facts + (facts.COMPUTED,) * len(given),
            pullback.formats + tuple(self.out_formats[i] for i in given),
            list(map(self._use_of_gradient, pullback.perturbed)),
        )
        program = self.emit(
            rule, tuple(self.context.in_formats[i] for i in pullback.perturbed), False
        )
        results = run(program, [*saved, *(cotangents[i] for i in given)])
        gradients = dict(zip(pullback.perturbed, results, strict=True))
        return tuple(gradients.get(i) for i in range(len(self.node.inputs)))

    def _use_of_gradient(self, operand: int) -> Use:
        """A weight's gradient is a sum over the batch, which could overflow float16."""
        is_weight = not self.context.in_facts[operand].is_activation
        return (
            uses.RETURNED if is_weight and self.context.rules.has_narrow_range else uses.PASSED_ON
        )

    def _bind(self, *operands: Any) -> list[Any]:
        return _compat.bind(self.node.primitive, operands, self.node.params)

    def _trace(self, fun: Callable[..., Any], avals: Sequence[Aval]) -> Graph:
        with marks.tracing():
            return build.trace(fun, avals)

    def _plan(
        self,
        graph: Graph,
        in_facts: Sequence[Fact],
        in_formats: Sequence[Any],
        out_uses: Sequence[Use],
    ) -> Plan:
        rules, site = self.context.rules, self.node.site
        graph = fuse(paths.keep_in_rule(graph, self.node), rules.fusing)
        if site and site.whole:  # Its ops take paths by which a policy can keep the function.
            numbers = [
                inner.number for n, inner in paths.locate(self.node.bodies[0]) if n.is_product
            ]
            graph = paths.unshared(
                graph, site.scope, site.number, max(numbers, default=site.number)
            )
        return plan(graph, Context(rules, tuple(in_facts), tuple(in_formats), tuple(out_uses)))
