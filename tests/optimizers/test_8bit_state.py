import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error, normal
from optimizers.runs import BF16, FULL, HALF, SHAPE, both, drifting, moved, run, step

import jmp_rewrite as amp
from jmp_rewrite._optimizers.state import PackedMoment, find

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "settings", "moments"),
    [
        ("adamw", {}, 2),
        ("lion", {}, 1),
        ("sgd", dict(momentum=0.9, nesterov=True), 1),
        slow("adam", dict(mu_dtype=BF16), 2),
        slow("adabelief", {}, 1),
        slow("adadelta", {}, 2),
        slow("adamax", {}, 2),
        slow("adan", {}, 3),
        slow("amsgrad", {}, 1),
        slow("novograd", {}, 1),
        slow("rmsprop", {}, 1),
        slow("rmsprop", dict(bias_correction=True, momentum=0.9), 2),
        slow("yogi", {}, 2),
        slow("ademamix", {}, 2),
        slow("muon", {}, 3),
        slow("schedule_free_adamw", {}, 1),
    ],
)
def test_weights_move_as_with_float32_moments(name, settings, moments):
    optimizer = (getattr(optax, name, None) or getattr(optax.contrib, name))(1e-3, **settings)
    expected, _ = run(optimizer, FULL, drifting(100))
    params, state = run(amp.with_8bit_state(optimizer), FULL, drifting(100))
    assert len(find(PackedMoment, state)) == moments
    assert error(moved(params), moved(expected)) < 0.05


def test_adam_takes_the_right_steps_beside_far_larger_gradients():
    """Columns of 1 to 1e-7 share blocks. The last rows' gradients are sparse, or fall tenfold."""
    steps, rng = 3000, np.random.default_rng(0)
    sizes = 10.0 ** -(np.arange(SHAPE[1]) % 8)
    gradients = (1 + rng.standard_normal((steps, *SHAPE))) * sizes
    gradients[:, 8:12] *= rng.random((steps, 4, SHAPE[1])) < 0.1
    gradients[500:, 12:, 1:] /= 10
    adam, zeros = optax.adam(1e-3, eps=1e-12), jnp.zeros(SHAPE)
    expected, actual = (
        np.asarray(run(optimizer, zeros, gradients.astype(np.float32))[0])
        for optimizer in (adam, amp.with_8bit_state(adam))
    )
    ratios = (actual / expected).reshape(4, -1, 8)  # By kind of row, and by size.
    np.testing.assert_allclose(ratios.mean((1, 2)), 1, rtol=0.1)
    np.testing.assert_allclose(ratios.mean((0, 1)), 1, rtol=0.1)
    assert ratios.min() > 0.5 and ratios.max() < 2


@pytest.mark.parametrize(
    "shape", [(1024, 1024), (4, 256, 8, 64), (768, 1001), (1009, 1013), (4096,)]
)
def test_weights_and_adam_take_under_5_and_a_quarter_bytes(shape):
    params = jax.ShapeDtypeStruct(shape, BF16)
    state = jax.eval_shape(both(optax.adamw(1e-3), bits=24).init, params)
    assert nbytes((params, state)) / params.size < 5.25


def test_only_large_real_moments_are_compressed():
    params = {**FULL, "complex": jnp.ones(SHAPE, jnp.complex64)}
    inner = optax.MultiSteps(optax.chain(optax.adam(1e-3), optax.ema(0.99)), 2)
    state = jax.eval_shape(amp.with_8bit_state(inner).init, params).inner_state
    (adam, _), average = state.inner_opt_state
    dtypes = lambda tree: {name: x.dtype.name for name, x in tree.items()}
    assert dtypes(adam.nu.codes) == dict(w="uint8", scale="float32", complex="complex64")
    assert average.ema["w"].dtype == state.acc_grads["w"].dtype == jnp.float32


@pytest.mark.parametrize(
    ("optimizer", "params", "cause"),
    [
        (optax.contrib.schedule_free(optax.sgd(0.1), 0.1), FULL, "no moment that it knows"),
        (optax.adam(0.1), jnp.ones(8), "at least 1,024 elements"),
    ],
)
def test_it_warns_if_nothing_is_compressed(optimizer, params, cause):
    with pytest.warns(UserWarning, match=f"compressed nothing.*{cause}"):
        jax.eval_shape(amp.with_8bit_state(optimizer).init, params)


def test_half_parameters_with_no_master_get_half_updates():
    optimizer = amp.with_8bit_state(optax.adam(1e-3))
    updates, _ = jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p)), HALF)
    assert updates == jax.eval_shape(lambda: HALF)


def test_an_effect_happens_once():
    seen = []
    note = optax.stateless(lambda updates, _: jax.debug.callback(seen.append, 1) or updates)
    run(amp.with_8bit_state(optax.chain(note, optax.trace(0.9))), FULL, drifting(3))
    jax.effects_barrier()
    assert len(seen) == 3


def test_an_update_outside_jit_runs_the_optimizer_once_and_gives_the_same():
    calls, grads = [], {"w": normal(1, *SHAPE), "scale": normal(2, 8)}
    note = optax.stateless(lambda updates, _: calls.append(1) or updates)
    optimizer = amp.with_8bit_state(optax.chain(note, optax.trace(0.5)))
    state = optimizer.init(FULL)
    eager = step(optimizer, FULL, state, grads)
    assert len(calls) == 1
    assert error(eager, jax.jit(step, static_argnums=0)(optimizer, FULL, state, grads)) == 0


@pytest.mark.parametrize("setting", [jax.enable_x64(True), jax.numpy_dtype_promotion("strict")])
def test_the_state_keeps_its_types_under_other_settings(setting):
    optimizer = both(optax.sgd(0.1, 0.9), bits=24)
    with setting, jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(optimizer.init, HALF)
        assert jax.eval_shape(optimizer.update, HALF, state, HALF)[1] == state
