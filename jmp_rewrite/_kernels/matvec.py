"""The CPU's kernel for a few vectors times a matrix, which it reads once and where it lies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmp_rewrite._kernels import cpu_extension
from jmp_rewrite._quantized.codes import CODE_DTYPES, SCALE_DTYPE

SMALLEST_MATRIX = 2**16  # Elements. A copy of fewer stays in the cache.
SHORTEST_SIDE = 32  # Of a matrix that fills the kernel's vectors.
MOST_ROWS = 8  # From about here, arithmetic takes longer than reading the matrix.
MOST_ROWS_FOR_CODES = 32  # XLA would first have to expand them.


class Layer(NamedTuple):
    """One of the equal runs of consecutive elements in `stack`, whatever its shape."""

    stack: ArrayLike
    at: ArrayLike = 0


def multiply(
    vectors: jax.Array,
    matrix: Layer,
    scales: Layer | None = None,
    *,
    kept: int,
    groups: int = 1,
    sums_along_rows: bool,
    instruction_set: str = "fastest",
) -> jax.Array:
    """`vectors @ matrix.mT` with `sums_along_rows`, or else `vectors @ matrix`, in float32.

    Args:
        vectors: `[batch, count, summed]`. The result is `[batch, count, kept]`.
        matrix: Halves, or float32 that is rounded to the vectors' half dtype, or the codes of a
            `Quantized` that has `groups` along the summed axis.
        scales: Those of the codes.
    """
    batch, count, _ = vectors.shape
    per_element = 2 if jnp.result_type(matrix.stack) == CODE_DTYPES[4] else 1
    scales = scales or Layer(jnp.zeros(0, SCALE_DTYPE))
    call = cpu_extension.kernel("matvecs", jax.ShapeDtypeStruct((batch, count, kept), jnp.float32))
    return call(
        vectors.astype(jnp.float32).reshape(batch, count, -1, per_element).mT,
        *(x for layer in (matrix, scales) for x in (layer.stack, jnp.int32(layer.at))),
        sums_along_rows=sums_along_rows,
        groups=np.int64(groups),
        rounds_to_float16=bool(vectors.dtype == jnp.float16),
        instruction_set=instruction_set,
    )
