"""Runs a rewritten program in float32, and lets a probe see each value that it rounds to half.

Nothing is rounded unless the probe does it, so one overflow cannot poison what follows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jmp_rewrite._compat import Kind
from jmp_rewrite._inspection.walk import Visit
from jmp_rewrite._ir import interpreter, ops
from jmp_rewrite._ir.graph import FLOAT32, HALVES, Builder, Function, Graph, Node, Value
from jmp_rewrite._ir.ops import OpClass
from jmp_rewrite._kernels import float8

# From a value, its rounding's setting and the half dtype, to the value that the program goes on
# with, and statistics.
Probe = Callable[[Any, Any, np.dtype], tuple[Any, Any]]
_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")


class Rounding(NamedTuple):
    """An operand or a result that is half."""

    visit: Visit
    dtype: np.dtype
    operand: int | None
    cotangent: bool  # A loss scale multiplies it.
    first: bool = True  # Otherwise an earlier op rounded it, and this product reads it.

    @property
    def saturates(self) -> bool:
        return self.visit.node.name == "saturating_cast" or self.is_float8

    @property
    def is_float8(self) -> bool:
        return self.dtype.itemsize == 1


class Probed:
    """One compiled program for any settings, which it fetches from the host as it runs."""

    def __init__(self, program: Graph, probe: Probe) -> None:
        self.roundings: list[Rounding] = []
        self.probe, self.settings = probe, np.zeros(0, np.float32)
        self._record: Callable[[int, Any], None] = lambda index, statistics: None
        graph = _Body(self).build(program, None, [False] * len(program.inputs))

        @jax.jit
        def widened(inputs: Sequence[Any]) -> list[Any]:
            pairs = zip(inputs, program.inputs, strict=True)
            return interpreter.run(graph, [x.astype(FLOAT32) if v.is_half else x for x, v in pairs])

        self._program = widened

    def __call__(
        self,
        inputs: Sequence[Any],
        settings: Sequence[float],
        record: Callable[[int, Any], None] = lambda index, statistics: None,
    ) -> list[Any]:
        self.settings, self._record = np.asarray(settings, np.float32), record
        outputs = jax.block_until_ready(self._program(list(inputs)))
        jax.effects_barrier()
        return outputs

    def report(self, indices: Sequence[int], statistics: Any) -> None:
        for index, row in zip(indices, np.asarray(statistics, np.float64), strict=True):
            self._record(index, row)


def rounded(x: Any, half: np.dtype) -> Any:
    """`x.astype(half).astype(float32)`, in a form that XLA does not remove."""
    if half.itemsize == 1:
        return float8.rounded(x, half)
    info = jnp.finfo(half)
    normal = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    if info.nexp == 8:
        return normal
    step = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / step) * step, normal)


class _Body:
    """The function, or the body of a loop, branch or `shard_map`. Other calls are inlined."""

    def __init__(self, owner: Probed) -> None:
        self.owner, self.builder = owner, Builder()
        self._cotangents: set[Value] = set()
        self._rounded_for: dict[Value, str] = {}
        self._settings: Value | None = None
        self._statistics: dict[int, Value] = {}

    def build(self, graph: Graph, caller: Visit | None, cotangents: Sequence[bool]) -> Graph:
        inputs = [Value(_wide_aval(v)) for v in graph.inputs]
        self._cotangents.update(v for v, flag in zip(inputs, cotangents, strict=True) if flag)
        outputs = self._inline(graph, inputs, caller)
        report = functools.partial(_report, self.owner, list(self._statistics))
        self.builder.add(Function("report", report), list(self._statistics.values()), [], None)
        return Graph(inputs, self.builder.nodes, outputs)

    def _inline(self, graph: Graph, inputs: Sequence[Value], caller: Visit | None) -> list[Value]:
        def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            found = Visit.of(node, graph, caller)
            return self._visit(found, list(map(self._wide_constant, operands)))

        return list(map(self._wide_constant, self.builder.inline(graph, inputs, visit)))

    def _visit(self, visit: Visit, operands: list[Value]) -> Sequence[Value]:
        node, avals = visit.node, list(map(_wide_aval, visit.node.outputs))
        if node.call and node.call.kind not in (Kind.LOOP, Kind.REGION):
            return self._inline(node.bodies[0], operands, visit)
        if node.call:
            bodies = [
                _Body(self.owner).build(
                    body, visit, [operands[i] in self._cotangents for i in b.operands]
                )
                for body, b in zip(node.bodies, node.call.branches, strict=True)
            ]
            results = self.builder.copy(node, operands, avals, bodies=bodies)
        elif visit.is_rewritten and (node.rounds or node.name == "quantize"):
            return [self._round_operand(visit, operands[0])]
        elif node.widens or (visit.note.added and node.name == "reduce_precision"):
            return operands
        elif not any(v.is_half for v in (*node.inputs, *node.outputs)):
            results = self.builder.copy(node, operands)
        elif node.op is ops.UNKNOWN or node.params.get("update_jaxpr") or node.is_cast:
            as_traced = Function(node.name, functools.partial(_as_traced, node))
            results = self.builder.add(as_traced, operands, avals, node.site)
        else:
            results = self._in_float32(visit, operands, avals)
        if visit.computes_cotangents:
            self._cotangents.update(results)
        return results

    def _round_operand(self, visit: Visit, value: Value) -> Value:
        operand = visit.note.operand
        cotangent = visit.computes_cotangents and (operand is None or value in self._cotangents)
        result = self._see(value, Rounding(visit, visit.node.outputs[0].dtype, operand, cotangent))
        self._rounded_for[result] = visit.path
        return result

    def _in_float32(
        self, visit: Visit, operands: list[Value], avals: Sequence[Any]
    ) -> Sequence[Value]:
        node = visit.node
        for i, v in enumerate(node.inputs if visit.is_rewritten and node.is_product else ()):
            if v.is_half and self._rounded_for.get(operands[i]) != visit.path:
                cotangent = operands[i] in self._cotangents
                operands[i] = self._see(operands[i], Rounding(visit, v.dtype, i, cotangent, False))
        wide = {k: FLOAT32 for k in _DTYPE_PARAMS if (node.params.get(k) or FLOAT32) in HALVES}
        results = self.builder.copy(node, operands, avals, params={**node.params, **wide})
        if not visit.is_rewritten or node.op.op_class in (OpClass.CLEAR, None):
            return results
        return [
            self._see(result, Rounding(visit, v.dtype, None, visit.computes_cotangents))
            if v.is_half
            else result
            for v, result in zip(node.outputs, results, strict=True)
        ]

    def _see(self, value: Value, rounding: Rounding) -> Value:
        if not value.size or (_is_exact(value, rounding.dtype) and not rounding.cotangent):
            return value
        owner, index = self.owner, len(self.owner.roundings)
        owner.roundings.append(rounding)
        if self._settings is None:
            fetch = Function("settings", functools.partial(_fetch_settings, owner))
            (self._settings,) = self.builder.add(fetch, [], [None], None)
        probe = Function(
            "probe", lambda x, all: owner.probe(jnp.asarray(x), all[index], rounding.dtype)
        )
        result, self._statistics[index] = self.builder.add(
            probe, [value, self._settings], [value.aval, None], rounding.visit.node.site
        )
        if rounding.cotangent:
            self._cotangents.add(result)
        return result

    def _wide_constant(self, value: Value) -> Value:
        return self.builder.cast(value, FLOAT32, None, None) if value.is_half else value


def _is_exact(value: Value, half: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        return value.scalar is not None and float(half.type(value.scalar)) == value.scalar


def _wide_aval(value: Value) -> Any:
    return value.aval_in(FLOAT32) if value.is_half else value.aval


def _as_traced(node: Node, *operands: Any) -> list[Any]:
    pairs = zip(operands, node.inputs, strict=True)
    results = interpreter.bind(node, [x.astype(v.dtype) if v.is_half else x for x, v in pairs])
    return [
        rounded(x.astype(FLOAT32), v.dtype) if v.is_half else x
        for x, v in zip(results, node.outputs, strict=True)
    ]


def _fetch_settings(owner: Probed) -> list[Any]:
    shape = jax.ShapeDtypeStruct((len(owner.roundings),), np.float32)
    return [io_callback(lambda: owner.settings, shape)]


def _report(owner: Probed, indices: Sequence[int], *statistics: Any) -> list[Any]:
    if statistics and statistics[0] is not None:
        jax.debug.callback(functools.partial(owner.report, indices), jnp.stack(statistics))
    return []
