"""What a fused attention computes, in plain ops.

Queries are `[*batch, rows, heads, groups, features]`, and keys and values are
`[*batch, keys, heads, features]`. The arrays of the steps follow them.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite._kernels import cpu_forms
from jmp_rewrite._kernels.attention.steps import (
    HIGHEST_FILL,
    Bias,
    Hide,
    NormalForm,
    Scale,
    Shift,
    Spec,
    Step,
)

VALUES_SCOPE = "values"  # Tells the second product from the first, for reports.
_ROWS_AT_ONCE = 64  # Their scores then take about as much memory as the keys.


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """The user's strictness is meant for the user's code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@usual_promotion()
def reference(q: Any, k: Any, v: Any, *arrays: Any, spec: Spec, rows: Any = None) -> Any:
    """`rows` holds the positions of the queries, if they are not all of them."""
    rows = positions(q.shape[-4]) if rows is None else rows
    q, k = map(cpu_forms.runnable, (q, k))
    scores = jnp.einsum("...thgd,...shd->...hgts", q, k, preferred_element_type=jnp.float32)
    for step in spec.steps:
        scores = _edited(scores, step, arrays, rows)
    weights = jax.nn.softmax(scores)
    with jax.named_scope(VALUES_SCOPE):
        return jnp.einsum("...hgts,...she->...thge", weights.astype(v.dtype), v)


def _edited(scores: Any, step: Step, arrays: Sequence[Any], rows: Any) -> Any:
    match step:
        case Scale(factor):
            return scores * factor
        case Shift(amount):
            return scores + amount
        case Bias(array):
            return scores + arrays[array]
        case Hide() if step.arrays and is_presumed(arrays[step.arrays[0]]):
            return scores + arrays[step.arrays[0]]
        case Hide(fill, additive, causal, window):
            keys = scores.shape[-1]
            kept = [as_booleans(arrays[i], keys) for i in step.arrays]
            kept += [band(rows, keys, window)] if causal else []
            return jnp.where(all_of(kept), scores, scores + fill if additive else fill)
    return jnp.tanh(scores)


def reference_by_rows(q: Any, k: Any, v: Any, *arrays: Any, spec: Spec) -> Any:
    """The same in memory that is linear in the length, for where a kernel cannot stand in."""
    k, v = (x.astype(jnp.float32) for x in (k, v))  # Their gradients are sums over the loop.

    @jax.checkpoint
    def one_row(row: tuple[Any, Any, list[Any]]) -> Any:
        position, query, parts = row
        own = (x if p is None else p[..., None, :] for x, p in zip(arrays, parts, strict=True))
        query = jnp.expand_dims(query, -4).astype(jnp.float32)
        return reference(query, k, v, *own, spec=spec, rows=position[None]).squeeze(-4)

    parts = [jnp.moveaxis(x, -2, 0) if x.shape[-2] > 1 else None for x in arrays]
    rows = positions(q.shape[-4]), jnp.moveaxis(q, -4, 0), parts
    out = lax.map(one_row, rows, batch_size=min(_ROWS_AT_ONCE, q.shape[-4]))
    return jnp.moveaxis(out, 0, -4).astype(q.dtype)


def of_moving(fun: Callable[..., Any], operands: Sequence[Any], spec: Spec) -> tuple[Any, Any]:
    """`fun` as a function of the operands that have gradients, and those."""

    def partial(*moving: Any) -> Any:
        new = dict(zip(spec.moving, moving, strict=True))
        return fun(*(new.get(i, x) for i, x in enumerate(operands)), spec=spec)

    return partial, [operands[i] for i in spec.moving]


def positions(count: int) -> Any:
    return lax.iota(jnp.int32, count)


def band(rows: Any, keys: int, window: int | None) -> Any:
    behind = rows[:, None] - positions(keys)[None]
    return behind >= 0 if window is None else (behind >= 0) & (behind <= window)


def is_presumed(array: Any) -> bool:
    """Whether a mask's array holds what is added, rather than what is kept."""
    return bool(array.dtype == jnp.float32)


def as_booleans(array: Any, keys: int) -> Any:
    if array.dtype == jnp.int32:
        return positions(keys) < array
    return array == 0 if is_presumed(array) else array


def all_of(masks: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, masks)


def summed_bias(form: NormalForm, arrays: Sequence[Any]) -> Any:
    terms = [arrays[i] if factor == 1 else factor * arrays[i] for i, factor in form.biases]
    return functools.reduce(operator.add, terms) if terms else None


@usual_promotion()
def lost_rows(form: NormalForm, arrays: Sequence[Any], rows: int, keys: int) -> Any:
    """The rows for which the normal form may not hold: `[*batch, heads, groups, rows, 1]`.

    They keep no key, or only keys that a bias lowers as far as a mask would.
    """
    kept = [as_booleans(arrays[i], keys) for i in form.mask_arrays]
    kept += [band(positions(rows), keys, form.window)] if form.causal else []
    if (bias := summed_bias(form, arrays)) is not None:
        kept.append(bias > max([HIGHEST_FILL, *(mask.fill for mask in form.masks)]) / 2)
    return ~all_of(kept).any(-1, keepdims=True)
