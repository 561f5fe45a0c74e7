"""Cheaper forms of a derivative, which read tensors that the backward pass has anyway."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite._rewrite.casts import cast
from jmp_rewrite._rewrite.op_classes import FUSIBLE
from jmp_rewrite._rewrite.residuals import cotangents
from jmp_rewrite._rewrite.residuals.graph import Node, Value, build, is_half, needed_for

_CASTS = ("convert_element_type", "saturating_cast")


def apply(outputs: Sequence[Value], tangents: Sequence[Value]) -> None:
    """Edits the graph of `tangents` in place. That of `outputs` stays as it is."""
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for v in outputs:
        readers[v].append(None)
    for node in needed_for(outputs):
        for v in dict.fromkeys(node.inputs):
            readers[v].append(node)
    rebuilt: dict[Value, Value] = {}
    nodes = needed_for(tangents)
    for node in nodes:
        if node.linear:
            _normalize_in_one_pass(node, readers)
    nodes = needed_for(tangents)
    cotangents.store_in_half([node for node in nodes if node.linear], tangents)
    at_hand = _made_from_factors(nodes)
    for node in nodes:
        if node.name == "mul" and node.linear:
            # A factor's rounding error stays relative, which is not so for other operands.
            for i, v in enumerate(node.inputs):
                if not v.linear and v.node:
                    if v not in rebuilt:
                        rebuilt[v] = _from_half(v, readers) or v
                    node.inputs[i] = rebuilt[v]
        elif node.name == "gather" and node.linear:
            _pick_with_a_mask(node)
        elif node.name == "gt" and not readers[node.outputs[0]] and node.inputs[0] not in at_hand:
            _mask_from_result(node, readers)


def _made_from_factors(nodes: Sequence[Node]) -> set[Value]:
    """The elementwise functions of one tensor that the derivative reads anyway, as in a norm."""
    source: dict[Value, Value] = {}
    for node in nodes:
        if node.name in FUSIBLE and not node.linear:
            result = node.outputs[0]
            full_size = {source.get(v, v) for v in node.inputs if v.size == result.size}
            if len(full_size) == 1:
                source[result] = full_size.pop()
    factors = (v for node in nodes if node.name == "mul" and node.linear for v in node.inputs)
    read = {source.get(v, v) for v in factors if not v.linear}
    return read | {v for v in source if source[v] in read}


def _half_copy(value: Value, readers: dict[Value, list[Any]]) -> Value | None:
    """The half value that is all that the forward pass makes of `value`."""
    if is_half(value):
        return value
    if len(readers[value]) != 1 or (reader := readers[value][0]) is None:
        return None
    return reader.outputs[0] if reader.name in _CASTS and is_half(reader.outputs[0]) else None


def _from_half(value: Value, readers: dict[Value, list[Any]]) -> Value | None:
    half = _half_copy(value, readers)
    if half is None or half is value or half.node is None:
        return None
    node = dataclasses.replace(half.node, name="convert_element_type")
    node.edit(value.aval, lambda args: [cast(args[0], value.dtype, value.aval.weak_type)], [half])
    node.outputs = [Value(value.aval, node)]
    return node.outputs[0]


def _normalize_in_one_pass(node: Node, readers: dict[Value, list[Any]]) -> None:
    """Finds the derivative of `y = e / sum(e)` with `e = exp(x)`, and states it in `y` alone.

    JAX's own form may read `e`, which no product saves, and XLA makes two passes of it.
    """
    found = _softmax_by_rule(node) or _softmax_by_chain_rule(node, readers)
    if found:
        y, tangent, axes = found

        def run(args: Sequence[Any]) -> Any:
            pullback = functools.partial(_softmax_pullback, args[0], axes)
            return jax.linear_transpose(pullback, args[1])(args[1])

        node.name = "softmax_tangent"
        node.edit(("softmax", axes), run, [_from_half(y, readers) or y, tangent])


def _softmax_pullback(y: Any, axes: tuple[int, ...], cotangent: Any) -> Any:
    weighted = y * cotangent
    # This is the total, in the one shape that XLA fuses with a reduction: `a - sum(a)`.
    total = weighted - (weighted - weighted.sum(axes, keepdims=True))
    return weighted - y * total


def _softmax_by_rule(node: Node) -> tuple[Value, Value, tuple[int, ...]] | None:
    """Matches `y * (t - sum(y * t))`."""
    y, centered = _factors(node.outputs[0])
    if y is None or not centered.node or centered.node.name != "sub":
        return None
    tangent, total = centered.node.inputs
    summed, axes = _summed(total)
    same = summed and _factors(summed) == (y, tangent) and y.aval == node.outputs[0].aval
    return (y, tangent, axes) if same and tangent.aval == y.aval else None


def _softmax_by_chain_rule(
    node: Node, readers: dict[Value, list[Any]]
) -> tuple[Value, Value, tuple[int, ...]] | None:
    """Matches the quotient rule for `e / s`, where `s = sum(e)` and `e = exp(x)`.

    JAX writes it as `de / s + ...` or, in later releases, as `(de - ...) / s`.
    """
    first = node.inputs[0].node if node.name in ("add_any", "div") else None
    if first is None or (node.name, first.name) not in (("add_any", "div"), ("div", "sub")):
        return None
    if first.eqn.source_info != node.eqn.source_info:
        return None
    e, tangent = _factors(first.inputs[0])
    divisor = (node if node.name == "div" else first).inputs[1]
    summed, axes = _summed(divisor)
    if e is None or e.made_by != "exp" or summed is not e:
        return None
    for reader in readers[e]:
        is_quotient = reader and reader.name == "div" and reader.inputs == [e, divisor]
        if is_quotient and reader.eqn.source_info == node.eqn.source_info:  # Not another's rule.
            return reader.outputs[0], tangent, axes
    return None


def _factors(value: Value) -> tuple[Value | None, Value]:
    """The known and the linear factor of a linear product."""
    if value.node is None or value.node.name != "mul" or not value.linear:
        return None, value
    known, linear = sorted(value.node.inputs, key=lambda v: v.linear)
    return known, linear


def _summed(value: Value) -> tuple[Value | None, tuple[int, ...]]:
    """The `x` and `axes` of `x.sum(axes, keepdims=True)`."""
    spread = value.node
    if not spread or spread.name != "broadcast_in_dim":
        return None, ()
    total = spread.inputs[0].node
    if not total or total.name != "reduce_sum":
        return None, ()
    (x,), axes = total.inputs, tuple(total.eqn.params["axes"])
    kept = tuple(a for a in range(x.aval.ndim) if a not in axes)
    in_place = value.aval.ndim == x.aval.ndim and spread.eqn.params["broadcast_dimensions"] == kept
    return (x, axes) if in_place else (None, ())


def _mask_from_result(node: Node, readers: dict[Value, list[Any]]) -> None:
    """`x > 0` is `relu(x) > 0`, and the next product saves `relu(x)`."""
    x, threshold = node.inputs
    if not _is_zero(threshold):
        return
    for reader in readers[x]:
        if reader and _is_relu(reader):
            result = _half_copy(reader.outputs[0], readers) or reader.outputs[0]
            # Compared in half, XLA shares the zeros with max-pool's scatter and stores them.
            node.edit("relu mask", lambda args: [args[0].astype(jnp.float32) > 0], [result])


def _is_relu(node: Node) -> bool:
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    x = Value(node.inputs[0].aval)
    (result,) = build(node.eqn.params["call_jaxpr"], [x])
    while result.node and result.node.name in (*_CASTS, "optimization_barrier"):
        result = result.node.inputs[0]
    if result.node is None or result.node.name != "max":
        return False
    return any(v is x for v in result.node.inputs) and any(map(_is_zero, result.node.inputs))


def _is_zero(value: Value) -> bool:
    while value.node and value.node.name == "convert_element_type":
        value = value.node.inputs[0]
    return value.constant is not None and np.ndim(value.constant) == 0 and value.constant == 0


def _before_activation(bias: Node, readers: dict[Value, list[Node]]) -> Node | None:
    """The sum that a smooth activation reads: a norm's bias, or a skip connection after it."""
    after = readers[bias.outputs[0]]
    last = after[0] if [node.name for node in after] == ["add"] else bias
    names = [node.name for node in readers[last.outputs[0]]]
    return last if len(names) > 1 and set(names) == {"mul"} else None  # The product rule's terms.


def _pick_with_a_mask(node: Node) -> None:
    """Picks one element of each row with a masked sum, as when a loss picks the label's logit.

    A gather's transpose is a scatter into a full-size array of zeros. A mask's transpose fuses.
    """
    operand, indices = node.inputs
    dims, aval = node.eqn.params["dimension_numbers"], node.outputs[0].aval
    batch = tuple(a for a in range(operand.aval.ndim) if a not in dims.start_index_map)
    rows = tuple(operand.aval.shape[a] for a in batch)
    if (
        len(dims.start_index_map) != 1
        or dims.collapsed_slice_dims != dims.start_index_map
        or dims.operand_batching_dims != batch
        or sorted(dims.start_indices_batching_dims) != list(dims.start_indices_batching_dims)
        or math.prod(indices.aval.shape) != math.prod(rows)
        or any(part for v in node.inputs for part in v.aval.sharding.spec.partitions)
    ):
        return
    (axis,) = dims.start_index_map
    drops = node.eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    def pick(args: Sequence[Any]) -> list[Any]:
        tangent, index = args[0], jnp.expand_dims(args[1].reshape(rows), axis).astype(int)
        index = index if drops else jnp.clip(index, 0, tangent.shape[axis] - 1)
        chosen = lax.broadcasted_iota(index.dtype, tangent.shape, axis) == index
        return [jnp.where(chosen, tangent, 0).sum(axis).reshape(aval.shape)]

    node.edit("masked sum", pick)
