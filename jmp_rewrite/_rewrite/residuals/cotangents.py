"""Rounds the cotangents that XLA would otherwise write to memory in float32."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jmp_rewrite._policy import HALF_DTYPES
from jmp_rewrite._rewrite.casts import cast
from jmp_rewrite._rewrite.residuals.graph import Node, Value, is_half, is_widening


def store_in_half(nodes: Sequence[Node], tangents: Sequence[Value]) -> None:
    """Edits `nodes`, the linear steps that compute `tangents`, in place."""
    _sum_bias_gradients_from_half(nodes, tangents)
    _mask_in_half(nodes, tangents)


def _sum_bias_gradients_from_half(nodes: Sequence[Node], tangents: Sequence[Value]) -> None:
    """In `product + bias` and `activation(norm + bias)`, stores the sum's cotangent in half.

    The bias's gradient still adds up in float32. XLA would otherwise write the cotangent in float32
    for its several readers. One that has not been half before, like the loss's own, is unrounded.
    """
    arrives_in = defaultdict(set, {v: {str(v.dtype)} for v in tangents})
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        dtypes = {dtype for v in node.outputs for dtype in arrives_in[v]}
        for v in node.inputs:
            arrives_in[v] |= {str(v.dtype)} if is_half(v) else dtypes
            readers[v].append(node)
    for node in nodes:
        if node.name != "add" or not (half := _one_half(arrives_in[node.outputs[0]])):
            continue
        small, large = sorted(node.inputs, key=lambda v: v.size)
        if not small.linear or small.size == large.size:
            continue
        if _widened_from(large) == half:
            node.edit(half, functools.partial(_through_half, node.run, half))
        elif (last := _before_activation(node, readers)) and not last.edits:
            last.edit(half, functools.partial(_through_half, last.run, half))


def _before_activation(bias: Node, readers: dict[Value, list[Node]]) -> Node | None:
    """The sum that a smooth activation reads: a norm's bias, or a skip connection after it."""
    after = readers[bias.outputs[0]]
    last = after[0] if [node.name for node in after] == ["add"] else bias
    names = [node.name for node in readers[last.outputs[0]]]
    return last if len(names) > 1 and set(names) == {"mul"} else None


def _widened_from(value: Value) -> Any:
    """The half dtype of the products whose sum is `value`, if that is what it is."""
    if value.node and value.node.name == "add":
        first, second = (is_widening(v) and _widened_from(v) for v in value.node.inputs)
        return first and second
    return value.node and is_widening(value) and value.node.inputs[0].dtype.name


def _through_half(run: Callable[..., Any], half: str, args: Sequence[Any]) -> list[Any]:
    (result,) = run(args)
    return [cast(lax.optimization_barrier(cast(result, jnp.dtype(half))), result.dtype)]


def _mask_in_half(nodes: Sequence[Node], tangents: Sequence[Value]) -> None:
    """Masks a half value's cotangent in half, so that XLA can store it masked.

    Otherwise XLA stores the mask, and each of the later kernels reads both.
    """
    read_as = defaultdict(set, {v: {str(v.dtype)} for v in tangents})
    # XLA would share the mask's zeros with those of max-pool's scatter, and store them.
    pooled = {node.inputs[0] for node in nodes if node.name == "select_and_gather_add"}
    for node in nodes:
        result = node.outputs[0]
        narrows = node.name == "convert_element_type" and is_half(result) and result not in pooled
        for v in node.inputs:
            read_as[v].add(str((result if narrows else v).dtype))
    for v, dtypes in read_as.items():
        if v.node and v.node.name == "select_n" and not is_half(v) and (half := _one_half(dtypes)):
            v.node.edit(half, functools.partial(_select_in, half, v.aval))


def _select_in(half: str, aval: Any, args: Sequence[Any]) -> list[Any]:
    selected = lax.select_n(args[0], *(cast(case, jnp.dtype(half)) for case in args[1:]))
    return [cast(selected, aval.dtype, aval.weak_type)]


def _one_half(dtypes: set[str]) -> str | None:
    """A function's own casts can bring in the other half dtype, with another range."""
    return next((half for half in HALF_DTYPES if dtypes == {half}), None)
