"""The backward analysis: who reads each value, seen through clear ops and nested calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from jmp_rewrite import _compat
from jmp_rewrite._compat import Atom, shape_of
from jmp_rewrite._rewrite import calls, facts
from jmp_rewrite._rewrite import op_classes as ops
from jmp_rewrite._rewrite.facts import Analysis, Op, Origin, is_float32
from jmp_rewrite._rewrite.op_classes import OpClass

# A value's uses are a set of these bits. They are not an `enum.Flag`, which is 20 times slower.
Uses = int
PRODUCT = 1  # A half product reads it.
SUMMED = 2  # It is a term of a sum that only half products read.
COMPUTED = 4  # Float32 arithmetic reads it.
EXACT = 8  # The caller, or an op that runs as traced, reads it: rounding would gain nothing.
READERS = PRODUCT | SUMMED | COMPUTED | EXACT

JOINS = 16  # It is added to a float32 residual stream.
ELSEWHERE = 32  # It goes somewhere other than such a stream.
STREAM = JOINS | ELSEWHERE

STORED = 64  # A reader needs it in memory.
WAITS = 128  # A reader runs only after a later product.
SHARED = 256  # It has several readers.

LOGGED = 512  # It, or its sum, is the argument of a logarithm.
LOGITS = 1024  # It is the argument of a log-sum-exp, where only differences matter.

OUTPUT = EXACT | ELSEWHERE


@_compat.cache_on_jaxpr
def find_uses(analysis: Analysis, outputs: tuple[Uses, ...]) -> Mapping[Var, Uses]:
    uses: dict[Var, Uses] = defaultdict(int)
    depth = _depths(analysis)
    for v, use in zip(analysis.outvars, outputs, strict=True):
        if isinstance(v, Var):
            uses[v] |= use
    for op in reversed(analysis.ops):
        operands = op.eqn.invars
        results = [uses[v] for v in op.eqn.outvars]
        ready = max((depth[v] for v in operands if isinstance(v, Var)), default=0)
        for v, use in zip(operands, _operand_uses(analysis, op, results), strict=True):
            if use and isinstance(v, Var):
                uses[v] |= use | (SHARED if uses[v] else 0) | (WAITS if depth[v] < ready else 0)
    return uses


def branch_outputs(
    call: calls.Call, branch: calls.Branch, results: Sequence[Uses]
) -> tuple[Uses, ...]:
    """The uses of a body's outputs, given those of the call's results."""
    if not branch.returns:
        return (OUTPUT,) * len(branch.jaxpr.outvars)
    stored = STORED if call.in_memory else 0
    return tuple(
        OUTPUT if i in call.carried_results else use | stored for i, use in enumerate(results)
    )


def can_follow_operands(analysis: Analysis, eqn: JaxprEqn) -> bool:
    """Whether a clear op, and its gradient, lose nothing by running in half."""
    name = eqn.primitive.name
    if name in ops.SORTS or (name in ops.REPEATING and _may_repeat(eqn)):
        return False
    if not any(map(is_float32, eqn.outvars)):
        return False
    if facts.fill_fact(analysis, eqn).origin is not Origin.EXACT:
        return False
    values = [v for v in eqn.invars if is_float32(v)]
    data = [v for v in values if analysis.fact(v).origin is not Origin.EXACT]
    if name in ("max", "min", "clamp") and any(
        shape_of(v) != shape_of(eqn.outvars[0]) for v in data
    ):
        return False
    return all(analysis.fact(v).origin > Origin.CONSTANT for v in data)


def _may_repeat(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "broadcast_in_dim":
        return facts.expands(eqn)
    return not eqn.params.get("unique_indices", False)


def _depths(analysis: Analysis) -> Mapping[Var, int]:
    """The longest chain of products that leads to each value."""
    depth: dict[Var, int] = defaultdict(int)
    for op in analysis.ops:
        before = max((depth[v] for v in op.eqn.invars if isinstance(v, Var)), default=0)
        unfused = op.call.in_memory if op.call else op.eqn.primitive.name in ops.PRODUCTS
        depth.update(dict.fromkeys(op.eqn.outvars, before + unfused))
    return depth


def _operand_uses(analysis: Analysis, op: Op, results: Sequence[Uses]) -> list[Uses]:
    eqn, name = op.eqn, op.eqn.primitive.name
    if op.call:
        return _call_uses(op, op.call, results)
    result = 0
    for use in results:
        result |= use
    if op.op_class is None:
        use = OUTPUT
    elif op.op_class is OpClass.ALLOW:
        use = PRODUCT | ELSEWHERE
    elif op.op_class is OpClass.CLEAR and can_follow_operands(analysis, eqn):
        use = result | (STORED if name in ops.UNFUSED else 0)
        if name in ops.SELECTIONS:  # Its result is what reaches memory, so the rounding goes there.
            use &= ~(STORED | WAITS | SHARED)
        if name in ops.SELECTIONS - {"select_n"}:  # An activation is not part of joining a stream.
            use |= ELSEWHERE
    else:
        only_products = result & READERS in (PRODUCT, SUMMED, PRODUCT | SUMMED)
        reader = SUMMED if only_products and _is_sum(analysis, eqn) else COMPUTED
        reader |= STORED if name in ops.KERNELS else 0
        return [
            reader | _stream_use(analysis, eqn, i, result) | _logit_use(analysis, eqn, v, result)
            for i, v in enumerate(eqn.invars)
        ]
    return [use] * len(eqn.invars)


def _call_uses(op: Op, call: calls.Call, results: Sequence[Uses]) -> list[Uses]:
    operands = [0] * len(op.eqn.invars)
    for branch, body in zip(call.branches, op.bodies, strict=True):
        inner = find_uses(body, branch_outputs(call, branch, results))
        for i, v in zip(branch.operands, body.invars, strict=True):
            if inner[v]:
                operands[i] |= inner[v] | (STORED if call.in_memory else 0)
    for i in (*call.carried, *call.summed):
        operands[i] = COMPUTED | ELSEWHERE | operands[i] & LOGITS
    return operands


def _is_sum(analysis: Analysis, eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "div":  # The second half of a mean.
        return analysis.fact(eqn.invars[1]).origin <= Origin.IN_RANGE
    return eqn.primitive.name in ops.SUMS or eqn.primitive.name == "reduce_sum"


def _logit_use(analysis: Analysis, eqn: JaxprEqn, operand: Atom, result: Uses) -> Uses:
    """Follows `log(sum(exp(x)))` back to `x`, and on through any shift, temperature or mask."""
    name = eqn.primitive.name
    if name == "log":
        return LOGGED
    if name in ("reduce_sum", "abs", "psum", "psum_invariant"):
        return result & LOGGED
    if name == "exp":
        return LOGITS if result & LOGGED else 0
    if name in ops.ARITHMETIC or name == "select_n":
        return result & LOGITS if analysis.is_full_size(operand, eqn.outvars[0]) else 0
    return 0


def _stream_use(analysis: Analysis, eqn: JaxprEqn, position: int, result: Uses) -> Uses:
    """Whether an operand joins a float32 stream here, or later after a bias, scale or dropout."""
    name, out = eqn.primitive.name, eqn.outvars[0]
    if name not in ops.ARITHMETIC and name != "select_n":
        return ELSEWHERE
    if not analysis.is_full_size(eqn.invars[position], out) or (name, position) == ("div", 1):
        return ELSEWHERE
    others = [
        analysis.fact(v)
        for i, v in enumerate(eqn.invars)
        if i != position and is_float32(v) and analysis.is_full_size(v, out)
    ]
    if name in ops.SUMS:
        return JOINS if any(not fact.narrow for fact in others) else result & STREAM
    return ELSEWHERE if others else result & STREAM
