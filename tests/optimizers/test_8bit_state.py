import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error, normal
from optimizers.runs import (
    BF16,
    FULL,
    HALF,
    SHAPE,
    assert_same_bits,
    both,
    drifting,
    moved,
    run,
    step,
)

import jmp_rewrite as amp
from jmp_rewrite._optimizers import codes
from jmp_rewrite._optimizers.state import PackedMoment, find

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
MAY_COMPRESS_NOTHING = pytest.mark.filterwarnings("ignore:with_8bit_state compressed nothing")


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
        pytest.param("muon", {}, 3, marks=[pytest.mark.slow, MAY_COMPRESS_NOTHING]),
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
    calls.clear()  # The first is traced too, to be checked.
    step(optimizer, FULL, state, grads)
    assert len(calls) == 1
    assert error(eager, jax.jit(step, static_argnums=0)(optimizer, FULL, state, grads)) == 0


@pytest.mark.parametrize("setting", [jax.enable_x64(True), jax.numpy_dtype_promotion("strict")])
def test_the_state_keeps_its_types_under_other_settings(setting):
    optimizer = both(optax.sgd(0.1, 0.9), bits=24)
    with setting, jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(optimizer.init, HALF)
        assert jax.eval_shape(optimizer.update, HALF, state, HALF)[1] == state


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("int8", "float32", "codes"),
        ("int8", "uint8", "codes"),
        ("uint8", "int8", "codes"),
        ("uint16", "bfloat16", "scales"),
        ("uint32", "float32", "rounding_seed"),
    ],
)
def test_a_state_that_was_cast_is_refused(old, new, name):
    optimizer = amp.with_8bit_state(optax.adam(1e-3))
    cast = lambda state: jax.tree.map(lambda x: x.astype(new) if x.dtype == old else x, state)
    with pytest.raises(TypeError, match=f"with_8bit_state was cast: {name}.* is {new}.* be {old}"):
        jax.eval_shape(lambda p: optimizer.update(p, cast(optimizer.init(p))), FULL)


@pytest.mark.parametrize(
    ("optimizer", "params"),
    [
        (optax.apply_if_finite(optax.adam(1e-3), 3), HALF),
        (optax.chain(optax.trace(0.5), optax.ema(0.5)), HALF),
        slow(optax.novograd(1e-3), HALF),
        slow(optax.apply_if_finite(optax.adam(1e-3, mu_dtype=BF16), 3), FULL),
        slow(optax.apply_if_finite(optax.sgd(1e-3, 0.9), 3), optax.tree.cast(FULL, "float16")),
        slow(optax.MultiSteps(optax.adam(1e-3), 2), HALF),
    ],
)
def test_half_moments_work_in_cond_and_scan(optimizer, params):
    gradients = optax.tree.cast_like(drifting(6), params)

    def updates(optimizer):
        one = lambda state, g: optimizer.update(g, state, params)[::-1]
        return jax.jit(lambda g: jax.lax.scan(one, optimizer.init(params), g)[1])(gradients)

    actual, expected = updates(amp.with_8bit_state(optimizer)), updates(optimizer)
    assert actual["w"].dtype == params["w"].dtype
    assert error(actual, expected) < 0.05


def test_the_second_moment_of_half_parameters_decays():
    """In bfloat16, 0.999 is 1."""
    gradients = np.zeros((700, *SHAPE), np.float32)
    gradients[0] = 1
    _, state = run(amp.with_8bit_state(optax.scale_by_adam()), HALF["w"], gradients)
    assert codes.unpack(*state.inner_state.nu).mean() == pytest.approx(1e-3 * 0.999**699, rel=0.05)


@pytest.mark.parametrize("missing", ["w", "scale"])
@pytest.mark.parametrize("params", [FULL, HALF], ids=["float32", "half"])
def test_a_gradient_of_none_leaves_its_moment_alone(params, missing):
    optimizer = amp.with_8bit_state(optax.trace(0.5))
    update = jax.jit(optimizer.update)
    _, before = update(params, optimizer.init(params))
    expected, _ = update(params, before)
    updates, after = update({**params, missing: None}, before)
    assert_same_bits(updates, {**expected, missing: None})
    assert jax.tree.structure(after) == jax.tree.structure(before)
    held = lambda state: [tree[missing] for tree in state.inner_state.trace]
    assert_same_bits(held(after), held(before))


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
def test_params_may_be_a_whole_equinox_model(dtype):
    import equinox as eqx

    model = eqx.nn.MLP(32, 32, 32, depth=0, dtype=dtype, key=jax.random.key(0))
    arrays, plain = eqx.filter(model, eqx.is_array), optax.apply_if_finite(optax.adamw(1e-3), 3)
    first = lambda o: eqx.filter_jit(o.update)(arrays, o.init(arrays), model)[0]
    assert error(first(amp.with_8bit_state(plain)), first(plain)) < 0.01


def test_a_meta_gradient_is_right_or_refused():
    def loss(rate, wrap, steps):
        optimizer = wrap(optax.sgd(rate, 0.9))
        params, state = FULL, optimizer.init(FULL)
        for _ in range(steps):
            params, state = step(optimizer, params, state, params)
        return optax.tree.norm(params)

    gradient = jax.jit(jax.grad(loss), static_argnums=(1, 2))
    # No stored moment depends on the rate until the second step.
    assert error(gradient(0.1, amp.with_8bit_state, 1), gradient(0.1, lambda o: o, 1)) < 1e-5
    with pytest.raises(TypeError, match="with_8bit_state cannot be differentiated"):
        gradient(0.1, amp.with_8bit_state, 2)

    optimizer = amp.with_8bit_state(optax.trace(0.9))
    scanned = lambda g: optax.tree.norm(run(optimizer, FULL, g)[0])
    for derivative in (jax.grad(scanned), lambda g: jax.jvp(scanned, (g,), (g,))):
        with pytest.raises(TypeError, match="with_8bit_state cannot be differentiated"):
            jax.eval_shape(derivative, drifting(2))


@MAY_COMPRESS_NOTHING
def test_muon_follows_gradients_of_low_rank():
    muon, gradients = optax.contrib.scale_by_muon(), normal(1, 16, 2) @ normal(2, 5, 2, 128)
    expected, actual = (run(o, FULL["w"], gradients)[0] for o in (muon, amp.with_8bit_state(muon)))
    assert error(actual, expected) < 1e-3


def newton_schulz(x):
    return 1.5 * x - 0.5 * x @ x.T @ x


def trace_momentum_then(edit, wrap=lambda optimizer: optimizer):
    inner = optax.chain(optax.trace(0.9), optax.stateless(lambda x, _: edit(x)))
    optimizer = amp.with_8bit_state(wrap(inner))
    return jax.eval_shape(lambda w: optimizer.update(w, optimizer.init(w), w), FULL["w"])[0]


@pytest.mark.parametrize("wrap", [lambda o: o, lambda o: optax.apply_if_finite(o, 3)])
@pytest.mark.parametrize(
    "whiten",
    [
        lambda x: newton_schulz(x / jnp.linalg.norm(x)),
        lambda x: jax.lax.fori_loop(0, 5, lambda _, x: newton_schulz(x), x),
        lambda x: jax.lax.while_loop(lambda x: x.max() > 1, newton_schulz, x),
        lambda x: jnp.matmul(*jnp.linalg.svd(x, full_matrices=False)[::2]),
        lambda x: jnp.linalg.qr(x.T)[0].T,
    ],
)
def test_whitening_a_rounded_moment_is_refused(whiten, wrap):
    with pytest.raises(ValueError, match="with_8bit_state orthogonalizes"):
        trace_momentum_then(whiten, wrap)


def test_whitening_is_refused_outside_jit_too():
    def update(edit):
        inner = optax.chain(optax.trace(0.9), optax.stateless(lambda x, _: edit(x)))
        optimizer = amp.with_8bit_state(inner)
        return optimizer.update(FULL["w"], optimizer.init(FULL["w"]))[0]

    with pytest.raises(ValueError, match="with_8bit_state orthogonalizes"):
        update(newton_schulz)
    assert error(update(lambda x: x / float(x.max())), FULL["w"] / FULL["w"].max()) < 1e-6


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x / jnp.linalg.norm(x, 2),
        lambda x: x / jnp.sqrt(jnp.einsum("ij,ij->i", x, x))[:, None],
        lambda x: normal(1, 16, 16) @ x,
        jax.grad(lambda w: jnp.sum(jnp.tanh(normal(1, 4, 16) @ w) @ w.T)),
    ],
    ids=["spectral norm", "row norms", "projection", "a gradient at another point"],
)
def test_other_products_of_a_moment_are_allowed(edit):
    assert trace_momentum_then(edit).shape == SHAPE


@MAY_COMPRESS_NOTHING
@pytest.mark.parametrize("restored_as", ["int8", "float32"])
def test_muon_reads_a_checkpoint_that_holds_codes(restored_as):
    muon, w = optax.contrib.scale_by_muon(), FULL["w"]
    optimizer, (held, scales) = (
        amp.with_8bit_state(muon),
        codes.pack(normal(1, *SHAPE), codes.FIRST),
    )
    state = optimizer.init(w)
    assert jax.typeof(state.inner_state.mu.scales) == jax.typeof(scales)
    stored = state.inner_state._replace(mu=PackedMoment(held.astype(restored_as), scales))
    gradients = drifting(2, w)
    plain = stored._replace(mu=codes.unpack(held, scales))
    state = state._replace(inner_state=stored)
    for g in gradients:
        expected, plain = jax.jit(muon.update)(g, plain)
        actual, state = jax.jit(optimizer.update)(g, state)
        assert error(actual, expected) < 1e-4


@pytest.mark.slow
def test_a_schedule_free_optimizer_gives_its_evaluation_parameters():
    plain, evaluate = (
        optax.contrib.schedule_free_adamw(1e-3),
        optax.contrib.schedule_free_eval_params,
    )
    expected = evaluate(*run(plain, FULL, drifting(50))[::-1])
    params, state = run(amp.with_8bit_state(plain), FULL, drifting(50))
    assert error(moved(evaluate(state.inner_state, params)), moved(expected)) < 0.02


def test_arrays_of_one_shape_share_their_kernels():
    """XLA compiles equal kernels once, and a seed for each array would make all of them differ."""

    def constants(count):
        optimizer, params = amp.with_8bit_state(optax.adam(1e-3)), count * [FULL["w"]]
        lowered = jax.jit(optimizer.update).lower(params, jax.eval_shape(optimizer.init, params))
        return set(re.findall(r"constant dense<(\d+)> : tensor<ui32>", lowered.as_text()))

    assert constants(1) and constants(40) == constants(1)
