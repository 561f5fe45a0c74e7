"""Runs attention as the user's own ops on blocks of rows, each reading only the keys it may keep.

The blocks are one call, which alike layers share, so that they are planned and derived once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_rewrite import _compat, _cost
from jmp_rewrite._compat import Branch, Call, Kind, NewBody
from jmp_rewrite._fuse import dropout, precision, regions, scores, sharing, skipping, tiles
from jmp_rewrite._fuse.attention import Attention
from jmp_rewrite._fuse.layouts import flat
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._fuse.skipping import Skip
from jmp_rewrite._fuse.splitting import Splitter
from jmp_rewrite._ir import build, ops
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value, pruned
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route
from jmp_rewrite._kernels.attention import usual_promotion
from jmp_rewrite._kernels.attention.guard import RowGuard
from jmp_rewrite._kernels.attention.steps import Refused, key_limits

_MOST_BLOCKS = 8  # Each is compiled. Eight causal ones do 56% of the work, and sixteen 53%.
_MOST_TILED_BLOCKS = 4  # Each of those is a loop.
_MOST_WORK = 0.8  # Of the whole attention's, for blocks to be worth their slices.
_FALLBACK_TILES = 16  # So that memory is not set by what seldom runs.


class _RowBlock(NamedTuple):
    rows: range
    keys: range


def nodes_for(
    graph: Graph,
    attention: Attention,
    options: Options,
    masks: Masks,
    shared: sharing.Shared,
    why: str,
) -> list[Node]:
    """`why` no kernel takes it. Raises `Refused` with that too, if blocks gain nothing."""
    roles, is_named = attention.roles, options.attention == "blocks"
    rows, keys = roles.size(roles.rows), roles.size(roles.keys)
    if rows <= _cost.block_rows() and not is_named:
        raise Refused(why)
    if not (region := regions.of_attention(graph, attention)):
        raise Refused(_joined(why, "its rows or keys cannot be sliced into blocks"))
    try:
        skip = skipping.skip_of(attention, masks)
    except Refused as refusal:
        if not is_named:
            raise Refused(_joined(why, f"blocks: {refusal}")) from None
        skip, why = Skip(), str(refusal)
    is_tiled = regions.float32_bytes(region.product) > (options.tile_bytes or math.inf)
    blocks = _blocks(skip, rows, keys, _MOST_TILED_BLOCKS if is_tiled else _MOST_BLOCKS, is_named)
    work = sum(len(block.rows) * len(block.keys) for block in blocks) / (rows * keys)
    if work > _MOST_WORK and not is_named:
        raise Refused(_joined(why, "blocks: its mask hides too few keys"))
    reason = _joined(why, f"in {len(blocks)} blocks of rows, which read {work:.0%} of the keys")
    outcome = Outcome(Pattern.ATTENTION, Route.TILES if is_tiled else Route.BLOCKS, reason)
    has_dropout = dropout.follows(graph, attention.softmax, options)

    def make_body(site: Site) -> tuple[Graph, Call]:
        body = _BlocksBuilder(attention, Splitter(region, outcome, options.half), skip).graph(
            blocks
        )
        body = dropout.merge(body, options, lambda _: has_dropout)
        body = (
            tiles.tile(body, options.tile_bytes or 0, options.half, outcome) if is_tiled else body
        )
        call = Call(Kind.REGION, [Branch(None, range(len(body.inputs)))], _as_a_jit())
        return sharing.relative(body, site), call

    site, guarded = sharing.common_site(attention.nodes), tuple(v.aval for v in skip.operands)
    settings = outcome, blocks, roles, skip.guard, skip.sources, guarded, has_dropout
    body, call = shared.get(region, site, settings, make_body)
    operands = [*(v for v, _ in region.inputs), *skip.operands]
    node = Node("jit", None, {}, ops.UNKNOWN, site, operands, region.outputs, call, [body])
    return [*region.positions, node]


def _joined(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))


def _blocks(skip: Skip, rows: int, keys: int, most: int, is_named: bool) -> tuple[_RowBlock, ...]:
    fewest = _cost.block_rows()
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
    def __init__(self, attention: Attention, splitter: Splitter, skip: Skip) -> None:
        self.attention, self.splitter, self.skip = attention, splitter, skip
        self.builder, self.region = Builder(), splitter.region
        self.inputs = [Value(precision.wide(v)) for v, _ in self.region.inputs]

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

    def _block(self, rows: range, keys: range, weight: float | None = None) -> Value:
        body = self.splitter.body(len(rows), keys, weight)
        return self.splitter.block(self.builder, body, self.inputs, rows)

    def _with_even_weights(
        self, blocks: Sequence[_RowBlock], parts: Sequence[Value], count: int
    ) -> Value:
        """The result for rows that weigh all keys alike. Only the ops after the softmax run."""
        whole = self.splitter.body(self.region.length, weight=1 / count)
        pairs = zip(whole.inputs, self.region.inputs, strict=True)
        if not any(rows and whole.readers[v] for v, (_, rows) in pairs):  # They are all the same.
            return self._block(range(1), range(count), 1 / count)
        totals = []
        for (rows, keys), near in zip(blocks, parts, strict=True):
            skipped = filter(None, (range(keys.start), range(keys.stop, count)))
            far = [self._block(rows, span, 1 / count) for span in skipped]
            total = functools.partial(_rescaled_sum, len(keys) / count)
            totals.append(self._traced(total, near, *far))
        return self._concatenated(totals)

    def _whole_if(self, needed: Value) -> Value:
        tile_bytes = max(1, regions.float32_bytes(self.region.product) // _FALLBACK_TILES)
        whole = self.splitter.body(self.region.length)
        body = tiles.tile(whole, tile_bytes, self.splitter.half, self.splitter.outcome)
        avals, branch = [body.outputs[0].aval], Branch(None, range(1, len(self.inputs) + 1))
        call = Call(Kind.REGION, [branch], _only_if)
        site = self.region.nodes[-1].site
        assert site is not None
        node = Node(
            "cond", None, {}, ops.UNKNOWN, sharing.empty_site(site), call=call, bodies=[body]
        )
        return self.builder.append(node, [needed, *self.inputs], avals)[0]

    def _empty_rows(self, guard: RowGuard, *operands: Array) -> Array:
        """In the result's layout."""
        roles = self.attention.roles
        empty = lax.broadcast_to_rank(guard.empty_rows(self._arrays(operands)), len(roles.scores))
        factors = flat(axis for axis, n in zip(roles.scores, empty.shape, strict=True) if n > 1)
        return roles.arranged(empty, factors, self.attention.result.layout)

    def _arrays(self, operands: Sequence[Array]) -> list[Array]:
        return scores.arrays(self.skip.sources, operands, self.attention.roles)

    def _concatenated(self, parts: Sequence[Value]) -> Value:
        axis = self.region.rows[self.region.outputs[0]].axis
        return self._traced(lambda *xs: lax.concatenate(xs, axis), *parts)

    def _traced(self, fun: Callable[..., Array], *operands: Value) -> Value:
        with usual_promotion():
            return build.add_traced(self.builder, fun, operands, self.region.nodes[-1].site)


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
