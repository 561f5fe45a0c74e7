"""Programs that are nearly attention, or nearly a known mask. Each rule of the matcher has one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import fusions
from helpers import TOLERANCE, as_planned, equations, error, normal
from jax import lax

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("ignore:attention=", "ignore:autocast rewrote none")
T = 16
QKV = [jnp.round(8 * normal(seed, 2, 4, T, 8)) / 8 for seed in range(3)]  # Exact in float16.
softmax = jax.nn.softmax


def attention(edit=lambda s: s, weigh=softmax, **options):
    return lambda q, k, v: weigh(edit(jnp.matmul(q, k.mT, **options) / 4)) @ v


def hiding(keep, fill=-1e9, then=lambda s: s):
    """`keep` gets the numbers of each score's head, row and key."""
    numbers = lambda s: (lax.broadcasted_iota("int32", s.shape, axis) for axis in (1, 2, 3))
    return attention(lambda s: then(jnp.where(keep(*numbers(s)), s, fill)))


def causal(head, row, key):
    return key <= row


def with_keys(of_keys, of_values, f):
    return lambda q, k, v: f(q, of_keys(k), of_values(v))


def repeated(x):
    return jnp.repeat(x[:, :2], 2, 1)


def paged(x):
    return jnp.stack(jnp.split(x, 2, 2), 2).reshape(x.shape)


def more_groups_than_rows(q, k, v):
    q, k, v = q.reshape(2, T, 4, 8), k[:, 0, :4], v[:, 0, :4]
    scores = jnp.where(jnp.tri(4, dtype=bool), jnp.einsum("bgtd,bsd->bgts", q, k) / 4, -1e9)
    return jnp.einsum("bgts,bsd->bgtd", softmax(scores), v)


def past_lengths(q, k, v):
    lengths = jnp.abs(4 * q[:, :1, :1, :1]).astype("int32")
    return hiding(lambda head, row, key: key >= lengths)(q, k, v)


def returning_its_weights(q, k, v):
    weights = softmax(q @ k.mT / 4)
    return jnp.concatenate([weights @ v, weights], -1)


def returning_its_sums(q, k, v):
    powers = jnp.exp(q @ k.mT / 4)
    sums = powers.sum(-1, keepdims=True)
    return (powers / sums) @ v + jnp.log(sums)


def shifted_along_the_rows(s):
    powers = jnp.exp(s - s.max(-2, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rounded(dtype):
    return attention(lambda s: s.astype(dtype).astype("float32"))


# Each with what the report says that the kernel was told.
TAKEN = {
    "a_bound_for_each_head": (hiding(lambda head, row, key: key <= row + head), "a mask"),
    "a_bound_of_rows_alone": (hiding(lambda head, row, key: row < 5), "a mask"),
    "a_bound_of_keys_alone": (hiding(lambda head, row, key: key < 5), "a mask"),
    "bounds_that_empty_a_row": (hiding(lambda head, row, key: key < row - 3), "a mask"),
    "keys_past_a_length": (past_lengths, "a mask"),
    "causal_with_more_keys": (lambda q, k, v: hiding(causal)(q[:, :, :9], k, v), "a mask"),
    "causal_over_paged_keys": (with_keys(paged, paged, hiding(causal)), "causal"),
    "a_bound_for_each_head_over_paged_keys": (
        with_keys(paged, paged, hiding(lambda head, row, key: key <= row + head)),
        "a mask",
    ),
    "a_window_in_a_second_mask": (
        hiding(causal, then=lambda s: jnp.where(jnp.tri(T, k=-3, dtype=bool), -1e9, s)),
        "causal, a window of 3",
    ),
    "more_groups_than_rows": (more_groups_than_rows, "causal"),
    "keys_and_values_repeated_otherwise": (
        with_keys(repeated, lambda v: jnp.tile(v[:, :2], (1, 2, 1, 1)), attention()),
        "no mask",
    ),
    "a_subtracted_bias": (attention(lambda s: s - normal(3, T, T)), "a bias"),
    "a_bias_that_lifts_a_hidden_key": (
        hiding(causal, -1e4, lambda s: s + np.float32(3e4 * np.eye(T, k=9) - np.arange(T))),
        "causal, a bias",
    ),
}
# Each with a part of the reason.
REFUSED = {
    "a_negative_scale": (attention(lambda s: s * -2), "pass through mul"),
    "a_quotient_of_the_scores": (
        lambda q, k, v: attention(lambda s: 9 / s)(q**2 + 1, k**2 + 1, v),
        "div",
    ),
    "subtracted_scores": (attention(lambda s: 1 - s), "pass through sub"),
    "a_mild_fill": (hiding(causal, -3.0), "select_n"),
    "a_meant_rounding": (rounded("float8_e5m2"), "convert_element_type"),
    "scaled_weights": (attention(weigh=lambda s: softmax(s) * 2), "weights pass through mul"),
    "weights_times_scores": (attention(weigh=lambda s: softmax(s) * s), "combined"),
    "sliced_scores": (lambda q, k, v: attention(lambda s: s[..., :8])(q, k, v[:, :, :8]), "splits"),
    "a_sum_over_the_rows": (attention(weigh=lambda s: softmax(s).mT), "does not sum"),
    "values_without_heads": (
        lambda q, k, v: jnp.einsum("bhts,bsd->bhtd", softmax(q @ k.mT / 4), v[:, 0]),
        "not batched alike",
    ),
    "a_shift_along_the_rows": (attention(weigh=shifted_along_the_rows), "read elsewhere"),
    "returned_weights": (returning_its_weights, "read elsewhere"),
    "returned_sums": (returning_its_sums, "read elsewhere"),
    "highest_precision": (attention(precision="highest"), "HIGHEST"),
    "three_features": (lambda q, k, v: attention()(q[..., :3], k[..., :3], v), "4 features"),
}
# Each with the share of the keys that its blocks read, or a part of the reason for reading all.
IN_BLOCKS = {
    "causal_over_paged_keys": (TAKEN["causal_over_paged_keys"][0], "62%"),
    "bounds_that_empty_a_row": (TAKEN["bounds_that_empty_a_row"][0], "44%"),
    "a_bias_that_lifts_a_hidden_key": (TAKEN["a_bias_that_lifts_a_hidden_key"][0], "62%"),
    "a_bound_for_each_head": (TAKEN["a_bound_for_each_head"][0], "no causal or window"),
    "a_fill_scaled_down": (
        hiding(causal, then=lambda s: jnp.where(normal(3, T) > 0, s, -1e4) / 4),
        "scaled down",
    ),
    "infinity_and_a_constant": (
        hiding(causal, then=lambda s: jnp.where(np.arange(T) > 5, s, -jnp.inf)),
        "mix -inf",
    ),
    "a_mask_in_a_score_function": (
        attention(lambda s: jnp.where(jnp.tri(T, dtype=bool), jnp.minimum(s, normal(3, T)), -1e9)),
        "after a mask",
    ),
}


def route(f, attention):
    """Its row in the report, once its result is shown to be right."""
    policy = amp.Policy(dtype="float16", attention=attention)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(f)(*QKV)
    assert error(as_planned(amp.autocast(f, policy=policy))(*QKV), expected) < TOLERANCE["float16"]
    (row,) = fusions(f, policy, *QKV)
    return row.kernel, row.reason


@pytest.mark.parametrize("name", TAKEN)
def test_a_kernel_takes(name):
    f, told = TAKEN[name]
    assert route(f, "xla") == ("xla", told)


@pytest.mark.parametrize("name", REFUSED)
def test_no_kernel_takes(name):
    f, part = REFUSED[name]
    kernel, reason = route(f, "xla")
    assert kernel is None and part in reason


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_blocks_skip_only_what_has_no_weight(name):
    f, part = IN_BLOCKS[name]
    kernel, reason = route(f, "blocks")
    assert kernel == "blocks" and part in reason


MIXING = {
    "keys": lambda s: lax.cummax(s, 3),
    "rows": lambda s: s[:, :, ::-1],
    "rows_with_keys": lambda s: jnp.sin(jnp.sin(s)) + s.mT,
    "keys_while_they_are_split": lambda s: s.reshape(2, 4, T, 4, 4)[..., ::-1].reshape(s.shape),
}


@pytest.mark.parametrize("name", MIXING)
def test_no_blocks_where_an_op_mixes(name):
    f = attention(lambda s: jnp.where(jnp.tri(T, dtype=bool), MIXING[name](s), -1e9))
    (row,) = fusions(f, amp.Policy(dtype="float16", attention="blocks"), *QKV)
    assert row.kernel is None and "cannot be sliced" in row.reason


def test_a_scale_does_not_move_above_a_rounding_to_integers():
    f = lambda q, k: softmax((q @ k.mT).astype("int32").astype("float32") / 4)
    actual = as_planned(amp.autocast(f, dtype="float16"))(*QKV[:2])
    assert error(actual, f(*QKV[:2])) < TOLERANCE["float16"]


def test_an_op_that_the_policy_names_ends_the_match():
    policy = amp.Policy(dtype="float16", attention="xla", ops={"mul": "deny"})
    (row,) = fusions(attention(lambda s: s * 2), policy, *QKV)
    assert row.kernel is None and "Policy.ops names its mul" in row.reason


def test_attention_that_was_differentiated_inside_has_a_row():
    step = jax.grad(lambda *x: attention()(*x).std())
    (row,) = fusions(step, amp.Policy(dtype="float16"), *QKV)
    assert (row.kind, row.kernel) == ("attention", None) and "jax.grad(autocast(f))" in row.reason


@pytest.mark.parametrize("cut", ["the softmax", "the first product", "the second product"])
def test_a_checkpoint_that_stays_in_an_attention_leaves_its_scores_float32(cut):
    mask = jnp.where(jnp.arange(T)[:, None] > jnp.arange(T), 0, -1e4)  # Row 0 sees no key.
    parts = {
        "the first product": lambda q, k: q @ k.mT / 4 + mask,
        "the softmax": softmax,
        "the second product": jnp.matmul,
    }
    scores, weigh, average = (parts | {cut: jax.checkpoint(parts[cut])}).values()
    f = lambda q, k, v: average(weigh(scores(q, k)), v)
    half = amp.autocast(f, dtype="bfloat16")
    assert "remat2" in {eqn.primitive.name for eqn in equations(half, *QKV)}
    assert error(as_planned(half)(*QKV), f(*QKV)) < 0.01
