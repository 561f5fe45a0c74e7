"""The forward analysis: each op's class, its form, and the facts about each value."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmp_rewrite._compat import Kind
from jmp_rewrite._ir import products, spellings
from jmp_rewrite._ir.graph import Graph, Node, Value, memoized
from jmp_rewrite._ir.ops import Family, OpClass
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan import differences, forms, guards, term_rules, terms
from jmp_rewrite._plan.differences import Provenance
from jmp_rewrite._plan.facts import COMPUTED, HALF, INPUT, Fact, Origin, Rounded
from jmp_rewrite._plan.forms import Form
from jmp_rewrite._plan.rules import Rules
from jmp_rewrite._plan.terms import Term, Terms

_STATE = COMPUTED._replace(is_stream=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    graph: Graph
    rules: Rules
    facts: dict[Value, Fact]
    classes: dict[Node, tuple[OpClass | None, Reason]] = dataclasses.field(default_factory=dict)
    bodies: dict[Node, tuple["Analysis", ...]] = dataclasses.field(default_factory=dict)
    forms: dict[Node, Form] = dataclasses.field(default_factory=dict)
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def fact(self, value: Value) -> Fact:
        if value.scalar is not None:
            return _constant_fact(value.scalar, self.rules.half.dtype)
        return self.facts.get(value) or INPUT.named(value)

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
    given = zip(graph.inputs, inputs, strict=True)
    analysis = Analysis(graph, rules, {v: f if f.original else f.named(v) for v, f in given})
    for node in graph.nodes:
        operands = [analysis.fact(v) for v in node.inputs]
        results = (_of_call if node.call else _of_op)(analysis, node, operands)
        if any(fact.tangent for fact in operands):
            results = [fact._replace(tangent=True) for fact in results]
        analysis.facts.update(zip(node.outputs, results, strict=True))
    return analysis


def expands(node: Node) -> bool:
    return node.name in ("broadcast_in_dim", "tile") and node.inputs[0].size != node.outputs[0].size


def _of_call(analysis: Analysis, node: Node, operands: list[Fact]) -> list[Fact]:
    call = node.call
    assert call is not None
    state = _STATE._replace(tangent=any(fact.tangent for fact in operands))
    # A body knows only which operands are related, so calls that are alike share its analysis.
    numbers: dict[Hashable, int] = {}
    number = lambda name: numbers.setdefault(name, len(numbers) + 1)
    passed = [
        (
            _iterated(state, fact).named((node, i))
            if i in call.carried
            else fact._replace(original=fact.original or v, source=fact.source or v)
        ).renamed(number)
        for i, (v, fact) in enumerate(zip(node.inputs, operands, strict=True))
    ]
    bodies = analysis.bodies[node] = tuple(
        analyze(body, analysis.rules, tuple(passed[i] for i in branch.operands))
        for body, branch in zip(node.bodies, call.branches, strict=True)
    )
    returning = [body for body, branch in zip(bodies, call.branches, strict=True) if branch.returns]
    names = {n: name for name, n in numbers.items()}
    outside = lambda name: names.get(name) or (node, name)

    def result(i: int, v: Value) -> Fact:
        made = [body.fact(body.graph.outputs[i]) for body in returning]
        provenance = differences.union([fact.provenance for fact in made]).renamed(outside)
        fact = _either(made)
        if i < len(call.carried):
            fact, provenance = _iterated(_STATE, fact), provenance._replace(roots=(v,))
        if call.kind is Kind.LOOP or not fact.original:
            return fact.named(v)._replace(provenance=provenance)
        return fact.renamed(outside)

    return [result(i, v) for i, v in enumerate(node.outputs)]


def _iterated(state: Fact, value: Fact) -> Fact:
    """What is known of a loop's state, from its first value or its last."""
    if not value.terms.has(*terms.MATRICES):
        return state
    return state._replace(terms=terms.of(Term.POWER, value.terms.has(Term.SOLVED) and Term.SOLVED))


def _of_op(analysis: Analysis, node: Node, operands: list[Fact]) -> list[Fact]:
    full_size = analysis.full_size_operands(node) if node.op.elementwise else []
    full_size_facts = [analysis.fact(v) for v in full_size]
    form = analysis.forms[node] = forms.form_of(node, operands, full_size_facts)
    op_class, _ = analysis.classes[node] = _classify(analysis.rules, node, form, operands)
    if node.is_product:
        fact = _of_product(analysis, node, operands).named(node.outputs[0])
        return [fact._replace(provenance=_provenance(node, form, operands))]
    found = [_of_result(analysis, node, op_class, operands, v) for v in node.outputs]
    if len(found) != 1:
        found = [fact.named(v) for fact, v in zip(found, node.outputs, strict=True)]
        if node.op.family is Family.MOVE and len(operands) == 1:
            return [fact._replace(provenance=operands[0].provenance) for fact in found]
        return found
    original, transposed, source = _relatives(analysis, node, full_size_facts)
    joins = form is Form.JOIN and any(fact.is_activation for fact in full_size_facts)
    streams = (f.is_stream for v, f in zip(node.inputs, operands, strict=True) if v.is_inexact)
    is_stream = joins or (form is not Form.SUM and any(streams))
    fact = found[0]._replace(
        is_stream=is_stream,
        original=original,
        transposed=transposed,
        source=source,
        provenance=_provenance(node, form, operands),
    )
    return [fact]


def _provenance(node: Node, form: Form, operands: Sequence[Fact]) -> Provenance:
    (result, *_), parts = node.outputs, [fact.provenance for fact in operands]
    if not result.is_inexact:
        return Provenance()
    if node.op.family is Family.MOVE and all(v.is_inexact for v in node.inputs):
        return differences.union(parts)
    multiplies = node.is_product or node.name == "mul"
    sign = operands[0].terms.sign * operands[1].terms.sign if multiplies else 1
    if form in forms.LAYERS and not moves_floats(node, operands):
        return differences.of_layer(node, parts, sign)
    if node.holds_products and not node.is_product:
        return Provenance((result,))
    is_square = form is Form.SQUARE or forms.is_square(node, operands)
    found = differences.of_result(node, parts, sign, is_square)
    return differences.of_stream(node, found) if form is Form.STREAM else found


def _relatives(
    analysis: Analysis, node: Node, full_size: Sequence[Fact]
) -> tuple[Hashable, bool, Hashable]:
    """A result's `original`, `transposed` and `source`."""
    (result,), multiple = node.outputs, spellings.multiple(node)
    if not multiple and not spellings.is_rearrangement(node):
        sources = {fact.source for fact in full_size}
        return result, False, sources.pop() if len(sources) == 1 else result
    same = analysis.fact(multiple[0] if multiple else node.inputs[0])
    source = same.source if spellings.keeps_order(node) else None
    transposed = same.transposed != spellings.swaps_last_axes(node)
    return same.original or result, transposed, source or result


def _classify(
    rules: Rules, node: Node, form: Form, operands: Sequence[Fact]
) -> tuple[OpClass | None, Reason]:
    op_class, reason = rules.classify(node)
    if reason is Reason.ARITHMETIC and forms.is_square(node, operands):
        return OpClass.DENY, Reason.NEEDS_RANGE
    if op_class is OpClass.ALLOW and node.is_product and rules.guards:
        kept = guards.by_operands(node, form, operands[0], operands[1], rules.has_narrow_range)
        return (None, kept) if kept else (op_class, reason)
    return op_class, reason


def moves_floats(product: Node, operands: Sequence[Fact]) -> bool:
    pairs = zip(product.inputs[:2], operands, strict=False)
    return any(v.dtype == np.bool_ or fact.terms.are(Term.INDICATOR) for v, fact in pairs)


def _of_product(analysis: Analysis, node: Node, operands: Sequence[Fact]) -> Fact:
    (op_class, reason), form, factors = analysis.classes[node], analysis.forms[node], operands[:2]
    is_solved = [fact.terms.has(Term.SOLVED) for fact in factors]
    # With HIGHEST, it is part of a factorization's derivative.
    if all(is_solved) or (reason is Reason.HIGHEST and any(is_solved)):
        found = terms.of(Term.SOLVED, reason is Reason.MATRIX_ITERATION and Term.POWER)
    elif reason is Reason.MATRIX_ITERATION:
        found = terms.of(Term.POWER, Term.SOLVED)
    elif reason is Reason.MATRIX_POWER or all(f.terms.has(Term.GRAM) for f in factors):
        found = terms.of(Term.POWER)
    elif form is Form.SQUARE:
        found = terms.of(Term.SQUARE, Term.MEAN)
    else:
        found = terms.of(Term.GRAM if form is Form.GRAM else Term.OTHER)
    found = term_rules.signed(found, factors)
    may_overflow = analysis.rules.has_narrow_range and guards.has_codes(node, *factors)
    if op_class is not OpClass.ALLOW or moves_floats(node, operands) or may_overflow:
        return COMPUTED._replace(terms=found)
    rounded = Rounded.IF_TOLERATED if products.can_return_float32(node) else Rounded.ALWAYS
    return HALF._replace(rounded=rounded, terms=found)


def _of_result(
    analysis: Analysis, node: Node, op_class: OpClass | None, operands: list[Fact], result: Value
) -> Fact:
    if node.name == "iota":
        return Fact(Origin.POSITIONS)
    if op_class is OpClass.ALLOW:
        return HALF
    origin = max([Origin.CONSTANT, *(fact.origin for fact in operands)])
    if node.op.family is Family.FACTOR or node.name == "custom_linear_solve":
        return Fact(max(origin, Origin.DATA), terms=terms.of(Term.SOLVED))
    if node.name == "eq" and origin is Origin.POSITIONS:
        return Fact(terms=terms.of(Term.IDENTITY))
    if result.dtype == np.bool_ or node.op.family is Family.RANK or not node.op.op_class:
        # Neither a comparison of positions nor their order is a table of positions.
        return Fact(max(origin, Origin.DATA))
    fact = (_moved if op_class is OpClass.CLEAR else _computed)(analysis, node, op_class, result)
    if forms.is_square(node, operands):
        return fact._replace(terms=term_rules.of_square(node, operands))
    is_blend = analysis.forms[node] is Form.BLEND
    found = terms.OTHER if is_blend else term_rules.of_result(node, operands)
    # A norm's scale and bias are no mask and no epsilon, although they are inputs.
    is_normed = found.are(Term.NORMED) and all(v.size > 1 for v in node.inputs)
    return fact._replace(
        terms=found, bounded=fact.bounded or (is_normed and op_class is OpClass.INFER)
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
        is_stream=any(fact.is_stream for fact in facts),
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
    # The reciprocal of a value in range need not be in range.
    grows = node.name == "div" and operands[1].origin >= Origin.DATA
    bounded = not grows and all(fact.bounded for fact in operands)
    return Fact(origin, _rounded(analysis, node, full_size), bounded, small)


def _rounded(analysis: Analysis, node: Node, full_size: Sequence[Value]) -> Rounded:
    """Near a constant, as after `sigmoid` or in `1 - x`, what matters is far below the value."""
    facts = [analysis.fact(v) for v in full_size]
    found = [fact.rounded for fact in facts] or [Rounded.NO]
    match node.op.family:
        case Family.ADD if not any(v.scalar for v in node.inputs):
            return min(found)
        case Family.SCALE if node.name == "mul" and len({f.source for f in facts}) == 1:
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
    return Fact(origin, bounded=origin < Origin.CONSTANT, small=True, terms=Terms())
