import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import equations, normal

import jmp_rewrite as amp

GOOD, BAD = np.ones(3, np.float32), np.array([1, np.inf, 1], np.float32)
OPTIMIZERS = {
    "adamw": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(1, 0, 9)), optax.ema(0.9)
    ),
    "noise": optax.noisy_sgd(0.1, key=0),
    "hyperparams": optax.inject_hyperparams(optax.adam)(learning_rate=0.1),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
}


def as_bytes(tree):
    def leaf(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()

    return jax.tree.map(leaf, tree)


@pytest.mark.parametrize("inner", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_it_is_the_inner_optimizer_without_the_bad_steps(inner):
    optimizer = amp.with_loss_scaling(inner)
    state, plain_state = optimizer.init(GOOD), inner.init(GOOD)
    for seed in range(3):
        updates, state = optimizer.update(normal(seed, 3), state, GOOD)
        expected, plain_state = inner.update(normal(seed, 3), plain_state, GOOD)
        assert as_bytes((updates, state.inner_state)) == as_bytes((expected, plain_state))

        updates, state = jax.jit(optimizer.update)(BAD, state, GOOD)
        assert as_bytes((updates, state.inner_state)) == as_bytes((0 * GOOD, plain_state))
    assert state.skipped == 3


def test_accumulation_drops_only_the_bad_micro_batch():
    optimizer = amp.with_loss_scaling(optax.MultiSteps(optax.sgd(1.0), 2))
    state, steps = optimizer.init(GOOD), []
    for gradient in (GOOD, BAD, 3 * GOOD, GOOD, GOOD):
        updates, state = jax.jit(optimizer.update)(gradient, state)
        steps.append(updates[0])
    assert steps == [0, 0, -2, 0, -1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        lambda inner: optax.MultiSteps(inner, 1),
        lambda inner: optax.MultiSteps(inner, 1).gradient_transformation(),
    ],
)
def test_extra_arguments_reach_the_inner_optimizer(wrap):
    def update(updates, state, params=None, *, gain):
        return updates * gain, state

    inner = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    optimizer = amp.with_loss_scaling(wrap(inner))
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    assert optimizer.update(GOOD, optimizer.init(GOOD), gain=3.0)[0].tolist() == [3, 3, 3]


def test_an_optimizer_that_takes_no_extra_arguments_ignores_them():
    optimizer = amp.with_loss_scaling(optax.scale(2.0))
    assert optimizer.update(GOOD, optimizer.init(GOOD), value=1.0)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_complex_none_float0_and_empty_leaves(transform):
    params = dict(z=jnp.array([1 + 2j]), none=None, count=jnp.int32(2**30 + 1), empty=jnp.ones(0))
    optimizer = amp.with_loss_scaling(optax.adamw(0.1))

    @transform
    def step(params, state, weight):
        def loss(p):
            return jnp.sum(p["z"].imag * weight) + p["empty"].sum()

        grads = jax.grad(amp.scaled(loss, state), allow_int=True)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    start = optimizer.init(params)
    moved, state = step(params, start, 1.0)
    assert state.finite and moved["z"] != params["z"] and moved["count"] == 2**30 + 1
    chex.assert_trees_all_equal_shapes_and_dtypes((moved, state), (params, start))
    kept, state = step(params, start, jnp.inf)
    assert not state.finite
    chex.assert_trees_all_equal(kept, params)


@pytest.mark.parametrize("params", [{}, None, jnp.ones((0, 3))])
def test_no_gradients_is_a_finite_step(params):
    optimizer = amp.with_loss_scaling(optax.adam(0.1))
    assert optimizer.update(params, optimizer.init(params))[1].good_steps == 1


def test_large_finite_gradients_are_applied():
    optimizer = amp.with_loss_scaling(optax.sgd(1.0))
    grads = (jnp.full(8, 3e38), jnp.full(8, 6e4, jnp.float16))
    assert optimizer.update(grads, optimizer.init(grads))[1].finite


@pytest.mark.parametrize("x64", [False, True])
def test_types_are_fixed_under_strict_promotion(x64):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        params = [jnp.ones(2, dtype) for dtype in (float, jnp.float32, jnp.bfloat16, jnp.complex64)]
        settings = amp.DynamicLossScale(growth_factor=np.float64(3), hysteresis=np.int64(2))
        optimizer = amp.with_loss_scaling(optax.sgd(0.1, momentum=0.9), settings)
        state = optimizer.init(params)
        result = jax.jit(optimizer.update)(params, state)
        assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, (params, state))


def test_the_state_can_be_donated():
    optimizer = amp.with_loss_scaling(optax.sgd(1.0))
    assert jax.jit(optimizer.update, donate_argnums=1)(BAD, optimizer.init(GOOD))[1].skipped == 1


def test_the_skip_has_no_branch_and_no_callback():
    optimizer = amp.with_loss_scaling(optax.adam(0.1))
    eqns = equations(optimizer.update, GOOD, optimizer.init(GOOD))
    names = {eqn.primitive.name for eqn in eqns}
    assert "select_n" in names and not names & {"cond", "while", "pure_callback", "io_callback"}
    assert not any(eqn.effects for eqn in eqns)


def test_a_double_wrap_is_refused():
    optimizer = amp.with_loss_scaling(optax.sgd(1.0))
    with pytest.raises(ValueError, match="already has loss scaling"):
        amp.with_loss_scaling(optimizer)
    with pytest.raises(ValueError, match="already has loss scaling"):
        amp.with_loss_scaling(optax.chain(optax.clip(1.0), optimizer)).init(GOOD)


@pytest.mark.parametrize("optimizer", [optax.adam, None, 1024.0])
def test_a_non_optimizer_is_refused(optimizer):
    with pytest.raises(TypeError, match="needs an Optax optimizer"):
        amp.with_loss_scaling(optimizer)


def test_the_inner_optimizers_state_is_refused():
    inner = optax.adam(0.1)
    with pytest.raises(ValueError, match="Found no loss scale"):
        amp.with_loss_scaling(inner).update(GOOD, inner.init(GOOD))


@pytest.mark.parametrize("clip", [optax.clip_by_global_norm(1.0), optax.clip_by_block_rms(0.5)])
def test_float16_gradients_are_clipped_in_float32(clip):
    optimizer = amp.with_loss_scaling(optax.chain(clip, optax.sgd(1.0)))
    grads = jnp.full(4, 300, jnp.float16)
    updates, state = optimizer.update(grads, optimizer.init(grads))
    assert updates.dtype == jnp.float16 and (updates == -0.5).all() and state.finite


def test_a_float16_moment_that_overflows_skips_the_step():
    optimizer = amp.with_loss_scaling(optax.adam(1e-3, eps=1e-4))
    grads = jnp.full(4, 3e4, jnp.float16)
    updates, state = optimizer.update(grads, before := optimizer.init(grads))
    assert not state.finite and not updates.any()
    chex.assert_trees_all_equal(state.inner_state, before.inner_state, strict=True)
