"""What a fused attention computes, in plain ops.

Queries are `[*batch, rows, heads, groups, features]`, and keys and values are
`[*batch, keys, heads, features]`. The arrays of the steps follow them.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jmp_rewrite._kernels import product_forms
from jmp_rewrite._kernels.attention.steps import Spec, positions
from jmp_rewrite._kernels.rows import Rows, map_tiles
from jmp_rewrite._primitives import function_of

VALUES_SCOPE = "values"  # Tells the second product from the first, for reports.
_ROWS_AT_ONCE = 64  # Their scores then take about as much memory as the keys.


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """The user's strictness is meant for the user's code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@usual_promotion()
def reference(
    q: Array, k: Array, v: Array, *arrays: Array, spec: Spec, rows: Array | None = None
) -> Array:
    """`rows` holds the positions of the queries, if they are not all of them."""
    rows = positions(q.shape[-4]) if rows is None else rows
    q, k = map(product_forms.runnable, (q, k))
    scores = jnp.einsum("...thgd,...shd->...hgts", q, k, preferred_element_type=jnp.float32)
    remaining = iter(arrays)
    for step in spec.formula.steps:
        scores = step.apply(scores, list(itertools.islice(remaining, step.array_count)), rows)
    weights = jax.nn.softmax(scores)
    with jax.named_scope(VALUES_SCOPE):
        return jnp.einsum("...hgts,...she->...thge", weights.astype(v.dtype), v)


def reference_by_rows(q: Array, k: Array, v: Array, *arrays: Array, spec: Spec) -> Array:
    """The same in memory that is linear in the length, for where a kernel cannot stand in."""
    k, v = (x.astype(jnp.float32) for x in (k, v))  # Their gradients are sums over the loop.

    def tile(rows: Array, q: Array, *arrays: Array) -> list[Array]:
        return [reference(q.astype(jnp.float32), k, v, *arrays, spec=spec, rows=rows)]

    length, of_queries = q.shape[-4], Rows(q.ndim - 4)
    in_rows = [
        Rows(0),
        of_queries,
        *(Rows(x.ndim - 2) if x.shape[-2] > 1 else None for x in arrays),
    ]
    size, operands = min(_ROWS_AT_ONCE, length), [positions(length), q, *arrays]
    return map_tiles(length, size, in_rows, [of_queries], [tile], operands)[0].astype(q.dtype)


def gradients(
    fun: Callable[..., Array], operands: Sequence[Array], cotangent: Array, spec: Spec
) -> list[Array]:
    """Of the operands that a kernel has gradients for."""
    partial, moving = function_of(functools.partial(fun, spec=spec), operands, spec.moving)
    return list(jax.vjp(partial, *moving)[1](cotangent))
