"""Which op raises which cause. What its own readers need passes by the tables in `causes.py`."""

import jax.numpy as jnp

from jmp_rewrite._ir import products, spellings
from jmp_rewrite._ir.graph import Node, Value, size_of
from jmp_rewrite._ir.ops import Family
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan import differences
from jmp_rewrite._plan.analysis import Analysis, expands
from jmp_rewrite._plan.causes import Cause, Need
from jmp_rewrite._plan.facts import Origin
from jmp_rewrite._plan.forms import LAYERS, Form

_SCALES_DOWN = 0.4  # Attention's factor is below it from 8 features on. GELU's are above.
_EXACTLY = Cause.READ_EXACTLY
_COMPOUNDING = Reason.MATRIX_POWER, Reason.MATRIX_ITERATION
_RAISED = {  # By any op of a family. One that no rule names needs unrounded operands.
    **dict.fromkeys([Family.MOVE, Family.SCALE, Family.SUM, Family.CLIP], ()),
    **dict.fromkeys([Family.SQUASH, Family.NORMALIZE], ()),
    Family.ROOT: (Cause.DOMAIN,),
    Family.LOG: (Cause.EDGE, _EXACTLY),
    Family.PERIODIC: (Cause.ANGLE, _EXACTLY),
}


def of_operands(analysis: Analysis, node: Node, result: Need, only_products: bool) -> list[Need]:
    """For an op that takes float32. `only_products` says that only those read its result."""
    if node.op.family is Family.RANK:
        ranked = Need(frozenset([Cause.RANKED]), _choices(node)) if result.causes else Need()
        return [ranked.plus(Cause.COMPARED)] * len(node.inputs)
    form = analysis.forms[node]
    is_summed = node.is_product and form not in (*LAYERS, Form.MIX)
    passed = (result.through(Form.SUM) if is_summed else result).through(form)
    return [
        passed.plus(*_raised(analysis, node, i, only_products))
        if v.is_inexact
        else _of_discrete(analysis, node, i, result)
        for i, v in enumerate(node.inputs)
    ]


def _raised(analysis: Analysis, node: Node, i: int, only_products: bool) -> tuple[Cause, ...]:
    operand, power = node.inputs[i], spellings.exponent(node)
    match node.op.family:
        case Family.MOVE if node.is_cast and not node.outputs[0].is_inexact:
            # A one-byte integer is a quantized value, not an index.
            return (Cause.INDEX, _EXACTLY) if node.outputs[0].dtype.itemsize > 1 else (_EXACTLY,)
        case Family.ADD if node.name == "add_any":  # It only collects a value's cotangents.
            return ()
        case Family.ADD:
            sides = [analysis.fact(v).provenance for v in node.inputs]
            cancels = differences.cancels_a_product(node, sides, i)
            return (Cause.DIFFERENCE, _EXACTLY) if cancels else ()
        case Family.SCALE if (node.name, i) == ("div", 1):
            return (Cause.DIVISOR,)
        case Family.SCALE if analysis.rules.has_narrow_range and not only_products:
            return (Cause.SCALED_DOWN,) if _may_scale_down(analysis, node, i) else ()
        case Family.POWER | Family.ROOT if power is not None and (power >= 1 or power % 1 == 0):
            return (Cause.DIVISOR,) if power < 0 else ()
        case Family.PRODUCT if analysis.forms[node] is Form.MIX:
            return (Cause.FEEDS_EXACT, _EXACTLY) if products.is_transform(node, i) else (_EXACTLY,)
        case Family.SUM if operand.made_by("mul") and _ends_in_transforms(operand):
            return (Cause.FEEDS_EXACT,)
        case Family.PRODUCT if analysis.forms[node] is Form.SQUARE:
            return ()
        case Family.PRODUCT if analysis.classes[node][1] in _COMPOUNDING:
            return (Cause.FACTORED, _EXACTLY)
        case Family.NORMALIZE if node.weighs_values:
            return (Cause.SCORES,)
        case Family.EXP if jnp.iscomplexobj(operand.aval):
            return (Cause.ANGLE, _EXACTLY)
        case Family.EXP:  # Of a negation, it is part of a sigmoid, a softplus or an ELU.
            return () if analysis.fact(operand).terms.negated else (Cause.EXPONENT,)
        case Family.COMPARE:  # With a constant, it may only pick the piece of an activation.
            varying = {analysis.fact(v).source for v in node.inputs if v.scalar is None}
            return (Cause.COMPARED,) if len(varying) > 1 else ()
        case Family.FACTOR if i == 0 and operand.shape[-1] == operand.shape[-2]:
            return (Cause.FACTORED, _EXACTLY)
    return _RAISED.get(node.op.family, (_EXACTLY,))


def _ends_in_transforms(value: Value) -> bool:
    return value.shape[-2:] in ((3, 3), (3, 4), (4, 3), (4, 4)) and len(value.shape) > 2


def _of_discrete(analysis: Analysis, node: Node, i: int, result: Need) -> Need:
    """An integer or a boolean needs nothing where a wrong one is a kink, or only a wrong score."""
    operand = node.inputs[i]
    if node.name == "select_n" and i == 0 and operand.dtype == bool:
        return result.through(Form.CURVE)
    if node.name in ("eq", "ne") and _are_labels(analysis, node.inputs[1 - i], operand, node):
        return Need()
    if node.op.family is Family.MOVE and not node.outputs[0].is_inexact and not expands(node):
        return result
    return Need.of(Cause.COMPARED)


def _are_labels(analysis: Analysis, value: Value, choices: Value, comparison: Node) -> bool:
    """A router's choice is compared with each expert's number, and not with one label."""
    is_data = analysis.fact(value).origin is Origin.DATA and (value.size > 1 or choices.size == 1)
    return (
        is_data
        and choices.shape == comparison.outputs[0].shape
        and not analysis.fact(choices).small
    )


def _may_scale_down(analysis: Analysis, node: Node, i: int) -> bool:
    reader = analysis.graph.only_reader(node.outputs[0])
    if reader and analysis.forms.get(reader) is Form.BLEND:  # A leaky relu's slope.
        return False
    if multiple := spellings.multiple(node):
        return abs(multiple[1]) < _SCALES_DOWN
    if node.name not in ("mul", "div"):
        return False
    factor, made = node.inputs[1 - i], analysis.fact(node.inputs[i])
    is_learned = analysis.fact(factor).origin is Origin.DATA and factor.size in factor.shape
    return factor.size == 1 or (is_learned and made.is_from_a_matmul)


def _choices(node: Node) -> int:
    params, shape = node.params, node.inputs[0].shape
    axis = params.get("axis", params.get("dimension", params.get("reduction_dimension", -1)))
    return size_of(tuple(shape[a] for a in params.get("axes", [axis])))
