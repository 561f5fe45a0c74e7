"""Tells the body of a probed `scan` which iteration it is in, so that a report can name a layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jmp_rewrite._ir import interpreter
from jmp_rewrite._ir.graph import Graph, Node

Iteration = tuple[int, ...]  # The index in each scan, outermost first.
INDEX = jax.core.ShapedArray((), np.int32)


class Scan(NamedTuple):
    start: int  # How many roundings come before it.
    length: int
    reverse: bool  # As in a backward pass, whose indices are then those of the forward pass.


def scans_inside(call: Node, outside: tuple[Scan, ...], start: int) -> tuple[Scan, ...]:
    """The scans whose indices `bind` can hand to the call's bodies."""
    if call.primitive.name == "scan" and call.holds_products:
        return (*outside, Scan(start, call.params["length"], call.params["reverse"]))
    return outside if call.name in ("cond", "shard_map") else ()


def bind(node: Node, bodies: Sequence[Graph], *given: jax.Array) -> Sequence[jax.Array]:
    """Takes the call's operands and then the indices so far. Its bodies take the indices last."""
    call, operands, indices = node.call, given[: len(node.inputs)], given[len(node.inputs) :]
    assert call is not None
    runs: list[Any] = list(map(interpreter.Runnable, bodies))
    if node.name == "cond":
        operands = given
    elif node.name == "shard_map":
        runs = [lambda *blocks: interpreter.run(bodies[0], [*blocks, *indices])]
    elif call.resized:
        runs = [lambda *xs: interpreter.run(bodies[0], [*xs[:-1], *indices, xs[-1]])]
        operands = (*operands, lax.iota(np.int32, call.repeats))
        shared, carried = len(call.summed), len(call.carried)
        call = call.resized(shared, carried, len(operands) - shared - carried)
    assert call.bind is not None
    return call.bind(runs, operands)


def moment(scans: Sequence[Scan], iteration: Iteration) -> tuple[int, ...]:
    """Sorts in the order of execution, also against the index of a rounding outside the scans."""
    pairs = zip(scans, iteration, strict=False)
    return tuple(n for scan, i in pairs for n in (scan.start, -i if scan.reverse else i))


def phrase(iteration: Iteration, short: bool = False) -> str:
    if not iteration:
        return ""
    if short:
        return f" {list(iteration)}"
    if len(iteration) == 1:
        return f", at index {iteration[0]} of its scan"
    return f", at indices {list(iteration)} of its scans"
