"""Each framework's usual train loop, with BatchNorm and dropout, against its float32 self."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HALVES, TOLERANCE, error, normal, products

import jmp_rewrite as amp

X, Y = normal(0, 32, 8), normal(1, 32, 4)
KEY = jax.random.key(0)
OPTIMIZER = amp.with_loss_scaling(optax.sgd(0.1, momentum=0.9))


def mse(prediction):
    return jnp.mean((prediction - Y) ** 2)


# Each returns (state, step, view): step(state, x) -> (state, loss); view(state) -> (params, stats).


def linen(cast):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    from flax.training import train_state

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False, momentum=0.5)(nn.Dense(16)(x))
            return nn.Dense(4)(nn.Dropout(0.25, deterministic=False)(jnp.tanh(x)))

    class TrainState(train_state.TrainState):
        stats: dict

    def step(state, x):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.stats}
            rngs = {"dropout": jax.random.fold_in(KEY, state.step)}
            y, new = state.apply_fn(variables, x, rngs=rngs, mutable=["batch_stats"])
            return mse(y), new["batch_stats"]

        grad_fn = jax.value_and_grad(amp.scaled(loss_fn, state), has_aux=True)
        (loss, stats), grads = grad_fn(state.params)
        state = state.apply_gradients(grads=grads)
        return state.replace(stats=amp.keep_if_finite(state, stats, state.stats)), loss

    variables = jax.jit(Model().init)(KEY, X)
    state = TrainState.create(
        apply_fn=cast(Model().apply),
        params=variables["params"],
        stats=variables["batch_stats"],
        tx=OPTIMIZER,
    )
    return state.replace(step=jnp.int32(0)), jax.jit(step), lambda s: (s.params, s.stats)


def flax_nnx(cast):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 16, rngs=rngs),
        nnx.BatchNorm(16, momentum=0.5, rngs=rngs),
        jnp.tanh,
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(16, 4, rngs=rngs),
    )

    @nnx.jit
    def update(model, optimizer, x):
        old = nnx.clone(nnx.state(model, nnx.BatchStat))
        loss_fn = amp.scaled(cast(lambda model: mse(model(x))), optimizer)
        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        nnx.update(model, amp.keep_if_finite(optimizer, nnx.state(model, nnx.BatchStat), old))
        return loss

    def step(state, x):
        state = nnx.clone(state)
        return state, update(*state, x)

    def view(state):
        return nnx.state(state[0], nnx.Param, nnx.BatchStat)

    return (model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)), step, view


def functional(apply, params, stats):
    """The loop for `apply(params, stats, key, x) -> (y, stats)`."""

    @jax.jit
    def step(state, x):
        params, stats, opt_state, key = state
        key, subkey = jax.random.split(key)

        def loss_fn(params, stats):
            y, new = apply(params, stats, subkey, x)
            return mse(y), new

        grad_fn = jax.value_and_grad(amp.scaled(loss_fn, opt_state), has_aux=True)
        (loss, new), grads = grad_fn(params, stats)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        return (params, amp.keep_if_finite(opt_state, new, stats), opt_state, key), loss

    return (params, stats, OPTIMIZER.init(params), KEY), step, lambda state: state[:2]


def equinox(cast):
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    model, stats = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            eqx.nn.Linear(8, 16, key=KEY),
            eqx.nn.BatchNorm(16, "batch", momentum=0.5, mode="batch"),
            eqx.nn.Lambda(jnp.tanh),
            eqx.nn.Dropout(0.25),
            eqx.nn.Linear(16, 4, key=KEY),
        ]
    )
    params, static = eqx.partition(cast(model), eqx.is_inexact_array)

    def apply(params, stats, key, x):
        one = lambda x, key: eqx.combine(params, static)(x, stats, key=key)
        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(
            x, jax.random.split(key, len(x))
        )

    return functional(apply, params, stats)


def haiku(cast):
    hk = pytest.importorskip("haiku", exc_type=ImportError)

    @hk.transform_with_state
    def model(x):
        x = hk.BatchNorm(True, True, 0.5)(hk.Linear(16)(x), is_training=True)
        return hk.Linear(4)(hk.dropout(hk.next_rng_key(), 0.25, jnp.tanh(x)))

    return functional(cast(model.apply), *jax.jit(model.init)(KEY, X))


def keras3(cast):
    keras = pytest.importorskip("keras", exc_type=ImportError)
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8,)),
            keras.layers.Dense(16),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Activation("tanh"),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(4),
        ]
    )
    call = cast(model.stateless_call)
    return functional(
        lambda params, stats, key, x: call(params, stats, x, training=True),
        [v.value for v in model.trainable_variables],
        [v.value for v in model.non_trainable_variables],
    )


def train(state, step):
    losses = []
    for _ in range(4):
        state, loss = step(state, X)
        losses.append(loss)
    return state, losses


def change(new, old):
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    return [
        np.asarray(a) - np.asarray(b) for a, b in pairs if jnp.issubdtype(a.dtype, jnp.floating)
    ]


@pytest.fixture(scope="module", params=[linen, flax_nnx, equinox, haiku, keras3])
def framework(request):
    """The framework's setup function, and the result of training in float32."""
    state, step, view = request.param(lambda fun: fun)
    state, losses = train(state, step)
    return request.param, view(state), losses


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", HALVES)
def test_training_follows_float32_and_skips_an_overflow(framework, dtype):
    setup, expected, expected_losses = framework
    start, step, view = setup(amp.autocast(dtype=dtype))
    state, losses = train(start, step)

    assert losses[-1] < losses[0]
    assert 0 < error(losses, expected_losses) < TOLERANCE[dtype]
    for actual, wanted, initial in zip(view(state), expected, view(start), strict=True):
        assert error(change(actual, initial), change(wanted, initial)) < TOLERANCE[dtype]
    assert products(lambda x: step(state, x)[1], X) == [dtype] * 5

    skipped, _ = step(state, X.at[0, 0].set(jnp.inf))
    assert amp.loss_scale_state(skipped).skipped == 1
    chex.assert_trees_all_equal(*(jax.tree.leaves(view(s)) for s in (skipped, state)))
