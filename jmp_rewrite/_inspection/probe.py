"""Runs a rewritten program in float32, and lets a probe see each value that it rounds to half.

Nothing is rounded unless the probe does it, so one overflow cannot poison what follows.
"""

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmp_rewrite import _compat
from jmp_rewrite._boundary import is_half
from jmp_rewrite._compat import Aval, Kind
from jmp_rewrite._fuse.precision import wide
from jmp_rewrite._inspection import iterations
from jmp_rewrite._inspection.iterations import Scan
from jmp_rewrite._inspection.program import Program, compiled
from jmp_rewrite._inspection.walk import Visit
from jmp_rewrite._ir import interpreter, ops
from jmp_rewrite._ir.graph import FLOAT32, HALVES, Builder, Function, Graph, Node, Value
from jmp_rewrite._ir.ops import OpClass
from jmp_rewrite._kernels import float8

_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")


class Pass(enum.IntEnum):
    """Which pass a value belongs to. One that is made from several belongs to the latest."""

    FORWARD = 0
    INNER_BACKWARD = 1  # Of a gradient inside the loss, which no loss scale reaches.
    BACKWARD = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Rounding:
    """An operand or a result that is half."""

    visit: Visit
    dtype: np.dtype
    operand: int | None
    belongs_to: Pass
    scans: tuple[Scan, ...]  # Those around it, outermost first.
    first: bool = True  # Otherwise an earlier op rounded it, and this product reads it.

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
    def can_be_kept(self) -> bool:
        """A policy names ops. What is rounded for a loop is seen again by the products inside."""
        return self.visit.site.op not in ("scan", "while")

    @property
    def is_float8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def limit(self) -> float:
        """The largest magnitude that it holds. float8 is scaled to fit."""
        return np.inf if self.is_float8 else float(jnp.finfo(self.dtype).max)

    def apply(self, x: jax.Array) -> jax.Array:
        """The float32 values that are left of `x`."""
        if self.is_float8:
            return float8.rounded(x, self.dtype, self.visit.node.params["summed"])
        return x.astype(self.dtype).astype(FLOAT32)


# From a value, its rounding and the index in each scan, to the value that the program goes on with.
Probe = Callable[[jax.Array, Rounding, Sequence[jax.Array]], jax.Array]


class Probed:
    """A function of the flat arguments, which returns once the probe's callbacks have run."""

    def __init__(self, program: Program, probe: Probe) -> None:
        self.probe = probe
        self.roundings: list[Rounding] = []
        self.loss_scale: float | None = None  # That of its own `scaled`, if any, once it has run.
        # Otherwise no gradient is inside another, even if forward mode goes over one.
        self.ends_in_reverse_mode = any(map(_is_in_last_transpose, program.visits))
        inputs = {Value(v.aval): Pass.FORWARD for v in program.graph.inputs}
        self._run = compiled(program.traced, _Body(self, (), inputs).build(program.graph, None))

    def __call__(self, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        outputs = jax.block_until_ready(self._run(arguments))
        jax.effects_barrier()
        return outputs

    def report_scale(self, scale: jax.Array) -> list[jax.Array]:
        jax.debug.callback(lambda s: setattr(self, "loss_scale", float(np.max(s))), scale)
        return []


def _is_in_last_transpose(visit: Visit) -> bool:
    names = visit.site.name_stack
    return names is not None and _compat.derivatives(names)[:1] == ["transpose"]


class _Body:
    """The function, or the body of a loop, branch or `shard_map`. Other calls are inlined."""

    def __init__(self, owner: Probed, scans: tuple[Scan, ...], inputs: dict[Value, Pass]) -> None:
        self.owner, self.builder, self.scans = owner, Builder(), scans
        self._inputs, self._iteration = list(inputs), [Value(iterations.INDEX) for _ in scans]
        self._passes = defaultdict(lambda: Pass.FORWARD, inputs)
        self._rounded_for: dict[Value, str] = {}

    def build(self, graph: Graph, caller: Visit | None) -> Graph:
        """The result takes the graph's inputs, and then the index in each scan."""
        outputs = self._inline(graph, self._inputs, caller)
        return Graph([*self._inputs, *self._iteration], self.builder.nodes, outputs)

    def _inline(self, graph: Graph, inputs: Sequence[Value], caller: Visit | None) -> list[Value]:
        def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            return self._visit(Visit.of(node, graph, caller), self._widened(operands))

        return self._widened(self.builder.inline(graph, inputs, visit))

    def _widened(self, values: Sequence[Value]) -> list[Value]:
        """Only constants and the function's own inputs are still half."""
        return [self.builder.cast(v, FLOAT32, None, None) if v.is_half else v for v in values]

    def _visit(self, visit: Visit, operands: list[Value]) -> Sequence[Value]:
        node, avals = visit.node, list(map(wide, visit.node.outputs))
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
            results = self._in_float32(visit, operands)
        if node.name == "scale_cotangent" and self.owner.loss_scale is None:
            self.owner.loss_scale = 1.0
            self.builder.add(Function("report", self.owner.report_scale), operands[1:], [], None)
        if node.name == "optimization_barrier":
            self._passes.update(zip(results, [self._passes[v] for v in operands], strict=True))
        else:
            self._passes.update(dict.fromkeys(results, self._pass_of_results(visit, operands)))
        return results

    def _call(self, visit: Visit, operands: list[Value], avals: list[Aval]) -> Sequence[Value]:
        node, call = visit.node, visit.node.call
        assert call is not None
        scans = iterations.scans_inside(node, self.scans, len(self.owner.roundings))
        bodies = []
        for body, branch in zip(node.bodies, call.branches, strict=True):
            sources = zip(body.inputs, branch.operands, strict=True)
            inputs = {Value(wide(v)): self._passes[operands[i]] for v, i in sources}
            bodies.append(_Body(self.owner, scans, inputs).build(body, visit))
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
        result = self._see(value, Rounding(visit, dtype, operand, belongs_to, self.scans))
        self._rounded_for[result] = visit.path
        return result

    def _in_float32(self, visit: Visit, operands: list[Value]) -> Sequence[Value]:
        node, avals = visit.node, list(map(wide, visit.node.outputs))
        for i, v in enumerate(node.inputs if visit.is_rewritten and node.is_product else ()):
            if v.is_half and self._rounded_for.get(x := operands[i]) != visit.path:
                read = Rounding(visit, v.dtype, i, self._passes[x], self.scans, first=False)
                operands[i] = self._see(x, read)
        dtypes = {k: FLOAT32 for k in _DTYPE_PARAMS if (node.params.get(k) or FLOAT32) in HALVES}
        results = self.builder.copy(node, operands, avals, params={**node.params, **dtypes})
        if not visit.is_rewritten or node.op.op_class in (OpClass.CLEAR, None):
            return results
        belongs_to = self._pass_of_results(visit, operands)
        return [
            self._see(x, Rounding(visit, v.dtype, None, belongs_to, self.scans)) if v.is_half else x
            for v, x in zip(node.outputs, results, strict=True)
        ]

    def _see(self, value: Value, rounding: Rounding) -> Value:
        if not value.size or (_is_exact(value, rounding.dtype) and not rounding.cotangent):
            return value
        self.owner.roundings.append(rounding)
        probe = self.owner.probe
        op = Function("probe", lambda x, *iteration: [probe(jnp.asarray(x), rounding, iteration)])
        operands, site = [value, *self._iteration], rounding.visit.node.site
        (result,) = self.builder.add(op, operands, [value.aval], site)
        self._passes[result] = rounding.belongs_to
        return result


def _is_exact(value: Value, half: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        return value.scalar is not None and float(half.type(value.scalar)) == value.scalar


def _as_traced(node: Node, *operands: jax.Array) -> list[jax.Array]:
    """For an op that cannot be given other dtypes, and for the function's own casts."""
    pairs = zip(operands, node.inputs, strict=True)
    results = interpreter.bind(node, [x.astype(v.dtype) if v.is_half else x for x, v in pairs])
    return [x.astype(FLOAT32) if is_half(x) else x for x in results]
