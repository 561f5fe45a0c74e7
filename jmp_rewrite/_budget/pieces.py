"""Cuts a plan into pieces where little is live. Each is a plan, with the same decisions."""

import dataclasses
import itertools
from collections.abc import Container, Mapping, Sequence

import jax
import numpy as np

from jmp_rewrite._budget.schedules import Schedule
from jmp_rewrite._compat import Branch, Call, Kind, NewBody
from jmp_rewrite._ir import ops
from jmp_rewrite._ir.graph import Graph, Node, Value, live, memoized, spanning
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._plan.plan import Plan, Step
from jmp_rewrite._plan.rules import Format

_PRODUCTS_IN_A_LAYER = 8  # How far to each side of a cut a better one is looked for.
_SIZE_TOLERANCE = 1.1  # So that a norm's statistics do not decide between two cuts.
_SLICES = frozenset(["slice", "split", "unstack", "squeeze", "reshape", "transpose"])
# They declare no effect, but a second run would be seen.
_RUN_ONCE = frozenset(["pure_callback", "rng_uniform"])
# They are not movable, but may have no effect that anybody sees.
_OWN_CODE = frozenset(["pallas_call", "custom_linear_solve"])
_NAMES_AN_AXIS = frozenset(["axis_index", "pmax", "pmin"])


@memoized
def split(plan: Plan) -> list[Plan]:
    """A step that cannot be repeated, or that has schedules inside, is a piece of its own."""
    used = set(live(plan.graph.nodes, plan.graph.outputs))
    steps = [step for step in plan.steps if step.node in used]
    alone = [i for i, step in enumerate(steps) if _stands_alone(step)]
    cuts = sorted({0, len(steps), *_layer_boundaries(plan, steps), *alone, *(i + 1 for i in alone)})
    pieces, read_later = [], set(plan.graph.outputs)
    for start, end in reversed(list(itertools.pairwise(cuts))):
        pieces.append(piece_of(plan, steps[start:end], read_later))
        read_later.update(pieces[-1].graph.inputs)
    return pieces[::-1]


def is_entered(step: Step) -> bool:
    """Whether the budget chooses inside a call. Checkpoints, rules and fused regions stay whole."""
    call = step.node.call
    if not call or len(step.bodies) != 1 or step.node.primitive is None:
        return False
    if call.kind is Kind.LOOP:
        is_of_arrays = all(v.dtype is not None for v in step.node.inputs)
        return step.node.primitive.name == "scan" and is_of_arrays and isinstance(call.repeats, int)
    return call.kind in (Kind.FUNCTION, Kind.REGION) and len(split(step.bodies[0])) > 1


def is_repeatable(node: Node) -> bool:
    """Whether nobody could tell that it ran twice."""
    if node.name in _RUN_ONCE or any(v.dtype is None for v in (*node.inputs, *node.outputs)):
        return False
    if node.call:
        return all(is_repeatable(inner) for body in node.bodies for inner in body.nodes)
    if node.name in _OWN_CODE and node.site:
        with node.site.context.manager:
            _, effects = node.primitive.abstract_eval(*(v.aval for v in node.inputs), **node.params)
        return not effects
    return node.movable or node.op.collective or node.name in _NAMES_AN_AXIS


@memoized
def formats_of(plan: Plan) -> Mapping[Value, Format | None]:
    """How each value is held between steps."""
    formats = dict(zip(plan.graph.inputs, plan.in_formats, strict=True))
    for step in plan.steps:
        pairs = zip(step.node.outputs, step.held, strict=True)
        formats.update({v: held and Format(held.dtype) for v, held in pairs})
    return formats


@memoized
def parts_of_inputs(plan: Plan) -> Mapping[Value, Value]:
    """The input that each slice is of, as with stacked weights. XLA reads those where they are."""
    whole = {v: v for v in plan.graph.inputs}
    for node in plan.graph.nodes:
        if node.name in _SLICES and node.inputs[0] in whole:
            whole.update(dict.fromkeys(node.outputs, whole[node.inputs[0]]))
    return whole


def bytes_in(plan: Plan, value: Value) -> int:
    format = formats_of(plan).get(value)
    return value.size * format.dtype.itemsize if format else value.bytes


def scheduled(plan: Plan, schedule: Schedule) -> Plan:
    """The plan with a schedule's checkpoints."""
    if not schedule.depth:
        return plan
    steps = schedule.steps()
    graph = Graph(plan.graph.inputs, [step.node for step in steps], plan.graph.outputs)
    return dataclasses.replace(plan, graph=graph, steps=tuple(steps), memo={})


def piece_of(plan: Plan, steps: Sequence[Step], read_later: Container[Value]) -> Plan:
    graph, formats = spanning([step.node for step in steps], read_later), formats_of(plan)
    ins, outs = (tuple(formats[v] for v in values) for values in (graph.inputs, graph.outputs))
    return Plan(graph, plan.rules, ins, tuple(steps), outs, out_facts=())


def checkpoint(piece: Plan) -> Step:
    """One step that runs a piece, and runs it again in the backward pass."""
    graph = piece.graph
    call = Call(Kind.CHECKPOINT, [Branch(None, range(len(graph.inputs)))], _bind_checkpoint)
    node = Node("remat2", None, {}, ops.UNKNOWN, None, graph.inputs, graph.outputs, call, [graph])
    return Step(node, Note(Reason.CALL), piece.in_formats, piece.out_formats, bodies=(piece,))


def _bind_checkpoint(bodies: Sequence[NewBody], operands: Sequence[jax.Array]) -> list[jax.Array]:
    return jax.checkpoint(lambda *inputs: bodies[0](*inputs))(*operands)


def _stands_alone(step: Step) -> bool:
    call = step.node.call
    return is_entered(step) or not is_repeatable(step.node) or bool(call and not call.transposable)


def _layer_boundaries(plan: Plan, steps: Sequence[Step]) -> list[int]:
    """Where least is live between two products, unless less is on both sides, as in a layer."""
    products = [i for i, step in enumerate(steps) if step.node.holds_products]
    live_bytes = _live_bytes(plan, steps)
    # Of equal places the last, where the next product needs its operand in memory anyway.
    cuts = [
        min(range(end, start, -1), key=live_bytes.__getitem__)
        for start, end in itertools.pairwise(products)
    ]
    sizes = [live_bytes[cut] for cut in cuts]
    returned = sum(bytes_in(plan, v) for v in plan.graph.outputs)

    def is_boundary(i: int) -> bool:
        sides = sizes[:i][-_PRODUCTS_IN_A_LAYER:], sizes[i + 1 :][:_PRODUCTS_IN_A_LAYER]
        return sizes[i] <= _SIZE_TOLERANCE * max(min(side, default=returned) for side in sides)

    return [cut for i, cut in enumerate(cuts) if is_boundary(i)]


def _live_bytes(plan: Plan, steps: Sequence[Step]) -> list[int]:
    """Before each step, the results that it or a later one reads."""
    last = {v: i for i, step in enumerate(steps) for v in step.node.inputs}
    last.update(dict.fromkeys(plan.graph.outputs, len(steps)))
    changes, given = np.zeros(len(steps) + 2, np.int64), parts_of_inputs(plan)
    for i, step in enumerate(steps):
        for v in step.node.outputs:
            if v not in given:
                changes[i + 1] += bytes_in(plan, v)
                changes[last.get(v, i) + 1] -= bytes_in(plan, v)
    return np.cumsum(changes).tolist()
