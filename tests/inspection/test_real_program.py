"""Reports describe the program that runs, backward pass and optimizer included."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import PRODUCTS, as_planned, error, normal, products
from jax import lax

import jmp_rewrite as amp

W, X = normal(0, 16, 16, scale=0.25), normal(1, 64, 16)


def mlp(w):
    return jnp.mean(jax.nn.gelu(X @ w) @ w)


def train_step(loss):
    optimizer = amp.with_loss_scaling(optax.adam(1e-3), 2.0**10)

    @jax.jit
    def step(w, state):
        updates, state = optimizer.update(jax.grad(amp.scaled(loss, state))(w), state)
        return optax.apply_updates(w, updates), state

    return step, W, optimizer.init(W)


def test_a_train_step_lists_the_products_of_both_passes():
    step, *args = train_step(amp.autocast(mlp, dtype="f16"))
    rows = [op for op in amp.explain(step)(*args).ops if op.primitive in PRODUCTS]
    assert [op.dtype for op in rows] == products(step, *args) == ["float16"] * 5
    assert [op.backward for op in rows] == [False] * 2 + [True] * 3
    assert {op.path for op in rows} == {"/dot_general:0", "/dot_general:1"}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_saved_values_are_those_of_the_pullback(wrap):
    half = amp.autocast(wrap(mlp), dtype="bf16")
    rows = [row for row in amp.explain(jax.grad(half))(W).saved if row.bytes >= 2 * X.size]
    leaves = [x for x in jax.tree.leaves(jax.vjp(half, W)[1]) if x.size >= X.size and x is not X]
    assert sorted(row.bytes for row in rows) == sorted(x.nbytes for x in leaves)
    assert all(row.dtype == "bfloat16" and __file__ in row.source for row in rows)
    assert not amp.explain(half)(W).saved


def overflowing(b):
    return 1e5 * jnp.sum(jax.nn.silu(X * W[0] + b) @ W)


def test_a_cotangent_that_overflows_is_found_and_can_be_overruled():
    step = jax.grad(amp.autocast(overflowing, dtype="f16"))
    assert not np.isfinite(as_planned(step)(W[1])).all()
    found = amp.diagnose(step)(W[1])
    assert found.error == np.inf and found.overflows[0].backward and found.loss_scale < 1
    kept = amp.Policy(dtype="f16", keep_float32=[found.overflows[0].path])
    mended = as_planned(jax.grad(amp.autocast(overflowing, policy=kept)))(W[1])
    assert error(mended, jax.grad(overflowing)(W[1])) < 6e-3


def test_calibrate_takes_a_train_step():
    loss = lambda w: mlp(w) + jnp.mean((1e5 * X) @ w) / 1e5
    step, *args = train_step(amp.autocast(loss, dtype="f16"))
    policy = amp.calibrate(step, [args])
    assert "/dot_general:2" in policy.keep_float32
    assert as_planned(train_step(amp.autocast(loss, policy=policy))[0])(*args)[1].finite


def test_wrong_integers_count_and_are_mended():
    def f(x, triangle):
        totals = triangle @ (100 + x[:, 0])
        return jnp.tanh(x @ W), totals > jnp.cumsum(100 + x[:, 0]) + 0.01

    args = X, jnp.tri(64)  # As an argument, it shows only in the data.
    assert amp.diagnose(f, dtype="bf16")(*args).error > 0.1
    assert amp.calibrate(f, [args], dtype="bf16").keep_float32 == ("/dot_general:0",)


def test_the_rounding_that_does_the_harm_is_named():
    def f(x, w, one_hot):
        h = jnp.tanh(x @ w)
        boxes = one_hot @ (1000 + w)
        return h @ w + (boxes - 1000)

    found = amp.diagnose(f, dtype="bf16")(X, W, jax.nn.one_hot(jnp.arange(64) % 16, 16))
    assert f"{__file__}:{f.__code__.co_firstlineno + 2}" in found.advice
    assert "full_precision()" in found.advice and found.keep_float32 == ("/dot_general:1",)


def test_products_inside_a_root_finder_are_counted():
    def f(x):
        return lax.custom_root(lambda y: y @ W - x, x, lambda _, y: y @ W @ W, lambda _, y: y) @ W

    assert sum(op.primitive in PRODUCTS for op in amp.explain(f, dtype="bf16")(X).ops) >= 3
