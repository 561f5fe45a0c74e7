"""The values of a rewritten graph and their tangents, as one graph.

The derivative is JAX's own, op by op. The ops in `_RULES` have a cheaper one, which reads tensors
that the backward pass has anyway.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jmp_rewrite._backward import by_jax
from jmp_rewrite._cost.fusion import MergingBuilder
from jmp_rewrite._ir.graph import FLOAT32, Function, Graph, Node, Value, dependents
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._kernels.products import half_product_p

_LINEAR = frozenset(["reshape", "squeeze", "transpose", "broadcast_in_dim", "reduce_sum", "neg"])
_MAX_NORM_OPS = 8  # How far before a relu a norm's scale is looked for.


class Derivative(NamedTuple):
    inputs: list[Value]
    in_tangents: list[Value]  # Of the moving inputs.
    nodes: list[Node]
    outputs: list[Value]
    out_tangents: list[Value | None]
    linear: set[Value]  # What depends on the tangents.


def is_added_rounding(node: Node) -> bool:
    return node.rounds and node.note is not None and node.note.added


def derive(graph: Graph, moving: Sequence[bool]) -> Derivative:
    deriver = _Deriver(graph, moving)
    in_tangents = list(deriver.tangents.values())
    for node in graph.nodes:
        deriver.visit(node)
    return Derivative(
        inputs=list(map(deriver.primal, graph.inputs)),
        in_tangents=in_tangents,
        nodes=deriver.builder.nodes,
        outputs=list(map(deriver.primal, graph.outputs)),
        out_tangents=list(map(deriver.tangents.get, graph.outputs)),
        linear=dependents(deriver.builder.nodes, in_tangents),
    )


class _Deriver:
    def __init__(self, graph: Graph, moving: Sequence[bool]) -> None:
        self.graph, self.builder = graph, MergingBuilder()
        self.primals = {v: Value(v.aval) for v in graph.inputs}
        self.tangents = {
            v: Value(v.aval.to_tangent_aval())
            for v, moves in zip(graph.inputs, moving, strict=True)
            if moves
        }

    def primal(self, value: Value) -> Value:
        return self.primals.get(value, value)

    def visit(self, node: Node) -> None:
        operands = list(map(self.primal, node.inputs))
        tangents = list(map(self.tangents.get, node.inputs))
        if not any(tangents) or not any(v.is_inexact for v in node.outputs):
            self.primals.update(zip(node.outputs, self.builder.merge(node, operands), strict=True))
        elif own := _RULES.get(node.name, _of_linear_op)(self, node, operands, tangents):
            (result,) = node.outputs
            self.primals[result], self.tangents[result] = own
        else:
            self._by_jax(node, operands, tangents)

    def add(
        self, node: Node, primitive: Any, inputs: Sequence[Value], aval: Any, **params: Any
    ) -> Value:
        return self.builder.add(primitive, inputs, [aval], node.site, node.note, **params)[0]

    def rounding(self, node: Node) -> Node | None:
        """The rewrite's cast to half, if that is all that the forward pass makes of a result."""
        readers = self.graph.readers[node.outputs[0]]
        return readers[0] if readers and all(r and is_added_rounding(r) for r in readers) else None

    def half_copy(self, node: Node, result: Value) -> Value | None:
        rounding = self.rounding(node)
        return self.builder.merge(rounding, [result])[0] if rounding else None

    def _by_jax(
        self, node: Node, operands: Sequence[Value], tangents: Sequence[Value | None]
    ) -> None:
        piece = by_jax.jvp(node, tuple(i for i, tangent in enumerate(tangents) if tangent))
        copy = functools.partial(self.builder.copy, site=node.site, note=node.note)
        results = self.builder.inline(piece, [*operands, *filter(None, tangents)], copy)
        self.primals.update(zip(node.outputs, results, strict=False))
        linear = dependents(piece.nodes, piece.inputs[len(operands) :])
        floats = [v for v in node.outputs if v.is_inexact]
        for i, v in enumerate(floats, len(node.outputs)):
            if piece.outputs[i] in linear:  # Otherwise it is zero.
                self.tangents[v] = results[i]


# A rule returns the result and its tangent, or `None` to leave the node to JAX.
_Own = tuple[Value, Value] | None


def _of_linear_op(
    deriver: _Deriver, node: Node, operands: list[Value], tangents: list[Any]
) -> _Own:
    added = node.note is not None and node.note.added
    if len(operands) != 1 or not (added or node.name in _LINEAR):
        return None
    (result,) = deriver.builder.merge(node, operands)
    if node.is_cast:  # Tangents do not saturate.
        return result, deriver.builder.cast(tangents[0], result.dtype, node.site, node.note)
    return result, deriver.builder.copy(node, tangents)[0]


def _of_product(deriver: _Deriver, node: Node, operands: list[Value], tangents: list[Any]) -> _Own:
    if "product" not in node.params:  # It has float32 operands.
        return None
    (result,) = deriver.builder.merge(node, operands)
    params, terms = dict(product=node.params["product"], dtype=result.dtype), []
    for i, tangent in enumerate(tangents[:2]):
        if tangent and node.params["float32_gradients"][i] and (cast := node.inputs[i].node):
            tangent = deriver.tangents[cast.inputs[0]]
        if tangent:
            inputs = [*operands[:i], tangent, *operands[i + 1 :]]
            terms.append(deriver.add(node, half_product_p, inputs, result.aval, **params))
    if len(terms) == 1:
        return result, terms[0]
    return result, deriver.add(node, primitives.add_jaxvals_p, terms, result.aval)


# float16 rounds a small positive value to zero, so its sign tells it from a negative one.
_SIGNED_RELU = Function("relu", lambda x: [jnp.where(x <= 0, -0.0, x)])
_HAS_NO_SIGN = Function("relu_mask", lambda y: [~jnp.signbit(y)])
# Compared in half, XLA shares the zeros with max-pool's scatter, and stores them.
_IS_POSITIVE = Function("relu_mask", lambda x: [x.astype(jnp.float32) > 0])
_MASK = Function("select_n", lambda mask, x: [lax.select(mask, x, lax.full_like(x, 0))])


def _of_relu(deriver: _Deriver, node: Node, operands: list[Value], tangents: list[Any]) -> _Own:
    """Reads the mask off the result, which the next product saves."""
    from_result, rounding = not _follows_a_norm(deriver, node.inputs[0]), deriver.rounding(node)
    loses_small = from_result and rounding and rounding.outputs[0].dtype == "float16"
    primitive = _SIGNED_RELU if loses_small else node.primitive
    (result,) = deriver.builder.copy(node, operands, primitive=primitive)
    source = (deriver.half_copy(node, result) or result) if from_result else operands[0]
    test = _HAS_NO_SIGN if loses_small else _IS_POSITIVE
    mask = deriver.add(node, test, [source], result.aval_in(jnp.dtype(bool)))
    return result, deriver.add(node, _MASK, [mask, tangents[0]], result.aval)


def _follows_a_norm(deriver: _Deriver, value: Value) -> bool:
    """Whether it is an elementwise function of one tensor that a scale's gradient reads anyway."""
    for _ in range(_MAX_NORM_OPS):
        node = value.node
        if node is None or not node.op.elementwise:
            return False
        full_size = [v for v in node.inputs if v.size == value.size and v.scalar is None]
        if len(full_size) != 1:
            return False
        (value,) = full_size
        if node.name == "mul" and any(
            v is not value and v in deriver.tangents for v in node.inputs
        ):
            return True
    return False


def _softmax_tangent(y: Any, tangent: Any, *, axes: tuple[int, ...]) -> Sequence[Any]:
    def pull_back(cotangent: Any) -> Any:
        weighted = y.astype(FLOAT32) * cotangent.astype(FLOAT32)
        # The result is `y * (cotangent - sum(y * cotangent))`. XLA fuses a sum along rows with its
        # neighbors only in the shape `a - sum(a)`, so the sum is written `a - (a - sum(a))`.
        total = weighted - (weighted - weighted.sum(axes, keepdims=True))
        return (weighted - y.astype(FLOAT32) * total).astype(y.dtype)

    return jax.linear_transpose(pull_back, tangent)(tangent)


_SOFTMAX_TANGENT = Function("softmax_tangent", _softmax_tangent)


def _of_softmax(deriver: _Deriver, node: Node, operands: list[Value], tangents: list[Any]) -> _Own:
    """In terms of the result alone, and of its half copy if the forward pass uses only that."""
    if len(operands) > 1:
        return None if tangents[1] else _of_softmax_with_dropout(deriver, node, operands, tangents)
    (result,) = deriver.builder.merge(node, operands)
    half = deriver.half_copy(node, result)
    if half and node.weighs_values:  # XLA would compute it again for dropout, from float32 scores.
        (half,) = deriver.builder.barrier([half], node.site, Note(Reason.WEIGHTS, added=True))
    y = deriver.builder.cast(half, FLOAT32, node.site, node.note) if half else result
    inputs, axes = [y, tangents[0]], node.params["axes"]
    tangent = deriver.add(node, _SOFTMAX_TANGENT, inputs, result.aval, axes=axes)
    return y if node.weighs_values else result, tangent


_TINY = 2.0**-63  # Half of bfloat16's range down, and far below the rounding of any sum.
_NEVER_ZERO = Function("select_n", lambda x: [jnp.where(jnp.abs(x) < _TINY, _TINY, x)])
_QUOTIENT = Function("div", lambda x, y: [x / y])
_PRODUCT = Function("mul", lambda x, y: [x * y])


def _of_softmax_with_dropout(
    deriver: _Deriver, node: Node, operands: list[Value], tangents: list[Any]
) -> _Own:
    """A dropped weight is made tiny, not zero, so that the product's operand also holds `y`."""
    (scores, factor), aval = operands, node.outputs[0].aval
    nonzero = deriver.add(node, _NEVER_ZERO, [factor], aval)
    (result,) = deriver.builder.merge(node, [scores, nonzero])
    half = deriver.half_copy(node, result)
    saved = deriver.builder.cast(half, FLOAT32, node.site, node.note) if half else result
    y = deriver.add(node, _QUOTIENT, [saved, nonzero], aval)
    tangent = deriver.add(node, _SOFTMAX_TANGENT, [y, tangents[0]], aval, axes=node.params["axes"])
    return result, deriver.add(node, _PRODUCT, [tangent, factor], aval)


def _pick(x: Any, indices: Any, *, axis: int, clip: bool, shape: tuple[int, ...]) -> list[Any]:
    index = jnp.expand_dims(indices.reshape(x.shape[:axis] + x.shape[axis + 1 :]), axis).astype(int)
    index = jnp.clip(index, 0, x.shape[axis] - 1) if clip else index
    chosen = lax.broadcasted_iota(index.dtype, x.shape, axis) == index
    return [jnp.where(chosen, x, 0).sum(axis).reshape(shape)]


_PICK = Function("masked_sum", _pick)


def _of_gather(deriver: _Deriver, node: Node, operands: list[Value], tangents: list[Any]) -> _Own:
    """Picks one element of each row with a masked sum, as when a loss picks the label's logit.

    A gather's transpose is a scatter into a full-size array of zeros. A mask's transpose fuses.
    """
    (table, indices), dims = operands, node.params["dimension_numbers"]
    batch = tuple(a for a in range(len(table.shape)) if a not in dims.start_index_map)
    if (
        len(dims.start_index_map) != 1
        or dims.collapsed_slice_dims != dims.start_index_map
        or dims.operand_batching_dims != batch
        or sorted(dims.start_indices_batching_dims) != list(dims.start_indices_batching_dims)
        or math.prod(indices.shape) != math.prod(table.shape[a] for a in batch)
        or any(part for v in operands for part in v.aval.sharding.spec.partitions)
    ):
        return None
    (result,) = deriver.builder.merge(node, operands)
    clip = node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    params = dict(axis=dims.start_index_map[0], clip=clip, shape=result.shape)
    return result, deriver.add(node, _PICK, [tangents[0], indices], result.aval, **params)


_RULES: dict[str, Callable[[_Deriver, Node, list[Value], list[Any]], _Own]] = {
    **dict.fromkeys(["dot_general", "conv_general_dilated", "ragged_dot_general"], _of_product),
    "relu": _of_relu,
    "softmax": _of_softmax,
    "gather": _of_gather,
}
