"""Attention that no kernel takes: without its hidden blocks, and as accurate as a kernel's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import KEY, fusions, largest_error
from helpers import HALVES, TOLERANCE, equations, error, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

AUTO, BLOCKS = amp.Policy(dtype="bf16"), amp.Policy(dtype="float16", attention="blocks")
T = 33
QKV = [normal(seed, 2, 2, T, 8) for seed in range(3)]
LEFT = (np.arange(T) >= np.array([[0], [12]]))[:, None, None]


def attention(edit, after=lambda weights: weights):
    return lambda q, k, v, *rest: after(jax.nn.softmax(edit(q @ k.mT / 4, *rest))) @ v


def tri(s, k=0):
    return jnp.tri(*s.shape[-2:], k, dtype=bool)


def causal(s, mask=True):
    return jnp.where(tri(s) & mask, s, -1e9)


def dropped(weights):
    return weights * jax.random.bernoulli(KEY, 0.9, weights.shape) / 0.9


def shapes(length):
    return [jax.ShapeDtypeStruct((2, 2, length, 64), "float32")] * 3


def flops(f, policy, length):
    return sum(op.flops for op in amp.explain(f, policy=policy)(*shapes(length)).ops)


# Each with the share of the work that remains at 1,024 tokens.
SKIPPING = {
    "dropout": (attention(causal, dropped), 0.625),
    "soft_cap": (attention(lambda s: causal(5 * jnp.tanh(s / 5))), 0.625),
    "any_score_function": (attention(lambda s: causal(jnp.abs(s) * jnp.sin(s))), 0.625),
    "window": (attention(lambda s: causal(s, ~tri(s, -9))), 0.297),
    "two_sided": (attention(lambda s: s + jnp.where(tri(s, 4) & ~tri(s, -9), 0, -jnp.inf)), 0.344),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", SKIPPING)
def test_hidden_keys_are_not_read(name):
    f, share = SKIPPING[name]
    assert [row.kernel for row in fusions(f, AUTO, *shapes(1024))] == ["blocks"]
    whole = flops(f, amp.Policy(dtype="bf16", attention="off"), 1024)
    assert flops(f, AUTO, 1024) / whole == pytest.approx(share, abs=1e-3)
    assert largest_error(f, BLOCKS, *QKV) < TOLERANCE["float16"]


# The code gives a row that sees nothing a weight for the keys that its block skips too.
LOST_ROWS = {
    "selected": attention(lambda s: causal(s, LEFT)),
    "selected_with_dropout": attention(lambda s: causal(s, LEFT), dropped),
    "added_with_dropout": attention(lambda s: s + jnp.where(tri(s) & LEFT, 0, -1e30), dropped),
    "two_masks": attention(lambda s: jnp.where(tri(s), s, -1e4) + jnp.where(LEFT, 0, -1e9)),
    "a_mask_in_a_bias": attention(lambda s: causal(s + jnp.where(LEFT, normal(4, T), -1e30))),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", LOST_ROWS)
def test_a_row_that_sees_nothing_gets_what_the_code_gives_it(name):
    (row,) = fusions(LOST_ROWS[name], BLOCKS, *QKV)
    assert row.kernel == "blocks" and "100%" not in row.reason
    assert largest_error(LOST_ROWS[name], BLOCKS, *QKV) < TOLERANCE["float16"]


NOT_SKIPPED = {
    "no causal or window mask": attention(lambda s: s, dropped),
    "hides its keys for certain": attention(lambda s: s + jnp.where(tri(s), 0, -1e4)),
    "no causal or window": attention(lambda s: 5 * jnp.tanh(causal(s) / 5)),
    "after a mask": attention(lambda s: jnp.maximum(causal(s), -3)),
    "add may give weight": attention(causal, lambda weights: weights + 0.01),
    "hides too few": attention(lambda s: jnp.where(tri(s, 900), s, -1e9)),
}


@pytest.mark.parametrize("reason", NOT_SKIPPED)
def test_what_may_have_weight_is_not_skipped(reason):
    (row,) = fusions(NOT_SKIPPED[reason], AUTO, *shapes(1024))
    assert row.kernel is None and reason in row.reason


def test_a_named_kernel_that_refuses_falls_back_on_blocks():
    with pytest.warns(UserWarning, match="dropout"):
        policy = amp.Policy(dtype="bf16", attention="xla")
        assert fusions(SKIPPING["dropout"][0], policy, *shapes(1024))[0].kernel == "blocks"


def test_with_tile_bytes_the_blocks_are_recomputed():
    f, policy = SKIPPING["soft_cap"][0], amp.Policy(dtype="bf16", tile_bytes=2**20)
    half = amp.autocast(f, policy=policy)
    report = amp.explain(jax.grad(lambda *x: half(*x).sum(), (0, 1, 2)))(*shapes(1024))
    assert [row.kernel for row in report.fusions] == ["tiles"]
    assert flops(f, policy, 1024) == flops(f, AUTO, 1024)
    assert max(value.bytes for value in report.saved) <= 4 * shapes(1024)[0].size


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("fields", [{}, {"attention": "blocks"}, {"tile_bytes": 2**12}], ids=str)
def test_large_scores_are_as_accurate_as_in_a_kernel(fields, dtype):
    """One channel is large in every query and key, as from a bias, so scores lie near 256."""
    f = lambda q, k, v: SKIPPING["dropout"][0](q.at[..., 0].set(32), k.at[..., 0].set(32), v)
    assert largest_error(f, amp.Policy(dtype=dtype, **fields), *QKV) < TOLERANCE[dtype]


def test_the_scores_are_not_saved_in_float32():
    largest = max(v.bytes for v in saved(attention(lambda s: s, dropped), 512))
    assert largest == 2 * (2 * 2 * 512 * 512)


def saved(f, length):
    half = amp.autocast(f, policy=AUTO)
    return amp.explain(jax.grad(lambda *x: half(*x).sum(), (0, 1, 2)))(*shapes(length)).saved


def shared_dropout(weights):
    return jnp.where(jax.random.bernoulli(KEY, 0.9, weights.shape[2:]), weights / 0.9, 0)


@pytest.mark.parametrize(("edit", "share"), [(lambda s: s, 1), (causal, 0.625)])
def test_dropout_saves_one_array_of_weights(edit, share):
    f = attention(edit, shared_dropout)
    weights = [v for v in saved(f, 1024) if v.dtype == jnp.bfloat16 and "dot_general" not in v.path]
    assert sum(v.bytes for v in weights) == share * 2 * (2 * 2 * 1024 * 1024)
    for policy in (AUTO, amp.Policy(dtype="bf16", attention="blocks")):
        assert largest_error(f, policy, *QKV) < TOLERANCE["bfloat16"]


def test_a_mask_after_the_softmax_gives_exact_zeros_in_training():
    """Unlike dropout's, it may hide a value of any size."""
    q, k, v = QKV
    hidden = lambda weights: jnp.where(np.arange(T) > 0, dropped(weights), 0)
    f, v = attention(lambda s: s, hidden), v.at[:, :, 0].set(1e30)
    out, _ = jax.vjp(amp.autocast(f, policy=AUTO), q, k, v)
    assert error(out, f(q, k, v)) < TOLERANCE["bfloat16"]


def test_alike_layers_share_their_blocks():
    def f(x):
        for layer in range(3):
            with jax.named_scope(f"layer{layer}"):
                x = x + SKIPPING["soft_cap"][0](x, x, x)
        return x

    half = amp.autocast(f, policy=BLOCKS)
    calls = [e for e in equations(half, QKV[0]) if e.params.get("name") == "attention_in_blocks"]
    assert len(calls) == 3 and len({id(e.params["jaxpr"]) for e in calls}) < 3
    paths = lambda policy: {op.path for op in amp.explain(f, policy=policy)(QKV[0]).ops if op.flops}
    assert paths(BLOCKS) == paths(amp.Policy(dtype="float16", attention="off"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_and_heads_add_no_collective(kind):
    f = attention(lambda s, mask: causal(s, mask))
    mesh = jax.make_mesh((2, 2), ("b", "h"), (kind,) * 2)
    args = jax.device_put(QKV, NamedSharding(mesh, P("b", "h")))
    mask = jax.device_put(LEFT, NamedSharding(mesh, P("b")))
    half = amp.autocast(f, policy=BLOCKS)
    with jax.set_mesh(mesh):
        assert fusions(f, BLOCKS, *args, mask)[0].kernel == "blocks"
        step = jax.jit(jax.grad(lambda *x: jnp.sum(half(*x) ** 2), (0, 1, 2)))
        text = step.lower(*args, mask).compile().as_text()
    assert not re.search(r" (all-[\w-]+|collective-permute|reduce-scatter)\(", text)
