"""Loss scaling on a GPU, where float16 overflows and underflows in hardware."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import TOLERANCE, error, normal

import jmp_rewrite as amp

pytestmark = pytest.mark.gpu

PARAMS = [normal(1, 64, 128, scale=0.1), normal(2, 128, 32, scale=0.1)]
X, Y = normal(3, 64, 64), normal(4, 64, 32)


def loss(params, x, weight=1.0):
    return weight * jnp.mean((jax.nn.gelu(x @ params[0]) @ params[1] - Y) ** 2)


def make_step(optimizer, dtype="float16"):
    @jax.jit
    def step(params, state, x):
        objective = amp.scaled(amp.autocast(loss, dtype=dtype), state)
        value, grads = jax.value_and_grad(objective)(params, x)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def test_an_overflow_is_skipped_and_training_goes_on():
    optimizer = amp.with_loss_scaling(optax.adam(1e-2), amp.DynamicLossScale(initial=1024))
    step = make_step(optimizer)
    params, state, _ = step(PARAMS, optimizer.init(PARAMS), X)
    assert state.finite

    kept, skipped, _ = step(params, state, X.at[0, 0].set(1e6))  # Finite only in float32.
    assert (skipped.finite, skipped.skipped, skipped.loss_scale) == (False, 1, 512)
    assert amp.keep_if_finite(skipped, 1, 0) == 0
    jax.tree.map(
        np.testing.assert_array_equal, (kept, skipped.inner_state), (params, state.inner_state)
    )

    moved, resumed, _ = step(kept, skipped, X)
    assert (resumed.finite, resumed.skipped, resumed.loss_scale) == (True, 1, 512)
    assert loss(moved, X) < loss(kept, X)


def test_a_scale_that_overflows_the_backward_pass_backs_off():
    optimizer = amp.with_loss_scaling(optax.sgd(0.1), amp.DynamicLossScale(initial=2**30))
    step, params, state = make_step(optimizer), PARAMS, optimizer.init(PARAMS)
    for _ in range(20):
        params, state, value = step(params, state, X)
        assert jnp.isfinite(value)
    assert state.finite and 0 < state.skipped < 20
    assert state.loss_scale == 2.0 ** (30 - int(state.skipped))


def test_scaling_saves_gradients_that_underflow():
    mixed = amp.autocast(loss, dtype="float16")
    state = amp.with_loss_scaling(optax.identity(), 2.0**30).init(PARAMS)
    gradient = lambda fun: jax.jit(jax.grad(fun))(PARAMS, X, 1e-7)
    with jax.default_matmul_precision("highest"):
        exact = gradient(loss)
    assert error(gradient(mixed), exact) > 0.5
    assert error(gradient(amp.scaled(mixed, state)), exact) < TOLERANCE["float16"]


def test_half_precision_trains_like_float32():
    def final_loss(dtype):
        optimizer = amp.with_loss_scaling(optax.sgd(0.5))
        step, params, state = make_step(optimizer, dtype), PARAMS, optimizer.init(PARAMS)
        for _ in range(50):
            params, state, value = step(params, state, X)
        return value

    exact = final_loss("float32")
    assert exact < loss(PARAMS, X) / 2
    for dtype, tolerance in TOLERANCE.items():
        assert error(final_loss(dtype), exact) < tolerance
