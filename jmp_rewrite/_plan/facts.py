"""The forward analysis: each op's class, and what is known of each value from how it was made."""

import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Graph, Node, Value, memoized
from jmp_rewrite._ir.ops import Family, OpClass
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan import terms
from jmp_rewrite._plan.rules import Rules
from jmp_rewrite._plan.terms import Terms


class Origin(enum.IntEnum):
    """What a value is made from. Mixing two gives the later one."""

    EXACT = enum.auto()  # A constant that half holds exactly.
    IN_RANGE = enum.auto()  # A constant that half holds after rounding.
    CONSTANT = enum.auto()  # Any other constant, such as a mask's -1e9 or an epsilon.
    POSITIONS = enum.auto()  # Arithmetic on iota.
    DATA = enum.auto()
    ACTIVATION = enum.auto()  # Data that has been through a product.


class Rounded(enum.IntEnum):
    """Whether a value has half's relative error already, so that rounding it adds little."""

    NO = enum.auto()
    IF_TOLERATED = enum.auto()  # From a matmul, which returns float32 where that is needed.
    ALWAYS = enum.auto()  # From a convolution, or from the function's own half value.


class Fact(NamedTuple):
    origin: Origin = Origin.DATA
    rounded: Rounded = Rounded.NO
    bounded: bool = False  # No input can be a mask or an epsilon outside half's range.
    small: bool = False  # Made by broadcasting, or from booleans: it does not count as full-size.
    tangent: bool = False  # In a custom JVP rule, it is linear in the tangents.
    terms: Terms = Terms()

    @property
    def is_activation(self) -> bool:
        return self.origin is Origin.ACTIVATION


INPUT = Fact()
COMPUTED = Fact(Origin.ACTIVATION)
HALF = Fact(Origin.ACTIVATION, Rounded.ALWAYS, bounded=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    graph: Graph
    rules: Rules
    facts: dict[Value, Fact]
    classes: dict[Node, tuple[OpClass | None, Reason]] = dataclasses.field(default_factory=dict)
    bodies: dict[Node, tuple["Analysis", ...]] = dataclasses.field(default_factory=dict)
    # The one full-size value that each is an elementwise function of, where there is one.
    sources: dict[Value, Value] = dataclasses.field(default_factory=dict)
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def fact(self, value: Value) -> Fact:
        if value.scalar is not None:
            return _constant_fact(value.scalar, self.rules.half.dtype)
        return self.facts.get(value, INPUT)

    def is_full_size(self, operand: Value, result: Value) -> bool:
        """Whether an operand is data with an element for each of the result's."""
        fact = self.fact(operand)
        return fact.origin >= Origin.DATA and not fact.small and operand.shape == result.shape

    def full_size_operands(self, node: Node) -> list[Value]:
        return [v for v in node.inputs if v.is_inexact and self.is_full_size(v, node.outputs[0])]

    def fill_fact(self, node: Node) -> Fact:
        """Of the constant that a gather returns out of bounds. Zero for other ops."""
        fill = node.params.get("fill_value") if node.outputs[0].is_float32 else None
        return _constant_fact(float(fill or 0), self.rules.half.dtype)


@memoized
def analyze(graph: Graph, rules: Rules, inputs: tuple[Fact, ...]) -> Analysis:
    analysis = Analysis(graph, rules, dict(zip(graph.inputs, inputs, strict=True)))
    for node in graph.nodes:
        operands = [analysis.fact(v) for v in node.inputs]
        if node.call:
            results = _of_call(analysis, node, operands)
        else:
            op_class, _ = analysis.classes[node] = _classify(rules, node, operands)
            _note_source(analysis, node)
            results = [_of_result(analysis, node, op_class, operands, v) for v in node.outputs]
        if any(fact.tangent for fact in operands):
            results = [fact._replace(tangent=True) for fact in results]
        analysis.facts.update(zip(node.outputs, results, strict=True))
    return analysis


def expands(node: Node) -> bool:
    return node.name in ("broadcast_in_dim", "tile") and node.inputs[0].size != node.outputs[0].size


def _classify(rules: Rules, node: Node, operands: Sequence[Fact]) -> tuple[OpClass | None, Reason]:
    op_class, reason = rules.classify(node)
    if op_class is not OpClass.ALLOW or not node.is_product:
        return op_class, reason
    if node.name == "dot_general" and not products.contracting_axes(node)[0]:
        return None, Reason.OUTER_PRODUCT
    if not rules.guards:
        return op_class, reason
    if node.name == "dot_general" and _is_geometry(node):
        return None, Reason.GEOMETRY
    if any(fact.origin is Origin.POSITIONS for fact in operands[:2]):
        return None, Reason.POSITIONS
    return op_class, reason


def _is_geometry(dot: Node) -> bool:
    if products.contraction_size(dot) > products.MAX_GEOMETRY_CONTRACTION:
        return False
    if not (dot.site and dot.site.backward and not dot.site.recomputed):
        return True
    # A layer's weight gradient contracts the batch, which may be small too.
    return (
        min(products.free_size(dot, 0), products.free_size(dot, 1))
        <= products.MAX_GEOMETRY_CONTRACTION
    )


def _of_call(analysis: Analysis, node: Node, operands: list[Fact]) -> list[Fact]:
    call = node.call
    assert call is not None
    for i in call.carried:
        operands[i] = COMPUTED._replace(tangent=any(fact.tangent for fact in operands))
    bodies = analysis.bodies[node] = tuple(
        analyze(body, analysis.rules, tuple(operands[i] for i in branch.operands))
        for body, branch in zip(node.bodies, call.branches, strict=True)
    )
    returning = [body for body, branch in zip(bodies, call.branches, strict=True) if branch.returns]
    return [
        COMPUTED
        if i < len(call.carried)
        else _either([body.fact(body.graph.outputs[i]) for body in returning])
        for i in range(len(node.outputs))
    ]


def _note_source(analysis: Analysis, node: Node) -> None:
    if node.op.elementwise:
        sources = {analysis.sources.get(v, v) for v in analysis.full_size_operands(node)}
        if len(sources) == 1:
            analysis.sources[node.outputs[0]] = sources.pop()


def _of_result(
    analysis: Analysis, node: Node, op_class: OpClass | None, operands: list[Fact], result: Value
) -> Fact:
    if node.name == "iota":
        return Fact(Origin.POSITIONS)
    if node.is_product:
        made = HALF if op_class is OpClass.ALLOW else COMPUTED
        if op_class is OpClass.ALLOW and products.can_return_float32(node):
            made = made._replace(rounded=Rounded.IF_TOLERATED)
        return made._replace(terms=terms.of_product(node, [fact.terms for fact in operands]))
    if op_class is OpClass.ALLOW:
        return HALF
    origin = max([Origin.CONSTANT, *(fact.origin for fact in operands)])
    if result.dtype == np.bool_ or node.op.family is Family.RANK or not node.op.op_class:
        # Neither a comparison of positions nor their order is a table of positions.
        return Fact(max(origin, Origin.DATA))
    fact = (_moved if op_class is OpClass.CLEAR else _computed)(analysis, node, op_class, result)
    if fact.origin < Origin.DATA:
        return fact
    data = [(v, f) for v, f in zip(node.inputs, operands, strict=True) if v.is_inexact]
    return fact._replace(
        terms=terms.of_result(node, [(v, f.terms, f.is_activation) for v, f in data])
    )


def _moved(analysis: Analysis, node: Node, op_class: OpClass | None, result: Value) -> Fact:
    """What is known of a clear op's result, whose elements are its operands' own."""
    source = analysis.fact(node.inputs[0])
    if node.is_cast and not node.inputs[0].is_float32:
        if node.inputs[0].dtype == np.bool_:
            return Fact(bounded=True, small=True)
        if node.inputs[0].dtype == analysis.rules.half.dtype:
            return HALF
        return Fact(source.origin, small=source.small)
    values = [v for v in node.inputs if v.dtype == result.dtype] or node.inputs
    fact = _either([*map(analysis.fact, values), analysis.fill_fact(node)])
    sized = [v for v in values if v.shape == result.shape or not node.op.elementwise]
    fact = fact._replace(small=all(analysis.fact(v).small for v in sized) or expands(node))
    picked_by_data = any(analysis.fact(v).origin >= Origin.DATA for v in node.inputs)
    if fact.origin is Origin.POSITIONS and picked_by_data:
        return fact._replace(origin=Origin.DATA)
    if node.op.family is Family.CLIP and any(v.scalar not in (None, 0) for v in values):
        return fact._replace(rounded=Rounded.NO)  # It saturates.
    return fact


def _either(facts: Sequence[Fact]) -> Fact:
    """What is known of a value whose elements come from any of these."""
    if len(facts) == 1:
        return facts[0]
    return Fact(
        origin=max(fact.origin for fact in facts),
        rounded=min((f.rounded for f in facts if f.origin > Origin.CONSTANT), default=Rounded.NO),
        bounded=all(fact.bounded for fact in facts),
        small=all(fact.small for fact in facts),
        terms=terms.union([fact.terms for fact in facts]),
    )


def _computed(analysis: Analysis, node: Node, op_class: OpClass | None, result: Value) -> Fact:
    operands = [analysis.fact(v) for v in node.inputs]
    origin = max(Origin.CONSTANT, *(fact.origin for fact in operands))
    if node.name == "reduce_window_sum" and op_class is OpClass.DENY:
        # The sum itself is never stored in half, but an average pool's result may be.
        return operands[0]._replace(origin=origin)
    full_size = analysis.full_size_operands(node)
    small = node.op.elementwise and not full_size and result.is_inexact
    if op_class is not OpClass.INFER:
        return Fact(origin, small=small)
    # A square or a reciprocal of a value in range need not be in range.
    grows = terms.is_square(node) or (node.name == "div" and operands[1].origin >= Origin.DATA)
    bounded = not grows and all(fact.bounded for fact in operands)
    return Fact(origin, _rounded(analysis, node, full_size), bounded, small)


def _rounded(analysis: Analysis, node: Node, full_size: Sequence[Value]) -> Rounded:
    """Near a constant, as after `sigmoid` or in `1 - x`, what matters is far below the value."""
    found = [analysis.fact(v).rounded for v in full_size] or [Rounded.NO]
    match node.op.family:
        case Family.ADD if all(v.scalar in (None, 0) for v in node.inputs):
            return min(found)
        case Family.SCALE if node.name == "mul" and node.outputs[0] in analysis.sources:
            return max(found)  # A value times its own gate, as in SiLU.
        case Family.SCALE | Family.CLIP | Family.NORMALIZE:
            return min(found)
    return Rounded.NO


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
