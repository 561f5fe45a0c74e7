"""Spellings of attention, as functions of one array, for the CPU's tests and the GPU's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import as_planned, error, normal
from jax import lax

import jmp_rewrite as amp

T, KEY = 128, jax.random.key(0)
X = normal(0, 2, T, 128)
CAUSAL = np.tri(T, dtype=bool)
RIGHT_PADDED = (np.arange(T) < np.array([[T], [50]]))[:, None, None]
LEFT_PADDED = RIGHT_PADDED[..., ::-1]
LOWEST = jnp.finfo(jnp.float32).min


def heads(x):
    return [jnp.roll(x, i, -1).reshape(*x.shape[:-1], 2, 64) for i in (0, 1, 2)]


def by_hand(edit=lambda s: s, normalize=jax.nn.softmax):
    def f(x):
        q, k, v = (h.swapaxes(1, 2) for h in heads(x))
        return normalize(edit(q @ k.mT / 8)) @ v

    return f


def hiding(mask, fill=-1e9):
    return by_hand(lambda s: jnp.where(mask() if callable(mask) else mask, s, fill))


def behind():
    return jnp.arange(T)[:, None] - jnp.arange(T)


def merged_heads(x):
    q, k, v = (h.swapaxes(1, 2).reshape(4, T, 64) for h in heads(x))
    scores = (q @ k.mT).reshape(2, 2, T, T) * 0.125
    weights = jax.nn.softmax(jnp.where(behind() < 0, LOWEST, scores))
    return weights.reshape(4, T, T) @ v


def keys_first(x):
    q, k, v = heads(x)
    weights = jax.nn.softmax(jnp.einsum("bshd,bthd->sbth", k, q / 8), 0)
    return jnp.einsum("sbth,bshd->hdbt", weights, v)


def split_over_calls(x):
    q, k, v = (h.swapaxes(1, 2) for h in heads(x))
    scores = jax.jit(lambda q, k: q @ k.mT / 8)(q, k)
    return jax.jit(jnp.matmul)(jax.checkpoint(jax.nn.softmax)(scores), v)


def scanned_with_a_mask_argument(x):
    layer = jax.jit(lambda x, mask: hiding(mask)(x).swapaxes(1, 2).reshape(x.shape))
    mask = jnp.tril(jnp.ones((1, 1, T, T))) > 0
    return lax.scan(lambda x, _: (x + layer(x, mask), None), x, length=2)[0]


def grouped(x):
    q, k, v = heads(x)
    return jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True)


def cross(x):
    q, k, v = heads(x)
    return jax.nn.dot_product_attention(q[:, :37], k[:, :91], v[:, :91])


def spelled_out_softmax(s):
    return (e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def with_a_head_mask(x, mask):
    return by_hand(normalize=lambda s: jnp.einsum("bhts,h->bhts", jax.nn.softmax(s), mask))(x)


def from_two_products(x):
    q, k, v = (h.swapaxes(1, 2) for h in heads(x))
    scores = jnp.concatenate([q @ k[..., :64, :].mT, q @ k[..., 64:, :].mT], -1)
    weights = jax.nn.softmax(scores / 8)
    return weights[..., :64] @ v[..., :64, :] + weights[..., 64:] @ v[..., 64:, :]


# Each with what the report says that the kernel was told.
FUSED = {
    "own_softmax": (by_hand(normalize=spelled_out_softmax), "no mask"),
    "head_mask_of_ones": (
        by_hand(
            normalize=lambda s: jnp.einsum(
                "bhts,h->bhts", jax.nn.softmax(s), jnp.array(jnp.ones((3, 2)), int)[1]
            )
        ),
        "no mask",
    ),
    "keys_first": (keys_first, "no mask"),
    "split_over_calls": (split_over_calls, "no mask"),
    "cross_and_odd": (cross, "no mask"),
    "one_head": (lambda x: jax.nn.softmax(x[0] @ x[1].T / 32) @ x[1], "no mask"),
    "constant_causal": (hiding(CAUSAL, -jnp.inf), "causal"),
    "merged_heads": (merged_heads, "causal"),
    "additive_causal": (by_hand(lambda s: s - 1e9 * (1 - jnp.tri(T))), "causal"),
    "scanned": (scanned_with_a_mask_argument, "causal"),
    "grouped": (grouped, "causal"),
    "window": (hiding(lambda: (behind() >= 0) & (behind() < 17)), "causal, a window of 17"),
    "two_sided_window": (hiding(lambda: (behind() > -9) & (behind() < 9)), "a mask"),
    "strictly_causal": (hiding(lambda: behind() > 0), "a mask"),
    "left_padded": (hiding(lambda: (behind() >= 0) & LEFT_PADDED), "causal, a mask"),
    "additive_hidden_rows": (
        by_hand(lambda s: s + jnp.where((behind() >= 0) & LEFT_PADDED, 0, LOWEST)),
        "causal, a mask",
    ),
    "mild_hidden_rows": (
        by_hand(lambda s: s + jnp.where((behind() >= 0) & LEFT_PADDED, 0, -1e4)),
        "causal, a mask",
    ),
    "two_kinds_of_mask": (
        by_hand(lambda s: jnp.where(CAUSAL, s, -1e9) + jnp.where(RIGHT_PADDED, 0, -1e4)),
        "causal, a mask",
    ),
    "a_sum_of_masks": (
        by_hand(lambda s: s + (jnp.where(CAUSAL, 0, -1e9) + jnp.where(RIGHT_PADDED, 0, -1e9))),
        "causal, a mask",
    ),
    "a_mask_of_ones": (
        by_hand(lambda s: s + jnp.where(jnp.ones((2, 1, 1, T), int) > 0, 0, LOWEST)),
        "no mask",
    ),
    "one_row_of_padding": (
        by_hand(lambda s: s + (1 - np.float32(RIGHT_PADDED[1:])) * -1e4),
        "a mask",
    ),
    "one_minus_floats": (
        lambda x: by_hand(lambda s: s - 1e30 * (1 - jnp.sign(x[:, None, None, :, 0]) ** 2))(x),
        "a mask",
    ),
    "window_by_xor": (
        hiding(lambda: jnp.tri(T, dtype=bool) ^ jnp.tril(jnp.tri(T, dtype=bool), -32)),
        "causal, a window of 32",
    ),
    "ones_through_a_checkpoint": (
        lambda x: jax.checkpoint(with_a_head_mask)(x, jnp.ones((3, 2))[1]),
        "no mask",
    ),
    "learned_bias": (lambda x: by_hand(lambda s: s + x[:1, None])(x), "a bias"),
}
# Each with a word of the reason.
UNFUSED = {
    "dropout": (
        by_hand(normalize=lambda s: jax.nn.softmax(s) * jax.random.bernoulli(KEY, 0.9, s.shape)),
        "dropout",
    ),
    "soft_cap": (by_hand(lambda s: 5 * jnp.tanh(s / 5)), "soft cap"),
    "joined": (from_two_products, "concatenate"),
    "shift_before_a_cap": (by_hand(lambda s: jnp.tanh(s + 1)), "cap follows"),
    "odd_scores": (by_hand(jnp.abs), "abs"),
    "zeros_for_a_mask": (hiding(CAUSAL, 0.0), "select_n"),
    "kept": (by_hand(amp.full_precision(lambda s: s * 2)), "full_precision"),
}


def both_passes(f, *args):
    out, pull_back = jax.vjp(f, *args)
    return out, pull_back(normal(9, *out.shape))


def largest_error(f, policy, *args):
    """Of the result and of the gradient, against float32."""
    actual = as_planned(functools.partial(both_passes, amp.autocast(f, policy=policy)))(*args)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(both_passes, f))(*args)
    return np.max(list(map(error, actual, expected)))


def fusions(f, policy, *args):
    return amp.explain(f, policy=policy)(*args).fusions
