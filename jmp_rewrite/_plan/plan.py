"""The plan: the formats of each op's operands, results and gradients, and the reason, as data."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jmp_rewrite._compat import Kind
from jmp_rewrite._cost.fusion import epilogue
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Graph, Node, Value, memoized
from jmp_rewrite._ir.ops import Family, OpClass
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._plan import facts, float8, guards, uses
from jmp_rewrite._plan.analysis import Analysis, analyze
from jmp_rewrite._plan.causes import Demand
from jmp_rewrite._plan.differences import Provenance
from jmp_rewrite._plan.facts import Fact, Origin, Rounded
from jmp_rewrite._plan.rules import Format, Rules
from jmp_rewrite._plan.uses import Use

Formats = tuple[Format | None, ...]
_E4M3 = jnp.dtype(jnp.float8_e4m3fn)


class Context(NamedTuple):
    """What a body is planned from. A custom rule is planned late, from its function's."""

    rules: Rules
    in_facts: tuple[Fact, ...]
    in_formats: Formats
    out_uses: tuple[Use, ...]

    @classmethod
    def of_function(cls, graph: Graph, rules: Rules) -> "Context":
        """For a function whose inputs and outputs are the user's, at their traced dtypes."""
        inputs, outputs = len(graph.inputs), len(graph.outputs)
        return cls(rules, (facts.INPUT,) * inputs, (None,) * inputs, (uses.RETURNED,) * outputs)


class Store(NamedTuple):
    """A float32 result that is rounded before its readers get it."""

    format: Format
    reason: Reason
    pinned: bool  # XLA must not skip the rounding and hold the result in float32.


class Step(NamedTuple):
    node: Node
    note: Note
    operands: Formats
    results: Formats  # As the op returns them.
    stores: tuple[Store | None, ...] = ()
    gradients: Formats = ()  # What a half product's backward products return, for each operand.
    sent: Format | None = None  # A collective's values travel in it, and its gradients do not.
    linear: bool = False  # A product of tangents in a custom rule, which JAX will transpose.
    bodies: tuple["Plan", ...] = ()
    context: Context | None = None  # Of a custom derivative's function.

    @property
    def is_half_product(self) -> bool:
        return self.node.is_product and any(self.operands)

    @property
    def held(self) -> Formats:
        """The results, as their readers get them."""
        stores = self.stores or [None] * len(self.results)
        return tuple(s.format if s else made for made, s in zip(self.results, stores, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Plans that make the same decisions for one graph are one object, and are emitted once."""

    graph: Graph
    rules: Rules
    in_formats: Formats
    steps: tuple[Step, ...]
    out_formats: Formats
    out_facts: tuple[Fact, ...]
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def walk(self) -> list[Step]:
        """Every step at any depth. A plan that several calls share is visited once."""
        plans = {self: None}
        steps = list(self.steps)
        for step in steps:
            steps += [inner for body in step.bodies if body not in plans for inner in body.steps]
            plans.update(dict.fromkeys(step.bodies))
        return steps


@memoized
def plan(graph: Graph, context: Context) -> Plan:
    analysis = analyze(graph, context.rules, context.in_facts)
    planner = _Planner(analysis, context)
    steps = tuple(map(planner.step, graph.nodes))
    out_formats = tuple(map(planner.formats.get, graph.outputs))
    # Provenance differs between layers that are otherwise planned alike.
    out_facts = tuple(analysis.fact(v)._replace(provenance=Provenance()) for v in graph.outputs)
    decisions = (Plan, context.rules, context.in_formats, out_facts, steps)
    result = Plan(graph, context.rules, context.in_formats, steps, out_formats, out_facts)
    return graph.memo.setdefault(decisions, result)


class _Planner:
    def __init__(self, analysis: Analysis, context: Context) -> None:
        self.analysis, self.rules, self.half = analysis, context.rules, context.rules.half
        self.uses = uses.find_uses(analysis, context.out_uses)
        self.epilogues: set[Node] = set()
        self.formats = dict(zip(analysis.graph.inputs, context.in_formats, strict=True))

    def step(self, node: Node) -> Step:
        step = self._call(node) if node.call else self._primitive(node)
        for v, held in zip(node.outputs, step.held, strict=True):
            self.formats[v] = held and Format(held.dtype)
        return step

    def _is_half(self, value: Value) -> bool:
        return self.formats.get(value) is not None

    def _in_half(self, values: Sequence[Value]) -> Formats:
        return tuple(self.half if v.is_float32 else None for v in values)

    def _primitive(self, node: Node) -> Step:
        op_class, reason = self.analysis.classes[node]
        if kept := self.uses.kept.get(node):
            op_class, reason = None, kept
        if reason in (Reason.ARITHMETIC, Reason.NEEDS_RANGE) and node.outputs[0].is_half:
            reason = Reason.OWN_HALF
        denied = op_class is OpClass.DENY and reason is Reason.BY_POLICY
        note = Note(reason, denied=denied)
        as_traced = Step(node, note, (None,) * len(node.inputs), (None,) * len(node.outputs))
        in_half = Step(node, note, self._in_half(node.inputs), self._in_half(node.outputs))
        match op_class:
            case OpClass.ALLOW if node.is_product:
                return self._product(node, reason)
            case OpClass.ALLOW:
                half = node.op.half_operands or len(node.inputs)
                return in_half._replace(
                    operands=in_half.operands[:half] + as_traced.operands[half:]
                )
            case OpClass.CLEAR if node.widens and node.inputs[0].dtype == self.half.dtype:
                return in_half._replace(note=Note(Reason.WIDENED_LATER))
            case OpClass.CLEAR if self._follows_its_operands(node):
                return in_half
            case OpClass.CLEAR | OpClass.DENY if not denied and self._carries_half(node):
                if (
                    self.rules.has_narrow_range
                    and not self.analysis.fact(node.inputs[0]).is_activation
                ):
                    return as_traced._replace(note=Note(Reason.SENT), sent=self.half)
                return in_half._replace(note=Note(Reason.SENT))
            case OpClass.INFER if node.op.takes_half:
                return self._kernel(node)
            case OpClass.INFER if node in self.epilogues and self._has_half_terms(node):
                operands = tuple(map(self.formats.get, node.inputs))
                return in_half._replace(note=Note(Reason.EPILOGUE), operands=operands)
        if op_class is None or denied or node.is_product:
            return as_traced
        if node.weighs_values and self.uses.of(node.outputs[0]).need.demand is Demand.NOTHING:
            return as_traced._replace(stores=(Store(self.half, Reason.WEIGHTS, pinned=False),))
        return self._with_stores(as_traced, denied=op_class is OpClass.DENY)

    def _product(self, node: Node, reason: Reason) -> Step:
        (result,) = node.outputs
        why = self._why_float32_result(node) if result.is_float32 else None
        operand = self.half
        self.epilogues.update(self._half_epilogue(node))
        if self.rules.float8:
            reason = float8.verdict(self.analysis, node, self.uses.of(result))
            operand = operand._replace(quantized=_E4M3 if reason in float8.CHOSEN else None)
        return Step(
            node,
            Note(reason, why),
            operands=(operand, operand) + (None,) * len(node.inputs[2:]),  # An int8 one too.
            results=(self.half if result.is_float32 and not why else None,),
            gradients=tuple(None if self._sums_a_batch(node, i) else self.half for i in (0, 1)),
            linear=self.analysis.fact(result).tangent,
        )

    def _why_float32_result(self, node: Node) -> Reason | None:
        use = self.uses.of(node.outputs[0])
        if not self.rules.guards or not products.can_return_float32(node):
            return None
        factors = map(self.analysis.fact, node.inputs[:2])
        if self.rules.has_narrow_range and guards.has_codes(node, *factors):
            return Reason.CODES
        if Reason.ADAPTED in node.remarks:
            return Reason.ADAPTED
        may_be_all_reduced = use.is_a_roundable_branch and node.outputs[0].may_be_sharded
        if may_be_all_reduced and not self.rules.has_narrow_range:
            return None
        return Reason.JOINS_STREAM if use.readers.stream else use.need.why(Demand.ACCUMULATOR)

    def _carries_half(self, node: Node) -> bool:
        """Whether a collective sends what its readers would round, or what a product just has."""
        if not (node.op.collective or node.name == "pvary") or not all(
            v.is_float32 for v in node.inputs
        ):
            return False
        found = [self.uses.of(v) for v in node.outputs]
        if node.op.collective and node.op.family is Family.MOVE:
            return all(use.only_products for use in found)
        if self.rules.has_narrow_range:  # The rest are sums, in one pass or the other.
            return False
        made = [self.analysis.fact(v) for v in node.inputs]
        if node.name == "pvary":
            source = node.inputs[0].node
            is_computed = source is not None and source.op.family is not Family.MOVE
            return found[0].only_products and (made[0].is_activation or is_computed)
        return all(fact.rounded is not Rounded.NO for fact in made) and all(
            use.need.demand is Demand.NOTHING or use.is_a_roundable_branch for use in found
        )

    def _sums_a_batch(self, node: Node, operand: int) -> bool:
        """Whether an operand is a weight, whose gradient could overflow float16.

        In bfloat16 it cannot, and a float32 one would double a data-parallel all-reduce.
        """
        value, other = node.inputs[operand], node.inputs[1 - operand]
        if not (self.rules.guards and self.rules.has_narrow_range and value.is_float32):
            return False
        if self._is_half(value) or not products.can_return_float32(node):
            return False
        is_smallest = value.size < min(other.size, node.outputs[0].size)
        is_dense = node.name != "dot_general" or not products.batch_axes(node)[0]
        return not self.analysis.fact(value).is_activation or (is_smallest and is_dense)

    def _kernel(self, node: Node) -> Step:
        """XLA cannot fuse a cast into a kernel, so the kernel reads and writes what is stored."""
        operands, (result,) = tuple(map(self.formats.get, node.inputs)), node.outputs
        if len(operands) > 1:  # It makes a cotangent, which has its primal's dtype.
            return Step(node, Note(Reason.KERNEL), operands, operands[:1])
        half = result.is_float32 and self.uses.of(result).only_products
        return Step(node, Note(Reason.KERNEL), operands, (self.half if half else None,))

    def _half_epilogue(self, product: Node) -> Sequence[Node]:
        """Where an epilogue's result is rounded, all of it may as well be, if half holds a bias."""
        if self.rules.has_narrow_range or not (ops := epilogue(self.analysis.graph, product)):
            return ()
        (result,) = ops[-1].outputs
        is_rounded = self.uses.of(result).only_products_or_sums or self._store(result, denied=False)
        return ops if is_rounded else ()

    def _has_half_terms(self, node: Node) -> bool:
        terms = self.analysis.full_size_operands(node)
        return bool(terms) and node.outputs[0].is_float32 and all(map(self._is_half, terms))

    def _follows_its_operands(self, node: Node) -> bool:
        if not any(map(self._is_half, node.inputs)) or uses.may_repeat(node):
            return False
        if node.op.updates_in_place and self.uses.of(node.outputs[0]).only_products:
            return self._is_half(node.inputs[0]) and uses.moves_exactly(self.analysis, node)
        return uses.moves_exactly(self.analysis, node) and all(
            self._is_half(v) or self.analysis.fact(v).origin is Origin.EXACT
            for v in node.inputs
            if v.is_float32
        )

    def _call(self, node: Node) -> Step:
        call = node.call
        assert call is not None
        note = Note(node.kept or Reason.CALL)
        if call.kind is Kind.CUSTOM_JVP and not node.holds_products:  # An activation.
            step = Step(node, note, (None,) * len(node.inputs), (None,) * len(node.outputs))
            return step if node.kept else self._with_stores(step, denied=False)
        operands = tuple(self._passed(node, i) for i in range(len(node.inputs)))
        if any(self._is_half(node.inputs[i]) and not operands[i] for i in call.summed):
            note = note._replace(detail=Reason.GRADIENT_SUMMED)
        contexts = [
            Context(
                self.rules,
                in_facts=tuple(body.facts[v] for v in body.graph.inputs),
                in_formats=tuple(operands[i] for i in branch.operands),
                out_uses=out_uses,
            )
            for branch, body, out_uses in zip(
                call.branches, self.analysis.bodies[node], self.uses.body_outputs[node], strict=True
            )
        ]
        bodies = tuple(map(plan, node.bodies, contexts))
        returning = [body for body, b in zip(bodies, call.branches, strict=True) if b.returns]
        results = tuple(operands[i] for i in call.carried) + tuple(
            self.half if _all_return_half(returning, i) else None
            for i in range(len(call.carried), len(node.outputs))
        )
        context = contexts[0] if call.kind in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP) else None
        given = tuple(
            None if self._is_rounded_inside(node, i) else f for i, f in enumerate(operands)
        )
        step = Step(node, note, given, results, bodies=bodies, context=context)
        return step if node.kept else self._with_stores(step, denied=False)

    def _passed(self, node: Node, i: int) -> Format | None:
        """The format in which a call takes an operand."""
        call, value, use = node.call, node.inputs[i], self.uses.call_operands[node][i]
        assert call is not None
        if i not in call.carried and i not in call.summed:
            return self.formats.get(value)
        stays_half = i in call.summed and self._is_half(value) and self.rules.gives_a_rule_to(node)
        is_summed = self.rules.sums_gradients_in(call) and not stays_half
        if not value.is_float32 or (is_summed and not use.is_storable):
            return None
        if use.is_storable and (use.readers.product or self._is_a_small_table(node, i)):
            return self.half  # Cast once, before the loop.
        return None if i in call.carried else self.formats.get(value)

    def _is_rounded_inside(self, node: Node, i: int) -> bool:
        """A loop's rule rounds a float32 weight itself, and so returns its gradient unrounded."""
        value, is_summed = node.inputs[i], bool(node.call and i in node.call.summed)
        is_a_weight = not self._is_half(value) and value not in uses.expanded(self.analysis.graph)
        return is_summed and is_a_weight and self.rules.gives_a_rule_to(node)

    def _is_a_small_table(self, loop: Node, i: int) -> bool:
        """A loop holds in half what `cast_inputs` would, unless that copy would be its largest."""
        pairs = zip(loop.inputs, self.uses.call_operands[loop], strict=True)
        return any(use.only_products and v.size >= loop.inputs[i].size for v, use in pairs)

    def _with_stores(self, step: Step, denied: bool) -> Step:
        """Rounds float32 results where that is safe and keeps them out of memory as float32."""
        stores = tuple(
            None if made or not v.is_float32 else self._store(v, denied)
            for v, made in zip(step.node.outputs, step.results, strict=True)
        )
        return step._replace(stores=stores) if any(stores) else step

    def _store(self, value: Value, denied: bool) -> Store | None:
        use, fact = self.uses.of(value), self.analysis.fact(value)
        # An adapter's sum is rounded where its base would have been.
        is_adapted = value.node is not None and Reason.ADAPTER_SUM in value.node.remarks
        if not (use.readers.from_memory or use.is_stream or is_adapted) or use.readers.as_traced:
            return None
        if use.only_products:
            # A weight stays float32, so that its gradient is summed in float32.
            return (
                Store(self.half, Reason.ONLY_PRODUCTS, pinned=False) if fact.is_activation else None
            )
        if denied or use.only_joins_a_stream or not self._tolerates_rounding(use, fact):
            return None
        if fact.bounded:
            return Store(self.half, Reason.INPUTS_WERE_HALF, use.is_stream)
        if use.only_products_or_sums and use.readers.product:
            return Store(self.half, Reason.ONLY_SUMMED, use.is_stream)
        if self.rules.has_narrow_range:
            return None
        # bfloat16 holds all of float32's range but the very ends, which is where masks are.
        return Store(self.half._replace(saturating=True), Reason.INPUTS_WERE_HALF, use.is_stream)

    def _tolerates_rounding(self, use: Use, fact: Fact) -> bool:
        if fact.rounded is Rounded.NO or use == uses.UNUSED:
            return False
        most = Demand.ACCUMULATOR if fact.rounded is Rounded.ALWAYS else Demand.NOTHING
        return use.need.demand <= most or not self.rules.guards


def _all_return_half(bodies: Sequence[Plan], i: int) -> bool:
    return any(body.out_formats[i] for body in bodies) and all(
        body.out_formats[i] or body.out_facts[i].origin is Origin.EXACT for body in bodies
    )
