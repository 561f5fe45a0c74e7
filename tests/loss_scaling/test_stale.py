"""A `scaled` function follows the scale, or is refused. It never skips every step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import error

import jmp_rewrite as amp

W = jnp.ones(2)
same = lambda f: f
refused = lambda: pytest.raises(ValueError, match="scaled function was made outside")


def loss(w):
    """Its gradient overflows until the scale has been halved twice."""
    return 4 * jnp.sum(w.astype(jnp.float16).astype(jnp.float32))


def start(scale="dynamic"):
    optimizer = amp.with_loss_scaling(optax.sgd(1.0), scale)
    return optimizer, optimizer.init(W)


def skipped_by(step, state):
    for _ in range(4):
        state = step(state)
    return state.skipped


@pytest.mark.sweep
@pytest.mark.parametrize("jit_step", [same, jax.jit], ids=["eager step", "jit step"])
@pytest.mark.parametrize("jit_grad", [same, jax.jit], ids=["eager grad", "jit grad"])
@pytest.mark.parametrize("jit_update", [same, jax.jit], ids=["eager update", "jit update"])
def test_wherever_the_jits_are(jit_step, jit_grad, jit_update):
    optimizer, state = start()
    update = jit_update(optimizer.update)
    fresh = lambda s: update(jit_grad(jax.grad(amp.scaled(loss, s)))(W), s)[1]
    assert skipped_by(jit_step(fresh), state) == 2

    optimizer, state = start()
    update, grad = jit_update(optimizer.update), jit_grad(jax.grad(amp.scaled(loss, state)))
    with refused():
        skipped_by(jit_step(lambda s: update(grad(W), s)[1]), state)


@pytest.mark.parametrize("around", [same, jax.jit, jax.checkpoint])
def test_a_step_that_closes_over_a_restored_state(around):
    optimizer, state = start()
    state = jax.device_get(state)
    step = lambda s: optimizer.update(jax.grad(around(amp.scaled(loss, state)))(W), s)[1]
    with refused():
        jax.jit(step)(state)


@pytest.mark.parametrize("loop", ["scan", "fori_loop", "while_loop"])
def test_a_loop_of_steps(loop):
    optimizer, state = start()

    @jax.jit(static_argnums=1)
    def epoch(first, is_stale):
        def step(s):
            return optimizer.update(jax.grad(amp.scaled(loss, first if is_stale else s))(W), s)[1]

        if loop == "scan":
            return jax.lax.scan(lambda s, _: (step(s), None), first, length=4)[0]
        if loop == "fori_loop":
            return jax.lax.fori_loop(0, 4, lambda _, s: step(s), first)
        return jax.lax.while_loop(lambda s: s.skipped + s.good_steps < 4, step, first)

    assert epoch(state, False).skipped == 2
    with refused():
        epoch(state, True)


def test_a_branch_may_close_over_its_steps_function():
    optimizer, state = start()

    def step(s):
        grad = jax.grad(amp.scaled(loss, s))
        return jax.lax.cond(s.skipped < 9, lambda s: optimizer.update(grad(W), s)[1], same, s)

    assert skipped_by(jax.jit(step), state) == 2


def test_a_fixed_scale_may_be_read_once():
    optimizer, state = start(2**12)
    grad = jax.grad(amp.scaled(loss, state))
    assert skipped_by(jax.jit(lambda s: optimizer.update(grad(W), s)[1]), state) == 0


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_a_whole_equinox_model_as_params(dtype):
    model, inner = (
        eqx.nn.MLP(2, 2, 2, 1, dtype=dtype, key=jax.random.key(0)),
        optax.adamw(0.1, b2=0.5, eps=1e-3),
    )
    arrays, optimizer = eqx.filter(model, eqx.is_array), amp.with_loss_scaling(inner)
    updates, state = optimizer.update(arrays, optimizer.init(arrays), model)
    assert error(updates, inner.update(arrays, inner.init(arrays), model)[0]) < 0.01
    # Trainers read these from each field, without looking inside it.
    assert all(hasattr(x, "dtype") for x in (*state[:-1], *jax.tree.leaves(state)))
