"""The Pallas kernels. Each keeps whole rows in registers, so it reads them once.

They take `x`, or `x` and a cotangent, as `[rows, width]`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jmp_rewrite import _compat
from jmp_rewrite._kernels.l2_normalize import maths

_MAX_WIDTH = 8192  # Wider rows come close to spilling out of registers.
_WARPGROUP = 128  # Threads.
_VECTOR = 8  # Elements in a 128-bit load of half values.
_TRITON_BLOCK = 2048  # Elements. Narrow rows are grouped so that every thread has full loads.


def mosaic_fits(width: int) -> bool:
    """Mosaic GPU has no masked load, so a row must give every thread whole vectors."""
    return width <= _MAX_WIDTH and width % (_WARPGROUP * _VECTOR) == 0


def mosaic(*operands: Any, epsilon: float, out_dtype: np.dtype, interpret: Any = None) -> Any:
    """One warpgroup for each row."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    rows, width = operands[0].shape
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=_VECTOR)

    def l2_normalize(*refs: Any) -> None:
        *inputs, output = (ref.at[lax.axis_index("row")] for ref in refs)
        values = [_compat.mosaic_load(ref, layout) for ref in inputs]
        output[...] = maths.apply(*values, epsilon=epsilon, total=jnp.sum).astype(out_dtype)

    return plgpu.kernel(
        l2_normalize,
        out_type=jax.ShapeDtypeStruct((rows, width), out_dtype),
        grid=(rows,),
        grid_names=("row",),
        interpret=interpret,
    )(*operands)


def triton_fits(width: int) -> bool:
    return width <= _MAX_WIDTH


def triton(*operands: Any, epsilon: float, out_dtype: np.dtype, interpret: bool = False) -> Any:
    """Blocks of rows, padded to powers of two and masked."""
    from jax.experimental.pallas import triton as pltriton

    rows, width = operands[0].shape
    block_width = pl.next_power_of_2(width)
    block = (max(1, _TRITON_BLOCK // block_width), block_width)

    def l2_normalize(*refs: Any) -> None:
        *inputs, output = refs
        row, column = (lax.broadcasted_iota(jnp.int32, block, axis) for axis in (0, 1))
        inside = (pl.program_id(0) * block[0] + row < rows) & (column < width)
        values = [pltriton.load(ref, mask=inside, other=0.0) for ref in inputs]
        result = maths.apply(*values, epsilon=epsilon, total=lambda x: x.sum(1, keepdims=True))
        pltriton.store(output, result.astype(out_dtype), mask=inside)

    spec = pl.BlockSpec(block, lambda i: (i, 0))
    return pl.pallas_call(
        l2_normalize,
        jax.ShapeDtypeStruct((rows, width), out_dtype),
        grid=(pl.cdiv(rows, block[0]),),
        in_specs=[spec] * len(operands),
        out_specs=spec,
        compiler_params=pltriton.CompilerParams(num_warps=4 if block_width <= 2048 else 8),
        interpret=interpret,
    )(*operands)
