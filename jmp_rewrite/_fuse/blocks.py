"""Runs attention as the user's own ops on blocks of rows, each reading only the keys it may keep.

The blocks are one call, which alike layers share, so that they are planned and derived once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_rewrite import _compat
from jmp_rewrite._compat import Branch, Call, Kind, NewBody
from jmp_rewrite._cost.roofline import block_rows
from jmp_rewrite._fuse import (
    activations,
    dropout,
    precision,
    regions,
    scores,
    sites,
    skipping,
    tiles,
)
from jmp_rewrite._fuse.attention import Attention
from jmp_rewrite._fuse.layouts import flat
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._fuse.regions import Places, Region
from jmp_rewrite._fuse.skipping import Skip
from jmp_rewrite._ir import build, marks, ops
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, pruned, replacing
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route, SoftmaxRole
from jmp_rewrite._kernels.attention import usual_promotion
from jmp_rewrite._kernels.attention.guard import RowGuard
from jmp_rewrite._kernels.attention.steps import Refused, key_limits
from jmp_rewrite._kernels.rows import Rows

_MOST_BLOCKS = 8  # Each is compiled. Eight causal ones do 56% of the work, and sixteen 53%.
_MOST_TILED_BLOCKS = 4  # Each of those is a loop.
_MOST_WORK = 0.8  # Of the whole attention's, for blocks to be worth their slices.
_FALLBACK_TILES = 16  # So that memory is not set by what seldom runs.


class _RowBlock(NamedTuple):
    rows: range
    keys: range


def nodes_for(
    graph: Graph, attention: Attention, options: Options, masks: Masks, why: str
) -> list[Node]:
    """`why` no kernel takes it. Raises `Refused` with that too, if blocks gain nothing."""
    roles, is_named = attention.roles, options.attention == "blocks"
    rows, keys = roles.size(roles.rows), roles.size(roles.keys)
    if rows <= block_rows() and not is_named:
        raise Refused(why)
    try:
        skip = skipping.skip_of(attention, masks)
    except Refused as refusal:
        if not is_named:
            raise Refused(_joined(why, f"blocks: {refusal}")) from None
        skip, why = Skip(), str(refusal)
    is_tiled = regions.float32_bytes(attention.nodes[0]) > (options.tile_bytes or math.inf)
    blocks = _blocks(skip, rows, keys, _MOST_TILED_BLOCKS if is_tiled else _MOST_BLOCKS, is_named)
    work = sum(len(block.rows) * len(block.keys) for block in blocks) / (rows * keys)
    if work > _MOST_WORK and not is_named:
        raise Refused(_joined(why, "blocks: its mask hides too few keys"))
    reason = _joined(why, f"in {len(blocks)} blocks of rows, which read {work:.0%} of the keys")
    outcome = Outcome(Pattern.ATTENTION, Route.TILES if is_tiled else Route.BLOCKS, reason)
    if not (region := _region(attention, outcome)):
        raise Refused(_joined(why, "its rows or keys cannot be sliced into blocks"))
    has_dropout = dropout.follows(graph, attention.softmax, options)
    guarding = skip.guard, skip.sources, tuple(v.aval for v in skip.operands)
    key = region.structure(), options, outcome, blocks, roles, guarding, has_dropout
    if key not in graph.memo or marks.labelling.value:  # A report gives each its own source line.
        body = _BlocksBuilder(attention, region, skip, outcome, options.half).graph(blocks)
        body = dropout.merge(body, options, lambda _: has_dropout)
        if is_tiled:
            body = tiles.tile(body, options.tile_bytes or 0, options.half, outcome)
        call = Call(Kind.REGION, [Branch(None, range(len(body.inputs)))], _as_a_jit())
        graph.memo[key] = call, [body]
    return region.as_a_call("jit", *graph.memo[key], *skip.operands)


def _region(attention: Attention, outcome: Outcome) -> Region | None:
    """`None` unless its rows and its keys are each one whole axis that is not sharded."""
    nodes, softmax = attention.nodes, attention.softmax
    rows, keys = map(attention.places, (attention.roles.rows, attention.roles.keys))

    def can_split(node: Node, known: Places) -> bool:
        found, values = regions.places(node, known), [*node.inputs, *node.outputs]
        return node.movable and found is not None and all(map(_can_slice, values, found))

    if not all(can_split(n, rows) and (n is softmax or can_split(n, keys)) for n in nodes):
        return None
    nodes = [activations.with_role(n, SoftmaxRole.ATTENTION) if n is softmax else n for n in nodes]
    region = regions.extract(nodes, nodes[-1].outputs, rows, keys, sites.common(nodes), outcome)
    return region if all(_can_slice(v, region.rows.get(v)) for v in region.body.inputs) else None


def _can_slice(value: Value, place: Rows | None) -> bool:
    return not place or (place.fill_the_axis and not value.aval.sharding.spec[place.axis])


def _joined(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))


def _blocks(skip: Skip, rows: int, keys: int, most: int, is_named: bool) -> tuple[_RowBlock, ...]:
    fewest = block_rows()
    size = fewest * -(-rows // (most * fewest))
    size = min(size, -(-rows // 4)) if is_named else size
    aligned, blocks = math.gcd(size, 64), []
    for first in range(0, rows, size):
        span = range(first, min(first + size, rows))
        starts, stops = key_limits(skip.bounds, span, keys)
        start = min(int(starts.min()), keys - 1) // aligned * aligned
        stop = -(-max(int(stops.max()), start + 1) // aligned) * aligned
        blocks.append(_RowBlock(span, range(start, min(stop, keys))))
    return tuple(blocks)


class _BlocksBuilder:
    def __init__(
        self, attention: Attention, region: Region, skip: Skip, outcome: Outcome, half: np.dtype
    ) -> None:
        self.attention, self.region, self.skip = attention, region, skip
        self.outcome, self.half = outcome, half
        self.builder, self.site = Builder(), region.body.nodes[-1].site
        self.inputs = [Value(precision.wide(v)) for v in region.operands]
        self.length = attention.roles.size(attention.roles.rows)

    def graph(self, blocks: Sequence[_RowBlock]) -> Graph:
        guard, guarded = self.skip.guard, [Value(precision.wide(v)) for v in self.skip.operands]
        parts = [self._block(*block) for block in blocks]
        out = self._concatenated(parts)
        if guard and guard.averages:
            even = self._with_even_weights(blocks, parts, guard.keys)
            empty = self._traced(functools.partial(self._empty_rows, guard), *guarded)
            out = self._traced(jnp.where, empty, even, out)
        elif guard:
            fails = self._traced(lambda *xs: ~guard.holds(self._arrays(xs)), *guarded)
            out = self._traced(jnp.where, fails, self._whole_if(fails), out)
        return pruned(Graph([*self.inputs, *guarded], self.builder.nodes, [out]))

    def _body(self, rows: int, keys: range | None = None, weight: float = 0) -> Graph:
        """A `weight` other than zero takes the place of the softmax."""
        body = precision.widened(self.region.resized(rows, keys), self.half)
        even = functools.partial(jnp.full_like, fill_value=weight)
        softmaxes = (node for node in body.nodes if weight and node.weighs_values)
        fill = lambda builder, node, xs: [build.add_traced(builder, even, xs, node.site)]
        return pruned(replacing(body, softmaxes, fill))

    def _block(self, rows: range, keys: range, weight: float = 0) -> Value:
        operands = [
            regions.sliced(self.builder, whole, self.region.rows.get(v), rows, self.site)
            for whole, v in zip(self.inputs, self.region.body.inputs, strict=True)
        ]
        return self.builder.inline(self._body(len(rows), keys, weight), operands)[0]

    def _with_even_weights(
        self, blocks: Sequence[_RowBlock], parts: Sequence[Value], count: int
    ) -> Value:
        """The result for rows that weigh all keys alike. Only the ops after the softmax run."""
        whole = self._body(self.length, weight=1 / count)
        pairs = zip(whole.inputs, self.region.body.inputs, strict=True)
        if not any(whole.readers[new] for new, v in pairs if v in self.region.rows):
            # Then all rows are the same.
            return self._block(range(1), range(count), 1 / count)
        totals = []
        for (rows, keys), near in zip(blocks, parts, strict=True):
            skipped = filter(None, (range(keys.start), range(keys.stop, count)))
            far = [self._block(rows, span, 1 / count) for span in skipped]
            total = functools.partial(_rescaled_sum, len(keys) / count)
            totals.append(self._traced(total, near, *far))
        return self._concatenated(totals)

    def _whole_if(self, needed: Value) -> Value:
        assert self.site is not None
        tile_bytes = max(1, regions.float32_bytes(self.attention.nodes[0]) // _FALLBACK_TILES)
        body = tiles.tile(self._body(self.length), tile_bytes, self.half, self.outcome)
        call = Call(Kind.REGION, [Branch(None, range(1, len(self.inputs) + 1))], _only_if)
        node = Node("cond", None, {}, ops.UNKNOWN, sites.empty(self.site), call=call, bodies=[body])
        return self.builder.append(node, [needed, *self.inputs], [body.outputs[0].aval])[0]

    def _empty_rows(self, guard: RowGuard, *operands: Array) -> Array:
        """In the result's layout."""
        roles = self.attention.roles
        empty = lax.broadcast_to_rank(guard.empty_rows(self._arrays(operands)), len(roles.scores))
        factors = flat(axis for axis, n in zip(roles.scores, empty.shape, strict=True) if n > 1)
        return roles.arranged(empty, factors, self.attention.result.layout)

    def _arrays(self, operands: Sequence[Array]) -> list[Array]:
        return scores.arrays(self.skip.sources, operands, self.attention.roles)

    def _concatenated(self, parts: Sequence[Value]) -> Value:
        axis = self.region.rows[self.region.body.outputs[0]].axis
        return self._traced(lambda *xs: lax.concatenate(xs, axis), *parts)

    def _traced(self, fun: Callable[..., Array], *operands: Value) -> Value:
        with usual_promotion():
            return build.add_traced(self.builder, fun, operands, self.site)


def _rescaled_sum(share: float, near: Array, *far: Array) -> Array:
    return sum(far, share * near)


def _as_a_jit() -> Callable[..., list[Array]]:
    @functools.cache
    def jitted(body: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
        def attention_in_blocks(*operands: Array) -> list[Array]:
            return body(*operands)

        return jax.jit(attention_in_blocks)

    return lambda bodies, operands: jitted(bodies[0])(*operands)


def _only_if(branches: Sequence[NewBody], operands: Sequence[Array]) -> list[Array]:
    """Zeros if the first operand is false. Nothing is saved but the operands."""
    (body,) = branches
    run = jax.checkpoint(lambda *xs: body(*xs), prevent_cse=False)
    # The plan may have made the body's results half.
    zeros = lambda *xs: list(map(_compat.zeros, jax.make_jaxpr(run)(*xs).out_avals))
    return jax.checkpoint(lambda needed, *xs: lax.cond(needed, run, zeros, *xs))(*operands)
