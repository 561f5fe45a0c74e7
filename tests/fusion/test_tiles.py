"""Large scores and logits run in blocks of rows, with the same result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from attention_cases import FUSED, UNFUSED, X, by_hand, fusions, largest_error, with_a_head_mask
from helpers import TOLERANCE, equations, error, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import jmp_rewrite as amp

H, W = normal(0, 2, 101, 16), normal(1, 16, 512) / 4
LABELS = np.arange(202).reshape(2, 101)
POLICY = amp.Policy(dtype="float16", attention="off", tile_bytes=2**15)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def largest_array(f, *args):
    half = amp.autocast(f, policy=POLICY)
    step = jax.grad(lambda *a: half(*a).sum(), range(len(args)))
    return max(getattr(v.aval, "size", 0) for e in equations(step, *args) for v in e.outvars)


LOSSES = {
    "integer_labels": lambda z: cross_entropy(z, LABELS).mean(),
    "per_token": lambda z: -(jax.nn.one_hot(LABELS, 512) * jax.nn.log_softmax(z)).sum(-1),
    "summed_at_once": lambda z: -jnp.sum(jax.nn.one_hot(LABELS, 512) * jax.nn.log_softmax(z)),
    "flattened": lambda z: cross_entropy(z.reshape(-1, 512), LABELS.ravel()),
    "shifted": lambda z: cross_entropy((z + W[0])[:, 1:], LABELS[:, :-1]),
    "smoothed": lambda z: optax.softmax_cross_entropy(
        z, optax.smooth_labels(jax.nn.one_hot(LABELS, 512), 0.1)
    ),
    "capped_with_z_loss": lambda z: jnp.mean(
        cross_entropy(30 * jnp.tanh(z / 30), LABELS) + 1e-4 * jax.nn.logsumexp(z, -1) ** 2,
        where=LABELS % 7 > 0,
    ),
    "binary": lambda z: optax.sigmoid_binary_cross_entropy(z, jax.nn.one_hot(LABELS, 512)).mean(-1),
    "with_accuracy": lambda z: cross_entropy(z, LABELS).mean() + (z.argmax(-1) == LABELS).mean(),
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_never_exist_whole(name):
    f = lambda h, w: LOSSES[name](jax.jit(jnp.matmul)(h, w))
    assert [(row.kind, row.kernel) for row in fusions(f, POLICY, H, W)] == [("loss", "tiles")]
    assert largest_array(f, H, W) <= W.size
    assert largest_error(f, POLICY, H, W) < TOLERANCE["float16"]


ATTENTIONS = {
    **{name: FUSED[name][0] for name in ("merged_heads", "grouped", "additive_hidden_rows")},
    **{name: UNFUSED[name][0] for name in ("dropout", "soft_cap")},
    "head_mask": lambda x: with_a_head_mask(x, jnp.arange(2.0)),
    "sigmoid": by_hand(normalize=lambda s: jax.nn.sigmoid(s) / 64),
    "plus_one": by_hand(normalize=lambda s: (e := jnp.exp(s / 4)) / (1 + e.sum(-1, keepdims=True))),
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_any_score_function_is_tiled(name):
    f = ATTENTIONS[name]
    assert [(row.kind, row.kernel) for row in fusions(f, POLICY, X)] == [("attention", "tiles")]
    assert name == "dropout" or largest_array(f, X) <= X.size
    assert largest_error(f, POLICY, X) < TOLERANCE["float16"]


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(st.integers(5, 60), st.integers(1, 4000))
def test_any_length_and_size(length, tile_bytes):
    def f(x):
        return jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), x @ x.T / 4, -jnp.inf)) @ x

    policy = amp.Policy(dtype="float16", attention="off", tile_bytes=tile_bytes)
    assert largest_error(f, policy, normal(0, length, 8)) < TOLERANCE["float16"]


OTHER_USES = {
    "returned": lambda z: z,
    "hidden_layer": lambda z: jax.nn.gelu(z) @ W.T,
    "not_row_wise": lambda z: (z - z.mean()).max(0).sum(),
    "split_projection": lambda z: jnp.stack(jnp.split(z, 4, -1)).cumsum(2),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_other_large_results_are_left(name):
    assert not fusions(lambda h, w: OTHER_USES[name](h @ w), POLICY, H, W)


# The quick tests' code generator loses some maxima in float32's own gradient, on the oldest JAX.
@pytest.mark.extended
@pytest.mark.parametrize("name", OTHER_USES)
def test_other_large_results_are_right(name):
    assert largest_error(lambda h, w: OTHER_USES[name](h @ w), POLICY, H, W) < 2e-2


def test_experts_are_no_attention():
    f = lambda h, w: jax.nn.gelu(h @ w) @ w.mT
    assert not fusions(f, POLICY, H, jnp.stack([W, W]))


def test_a_reader_of_all_rows_keeps_them_before_a_shift():
    def f(h, w):
        z = h[:, :5] @ jnp.tile(w, 8)
        return (jax.nn.logsumexp(z, -1) ** 2).mean() + cross_entropy(
            z[:, :-1], LABELS[:, :4]
        ).mean()

    assert largest_error(f, POLICY, H, W) < TOLERANCE["float16"]


def test_a_count_over_tiles_wraps_in_its_own_dtype():
    f = lambda h, w: (h @ w[:, 1:] > -1e3).sum(dtype="uint8") // 2
    assert fusions(f, POLICY, H, W) and amp.autocast(f, policy=POLICY)(H, W) == f(H, W)


def test_forward_mode_and_vmap():
    f = lambda h: LOSSES["integer_labels"](h @ W)
    both = lambda f: jax.jit(jax.vmap(lambda h: jax.jvp(f, (h,), (h,))))(jnp.stack([H, -H]))
    assert error(both(amp.autocast(f, policy=POLICY)), both(f)) < TOLERANCE["float16"]


def test_explain_suggests_it_over_a_gibibyte():
    def advice(rows):
        shapes = [jax.ShapeDtypeStruct(s, "float32") for s in ((rows, 64), (64, 2**16))]
        return str(amp.explain(lambda h, w: jax.nn.logsumexp(h @ w, -1), dtype="bf16")(*shapes))

    assert "tile_bytes" in advice(4097) and "tile_bytes" not in advice(4096)


@pytest.mark.parametrize(
    "fields", [{"tile_bytes": x} for x in (0, 1.5, "1 GiB", True)] + [{"attention": "flash"}]
)
def test_bad_fields(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        amp.Policy(**fields)
