"""Four CPU devices, of which only one overflows."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

W, X = normal(0, 4, 4, scale=0.25), normal(1, 8, 4)
OVERFLOWING = X.at[5, 0].set(1e6)


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), (axis_type,))


def make_optimizer(axis_name=None):
    return amp.with_loss_scaling(optax.sgd(1.0, momentum=0.9), 8.0, axis_name=axis_name)


def loss(w, x):
    return jnp.sum(jnp.sin((x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)))


def step(optimizer, w, state, x):
    return optimizer.update(jax.grad(amp.scaled(loss, state))(w, x), state)


def check(run):
    updates, state = run(X)
    assert np.all(state.finite) and error(updates, -jax.grad(loss)(W, X)) < 2e-3
    updates, state = run(OVERFLOWING)
    assert np.all(np.asarray(state.skipped) == 1)
    assert not any(np.asarray(x).any() for x in jax.tree.leaves((updates, state.inner_state)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_jit(axis_type):
    optimizer = make_optimizer()
    with jax.set_mesh(make_mesh(axis_type)):
        w = jax.device_put(W, P("d"))
        state = optimizer.init(w)

        @jax.jit
        def update(w, state, x):
            fun = amp.scaled(lambda w: jnp.sum(jnp.sin(w * x)), state)
            return optimizer.update(jax.grad(fun)(w), state)

        updates, _ = update(w, state, jax.device_put(X[:4], P("d")))
        assert updates.sharding.is_equivalent_to(w.sharding, 2)
        assert error(updates, -np.cos(np.asarray(W) * np.asarray(X)[:4]) * np.asarray(X)[:4]) < 1e-6
        updates, state = update(w, state, jax.device_put(X[:4].at[2, 0].set(jnp.inf), P("d")))
    assert not np.asarray(updates).any()
    assert state.skipped.is_fully_replicated and state.skipped == 1


def test_data_parallel_jit():
    optimizer, sharding = make_optimizer(), NamedSharding(make_mesh(), P("d"))
    run = jax.jit(lambda x: step(optimizer, W, optimizer.init(W), x))
    check(lambda x: run(jax.device_put(x, sharding)))


@pytest.mark.sweep
@pytest.mark.parametrize("axis_name", [None, "d"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_data_parallel_shard_map(axis_name, transform):
    optimizer = make_optimizer(axis_name)

    @transform
    @jax.shard_map(mesh=make_mesh(), in_specs=(P(), P(), P("d")), out_specs=P())
    def run(w, state, x):
        return step(optimizer, w, state, x)

    check(lambda x: run(W, optimizer.init(W), x))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axes", [("d",), ("a", "b")])
def test_shard_map_with_sharded_parameters(axes, check_vma):
    mesh = jax.make_mesh({1: (4,), 2: (2, 2)}[len(axes)], axes, (AxisType.Auto,) * len(axes))
    optimizer = make_optimizer(axes)
    start = optimizer.init(W)
    specs = jax.tree.map(lambda x: P(axes) if x.ndim else P(), start)

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(P(axes), specs), out_specs=(P(axes), specs), check_vma=check_vma
    )
    def run(grads, state):
        return optimizer.update(grads, state)

    check(lambda x: run(jax.grad(loss)(W, X).at[2, 0].add(0 * loss(W, x)), start))


def test_pmap():
    optimizer = make_optimizer("d")
    per_device = jax.pmap(lambda x: step(optimizer, W, optimizer.init(W), x), "d")

    def run(x):
        updates, state = per_device(x.reshape(4, 2, 4))
        return np.asarray(updates).sum(0), jax.device_get(state)

    check(run)


def test_differentiating_a_shard_map_from_outside():
    state = make_optimizer().init(W)

    @jax.shard_map(mesh=make_mesh(), in_specs=(P(), P("d"), P()), out_specs=P())
    def total(w, x, state):
        return jax.lax.psum(amp.scaled(loss, state)(w, x), "d")

    assert error(jax.jit(jax.grad(total))(W, X, state), jax.grad(loss)(W, X)) < 2e-3


def test_gradients_are_true_even_if_devices_hold_different_scales():
    state = make_optimizer().init(W)

    @jax.jit
    @jax.shard_map(mesh=make_mesh(), in_specs=(P(), P("d"), P("d")), out_specs=P())
    def gradient(w, x, scale):
        return jax.grad(amp.scaled(loss, state._replace(loss_scale=scale[0])))(w, x)

    chex.assert_trees_all_equal(
        gradient(W, X, jnp.array([2.0, 4, 8, 16])), gradient(W, X, jnp.full(4, 2.0))
    )


@pytest.mark.parametrize("manual", [False, True])
def test_gradients_that_are_not_yet_summed_over_devices(manual):
    state, unreduced, reduced = make_optimizer().init(W), P(unreduced={"d"}), P(reduced={"d"})
    gradient = jax.grad(amp.scaled(lambda w, x: jnp.sum(jnp.sin(x @ w)), state))
    expected = gradient(W, X)
    if manual:
        gradient = jax.shard_map(gradient, in_specs=(reduced, P("d")), out_specs=unreduced)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        total = jax.jit(lambda w, x: jax.reshard(gradient(w, x), P()))
        assert error(total(jax.device_put(W, reduced), jax.device_put(X, P("d"))), expected) < 1e-6
