"""The kernel for Pallas's Mosaic GPU. It keeps whole rows in registers, so it reads them once."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmp_rewrite._compat.mosaic import tiled_layout
from jmp_rewrite._kernels.l2_normalize import maths

_WARP, _WARPGROUP = 32, 128  # Threads.
_LOAD_BYTES = 16
_NARROWEST_CHUNK = 32  # Elements: two whole sectors of memory in half.
# Elements of an operand in one thread: enough loads to hide their latency, in few registers.
_FEWEST_HELD, _USUALLY_HELD, _MOST_HELD = 16, 32, 64


class Block(NamedTuple):
    """How a warpgroup holds its rows. The threads of a row load one chunk of it at a time."""

    rows: int
    threads_per_row: int
    vector: int  # Elements in one thread's load.

    @property
    def chunk(self) -> int:
        return self.threads_per_row * self.vector


def block_for(rows: int, width: int, dtypes: Sequence[np.dtype]) -> Block | None:
    """The block that loads the fewest elements twice, or `None` if the array has room for none."""
    # Every row must start on a boundary of the vector.
    vector = math.gcd(width, _LOAD_BYTES // min(dtype.itemsize for dtype in dtypes))

    def held(threads: int) -> int:
        return pl.cdiv(width, threads * vector) * vector

    def cost(threads: int) -> tuple[int, ...]:
        # One warp is the most that sums a row without shared memory.
        return threads * held(threads), max(held(threads), _USUALLY_HELD), abs(threads - _WARP)

    options = [
        threads
        for threads in (2**i for i in range(_WARPGROUP.bit_length()))
        if _NARROWEST_CHUNK <= threads * vector <= width and held(threads) <= _MOST_HELD
    ]
    if not options:
        return None
    threads = min(options, key=cost)
    block = Block(_WARPGROUP // threads * pl.cdiv(_FEWEST_HELD, held(threads)), threads, vector)
    return block if block.rows <= rows else None


def kernel(*operands: Any, epsilon: float, out_dtype: np.dtype, interpret: Any = None) -> Any:
    """One warpgroup for each block of rows.

    Mosaic GPU has no masked load. So the last block of rows, and the last chunk of a row, step
    back to end where the array does. What two of them share is written twice, with equal values.
    """
    rows, width = operands[0].shape
    block = block_for(rows, width, [np.dtype(out_dtype), *(x.dtype for x in operands)])
    assert block is not None
    layout, leftover = _layout(block), width % block.chunk
    parts = [pl.ds(0, width - leftover)]
    if leftover:
        parts.append(pl.ds(width - block.chunk, block.chunk))

    # An "optimized" transfer refuses rows that do not start on a sector of memory.
    load = functools.partial(plgpu.load, layout=layout, optimized=False)
    store = functools.partial(plgpu.store, optimized=False)

    def not_yet_summed(terms: Any) -> Any:
        column = plgpu.broadcasted_iota(jnp.int32, terms.shape, 1, layout=layout)
        return jnp.where(column >= block.chunk - leftover, terms, jnp.zeros_like(terms))

    def along_rows(total: Any, like: Any) -> Any:
        return plgpu.layout_cast(lax.broadcast_in_dim(total, like.shape, [0]), layout)

    def l2_normalize(*refs: Any) -> None:
        *inputs, output = refs
        first = jnp.minimum(lax.axis_index("block") * block.rows, rows - block.rows)
        own = pl.ds(first, block.rows)
        loaded = [maths.widened(*(load(ref.at[own, part]) for ref in inputs)) for part in parts]
        sums = [terms.sum(1) for terms in maths.terms(loaded[0])]
        if leftover:
            last = (not_yet_summed(terms).sum(1) for terms in maths.terms(loaded[1]))
            sums = list(map(lax.add, sums, last))
        for part, values in zip(parts, loaded, strict=True):
            result = maths.finish(values, [along_rows(s, values[0]) for s in sums], epsilon)
            store(output.at[own, part], result.astype(out_dtype))

    return plgpu.kernel(
        l2_normalize,
        out_type=jax.ShapeDtypeStruct((rows, width), out_dtype),
        grid=(pl.cdiv(rows, block.rows),),
        grid_names=("block",),
        interpret=interpret,
    )(*operands)


def _layout(block: Block) -> Any:
    """Threads in order along a row, and then down the rows."""
    lanes_per_row = min(block.threads_per_row, _WARP)
    of_warpgroup = (_WARPGROUP // block.threads_per_row, block.chunk)
    of_warp = (_WARP // lanes_per_row, lanes_per_row * block.vector)
    # The tiled axes end with the warps' rows and columns, the lanes' likewise, and the vector.
    return tiled_layout([of_warpgroup, of_warp, (block.vector,)], (-5, -4), (-3, -2))
