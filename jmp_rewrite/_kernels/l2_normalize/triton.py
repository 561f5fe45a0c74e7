"""The kernel for Pallas's Triton. It keeps whole rows in registers, so it reads them once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jmp_rewrite._kernels.l2_normalize import maths

MAX_WIDTH = 8192  # Wider rows come close to spilling out of registers.
_BLOCK = 2048  # Elements. Narrow rows are grouped so that every thread has full loads.


def kernel(*operands: Any, epsilon: float, out_dtype: np.dtype, interpret: bool = False) -> Any:
    """Blocks of rows, padded to powers of two and masked."""
    from jax.experimental.pallas import triton as pltriton

    rows, width = operands[0].shape
    block_width = pl.next_power_of_2(width)
    block = (max(1, _BLOCK // block_width), block_width)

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
