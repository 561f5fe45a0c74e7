"""A half vector times a matrix on a CPU, with no widened copy of the matrix.

Both have one leading batch axis. The matrix has the vector's dtype, or is float32 and gets rounded
to it. The result is float32: `matrix @ vector` with `sums_along_rows`, or else `vector @ matrix`.
"""

import jax
import jax.numpy as jnp

from jmp_rewrite._kernels import cpu_extension

_BAND_ROWS = 128  # Threads share a sum down the columns in bands of this many rows.


def kernel(
    vector: jax.Array, matrix: jax.Array, *, sums_along_rows: bool, instruction_set: str = "fastest"
) -> jax.Array:
    batch, rows, columns = matrix.shape
    shape = (batch, 1, rows) if sums_along_rows else (batch, -(-rows // _BAND_ROWS), columns)
    call = cpu_extension.kernel("matvec", jax.ShapeDtypeStruct(shape, jnp.float32))
    bands = call(vector, matrix, sums_along_rows=sums_along_rows, instruction_set=instruction_set)
    return bands.sum(1)


def through_xla(vector: jax.Array, matrix: jax.Array, *, sums_along_rows: bool) -> jax.Array:
    """XLA fuses the widening into a sum, as it does not into a `dot_general`."""
    summed, kept = (2, 1) if sums_along_rows else (1, 2)
    wide = matrix.astype(vector.dtype).astype(jnp.float32)
    return (jnp.expand_dims(vector.astype(jnp.float32), kept) * wide).sum(summed)
