"""Which roundings a match may skip, and how half code becomes the float32 code that routes take.

A conversion between float32 and the policy's half dtype may be skipped, as by XLA's excess
precision. Any other is meant: to float8, to an integer, or to the other half dtype.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite._compat import Aval
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import FLOAT32, Builder, Graph, Node, Site, Value, dependents
from jmp_rewrite._ir.reasons import Reason

_IDENTITIES = ("convert_element_type", "copy", "name", "sharding_constraint")
_DEFAULT_ALGORITHMS = {
    np.dtype(jnp.bfloat16): lax.DotAlgorithmPreset.BF16_BF16_F32,
    np.dtype(jnp.float16): lax.DotAlgorithmPreset.F16_F16_F32,
}


def may_fuse(value: Value, half: np.dtype) -> bool:
    """Whether a kernel, blocks or tiles may choose how this value is rounded."""
    return value.is_float32 or (value.is_half and value.dtype == half)


def is_identity(node: Node, half: np.dtype) -> bool:
    """Whether a match may take the node's result for its operand."""
    return node.name in _IDENTITIES and may_fuse(node.outputs[0], half)


def asked_of(dot: Node, half: np.dtype) -> Reason | None:
    """A precision that the user asked for, unless half operands get it anyway."""
    asked = products.asked_precision(dot)
    is_usual = asked is Reason.HIGHEST or dot.params["precision"] == _DEFAULT_ALGORITHMS[half]
    return None if is_usual and all(v.dtype == half for v in dot.inputs) else asked


def wide(value: Value) -> Aval:
    return value.aval_in(FLOAT32) if value.is_half else value.aval


def between_casts(node: Node) -> list[Node]:
    """The node with float32 for each half operand and result, and the casts to and from those.

    The plan holds the operands in half again, except where a loop sums their gradients.
    """
    assert node.site is not None
    builder = Builder()
    site = node.site._replace(op="convert_element_type", fusion=None, replaced=())
    operands = [_cast(builder, v, wide(v), site) for v in node.inputs]
    results = builder.copy(node, operands, list(map(wide, node.outputs)))
    made = [_cast(builder, new, v.aval, site) for new, v in zip(results, node.outputs, strict=True)]
    old = dict(zip(made, node.outputs, strict=True))
    return [
        dataclasses.replace(n, outputs=[old.get(v, v) for v in n.outputs]) for n in builder.nodes
    ]


def widened(body: Graph, half: np.dtype) -> Graph:
    """A body for `between_casts`, in which products and all that follows them are float32.

    What makes masks, and any rounding that is meant, still gets its operands as they were traced.
    """
    if not any(v.is_half for node in body.nodes for v in (*node.inputs, *node.outputs)):
        return body
    builder, inputs = Builder(), [Value(wide(v)) for v in body.inputs]
    computed = dependents(body.nodes, (n.outputs[0] for n in body.nodes if n.is_product))

    def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        is_wide = (node.outputs[0] in computed or node.name == "slice") and _may_widen(node, half)
        aval = lambda v: wide(v) if is_wide and v.dtype == half else v.aval
        pairs = zip(operands, node.inputs, strict=True)
        operands = [_cast(builder, new, aval(v), node.site) for new, v in pairs]
        if not is_wide:
            return builder.copy(node, operands)
        return in_float32(builder, node, operands, half)

    results = builder.inline(body, inputs, visit)
    outputs = [_cast(builder, v, wide(v), body.nodes[-1].site) for v in results]
    return Graph(inputs, builder.nodes, outputs)


def in_float32(
    builder: Builder, node: Node, operands: Sequence[Value], half: np.dtype
) -> Sequence[Value]:
    """Adds an op on widened operands, with float32 for each result that was half."""
    if node.is_cast and operands[0].is_float32:
        return operands
    floats = {"new_dtype": FLOAT32, "preferred_element_type": FLOAT32, "precision": None}
    params = {name: floats.get(name, given) for name, given in node.params.items()}
    avals = [wide(v) if v.dtype == half else v.aval for v in node.outputs]
    return builder.copy(node, operands, avals, params=params)


def _may_widen(node: Node, half: np.dtype) -> bool:
    if node.kept or not node.op.op_class:
        return False
    if node.is_product:
        values = *node.inputs, *node.outputs
        return all(may_fuse(v, half) for v in values) and not asked_of(node, half)
    return not node.is_cast or may_fuse(node.outputs[0], half)


def _cast(builder: Builder, value: Value, aval: Aval, site: Site | None) -> Value:
    return value if value.dtype == aval.dtype else builder.cast(value, aval.dtype, site, None)
