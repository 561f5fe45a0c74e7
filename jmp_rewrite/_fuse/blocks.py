"""Runs attention as the user's own ops on blocks of rows, each reading only the keys it may keep.

The blocks are one call, which alike layers share, so that they are planned and derived once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_rewrite import _compat
from jmp_rewrite._compat import Branch, Call, Kind
from jmp_rewrite._fuse import bodies, dropout, regions, sharing, skipping, tiles
from jmp_rewrite._fuse.bodies import Keys
from jmp_rewrite._fuse.forms import Form, Roles
from jmp_rewrite._fuse.layouts import Axis, Layout, arranged
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.matching import Match
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._fuse.regions import Region, Rows
from jmp_rewrite._fuse.skipping import LostRows, Skip
from jmp_rewrite._ir import ops, products
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value, pruned, transform
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route, SoftmaxRole
from jmp_rewrite._kernels import attention
from jmp_rewrite._kernels.attention.steps import NormalForm, Refused

_FEWEST_ROWS = 256  # In a block. Smaller products run slower than skipping gains.
_MOST_BLOCKS = 8  # Each is compiled. Eight causal ones do 56% of the work, and sixteen 53%.
_MOST_TILED_BLOCKS = 4  # Each of those is a loop.
_MOST_WORK = 0.8  # Of the whole attention's, for blocks to be worth their slices.
_FALLBACK_TILES = 16  # So that memory is not set by what seldom runs.


class Blocks(NamedTuple):
    call: Node
    counters: list[Node]  # They make some of its operands.

    @property
    def operands(self) -> Sequence[Value]:
        return self.call.inputs

    def add_to(self, builder: Builder, operands: Sequence[Value]) -> Sequence[Value]:
        made = {node.outputs[0]: builder.copy(node, [])[0] for node in self.counters}
        return builder.copy(self.call, [made.get(v, v) for v in operands])


class _Block(NamedTuple):
    rows: range
    keys: range


def choose(
    graph: Graph, match: Match, options: Options, masks: Masks, shared: sharing.Shared, why: str
) -> Blocks:
    """`why` no kernel takes it. Raises `Refused` with that too, if blocks gain nothing."""
    chain, roles, is_named = match.chain, Roles.of(match), options.attention == "blocks"
    rows, keys = roles.size(roles.rows), roles.size(roles.keys)
    if rows <= _FEWEST_ROWS and not is_named:
        raise Refused(why)
    row_axis, key_axis = (_axis_of(match, axis) for axis in (roles.rows, roles.keys))
    region = None if row_axis is None else regions.of_nodes(graph, chain.nodes, row_axis)
    key_axes = None if key_axis is None else _key_axes(match, key_axis)
    if not region or not key_axes or not _can_be_sliced(region, key_axes):
        raise Refused(_joined(why, "its rows or keys cannot be sliced into blocks"))
    try:
        skip = skipping.skip_of(match, masks)
    except Refused as refusal:
        if not is_named:
            raise Refused(_joined(why, f"blocks: {refusal}")) from None
        skip, why = Skip(), str(refusal)
    is_tiled = chain.first.outputs[0].bytes > (options.tile_bytes or math.inf)
    blocks = _blocks(skip, rows, keys, _MOST_TILED_BLOCKS if is_tiled else _MOST_BLOCKS, is_named)
    work = sum(len(block.rows) * len(block.keys) for block in blocks) / (rows * keys)
    if work > _MOST_WORK and not is_named:
        raise Refused(_joined(why, "blocks: its mask hides too few keys"))
    reason = f"in {len(blocks)} blocks of rows, which read {work:.0%} of the keys"
    fusion = Outcome(
        Pattern.ATTENTION, Route.TILES if is_tiled else Route.BLOCKS, _joined(why, reason)
    )
    has_dropout = dropout.follows(graph, chain.softmax, options)

    def make_body(site: Site) -> tuple[Graph, Call]:
        body = _Body(region, key_axes, fusion, skip, _result_layout(match)).of(blocks)
        body = dropout.merge(body, options, lambda _: has_dropout)
        body = tiles.tile(body, options.tile_bytes or 0, fusion) if is_tiled else body
        call = Call(Kind.REGION, [Branch(None, range(len(body.inputs)))], _as_a_jit())
        return sharing.relative(body, site), call

    site = sharing.common_site(chain.nodes)
    settings = (
        fusion,
        tuple(blocks),
        skip.lost_rows,
        skip.form,
        has_dropout,
        tuple(v.aval for v in skip.operands),
    )
    body, call = shared.get(region, site, settings, make_body)
    operands = [*(v for v, _ in region.inputs), *skip.operands]
    node = Node("jit", None, {}, ops.UNKNOWN, site, operands, chain.second.outputs, call, [body])
    return Blocks(node, region.positions)


def _joined(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))


def _axis_of(match: Match, axis: Axis) -> int | None:
    """In the first product's result, if it is one axis there."""
    found = [match.factors.final(own) for own in match.scores]
    return found.index(axis) if axis and axis in found else None


def _result_layout(match: Match) -> Layout:
    return tuple(map(match.factors.final, match.result))


def _key_axes(match: Match, axis: int) -> dict[Node, list[int | None]] | None:
    """Where the keys are in the operands and the result of each node."""
    chain, found = match.chain, dict[Node, list[int | None]]()
    scores = chain.first.outputs[0]
    axes = {scores: axis}
    for node in chain.nodes:
        position, axis = next(
            (i, axes[v]) for i, v in enumerate([*node.inputs, scores]) if v in axes
        )
        if node is chain.second:
            pairs = zip(*products.contracting_axes(node), strict=True)
            found[node] = [*next(pair for pair in pairs if pair[position] == axis), None]
            continue
        places = regions.rows_of(node, position, Rows(axis), scores.shape[axes[scores]])
        places = [Rows(axis)] * 2 if node is chain.softmax else places
        if not places or not all(map(_is_whole_axis, places)) or not places[-1]:
            return None
        found[node], axes[node.outputs[0]] = [p and p.axis for p in places], places[-1].axis
    return found


def _is_whole_axis(rows: Rows | None) -> bool:
    return rows is None or rows == Rows(rows.axis)


def _can_be_sliced(region: Region, key_axes: dict[Node, list[int | None]]) -> bool:
    places = [*region.inputs, *region.rows.items()]
    axes: list[tuple[Value, int | None]] = [(v, rows.axis) for v, rows in places if rows]
    axes += [(v, a) for node in key_axes for v, a in zip(node.inputs, key_axes[node], strict=False)]
    is_local = not any(a is not None and v.aval.sharding.spec[a] for v, a in axes)
    return is_local and all(_is_whole_axis(rows) for _, rows in places)


def _blocks(skip: Skip, rows: int, keys: int, most: int, is_named: bool) -> list[_Block]:
    size = _FEWEST_ROWS * -(-rows // (most * _FEWEST_ROWS))
    size = min(size, -(-rows // 4)) if is_named else size
    aligned, blocks = math.gcd(size, 64), []
    for first in range(0, rows, size):
        span = range(first, min(first + size, rows))
        starts, stops = skip.limits(np.asarray(span), keys)
        start = min(int(starts.min()), keys - 1) // aligned * aligned
        stop = -(-max(int(stops.max()), start + 1) // aligned) * aligned
        blocks.append(_Block(span, range(start, min(stop, keys))))
    return blocks


class _Body:
    def __init__(
        self,
        region: Region,
        key_axes: dict[Node, list[int | None]],
        fusion: Outcome,
        skip: Skip,
        layout: Layout,
    ) -> None:
        self.region, self.key_axes, self.fusion = region, key_axes, fusion
        self.skip, self.layout = skip, layout
        self.builder, self.site = Builder(), region.nodes[-1].site
        self.inputs = [Value(v.aval) for v, _ in region.inputs]
        self.mask_inputs = [Value(v.aval) for v in skip.operands]
        first = region.nodes[region.first]
        self.keys = first.outputs[0].shape[key_axes[first][-1] or 0]

    def of(self, blocks: Sequence[_Block]) -> Graph:
        parts = [self._block(*block) for block in blocks]
        out = self._concatenated(parts)
        form = self.skip.form
        if form and self.skip.lost_rows is LostRows.EVEN:
            lost = functools.partial(_lost_rows, form, self.layout)
            even = self._with_even_weights(blocks, parts)
            out = self._traced(jnp.where, self._traced(lost, *self.mask_inputs), even, out)
        elif form and self.skip.lost_rows is LostRows.UNKNOWN:
            needed = self._traced(functools.partial(_is_any_lost, form), *self.mask_inputs)
            out = self._traced(jnp.where, needed, self._whole_if(needed), out)
        return pruned(Graph([*self.inputs, *self.mask_inputs], self.builder.nodes, [out]))

    def _block(self, rows: range, keys: range, weight: float | None = None) -> Value:
        body = self._ops(len(rows), Keys(self.key_axes, keys, weight))
        operands = [
            bodies.sliced(self.builder, v, place.axis, rows, self.site) if place else v
            for v, (_, place) in zip(self.inputs, self.region.inputs, strict=True)
        ]
        return self.builder.inline(body, operands)[0]

    def _ops(self, rows: int, keys: Keys | None) -> Graph:
        def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            if node.name != "softmax":
                return builder.copy(node, inputs)
            return builder.copy(node, inputs, params={**node.params, "role": SoftmaxRole.ATTENTION})

        return transform(bodies.of_block(self.region, rows, self.fusion, keys), visit)

    def _with_even_weights(self, blocks: Sequence[_Block], parts: Sequence[Value]) -> Value:
        """The result for rows that weigh all keys alike. Only the ops after the softmax run."""
        whole = self._ops(self.region.length, Keys(self.key_axes, range(self.keys), 1 / self.keys))
        pairs = zip(whole.inputs, self.region.inputs, strict=True)
        if not any(rows and whole.readers[v] for v, (_, rows) in pairs):  # They are all the same.
            return self._block(range(1), range(self.keys), 1 / self.keys)
        totals = []
        for (rows, keys), near in zip(blocks, parts, strict=True):
            skipped = filter(None, (range(keys.start), range(keys.stop, self.keys)))
            far = [self._block(rows, span, 1 / self.keys) for span in skipped]
            total = functools.partial(_rescaled_sum, len(keys) / self.keys)
            totals.append(self._traced(total, near, *far))
        return self._concatenated(totals)

    def _whole_if(self, needed: Value) -> Value:
        scores = self.region.nodes[self.region.first].outputs[0]
        whole = self._ops(self.region.length, None)
        body = tiles.tile(whole, max(1, scores.bytes // _FALLBACK_TILES), self.fusion)
        call = Call(Kind.REGION, [Branch(None, range(1, len(self.inputs) + 1))], _only_if)
        assert self.site is not None
        site = sharing.empty_site(self.site)
        node = Node("cond", None, {}, ops.UNKNOWN, site, call=call, bodies=[body])
        return self.builder.append(node, [needed, *self.inputs], [body.outputs[0].aval])[0]

    def _concatenated(self, parts: Sequence[Value]) -> Value:
        axis = self.region.rows[self.region.outputs[0]].axis
        return self._traced(lambda *xs: lax.concatenate(xs, axis), *parts)

    def _traced(self, fun: Callable[..., Any], *operands: Value) -> Value:
        with attention.usual_promotion():
            return bodies.traced(self.builder, fun, operands, self.site)


def _rescaled_sum(share: float, near: Any, *far: Any) -> Any:
    return sum(far, share * near)


def _lost_rows(form: Form, layout: Layout, *operands: Any) -> Any:
    """In the result's layout."""
    roles = form.roles
    sizes = roles.size(roles.rows), roles.size(roles.keys)
    lost = attention.lost_rows(NormalForm.of(form.steps), form.arrays(operands), *sizes)
    axes = zip(roles.scores, lost.shape, strict=True)
    return arranged(lost, tuple(f for axis, n in axes if n > 1 for f in axis), layout, roles.sizes)


def _is_any_lost(form: Form, *operands: Any) -> Any:
    """Or a bias is so high that it could lift a hidden key."""
    normal, arrays, roles = NormalForm.of(form.steps), form.arrays(operands), form.roles
    lost = attention.lost_rows(normal, arrays, roles.size(roles.rows), roles.size(roles.keys))
    highest = sum(factor * arrays[i].max() for i, factor in normal.biases)
    return lost.any() | (highest > -max(mask.fill for mask in normal.masks) / 4)


def _as_a_jit() -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    @functools.cache
    def jitted(body: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def attention_in_blocks(*operands: Any) -> list[Any]:
            return body(*operands)

        return jax.jit(attention_in_blocks)

    return lambda bodies, operands: jitted(bodies[0])(*operands)


def _only_if(branches: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """Zeros if the first operand is false. Nothing is saved but the operands."""
    (body,) = branches
    zeros = lambda *_: [_compat.zeros(v.aval) for v in body.graph.outputs]
    run = jax.checkpoint(lambda *xs: body(*xs), prevent_cse=False)
    return jax.checkpoint(lambda needed, *xs: lax.cond(needed, run, zeros, *xs))(*operands)
