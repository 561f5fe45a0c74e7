"""One reading for the several ways to write an op.

The user's nodes stay as they are, so that their paths, classes and derivatives do.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax

from jmp_rewrite._compat import Call, Kind, NewBody
from jmp_rewrite._ir.graph import Node, Value
from jmp_rewrite._ir.ops import Cost, Family


def multiple(node: Node) -> tuple[Value, float] | None:
    """`(x, c)` if the result is `c * x` for a constant: `-x`, `0 - x`, `x * c`, `x / c`."""
    match node.name, [v.scalar for v in node.inputs]:
        case "neg", [None]:
            return node.inputs[0], -1
        case "sub", [0, None]:
            return node.inputs[1], -1
        case "mul", [float(c), None]:
            return node.inputs[1], c
        case "mul", [None, float(c)]:
            return node.inputs[0], c
        case "div", [None, float(c)] if c:
            return node.inputs[0], 1 / c
    return None


def exponent(node: Node) -> float | None:
    """`p` if the result is the first operand to a constant power."""
    if node.name == "pow":
        return node.inputs[1].scalar
    return node.params["y"] if node.name == "integer_pow" else _EXPONENTS.get(node.name)


_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


def signs(node: Node) -> Sequence[int]:
    """Those of a sum's terms."""
    return (1, -1) if node.name == "sub" else (1,) * len(node.inputs)


def is_rearrangement(node: Node) -> bool:
    """Whether the result holds each element of the only operand once."""
    is_move = node.op.family is Family.MOVE and len(node.inputs) == len(node.outputs) == 1
    return is_move and node.inputs[0].size == node.outputs[0].size


def keeps_order(node: Node) -> bool:
    """Whether a rearrangement or a multiple leaves each element in its place in memory."""
    is_view = node.op.cost is Cost.VIEW or node.name in ("broadcast_in_dim", "slice")
    return is_view or node.op.elementwise


def swaps_last_axes(node: Node) -> bool:
    order: Sequence[int] = node.params["permutation"] if node.name == "transpose" else ()
    return len(order) > 1 and order[-2] > order[-1]


def without_a_loop(scan: Call) -> Call:
    """A scan of one step is a call of its body: it carries no state and sums no gradient."""
    carries = len(scan.carried)
    whole = len(scan.summed) + carries

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        results = bodies[0](*operands[:whole], *(lax.squeeze(x, [0]) for x in operands[whole:]))
        return [*results[:carries], *(lax.expand_dims(y, [0]) for y in results[carries:])]

    return Call(Kind.REGION, scan.branches, bind)
