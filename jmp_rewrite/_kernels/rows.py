"""Runs a row-wise function on a few rows at a time, and again in the backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Rows(NamedTuple):
    """Where the rows are in an array: its `axis` is `outer` times the rows times `inner`."""

    axis: int
    outer: int = 1
    inner: int = 1
    start: int = 0  # Of those that are used.

    @property
    def fill_the_axis(self) -> bool:
        return self == Rows(self.axis)

    def shape(self, whole: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return (*whole[: self.axis], self.outer * rows * self.inner, *whole[self.axis + 1 :])


def map_tiles(
    length: int,
    size: int,
    in_rows: Sequence[Rows | None],
    out_rows: Sequence[Rows | None],
    funs: Sequence[Callable[..., Sequence[Array]]],
    operands: Sequence[Array],
) -> list[Array]:
    """Calls `funs[0]` on each tile of `size` rows, and `funs[-1]` on the rows that are left over.

    An operand without rows is given whole. A result without rows is summed over the tiles.
    """

    def run(fun: Callable[..., Sequence[Array]], start: int, count: int, size: int) -> list[Array]:
        def step(tiles: Sequence[Array | None]) -> list[Array]:
            return list(fun(*(x if t is None else t for x, t in zip(operands, tiles, strict=True))))

        tiles = [
            r and _split(x, r, start, count, size) for x, r in zip(operands, in_rows, strict=True)
        ]
        if count == 1:
            return [x[None] for x in jax.checkpoint(step)(jax.tree.map(lambda x: x[0], tiles))]
        return lax.map(jax.checkpoint(step, prevent_cse=False), tiles)

    count, rest = divmod(length, size)
    parts = [run(funs[0], 0, count, size)]
    parts += [run(funs[-1], length - rest, 1, rest)] if rest else []
    return [
        _joined(stacks, rows) if rows else _summed(stacks)
        for rows, *stacks in zip(out_rows, *parts, strict=True)
    ]


def _summed(stacks: Sequence[Array]) -> Array:
    return functools.reduce(lax.add, [x.sum(0, dtype=x.dtype) for x in stacks])


def _split(x: Array, rows: Rows, start: int, count: int, size: int) -> Array:
    """Stacks `count` tiles of `size` rows."""
    x, axis = _apart(x, rows, rows.axis)
    start += rows.start
    x = lax.slice_in_dim(x, start, start + count * size, axis=axis)
    x = jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)
    return _together(x, rows, rows.axis + 1)


def _joined(stacks: Sequence[Array], rows: Rows) -> Array:
    parts = []
    for stack in stacks:
        x, axis = _apart(stack, rows, rows.axis + 1)
        parts.append(lax.collapse(jnp.moveaxis(x, 0, axis - 1), axis - 1, axis + 1))
    return _together(jnp.concatenate(parts, axis - 1), rows, rows.axis)


def _apart(x: Array, rows: Rows, axis: int) -> tuple[Array, int]:
    """With the rows in an axis of their own, and that axis.

    On a mesh with explicit axes, a reshape may only split or only merge, with no sizes of one.
    """
    sizes = [size for size in (rows.outer, -1, rows.inner) if size != 1]
    return jnp.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])), axis + sizes.index(-1)


def _together(x: Array, rows: Rows, axis: int) -> Array:
    return lax.collapse(x, axis, axis + 1 + (rows.outer > 1) + (rows.inner > 1))
