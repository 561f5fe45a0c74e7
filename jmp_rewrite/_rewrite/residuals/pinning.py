"""Stops XLA from moving work to where it would hold memory or change a rounding."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jmp_rewrite import _compat
from jmp_rewrite._rewrite.op_classes import CHEAP, UNFUSED_READERS
from jmp_rewrite._rewrite.residuals import cut, replay
from jmp_rewrite._rewrite.residuals.graph import Node, Value, is_widening, needed_for


def recompute_just_in_time(tangents: Sequence[Value], saved: set[Value]) -> None:
    """Gives each product that reads a recomputed tensor a checkpoint of its own.

    Its barrier holds the recomputation back until the cotangent arrives. XLA would otherwise do
    it early, and keep its float32 intermediates for other readers.
    """
    for node in needed_for(tangents, saved):
        if node.linear and node.name in UNFUSED_READERS:
            steps = needed_for([v for v in node.inputs if not v.linear], saved)
            if not all(step.name in cut.VIEWS for step in steps):
                _merge(node, steps)


def recomputed_from(tangents: Sequence[Value], saved: set[Value]) -> set[Value]:
    return _saved_inputs(_recomputed(tangents, saved), saved)


def _recomputed(tangents: Sequence[Value], saved: set[Value]) -> list[Node]:
    return [node for node in needed_for(tangents, saved) if not node.linear]


def _saved_inputs(nodes: Sequence[Node], saved: set[Value]) -> set[Value]:
    return {v for node in nodes for v in node.inputs if v in saved and v.size > 1}


def behind_barriers(tangents: Sequence[Value], saved: set[Value]) -> set[Value]:
    """The saved values whose recomputation XLA must not merge with the forward pass again.

    A barrier puts its operand in memory. An input may be a concatenation that never gets there, so
    it has none unless it leads to an op that XLA would rather store than repeat.
    """
    recomputed = _recomputed(tangents, saved)
    dear: set[Value] = set()
    for node in reversed(recomputed):
        if node.name not in CHEAP or not dear.isdisjoint(node.outputs):
            dear.update(v for v in node.inputs if v.size == node.outputs[0].size)
    return {v for v in _saved_inputs(recomputed, saved) if v.node or v in dear}


def round_like_the_backward_pass(outputs: Sequence[Value], saved: set[Value]) -> None:
    """XLA may skip the rounding of a half value that is widened at once, but not of its saved copy.

    The two passes would then disagree, and `exp(x - max(x))` would magnify the difference.
    """
    for node in needed_for(outputs):
        if is_widening(node.outputs[0]) and node.inputs[0] in saved:
            bits = jnp.finfo(node.inputs[0].dtype).nmant
            node.edit("rounded", functools.partial(_widen_rounded, node.run, bits))


def _widen_rounded(widen: Callable[..., Any], bits: int, args: Sequence[Any]) -> list[Any]:
    return [lax.reduce_precision(widen(args)[0], exponent_bits=8, mantissa_bits=bits)]


def _merge(node: Node, steps: Sequence[Node]) -> None:
    """Makes `node` run its own copies of the steps that lead to it, under one checkpoint."""
    copies: dict[Value, Value] = {}
    inner = [dataclasses.replace(step, scopes=node.scopes[:0]) for step in (*steps, node)]
    for copy in inner:
        copy.inputs = [copies.get(v, v) for v in copy.inputs]
        copies.update({v: Value(v.aval, copy, v.linear) for v in copy.outputs})
        copy.outputs = [copies[v] for v in copy.outputs]
    made = set(copies.values())
    reads = (v for step in inner for v in step.inputs if v not in made and v.constant is None)
    sources = list(dict.fromkeys(reads))

    def run(args: Sequence[Any]) -> list[Any]:
        return replay.evaluate(inner[-1].outputs, dict(zip(sources, args, strict=True)))

    checkpointed = functools.partial(_compat.checkpoint, run, prevent_cse=True)
    node.edit(replay.signature(inner, sources), checkpointed, sources)
