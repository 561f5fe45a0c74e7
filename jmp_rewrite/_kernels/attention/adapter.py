"""Gives a kernel's result the meaning of the steps, on one device's arrays.

Kernels give an empty row zeros or NaN, and some hide a key by adding to its score. The usual cases
are mended here in linear time. For the rest, `_is_exact` is checked when the program runs, and
plain ops take over if it fails.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_rewrite._compat.attention import KernelArgs
from jmp_rewrite._kernels.attention import calls, maths
from jmp_rewrite._kernels.attention.backends import BACKENDS
from jmp_rewrite._kernels.attention.guard import RowGuard
from jmp_rewrite._kernels.attention.steps import Formula, Spec, all_of, kept_by, positions

# Which kernel runs is settled only when the program is lowered, so there is room for any.
RESIDUALS = max(len(backend.residuals) for backend in BACKENDS.values())
_LOWEST_BIAS = -1e30  # Kernels multiply a bias by log2(e), which `finfo.min` does not survive.

_T = TypeVar("_T")


def parts(flat: Sequence[_T], spec: Spec) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
    """A derivative's operands: those of `forward`, its results, and tangents or a cotangent."""
    start = 3 + spec.formula.array_count
    return flat[:start], flat[start : start + 1 + RESIDUALS], flat[start + 1 + RESIDUALS :]


@maths.usual_promotion()
def forward(*operands: Array, spec: Spec) -> list[Array]:
    """The result, and the kernel's residuals."""

    def by_the_kernel(*operands: Array) -> list[Array]:
        out, *made = calls.forward(BACKENDS[spec.kernel], kernel_args(*operands, spec=spec))
        out = _with_empty_rows(out, *operands, spec=spec)
        residuals = _residuals_of(out, 0)
        residuals[: len(made)] = [x.reshape(residuals[0].shape) for x in made]
        return [out, *residuals]

    if (exact := _is_exact(*operands, spec=spec)) is None:
        return by_the_kernel(*operands)
    by_rows = functools.partial(plain_forward, maths.reference_by_rows, spec=spec)
    return lax.cond(exact, by_the_kernel, by_rows, *operands)


@maths.usual_promotion()
def backward(*flat: Array, spec: Spec) -> list[Array]:
    operands, saved, (cotangent,) = parts(flat, spec)

    def by_the_kernel() -> list[Array]:
        out, guard = _with_merged_heads(saved[0]), _guard(operands[0], operands[1], spec)
        if guard.averages and guard.gives_nan:  # The kernel did not give these NaNs.
            out = jnp.where(jnp.isnan(out), 0, out)
        results = [out, *(x.reshape(len(out), out.shape[2], -1) for x in saved[1:])]

        # JAX differentiates what comes before and after the kernel, which does not run again.
        kernel = jax.custom_vjp(lambda args: out)
        kernel.defvjp(
            lambda args: (out, args),
            lambda args, ct: (calls.backward(BACKENDS[spec.kernel], args, results, ct),),
        )

        def whole(*operands: Array, spec: Spec) -> Array:
            return _with_empty_rows(kernel(kernel_args(*operands, spec=spec)), *operands, spec=spec)

        return maths.gradients(whole, operands, cotangent, spec)

    if jax.eval_shape(functools.partial(_is_exact, spec=spec), *operands) is None:
        return by_the_kernel()
    # The forward pass may have been split among devices in another way, so ask what it did.
    by_rows = lambda: plain_backward(maths.reference_by_rows, *flat, spec=spec)
    return lax.cond(jnp.isneginf(saved[1]).any(), by_rows, by_the_kernel)


def plain_forward(reference: Callable[..., Array], *operands: Array, spec: Spec) -> list[Array]:
    """Its residuals say that no kernel made the result. A kernel that read them would give NaN."""
    out = reference(*operands, spec=spec)
    return [out, *_residuals_of(out, -math.inf)]


def plain_backward(reference: Callable[..., Array], *flat: Array, spec: Spec) -> list[Array]:
    operands, _, (cotangent,) = parts(flat, spec)
    return maths.gradients(reference, operands, cotangent, spec)


def _residuals_of(out: Array, fill: float) -> list[Array]:
    return [jnp.full_like(jnp.moveaxis(out[..., 0], -3, -1), fill, jnp.float32)] * RESIDUALS


@maths.usual_promotion()
def kernel_args(q: Array, k: Array, v: Array, *arrays: Array, spec: Spec) -> KernelArgs:
    """The formula's attention, in which every row keeps some key."""
    formula, batch, rows, keys = spec.formula, q.shape[:-4], positions(q.shape[-4]), k.shape[-3]
    band, masks = formula.band(len(rows), keys), _masks(q, k, formula, arrays)
    if masks:  # Keys that no row keeps may be anything, in a cache or in padding.
        bounds = band.bounds if any(x.shape[-2] > 1 for x in masks) else ()
        seen = _along_keys(all_of(kept_by(masks, bounds, rows, keys)))
        keeps_nans = all(mask.step.additive for mask in formula.masks)
        k = jnp.where(seen | jnp.isnan(k) if keeps_nans else seen, k, 0)
    masks = list(filter(_varies_with_keys, masks))
    mask, lengths = all_of(kept_by(masks, (), rows, keys)) if masks else None, None
    # Without a band or a bias the keys' order does not matter, so any mask of keys is a count.
    is_a_count = all(x.dtype == jnp.int32 for x in masks)
    if (
        mask is not None
        and mask.shape[-4:-1] == (1, 1, 1)
        and BACKENDS[spec.kernel].takes_lengths
        and band.window is None
        and (is_a_count or not (band.causal or formula.biases))
    ):
        seen = _along_keys(mask)
        v = jnp.where(seen, v, 0)  # So that no gradient is read where none is written.
        k, v = (k, v) if is_a_count else _seen_first(seen, k, v)
        kept = jnp.maximum(mask.sum((-4, -3, -2, -1), dtype=jnp.int32), 1)
        mask, lengths = None, jnp.broadcast_to(kept, batch).reshape(-1)
    if mask is not None:
        mask |= ~all_of(kept_by([mask], band.bounds, rows, keys)).any(-1, keepdims=True)
    if (bias := formula.summed_bias(arrays)) is not None:
        bias = jnp.broadcast_to(
            jnp.maximum(bias, _LOWEST_BIAS), (*bias.shape[:-2], len(rows), keys)
        )
    return KernelArgs(
        _with_merged_heads(q),
        k.reshape(-1, *k.shape[-3:]),
        v.reshape(-1, *v.shape[-3:]),
        mask=_for_a_kernel(mask, q),
        bias=_for_a_kernel(bias, q),
        lengths=lengths,
        scale=formula.scale,
        cap=formula.cap,
        causal=band.causal,
        window=band.window,
    )


def _masks(q: Array, k: Array, formula: Formula, arrays: Sequence[Array]) -> list[Array]:
    """The masks' arrays, and one for each bound that a kernel has no argument for."""
    masks, rows, keys = [arrays[i] for i in formula.mask_arrays], q.shape[-4], k.shape[-3]
    for bound in formula.band(rows, keys).others:
        is_a_count = (bound.row, bound.key) == (0, -1)
        x = jnp.int32(bound.offset + 1) if is_a_count else bound.keeps(positions(rows), keys)
        masks.append(lax.broadcast_to_rank(x, q.ndim))
    return masks


def _varies_with_keys(mask: Array) -> bool:
    """Otherwise it only hides whole rows."""
    return mask.shape[-1] > 1 or mask.dtype == jnp.int32


def _along_keys(mask: Array) -> Array:
    """Which keys some query keeps, in the keys' layout."""
    return jnp.moveaxis(mask.any((-3, -2)), -1, -2)[..., None]


def _seen_first(seen: Array, k: Array, v: Array) -> list[Array]:
    order = jnp.argsort(~seen, axis=-3, stable=True)
    return [jnp.take_along_axis(x, order, -3, mode="promise_in_bounds") for x in (k, v)]


def _with_merged_heads(q: Array) -> Array:
    """To `[batch, rows, heads, features]`."""
    return q.reshape(-1, q.shape[-4], q.shape[-3] * q.shape[-2], q.shape[-1])


def _for_a_kernel(x: Array | None, q: Array) -> Array | None:
    """To `[batch, heads, rows, keys]`, where the first two may stay of size one."""
    if x is None:
        return None
    parts = (x.shape[:-4], q.shape[:-4]), (x.shape[-4:-2], q.shape[-3:-1])
    batch, heads = (own if math.prod(own) == 1 else whole for own, whole in parts)
    x = jnp.broadcast_to(x, (*batch, *heads, *x.shape[-2:]))
    return x.reshape(math.prod(batch), math.prod(heads), *x.shape[-2:])


def _guard(q: Array, k: Array, spec: Spec) -> RowGuard:
    return RowGuard.of(spec.formula, q.shape[-4], k.shape[-3], averages_sums=True)


def _with_empty_rows(out: Array, q: Array, k: Array, v: Array, *arrays: Array, spec: Spec) -> Array:
    formula, guard, out = spec.formula, _guard(q, k, spec), out.reshape(*q.shape[:-1], -1)
    if not guard.averages:
        return out
    empty = jnp.moveaxis(lax.broadcast_to_rank(guard.empty_rows(arrays), q.ndim), -2, -4)
    mean = v.mean(-3, keepdims=True, dtype=jnp.float32)
    rows = mean[..., None, :]
    if any(mask.step.additive for mask in formula.masks):
        # The sum loses the scores, but their gradient still passes through it.
        centred = lax.stop_gradient(v - mean) * (formula.scale / k.shape[-3])
        moments = jnp.einsum("...shd,...she->...hde", jnp.where(jnp.isfinite(k), k, 0), centred)
        rows += _tangent_only(jnp.einsum("...thgd,...hde->...thge", q, moments))
    if guard.gives_nan:
        rows *= jnp.where(empty, jnp.float32(jnp.nan), 1)
    return jnp.where(empty, rows.astype(out.dtype), out)


_tangent_only: jax.custom_jvp[Array] = jax.custom_jvp(jnp.zeros_like)
_tangent_only.defjvp(lambda primals, tangents: (jnp.zeros_like(primals[0]), tangents[0]))


def _is_exact(q: Array, k: Array, v: Array, *arrays: Array, spec: Spec) -> Array | None:
    """Whether the kernel stands for the steps on these arrays, or `None` if it always does."""
    formula, guard, conditions = spec.formula, _guard(q, k, spec), []
    largest = functools.cache(lambda: _largest_score(q, k, formula, arrays))
    limit = min([math.inf, *(mask.holds_up_to for mask in formula.masks)])
    masks = filter(_varies_with_keys, _masks(q, k, formula, arrays))
    if any(x.shape[-3:-1] != (1, 1) for x in masks):  # Its hidden keys cannot be zeroed.
        limit = min(limit, BACKENDS[spec.kernel].hides_by(q.dtype) / 4)
    if limit < math.inf:
        conditions.append(largest() < limit)
    if guard.checks:
        conditions.append(guard.holds(arrays, largest))
    for mask in formula.masks:
        presumed = (arrays[i] for i in mask.arrays if arrays[i].dtype == jnp.float32)
        conditions += [((x == 0) | (x == mask.step.fill)).all() for x in presumed]
    return all_of(conditions) if conditions else None


def _largest_score(q: Array, k: Array, formula: Formula, arrays: Sequence[Array]) -> Array:
    """A bound, by Cauchy and Schwarz. It is NaN if an operand has one."""
    q_norm, k_norm = (jnp.linalg.norm(x.astype(jnp.float32), axis=-1).max() for x in (q, k))
    bound = jnp.minimum(formula.scale * q_norm * k_norm, formula.cap or jnp.inf)
    bias = formula.summed_bias(arrays)
    return bound + abs(formula.shift) + (0 if bias is None else jnp.maximum(bias.max(), 0))
