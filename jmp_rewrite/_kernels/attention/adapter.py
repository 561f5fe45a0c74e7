"""Gives a kernel's result the meaning of the steps, on one device's arrays.

Kernels give a row that keeps no key zeros or NaN, and some hide a key by adding to its score. The
usual cases are mended here in linear time. For the rest, `_is_exact` is checked when the program
runs, and plain ops take over if it fails.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmp_rewrite._kernels.attention import calls, maths
from jmp_rewrite._kernels.attention.backends import Backend, Problem
from jmp_rewrite._kernels.attention.steps import LARGEST_SCORE, NormalForm, Spec


@maths.usual_promotion()
def forward(backend: Backend, *operands: Any, spec: Spec) -> list[Any]:
    """The result, and the statistics of its rows."""

    def by_the_kernel(*operands: Any) -> list[Any]:
        out, *statistics = calls.forward(backend, problem(backend, *operands, spec=spec))
        out = _with_lost_rows(out, *operands, spec=spec)
        return [out, *(x.reshape(no_statistics(out)[0].shape) for x in statistics)]

    if (exact := _is_exact(backend, *operands, spec=spec)) is None:
        return by_the_kernel(*operands)
    return lax.cond(exact, by_the_kernel, functools.partial(forward_by_rows, spec=spec), *operands)


@maths.usual_promotion()
def backward(backend: Backend, operands: Any, saved: Any, cotangent: Any, spec: Spec) -> list[Any]:
    def by_the_kernel() -> list[Any]:
        out = saved[0].reshape(-1, saved[0].shape[-4], *_merged_heads(saved[0]))
        form = NormalForm.of(spec.steps)
        if form.mask_arrays and form.hides_with_infinity:  # The kernel did not give these NaNs.
            out = jnp.where(jnp.isnan(out), 0, out)
        statistics = [x.reshape(len(out), out.shape[2], -1) for x in saved[1:]]

        kernel = jax.custom_vjp(lambda given: out)
        kernel.defvjp(
            lambda given: (out, given),
            lambda given, ct: (calls.backward(backend, given, [out, *statistics], ct),),
        )

        def whole(*operands: Any, spec: Spec) -> Any:
            result = kernel(problem(backend, *operands, spec=spec))
            return _with_lost_rows(result, *operands, spec=spec)

        fun, primals = maths.of_moving(whole, operands, spec)
        return list(jax.vjp(fun, *primals)[1](cotangent))

    if jax.eval_shape(functools.partial(_is_exact, backend, spec=spec), *operands) is None:
        return by_the_kernel()
    # The forward pass may have been split among devices in another way, so ask what it did.
    without_it = lambda: backward_by_rows(operands, saved, cotangent, spec)
    return lax.cond(jnp.isneginf(saved[1]).any(), without_it, by_the_kernel)


def forward_by_rows(*operands: Any, spec: Spec) -> list[Any]:
    out = maths.reference_by_rows(*operands, spec=spec)
    return [out, *no_statistics(out)]


def backward_by_rows(operands: Any, saved: Any, cotangent: Any, spec: Spec) -> list[Any]:
    fun, primals = maths.of_moving(maths.reference_by_rows, operands, spec)
    return list(jax.vjp(fun, *primals)[1](cotangent))


def no_statistics(out: Any) -> list[Any]:
    """Says that no kernel made this result. A kernel that read them would give NaN."""
    return [jnp.full_like(jnp.moveaxis(out[..., 0], -3, -1), -jnp.inf, jnp.float32)] * 2


@maths.usual_promotion()
def problem(backend: Backend, q: Any, k: Any, v: Any, *arrays: Any, spec: Spec) -> Problem:
    """The attention in the normal form, in which every row keeps some key."""
    form, batch, keys = NormalForm.of(spec.steps), q.shape[:-4], k.shape[-3]
    mask, lengths = _mask_of_keys(form, arrays, keys), None
    if form.mask_arrays:
        k = _without_hidden_keys(k, form, arrays, q.shape[-4])
    # Without a band or a bias the keys' order does not matter, so any mask of keys is a count.
    is_a_count = all(x.dtype == jnp.int32 for x in _varying_with_keys(form, arrays))
    has_lengths = form.window is None and (is_a_count or not (form.causal or form.biases))
    if (
        mask is not None
        and mask.shape[-4:-1] == (1, 1, 1)
        and has_lengths
        and backend.takes_lengths
    ):
        seen = _along_keys(mask)
        v = jnp.where(seen, v, 0)  # So that no gradient is read where none is written.
        k, v = (k, v) if is_a_count else _seen_first(seen, k, v)
        kept = jnp.maximum(mask.sum((-4, -3, -2, -1), dtype=jnp.int32), 1)
        mask, lengths = None, jnp.broadcast_to(kept, batch).reshape(-1)
    if mask is not None:
        band = maths.band(maths.positions(q.shape[-4]), keys, form.window) if form.causal else True
        mask |= ~(mask & band).any(-1, keepdims=True)
    return Problem(
        q.reshape(-1, q.shape[-4], *_merged_heads(q)),
        k.reshape(-1, *k.shape[-3:]),
        v.reshape(-1, *v.shape[-3:]),
        mask=_for_a_kernel(mask, q),
        bias=_for_a_kernel(maths.summed_bias(form, arrays), q),
        lengths=lengths,
        scale=form.scale,
        cap=form.cap,
        causal=form.causal,
        window=form.window,
    )


def _varying_with_keys(form: NormalForm, arrays: Sequence[Any]) -> list[Any]:
    """The masks' arrays, but for those that only hide whole rows."""
    masks = (arrays[i] for i in form.mask_arrays)
    return [x for x in masks if x.shape[-1] > 1 or x.dtype == jnp.int32]


def _mask_of_keys(form: NormalForm, arrays: Sequence[Any], keys: int) -> Any:
    masks = [maths.as_booleans(x, keys) for x in _varying_with_keys(form, arrays)]
    return maths.all_of(masks) if masks else None


def _without_hidden_keys(k: Any, form: NormalForm, arrays: Sequence[Any], rows: int) -> Any:
    """Zeros for the keys that no row keeps, which may be anything in a cache or in padding."""
    kept = [maths.as_booleans(arrays[i], k.shape[-3]) for i in form.mask_arrays]
    if form.causal and any(x.shape[-2] > 1 for x in kept):
        kept.append(maths.band(maths.positions(rows), k.shape[-3], form.window))
    seen = _along_keys(maths.all_of(kept))
    keeps_nans = all(mask.step.additive for mask in form.masks)
    return jnp.where(seen | jnp.isnan(k) if keeps_nans else seen, k, 0)


def _along_keys(mask: Any) -> Any:
    """Which keys some query keeps, in the keys' layout."""
    return jnp.moveaxis(mask.any((-3, -2)), -1, -2)[..., None]


def _seen_first(seen: Any, k: Any, v: Any) -> list[Any]:
    order = jnp.argsort(~seen, axis=-3, stable=True)
    return [jnp.take_along_axis(x, order, -3, mode="promise_in_bounds") for x in (k, v)]


def _merged_heads(q: Any) -> tuple[int, int]:
    return q.shape[-3] * q.shape[-2], q.shape[-1]


def _for_a_kernel(x: Any, q: Any) -> Any:
    """To `[batch, heads, rows, keys]`, where the first two may stay of size one."""
    if x is None:
        return None
    parts = (x.shape[:-4], q.shape[:-4]), (x.shape[-4:-2], q.shape[-3:-1])
    batch, heads = (own if math.prod(own) == 1 else whole for own, whole in parts)
    x = jnp.broadcast_to(x, (*batch, *heads, *x.shape[-2:]))
    return x.reshape(math.prod(batch), math.prod(heads), *x.shape[-2:])


def _swallowed_up_to(form: NormalForm) -> float:
    """How large scores may be, for a row that keeps no key to weigh all keys alike."""
    if form.biases:
        return 0
    if form.selects_one_constant:
        return math.inf
    if form.cap is None and (len(form.masks) == 1 or form.hides_with_infinity):
        return min(mask.swallows for mask in form.masks)
    return 0


def _with_lost_rows(out: Any, q: Any, k: Any, v: Any, *arrays: Any, spec: Spec) -> Any:
    form, out = NormalForm.of(spec.steps), out.reshape(*q.shape[:-1], -1)
    if not form.mask_arrays or not _swallowed_up_to(form):
        return out
    lost = jnp.moveaxis(maths.lost_rows(form, arrays, q.shape[-4], k.shape[-3]), -2, -4)
    mean = v.mean(-3, keepdims=True, dtype=jnp.float32)
    rows = mean[..., None, :]
    if any(mask.step.additive for mask in form.masks):
        # The sum loses the scores, but their gradient still passes through it.
        centred = lax.stop_gradient(v - mean) * (form.scale / k.shape[-3])
        moments = jnp.einsum("...shd,...she->...hde", jnp.where(jnp.isfinite(k), k, 0), centred)
        rows += _tangent_only(jnp.einsum("...thgd,...hde->...thge", q, moments))
    if form.hides_with_infinity:
        rows *= jnp.where(lost, jnp.float32(jnp.nan), 1)
    return jnp.where(lost, rows.astype(out.dtype), out)


_tangent_only: Any = jax.custom_jvp(jnp.zeros_like)
_tangent_only.defjvp(lambda primals, tangents: (jnp.zeros_like(primals[0]), tangents[0]))


def _is_exact(backend: Backend, q: Any, k: Any, v: Any, *arrays: Any, spec: Spec) -> Any:
    """Whether the kernel stands for the steps on these arrays, or `None` if it always does."""
    form, conditions = NormalForm.of(spec.steps), []
    largest = functools.cache(lambda: _largest_score(q, k, form, arrays))
    limit = min([math.inf, *(mask.holds_up_to for mask in form.masks)])
    if any(x.shape[-3:-1] != (1, 1) for x in _varying_with_keys(form, arrays)):
        limit = min(limit, backend.hides_by(q.dtype) / 4)
    if limit < math.inf:
        conditions.append(largest() < limit)
    if (form.mask_arrays or form.biases) and (swallowed := _swallowed_up_to(form)) < LARGEST_SCORE:
        none_lost = ~maths.lost_rows(form, arrays, q.shape[-4], k.shape[-3]).any()
        conditions.append(none_lost | (largest() < swallowed) if swallowed else none_lost)
    for mask in form.masks:
        presumed = (arrays[i] for i in mask.step.arrays if maths.is_presumed(arrays[i]))
        conditions += [((x == 0) | (x == mask.step.fill)).all() for x in presumed]
    return maths.all_of(conditions) if conditions else None


def _largest_score(q: Any, k: Any, form: NormalForm, arrays: Sequence[Any]) -> Any:
    """A bound, by Cauchy and Schwarz. It is NaN if an operand has one."""
    q_norm, k_norm = (jnp.linalg.norm(x.astype(jnp.float32), axis=-1).max() for x in (q, k))
    bound = jnp.minimum(form.scale * q_norm * k_norm, form.cap or jnp.inf) + abs(form.shift)
    bias = maths.summed_bias(form, arrays)
    return bound if bias is None else bound + jnp.maximum(bias.max(), 0)
