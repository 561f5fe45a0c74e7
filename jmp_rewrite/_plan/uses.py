"""The backward analysis: who reads each value, through exact ops, into calls and around loops."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jmp_rewrite._compat import Kind
from jmp_rewrite._cost.fusion import reads_from_memory, waiting
from jmp_rewrite._ir import expansions, products
from jmp_rewrite._ir.graph import Graph, Node, Value, memoized
from jmp_rewrite._ir.ops import Family, OpClass
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan import guards, needs, recurrences, storage
from jmp_rewrite._plan.analysis import Analysis, expands, moves_floats
from jmp_rewrite._plan.causes import Cause, Demand, Need
from jmp_rewrite._plan.facts import Origin, Rounded
from jmp_rewrite._plan.forms import Form
from jmp_rewrite._plan.storage import Path


class Readers(NamedTuple):
    """The kinds of reader that a value has."""

    product: bool = False  # One with half operands.
    sum: bool = False  # One that only half products read.
    lookup: bool = False  # A gather of an embedding's rows, whose readers tolerate rounding.
    arithmetic: bool = False
    as_traced: bool = False  # The caller, or an op that is not rewritten. Rounding gains nothing.
    stream: bool = False  # It is added to a float32 stream, perhaps after a bias or a scale.
    skip_connection: bool = False  # That stream has other readers too.
    off_stream: bool = False
    from_memory: bool = False
    later_stage: bool = False  # It is read at once, and again after a product.


class Use(NamedTuple):
    need: Need = Need()
    readers: Readers = Readers()
    before_a_layer: bool = False  # It reaches a product, through any ops on floats.
    path: Path = Path.NOTHING

    @property
    def only_products(self) -> bool:
        return self.only_products_or_sums and not self.readers.sum

    @property
    def is_storable(self) -> bool:
        """Whether holding it in half from the start changes no more than the plan's casts do."""
        readers = self.readers
        return Use(
            self.need, readers._replace(product=readers.product or readers.lookup, lookup=False)
        ).only_products

    @property
    def only_products_or_sums(self) -> bool:
        readers = self.readers
        others = readers.arithmetic or readers.as_traced or readers.lookup
        return (readers.product or readers.sum) and not others

    @property
    def only_joins_a_stream(self) -> bool:
        return self.readers.stream and not self.readers.off_stream

    @property
    def is_a_roundable_branch(self) -> bool:
        """Whether it is a residual layer's result, whose rounding the stream dilutes."""
        joins = self.only_joins_a_stream and self.readers.skip_connection
        return joins and self.need.demand <= Demand.ACCUMULATOR

    @property
    def is_stream(self) -> bool:
        return self.readers.later_stage and (self.readers.sum or self.readers.arithmetic)

    def read(self, **kinds: bool) -> "Use":
        return self._replace(readers=self.readers._replace(**kinds))


UNUSED = Use()
BY_PRODUCT = Use(readers=Readers(product=True, off_stream=True))
STORED = BY_PRODUCT.read(from_memory=True)  # By the caller, in half.
WRITTEN_BACK = Use(path=Path.WRITTEN_BACK)  # An input's update, to be stored as that input is.
BY_ARITHMETIC = Use(readers=Readers(arithmetic=True, off_stream=True))
_AS_TRACED = Readers(as_traced=True, off_stream=True)
RETURNED = Use(Need.of(Cause.RETURNED), _AS_TRACED)
_READ_EXACTLY = Use(Need.of(Cause.READ_EXACTLY), _AS_TRACED)
PASSED_ON = Use(readers=_AS_TRACED)  # To JAX, at the traced dtype, from any precision.


@functools.lru_cache(maxsize=4096)
def join(first: Use, second: Use) -> Use:
    readers = Readers(*map(max, first.readers, second.readers))
    before_a_layer = first.before_a_layer or second.before_a_layer
    return Use(first.need.join(second.need), readers, before_a_layer, first.path | second.path)


class Uses(NamedTuple):
    values: Mapping[Value, Use]
    body_outputs: Mapping[Node, Sequence[tuple[Use, ...]]]  # For each branch of each call.
    call_operands: Mapping[Node, Sequence[Use]]  # By that call alone.
    kept: Mapping[Node, Reason]  # The products whose readers need float32 operands.

    def of(self, value: Value) -> Use:
        return self.values.get(value, UNUSED)


@memoized
def find_uses(analysis: Analysis, outputs: tuple[Use, ...]) -> Uses:
    graph = analysis.graph
    values: dict[Value, Use] = {}
    body_outputs: dict[Node, Sequence[tuple[Use, ...]]] = {}
    call_operands: dict[Node, Sequence[Use]] = {}
    kept: dict[Node, Reason] = {}

    def add(value: Value, use: Use) -> None:
        values[value] = join(values[value], use) if value in values else use

    for v, use in zip(graph.outputs, outputs, strict=True):
        add(v, use)
    for v in waiting(graph.nodes):
        add(v, UNUSED.read(later_stage=True))
    for node in reversed(graph.nodes):
        results = [values.get(v, UNUSED) for v in node.outputs]
        if node.call:
            body_outputs[node], operands = _through_call(analysis, node, results)
            call_operands[node] = operands
        else:
            result = functools.reduce(join, results) if results else UNUSED
            if reason := _why_kept(analysis, node, result):
                kept[node] = reason
            operands = _through_op(analysis, node, result, reason)
            before_a_layer = result.before_a_layer or _is_a_layer(node)
            operands = [
                Use(
                    *use[:2],
                    before_a_layer and v.is_inexact,
                    use.path
                    if use is BY_PRODUCT
                    else storage.through(analysis, node, i, result.path),
                )
                for i, (v, use) in enumerate(zip(node.inputs, operands, strict=True))
            ]
        for v, use in zip(node.inputs, operands, strict=True):
            add(v, use)
    return Uses(values, body_outputs, call_operands, kept)


def moves_exactly(analysis: Analysis, node: Node) -> bool:
    """Whether a clear op gives the same result with its operands rounded as with its result."""
    if not any(v.is_float32 for v in node.outputs):
        return False
    if analysis.fill_fact(node).origin is not Origin.EXACT:
        return False
    values = [v for v in node.inputs if v.is_float32]
    data = [v for v in values if analysis.fact(v).origin is not Origin.EXACT]
    if node.op.elementwise and any(v.shape != node.outputs[0].shape for v in data):
        return False  # The gradient of what it broadcasts is a sum.
    return all(analysis.fact(v).origin > Origin.CONSTANT for v in data)


def may_repeat(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return expands(node)
    return node.op.repeats_elements and not node.params.get("unique_indices", False)


def _is_a_layer(node: Node) -> bool:
    """A product, but not one of the backward pass, nor the inner product of a loss."""
    if not node.holds_products or (node.site and node.site.backward):
        return False
    return node.name != "dot_general" or max(products.free_size(node, i) for i in (0, 1)) > 1


def _why_kept(analysis: Analysis, node: Node, result: Use) -> Reason | None:
    if node.is_product and analysis.rules.guards and analysis.classes[node][0] is OpClass.ALLOW:
        moves = moves_floats(node, [analysis.fact(v) for v in node.inputs])
        form = analysis.forms[node]
        return guards.by_readers(node, form, moves, result.need, result.only_products)
    return None


def _through_op(analysis: Analysis, node: Node, result: Use, kept: Reason | None) -> list[Use]:
    op_class, count = analysis.classes[node][0], len(node.inputs)
    if op_class is OpClass.ALLOW and not kept:
        half = node.op.half_operands or count
        return [BY_PRODUCT] * half + [_READ_EXACTLY] * (count - half)
    if kept is Reason.HEAD:  # The layers before it may round as they did.
        return [Use(Need.of(Cause.DILUTED), _AS_TRACED)] * count
    operands = needs.of_operands(analysis, node, result.need, result.only_products)
    if node.kept or kept:
        return [Use(need.plus(Cause.READ_EXACTLY), _AS_TRACED) for need in operands]
    return list(map(Use, operands, _readers(analysis, node, op_class, result)))


def _readers(analysis: Analysis, node: Node, op_class: OpClass | None, use: Use) -> list[Readers]:
    count, result = len(node.inputs), use.readers
    if op_class is None:
        return [_AS_TRACED] * count
    if op_class is OpClass.CLEAR and _looks_up_rows(analysis, node) and _is_an_embedding(use):
        return [Readers(lookup=True, off_stream=True)] * count
    if op_class is OpClass.CLEAR and moves_exactly(analysis, node):
        if node.op.family is Family.CLIP or node.name == "select_n" or may_repeat(node):
            # Its result is what reaches memory, so any rounding goes there.
            result = result._replace(from_memory=False, later_stage=False)
        if node.op.family is Family.CLIP or may_repeat(node):
            result = result._replace(stream=False, off_stream=True)
        return [result._replace(from_memory=result.from_memory or node.op.stores_operands)] * count
    summed = use.only_products_or_sums and _is_sum(analysis, node)
    reader = Readers(sum=summed, arithmetic=not summed, from_memory=node.op.takes_half)
    return [_with_stream(analysis, node, i, reader, result) for i in range(count)]


def _is_an_embedding(use: Use) -> bool:
    """Whether rows start a stream of layers, which may be a loop's state."""
    is_tolerated = guards.starts_a_stream(use.need) and storage.tolerates_rounding(use.path)
    return use.before_a_layer and is_tolerated and not use.only_products


def _looks_up_rows(analysis: Analysis, node: Node) -> bool:
    if node.name != "gather" or len((table := node.inputs[0]).shape) != 2:
        return False
    return (
        node.params["slice_sizes"] == (1, table.shape[1]) and not analysis.fact(table).is_activation
    )


def _is_sum(analysis: Analysis, node: Node) -> bool:
    if node.name == "div":  # The second half of a mean.
        return analysis.fact(node.inputs[1]).origin <= Origin.IN_RANGE
    return node.op.family is Family.ADD or node.name == "reduce_sum"


def _with_stream(
    analysis: Analysis, node: Node, position: int, reader: Readers, result: Readers
) -> Readers:
    """Notes whether an operand joins a float32 stream here, or after a bias, scale or dropout."""
    family = node.op.family
    linear = family in (Family.ADD, Family.SCALE) or node.name == "select_n"
    is_blend = analysis.forms[node] is Form.BLEND
    full_size = analysis.full_size_operands(node) if linear and not is_blend else []
    if node.inputs[position] not in full_size or (node.name, position) == ("div", 1):
        return reader._replace(off_stream=True)
    full_size.remove(node.inputs[position])
    if family is not Family.ADD and full_size:
        return reader._replace(off_stream=True)
    if any(analysis.fact(v).rounded is Rounded.NO for v in full_size):
        is_shared = any(len(analysis.graph.readers[v]) > 1 for v in node.inputs)
        return reader._replace(stream=True, skip_connection=is_shared)
    return reader._replace(
        stream=result.stream, skip_connection=result.skip_connection, off_stream=result.off_stream
    )


def _through_call(
    analysis: Analysis, node: Node, results: Sequence[Use]
) -> tuple[Sequence[tuple[Use, ...]], list[Use]]:
    """The uses of each body's outputs, and those of the call's operands."""
    call = node.call
    assert call is not None
    stored = UNUSED.read(from_memory=reads_from_memory(node))
    outputs = [join(use, stored) for use in results]
    linear = recurrences.linear_state(node) if call.kind is Kind.LOOP else set()
    sums_gradients = analysis.rules.sums_gradients_in(call)

    def keep_in_float32(n: int) -> Use:
        need = (
            Need.of(Cause.RECURRENCE, Cause.READ_EXACTLY) if n in linear else Need.of(Cause.CARRIED)
        )
        return join(outputs[n], Use(need, _AS_TRACED))

    for n in range(len(call.carried)) if sums_gradients else linear:
        outputs[n] = keep_in_float32(n)
    while True:
        branch_outputs = [
            tuple(outputs) if branch.returns else (RETURNED,) for branch in call.branches
        ]
        operands = [UNUSED] * len(node.inputs)
        for branch, body, uses in zip(
            call.branches, analysis.bodies[node], branch_outputs, strict=True
        ):
            inner = find_uses(body, uses)
            for i, v in zip(branch.operands, body.graph.inputs, strict=True):
                if inner.of(v) != UNUSED:
                    operands[i] = join(operands[i], join(inner.of(v), stored))
        carried = [join(use, operands[i]) for use, i in zip(outputs, call.carried, strict=False)]
        if carried == outputs[: len(carried)]:
            # State that only products read, such as a cache, can be rounded when it is written.
            carried = [
                use if use.only_products else keep_in_float32(n) for n, use in enumerate(carried)
            ]
            if carried == outputs[: len(carried)]:
                break
        outputs[: len(carried)] = carried
    for i, use in zip(call.carried, outputs, strict=False):
        operands[i] = use  # The loop may not run at all.
    for i in (*call.carried, *call.summed):
        is_summed = sums_gradients and not (
            i in call.summed and _may_enter_in_half(analysis, node, i)
        )
        if is_summed or not operands[i].is_storable:
            operands[i] = operands[i]._replace(readers=BY_ARITHMETIC.readers)
    return branch_outputs, operands


def _may_enter_in_half(analysis: Analysis, call: Node, operand: int) -> bool:
    """Each iteration's gradient is then half, and a trained weight's may not fit float16."""
    rules = analysis.rules
    fits = not rules.has_narrow_range or call.inputs[operand] in expanded(analysis.graph)
    return fits and rules.gives_a_rule_to(call)


@memoized
def expanded(graph: Graph) -> set[Value]:
    return expansions.find(graph.nodes)
