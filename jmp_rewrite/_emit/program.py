"""Makes the rewritten program from a plan."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jmp_rewrite import _compat, _peephole
from jmp_rewrite._backward import run_with_derivative
from jmp_rewrite._emit import custom_rules, loops, stretches
from jmp_rewrite._emit.values import Values
from jmp_rewrite._ir.graph import FLOAT32, Builder, Function, Graph, Node, Value, memoized
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._kernels import products
from jmp_rewrite._kernels.casts import add_in_half, cast, saturating_cast_p, sent_in_half
from jmp_rewrite._plan.plan import Formats, Plan, Step, Store
from jmp_rewrite._plan.rules import Format

_STRETCH = Function("stretch", run_with_derivative)
_PASSED = Note(Reason.CALL)


@memoized
def emit(plan: Plan, out_formats: Formats, plans_derivative: bool) -> Graph:
    """With `plans_derivative` false, a custom rule decides what the backward pass saves."""
    graph = plan.graph
    inputs = [
        Value(_aval(v, format)) for v, format in zip(graph.inputs, plan.in_formats, strict=True)
    ]
    held = dict(zip(graph.inputs, inputs, strict=True))
    if plans_derivative:
        parts = stretches.split(plan)
        values = Values(held, (v for stretch in parts for v in stretch.inputs))
        for stretch in parts:
            _add_stretch(values, stretch, plan.rules.half.dtype)
    else:
        values = _emit_steps(plan.steps, held, False)
    outputs = [
        values.read(v, format, v.node.site if v.node else None, _PASSED)
        for v, format in zip(graph.outputs, out_formats, strict=True)
    ]
    emitted = Graph(inputs, values.builder.nodes, outputs)
    return (
        emitted
        if plans_derivative or plan.rules.differentiated
        else _peephole.finished(emitted, False)
    )


def _aval(traced: Value, format: Format | None) -> Any:
    return traced.aval_in(format.dtype) if format else traced.aval


def _add_stretch(values: Values, stretch: stretches.Stretch, half: np.dtype) -> None:
    site = stretch.steps[0].node.site
    operands = [values.read(v, values.format_of(v), site, _PASSED) for v in stretch.inputs]
    inputs = [Value(v.aval) for v in operands]
    held = dict(zip(stretch.inputs, inputs, strict=True))
    inner = _emit_steps(stretch.steps, held, not stretch.planned)
    graph = Graph(inputs, inner.builder.nodes, [held[v] for v in stretch.outputs])
    if stretch.planned:
        avals = [v.aval for v in graph.outputs]
        results = values.builder.add(_STRETCH, operands, avals, None, graph=graph, half=half)
    else:
        results = values.builder.inline(graph, operands)
    values.held.update(zip(stretch.outputs, results, strict=True))


def _emit_steps(steps: Sequence[Step], held: dict[Value, Value], plans_derivative: bool) -> Values:
    values = Values(held, (v for s in steps for v in itertools.compress(s.node.inputs, s.operands)))
    for step in steps:
        node = step.node
        operands = [
            values.read(v, format, node.site, step.note._replace(operand=i))
            for i, (v, format) in enumerate(zip(node.inputs, step.operands, strict=True))
        ]
        results = _add_op(values.builder, step, operands, plans_derivative)
        for v, result, store in itertools.zip_longest(node.outputs, results, step.stores):
            held[v] = _store(values.builder, step, result, store) if store else result
    return values


def _store(builder: Builder, step: Step, value: Value, store: Store) -> Value:
    site, note = step.node.site, Note(step.note.reason, store.reason, added=True)
    dtype = store.format.dtype
    if store.format.saturating:
        (value,) = builder.add(
            saturating_cast_p, [value], [value.aval_in(dtype)], site, note, dtype=dtype
        )
    else:
        value = builder.cast(value, dtype, site, note)
    return builder.barrier([value], site, note)[0] if store.pinned else value


def _add_op(
    builder: Builder, step: Step, operands: Sequence[Value], plans_derivative: bool
) -> Sequence[Value]:
    node = step.node
    if step.note.reason is Reason.WIDENED_LATER:
        return operands
    stored = next(filter(None, step.stores), None)
    changes: dict[str, Any] = dict(
        note=step.note._replace(detail=stored.reason) if stored else step.note
    )
    if step.bodies:
        changes |= _call(step, plans_derivative)
    elif step.is_half_product:
        changes |= _product(step)
    elif step.note.reason is Reason.EPILOGUE:
        changes["primitive"] = Function(node.name, add_in_half)
    elif step.sent:
        send = functools.partial(sent_in_half, node.primitive, half=step.sent.dtype)
        changes["primitive"] = Function(node.name, send)
    elif format := next(filter(None, step.results), None):
        changes["params"] = {**node.params, **_params_in(node, format.dtype)}
    return builder.copy(node, operands, list(map(_aval, node.outputs, step.results)), **changes)


def _call(step: Step, plans_derivative: bool) -> dict[str, Any]:
    call = step.node.call
    assert call is not None
    bodies = [
        emit(
            plan, step.results if branch.returns else (None,), plans_derivative and bool(call.bind)
        )
        for plan, branch in zip(step.bodies, call.branches, strict=True)
    ]
    bind = call.bind or functools.partial(custom_rules.bind, step, emit)
    bind = functools.partial(loops.bind, step.node) if loops.needs_a_rule(step) else bind
    return dict(bodies=bodies, call=call._replace(bind=bind))


def _product(step: Step) -> dict[str, Any]:
    node, (result,) = step.node, step.results
    half = step.operands[0]
    assert half is not None
    quantized = () if half.quantized is None else (half.quantized,) * 2
    params: dict[str, Any] = dict(
        product=products.Product(
            node.primitive, tuple(node.params.items()), half.dtype, quantized=quantized
        ),
        dtype=result.dtype if result else node.outputs[0].dtype,
    )
    if step.linear:
        return dict(primitive=products.half_product_p, params=params)
    params["float32_gradients"] = tuple(format is None for format in step.gradients)
    return dict(primitive=Function(node.name, products.multiply), params=params)


def _params_in(node: Node, dtype: np.dtype) -> dict[str, Any]:
    """The parameters that name float32, for an op that is to return another dtype."""
    if node.is_cast:
        return {"new_dtype": dtype, "weak_type": False}
    if node.op.takes_half:
        return {"out_dtype": dtype}
    if (combiner := node.params.get("update_jaxpr")) is None:
        return {}

    def combine(*scalars: Any) -> list[Any]:
        results = _compat.eval_jaxpr(combiner, *(cast(x, FLOAT32) for x in scalars))
        return [cast(x, dtype) for x in results]

    avals = [v.aval.update(dtype=dtype, weak_type=False) for v in combiner.invars]
    return {"update_jaxpr": _compat.trace_body(combine, avals, like=combiner)}
