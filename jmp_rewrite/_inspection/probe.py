"""Runs a rewritten program in float32, and lets a probe see each value that it rounds to half.

Nothing is rounded unless the probe does it, so one overflow cannot poison what follows.
"""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_rewrite import _compat
from jmp_rewrite._compat import Kind
from jmp_rewrite._inspection import iterations
from jmp_rewrite._inspection.iterations import Iteration, Scan
from jmp_rewrite._inspection.walk import Visit, walk
from jmp_rewrite._ir import interpreter, ops
from jmp_rewrite._ir.graph import FLOAT32, HALVES, Builder, Function, Graph, Node, Value
from jmp_rewrite._ir.ops import OpClass
from jmp_rewrite._kernels import float8

# From a value, its rounding and its setting if it has one, to the value that the program goes on
# with, and statistics.
Probe = Callable[..., tuple[Any, Any]]
Settings = Callable[[Iteration], Sequence[float]]  # One for each rounding.
Recorder = Callable[[int, Iteration, Any], None]  # Takes a rounding's index and statistics.
# By default XLA skips some roundings, and polishes machine code that here runs a few times only.
COMPILER_OPTIONS = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 1}
_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")


class Pass(enum.IntEnum):
    """Which pass a value belongs to. One that is made from several belongs to the latest."""

    FORWARD = 0
    INNER_BACKWARD = 1  # Of a gradient inside the loss, which no loss scale reaches.
    BACKWARD = 2


class Rounding(NamedTuple):
    """An operand or a result that is half."""

    visit: Visit
    dtype: np.dtype
    operand: int | None
    belongs_to: Pass
    first: bool = True  # Otherwise an earlier op rounded it, and this product reads it.
    scans: tuple[Scan, ...] = ()  # Those around it, outermost first.

    @property
    def cotangent(self) -> bool:
        return self.belongs_to is not Pass.FORWARD

    @property
    def scaled(self) -> bool:
        """Whether a loss scale multiplies it."""
        return self.belongs_to is Pass.BACKWARD

    @property
    def saturates(self) -> bool:
        return self.visit.node.name == "saturating_cast" or self.is_float8

    @property
    def is_float8(self) -> bool:
        return self.dtype.itemsize == 1


class Probed:
    """One compiled program for any settings, which it fetches from the host as it runs."""

    def __init__(self, program: Graph, probe: Probe, has_settings: bool = False) -> None:
        self.roundings: list[Rounding] = []
        self.probe, self.has_settings = probe, has_settings
        self.has_scaled = False
        self.loss_scale = 1.0  # That of the program's own `scaled`, once it has run.
        # Otherwise no gradient is inside another, even if forward mode goes over one.
        self.ends_in_reverse_mode = any(map(_is_in_last_transpose, walk(program)))
        self._settings: Settings | None = None
        self._record: Recorder | None = None
        graph = _Body(self, ()).build(program, None, [Pass.FORWARD] * len(program.inputs))

        @functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
        def widened(inputs: Sequence[Any]) -> list[Any]:
            pairs = zip(inputs, program.inputs, strict=True)
            return interpreter.run(graph, [x.astype(FLOAT32) if v.is_half else x for x, v in pairs])

        self._program = widened

    def __call__(
        self,
        inputs: Sequence[Any],
        settings: Settings | None = None,
        record: Recorder | None = None,
    ) -> list[Any]:
        self._settings, self._record = settings, record
        outputs = jax.block_until_ready(self._program(list(inputs)))
        jax.effects_barrier()
        return outputs

    def fetch_settings(self, indices: Sequence[int], *iteration: Any) -> list[Any]:
        """A scalar for each of these roundings.

        Slices of one array would make each layer's kernels differ, and XLA compile them all.
        """

        def fetch(*iteration: Any) -> list[Any]:
            assert self._settings is not None
            given = self._settings(tuple(map(int, iteration)))
            return [np.float32(given[index]) for index in indices]

        shapes = [jax.ShapeDtypeStruct((), np.float32)] * len(indices)
        # It is pure within a run, and an explicit mesh takes no `io_callback`.
        return [dict(zip(indices, jax.pure_callback(fetch, shapes, *iteration), strict=True))]

    def report(self, indices: Sequence[int], *operands: Any) -> list[Any]:
        """Takes the statistics of these roundings, and then the iteration."""

        def record(statistics: Sequence[Any], iteration: Sequence[Any]) -> None:
            for index, found in zip(indices, statistics, strict=True):
                if self._record and found is not None:
                    self._record(index, tuple(map(int, iteration)), found)

        if jax.tree.leaves(statistics := operands[: len(indices)]):
            jax.debug.callback(record, statistics, operands[len(indices) :])
        return []

    def report_scale(self, scale: Any) -> list[Any]:
        jax.debug.callback(lambda s: setattr(self, "loss_scale", float(np.max(s))), scale)
        return []


def _is_in_last_transpose(visit: Visit) -> bool:
    names = visit.site.name_stack
    return names is not None and _compat.derivatives(names)[:1] == ["transpose"]


def rounded(x: Any, rounding: Rounding) -> Any:
    """The float32 values that are left of `x`."""
    if rounding.is_float8:
        return float8.rounded(x, rounding.dtype, rounding.visit.node.params["summed"])
    return x.astype(rounding.dtype).astype(FLOAT32)


class _Body:
    """The function, or the body of a loop, branch or `shard_map`. Other calls are inlined."""

    def __init__(self, owner: Probed, scans: tuple[Scan, ...]) -> None:
        self.owner, self.builder, self.scans = owner, Builder(), scans
        self._iteration = [Value(iterations.INDEX) for _ in scans]
        self._passes: dict[Value, Pass] = defaultdict(lambda: Pass.FORWARD)
        self._rounded_for: dict[Value, str] = {}
        self._settings: list[Value] = []  # All of them as one value, once a probe needs them.
        self._indices: list[int] = []  # Of its roundings.
        self._statistics: list[Value] = []

    def build(self, graph: Graph, caller: Visit | None, passes: Sequence[Pass]) -> Graph:
        """The result takes the graph's inputs, and then the index in each scan."""
        inputs = [Value(_wide_aval(v)) for v in graph.inputs]
        self._passes.update(zip(inputs, passes, strict=True))
        outputs = self._inline(graph, inputs, caller)
        report = Function("report", functools.partial(self.owner.report, self._indices))
        self.builder.add(report, [*self._statistics, *self._iteration], [], None)
        return Graph([*inputs, *self._iteration], self.builder.nodes, outputs)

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
            results = self._call(visit, operands, avals)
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
        if node.name == "scale_cotangent" and not self.owner.has_scaled:
            self.owner.has_scaled = True
            self.builder.add(Function("report", self.owner.report_scale), operands[1:], [], None)
        if node.name == "optimization_barrier":
            self._passes.update(zip(results, [self._passes[v] for v in operands], strict=True))
        else:
            self._passes.update(dict.fromkeys(results, self._pass_of_results(visit, operands)))
        return results

    def _call(self, visit: Visit, operands: list[Value], avals: Sequence[Any]) -> Sequence[Value]:
        node, call = visit.node, visit.node.call
        assert call is not None
        scans = iterations.scans_inside(node, self.scans, len(self.owner.roundings))
        bodies = [
            _Body(self.owner, scans).build(
                body, visit, [self._passes[operands[i]] for i in branch.operands]
            )
            for body, branch in zip(node.bodies, call.branches, strict=True)
        ]
        if not scans:
            return self.builder.copy(node, operands, avals, bodies=bodies)
        numbered = Function(node.name, functools.partial(iterations.bind, node, bodies))
        return self.builder.add(numbered, [*operands, *self._iteration], avals, node.site)

    def _pass_of_results(self, visit: Visit, operands: Sequence[Value]) -> Pass:
        """Some ops of a backward pass only recompute, or move a saved value.

        Their operands decide, as in a second derivative their transposes have the same sites.
        """
        node = visit.node
        moves_half = node.op.family is ops.Family.MOVE and all(v.is_half for v in node.inputs)
        if not visit.site.backward:
            return Pass.FORWARD
        if visit.site.recomputed or (moves_half and all(v.scalar is None for v in operands)):
            return max((self._passes[v] for v in operands), default=Pass.FORWARD)
        is_last = _is_in_last_transpose(visit) or not self.owner.ends_in_reverse_mode
        return Pass.BACKWARD if is_last else Pass.INNER_BACKWARD

    def _round_operand(self, visit: Visit, value: Value) -> Value:
        operand, dtype = visit.note.operand, visit.node.outputs[0].dtype
        is_a_result = operand is None or not visit.site.backward
        belongs_to = self._pass_of_results(visit, [value]) if is_a_result else self._passes[value]
        result = self._see(value, Rounding(visit, dtype, operand, belongs_to))
        self._rounded_for[result] = visit.path
        return result

    def _in_float32(
        self, visit: Visit, operands: list[Value], avals: Sequence[Any]
    ) -> Sequence[Value]:
        node = visit.node
        for i, v in enumerate(node.inputs if visit.is_rewritten and node.is_product else ()):
            if v.is_half and self._rounded_for.get(operands[i]) != visit.path:
                read = Rounding(visit, v.dtype, i, self._passes[operands[i]], first=False)
                operands[i] = self._see(operands[i], read)
        wide = {k: FLOAT32 for k in _DTYPE_PARAMS if (node.params.get(k) or FLOAT32) in HALVES}
        results = self.builder.copy(node, operands, avals, params={**node.params, **wide})
        if not visit.is_rewritten or node.op.op_class in (OpClass.CLEAR, None):
            return results
        belongs_to = self._pass_of_results(visit, operands)
        return [
            self._see(result, Rounding(visit, v.dtype, None, belongs_to)) if v.is_half else result
            for v, result in zip(node.outputs, results, strict=True)
        ]

    def _see(self, value: Value, rounding: Rounding) -> Value:
        if not value.size or (_is_exact(value, rounding.dtype) and not rounding.cotangent):
            return value
        owner, index = self.owner, len(self.owner.roundings)
        owner.roundings.append(rounding._replace(scans=self.scans))
        self._indices.append(index)
        if owner.has_settings and not self._settings:
            fetch = Function("settings", functools.partial(owner.fetch_settings, self._indices))
            self._settings += self.builder.add(fetch, self._iteration, [None], None)

        def probe(x: Any, *settings: Any) -> Sequence[Any]:
            return owner.probe(jnp.asarray(x), rounding, *(all[index] for all in settings))

        operands, site = [value, *self._settings], rounding.visit.node.site
        result, found = self.builder.add(
            Function("probe", probe), operands, [value.aval, None], site
        )
        self._statistics.append(found)
        self._passes[result] = rounding.belongs_to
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
