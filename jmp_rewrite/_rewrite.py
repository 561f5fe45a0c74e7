"""The stages in a row: keep, move, fuse, plan, fit into a memory budget, and emit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _budget, _compat, _fuse, _motion, _warnings
from jmp_rewrite._boundary import Traced, is_half
from jmp_rewrite._compat import Kind, stablehlo
from jmp_rewrite._devices import Device
from jmp_rewrite._emit.program import emit
from jmp_rewrite._ir import build, interpreter, marks, paths
from jmp_rewrite._ir.graph import Graph, Node, Value
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._ir.updates import updated_inputs
from jmp_rewrite._kernels.casts import cast
from jmp_rewrite._plan import uses
from jmp_rewrite._plan.analysis import Analysis, analyze
from jmp_rewrite._plan.plan import Context, Plan, plan
from jmp_rewrite._plan.rules import Format, Rules
from jmp_rewrite._policy import Policy, half_dtype
from jmp_rewrite._warn_once import warn_once


class Rewrite:
    """One function's plans, for when JAX differentiates it and for when it does not.

    A derivative rule plans late, so this holds on to no tracer.
    """

    def __init__(self, traced: Traced, policy: Policy) -> None:
        graph, closed_over = build.build(traced.jaxpr), traced.inputs[: traced.closed_over]
        self._rules = rules_of(policy)._replace(is_mapped=_compat.is_in_a_differentiated_vmap())
        self._tile_bytes = policy.tile_bytes
        self._share = None if policy.memory_budget == 1 else policy.memory_budget
        self._known = {i: x for i, x in enumerate(closed_over) if not isinstance(x, Tracer)}
        self._halves = [x.dtype if is_half(x) else None for x in traced.inputs]
        self._dtypes = _output_dtypes(graph, traced.inputs)
        self._is_labelled = marks.labelling.value
        fits_a_rule = _compat.fits_a_custom_rule(traced.jaxpr)
        self._may_have_a_rule = fits_a_rule and self._rules.allows_a_jvp_rule(graph)
        self._fitted: dict[tuple[bool, ...], Plan] = {}

        marked, unmatched = _marked(graph, policy)
        self._unfused = _motion.sink_expansions(marked)
        self._graph, self._context = self._fused(self._unfused, self._tile_bytes)
        self.plan = plan(self._graph, self._context)
        self._plain = self._cheaper_without_a_derivative()
        self.warnings = [
            *(_warnings.about_an_unmatched_glob(*entry) for entry in unmatched),
            *_warnings.about_products(self.plan),
            *_warnings.about_attention(self._graph, policy),
            *_warnings.about_float8(self.plan),
            *([] if self._share is None else _budget.about_gradients(self._graph)),
        ]

    def __call__(self, inputs: Sequence[Any]) -> list[jax.Array]:
        if not self._may_have_a_rule or (self._plain is None and self._share is None):
            return self._run(self._for_derivative((True,) * len(inputs)), *inputs)

        # Only a rule learns whether JAX differentiates the call, and in which inputs.
        def autocast(*inputs: jax.Array) -> list[jax.Array]:
            return self._run(self._plain or self.plan, *inputs)

        def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
            planned = self._for_derivative(tuple(not isinstance(t, SymbolicZero) for t in tangents))
            return _compat.jvp_of_nonzeros(functools.partial(self._run, planned), primals, tangents)

        return _compat.with_jvp(autocast, jvp)(*inputs)

    def _fused(self, graph: Graph, tile_bytes: int | None) -> tuple[Graph, Context]:
        graph = _fuse.fuse(graph, self._rules.fusing._replace(tile_bytes=tile_bytes), self._known)
        graph = paths.unshared(graph) if self._is_labelled else graph
        return graph, _context(graph, self._rules, self._halves, self._dtypes)

    def _cheaper_without_a_derivative(self) -> Plan | None:
        """Loops can then hold their state in half, and read and update stacks in place."""
        if not self._may_have_a_rule or not any(map(_sums_gradients, self._graph.walk())):
            return None
        graph, context = self._graph, self._context
        if (in_place := _motion.update_in_place(self._unfused)) is not self._unfused:
            graph, context = self._fused(in_place, self._tile_bytes)
        plain = plan(graph, context._replace(rules=self._rules._replace(differentiated=False)))
        formats = lambda p: [step.operands for step in p.walk() if _sums_gradients(step.node)]
        is_moved = _for_decoding(graph, self._rules) is not self._graph
        return plain if is_moved or formats(plain) != formats(self.plan) else None

    def _for_derivative(self, moving: tuple[bool, ...]) -> Plan:
        """`moving` says which inputs have tangents. A layer with frozen weights saves less."""
        if self._share is None:
            return self.plan
        if moving not in self._fitted:
            tiling = None if self._tile_bytes else functools.partial(self._fused, self._unfused)
            self._fitted[moving], warning = _budget.fit(self.plan, self._share, moving, tiling)
            if warning:
                warn_once(warning, set())
        return self._fitted[moving]

    def _run(self, planned: Plan, *inputs: Any) -> list[jax.Array]:
        """Returns outputs of exactly the promised types."""
        graph, half, is_plain = planned.graph, planned.rules.half, planned is self._plain
        given = zip(inputs, graph.inputs, planned.in_formats, strict=True)
        operands = [_in_dtype(x, format.dtype if format else v.dtype) for x, v, format in given]
        promised = list(zip(graph.outputs, self._dtypes, strict=True))
        formats = tuple(half if v.dtype != dtype == half.dtype else None for v, dtype in promised)
        program = emit(planned, formats, not is_plain)
        program = _for_decoding(program, planned.rules) if is_plain else program
        outputs = interpreter.run(program, operands)
        return [_with_type(x, v, dtype) for x, (v, dtype) in zip(outputs, promised, strict=True)]


def run_widened(traced: Traced) -> list[Any]:
    """Runs the function as written, on arguments that may be half."""
    graph = build.build(traced.jaxpr)
    inputs = [_in_dtype(x, v.dtype) for x, v in zip(traced.inputs, graph.inputs, strict=True)]
    outputs = interpreter.run(_motion.sink_expansions(graph), inputs)
    return list(map(_with_type, outputs, graph.outputs, _output_dtypes(graph, traced.inputs)))


def survey(graph: Graph, policy: Policy) -> tuple[Analysis, uses.Uses]:
    """Who reads each value, if in-place updates of the inputs came back in the inputs' dtypes."""
    rules = rules_of(policy)._replace(differentiated=False)
    graph = _marked(graph, policy)[0]
    graph = _fuse.fuse(
        graph, rules.fusing._replace(attention="off", tile_bytes=None, moves_scales=False)
    )
    updates = updated_inputs(graph)
    out_uses = tuple(uses.RETURNED if i is None else uses.WRITTEN_BACK for i in updates)
    analysis = analyze(graph, rules, Context.of_function(graph, rules).in_facts)
    return analysis, uses.find_uses(analysis, out_uses)


def _for_decoding(graph: Graph, rules: Rules) -> Graph:
    """What only a CPU needs. It follows the plan, so roundings are the same on every device."""
    if rules.fusing.device.platform != "cpu":
        return graph
    graph = _motion.read_stacks_in_place(graph)
    keeps_floats = stablehlo.CPU_UPDATES_BFLOAT16 or marks.is_read_again()
    return graph if keeps_floats else _motion.carry_caches_as_bits(graph)


def _output_dtypes(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    if not any(v.is_float32 and is_half(x) for v, x in zip(graph.inputs, inputs, strict=True)):
        return [v.dtype for v in graph.outputs]
    pairs = zip(graph.outputs, updated_inputs(graph), strict=True)
    return [v.dtype if i is None or not is_half(inputs[i]) else inputs[i].dtype for v, i in pairs]


def _context(graph: Graph, rules: Rules, halves: Sequence[Any], dtypes: Sequence[Any]) -> Context:
    """`halves` has the dtype of each input that is given in half, and `None` for the others."""
    context, half = Context.of_function(graph, rules), rules.half
    stored = [d if v.is_float32 else None for v, d in zip(graph.inputs, halves, strict=True)]
    if all(dtype is None for dtype in stored):
        return context
    pairs = zip(graph.outputs, dtypes, strict=True)
    context = context._replace(
        out_uses=tuple(
            uses.STORED if v.dtype != dtype == half.dtype else uses.RETURNED for v, dtype in pairs
        )
    )
    plain = analyze(graph, rules._replace(differentiated=False), context.in_facts)
    found = uses.find_uses(plain, context.out_uses)
    # One in the other half dtype is converted at once if it would be anyway, and else widened.
    in_half = [
        dtype is not None and (dtype == half.dtype or found.of(v).is_storable)
        for v, dtype in zip(graph.inputs, stored, strict=True)
    ]
    return context._replace(in_formats=tuple(half if flag else None for flag in in_half))


def _sums_gradients(node: Node) -> bool:
    call = node.call
    return bool(call and call.kind is Kind.LOOP and call.transposable and node.holds_products)


def _marked(graph: Graph, policy: Policy) -> tuple[Graph, list[tuple[Reason, str]]]:
    globs = {Reason.KEEP_FLOAT32: policy.keep_float32}
    if policy.dtype == "float8":
        globs |= {
            Reason.KEEP_BFLOAT16: policy.keep_bfloat16,
            Reason.FORCE_FLOAT8: policy.force_float8,
        }
    return paths.keep(graph, globs, policy.ops)


def rules_of(policy: Policy) -> Rules:
    half = half_dtype(policy)
    fusing = _fuse.Options(
        half=half,
        overridden=frozenset(policy.ops),
        guards=policy.guards,
        moves_scales=policy.guards and half == "float16",
        attention=policy.attention,
        tile_bytes=policy.tile_bytes,
        device=Device.named(policy.device),
    )
    overrides = tuple(policy.ops.items())
    return Rules(Format(half), fusing, overrides, policy.guards, float8=policy.dtype == "float8")


def _in_dtype(x: Any, dtype: Any) -> Any:
    return cast(x, dtype) if is_half(x) and x.dtype != dtype else x


def _with_type(x: Any, traced: Value, dtype: Any) -> Any:
    weak = traced.aval.weak_type and dtype == traced.dtype
    is_right = isinstance(x, jax.Array) and (x.dtype, jax.typeof(x).weak_type) == (dtype, weak)
    return x if is_right else cast(x, dtype, weak)
