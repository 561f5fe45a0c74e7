import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error, normal
from optax.contrib import schedule_free_eval_params
from optimizers.runs import BF16, FULL, HALF, assert_same_bits, drifting, moved, run, step

import jmp_rewrite as amp

ADD = optax.identity()  # Its gradients are its updates.


def start(weights, optimizer):
    half = optax.tree.cast(weights, BF16)
    return amp.set_master_weights(half, jax.jit(optimizer.init)(half), weights)


def every_kind_of_float32():
    """Every upper half but NaN's, each with the lower halves at and around a tie."""
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    bits = upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    return bits.view(np.float32)[~np.isnan(bits.view(np.float32))]


def test_a_float32_checkpoint_starts_a_run_with_all_its_bits():
    weights = every_kind_of_float32()
    params, state = start(weights, amp.with_master_weights(ADD))
    assert_same_bits(amp.master_weights(params, state), weights)
    is_tie = weights.view(np.uint32) & 0xFFFF == 0x8000
    is_plain = ~is_tie & (np.abs(weights) >= np.finfo(np.float32).tiny)
    assert_same_bits(np.asarray(params)[is_plain], weights[is_plain].astype(BF16))


def test_24_bits_hold_the_nearest_weight():
    weights = normal(0, 4096)
    params, state = start(weights, amp.with_master_weights(ADD, bits=24))
    np.testing.assert_allclose(amp.master_weights(params, state), weights, rtol=2**-16)


@pytest.mark.parametrize("size", [1e-6, 1.0], ids=["tiny steps", "steps across zero"])
def test_32_bits_move_exactly_as_float32_does(size):
    updates = {"w": np.asarray(normal(1, 50, 16, 128, scale=size).astype(BF16), np.float32)}
    params, state = run(amp.with_master_weights(ADD), {"w": HALF["w"]}, updates)
    expected = np.asarray(FULL["w"])
    for update in updates["w"]:
        expected = expected + update
    assert_same_bits(amp.master_weights(params, state)["w"], expected)


def test_24_bits_add_up_updates_that_are_below_their_own_spacing():
    updates = np.full((256, 1024), 2.0**-20, np.float32)  # A 32nd of it.
    params, state = run(amp.with_master_weights(ADD, bits=24), jnp.ones(1024, BF16), updates)
    assert np.mean(moved(amp.master_weights(params, state), 1)) == pytest.approx(2**-12, rel=0.03)


def test_arrays_of_one_shape_round_alike_so_that_they_share_a_kernel():
    optimizer, params = amp.with_master_weights(ADD, bits=24), 2 * [HALF["w"]]
    _, state = jax.jit(optimizer.update)(2 * [FULL["w"] / 999], optimizer.init(params), params)
    assert_same_bits(*state.remainders)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(
            optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(2e-5, 0, 99))
        ),
        optax.MultiSteps(optax.lamb(1e-3), 4),
    ],
    ids=["adamw", "accumulated lamb"],
)
def test_the_optimizer_sees_float32_weights_and_gradients(optimizer):
    expected, _ = run(optimizer, FULL, drifting(40))
    params, state = run(amp.with_master_weights(optimizer), HALF, drifting(40))
    assert error(moved(amp.master_weights(params, state)), moved(expected)) < 1e-4
    assert optax.tree.get(state, "remainders")["scale"] == optax.MaskedNode()


@pytest.mark.parametrize("bits", [24, 32])
def test_weights_that_are_not_finite_stay_so(bits):
    all_ones = np.array([0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    weights = np.array([*all_ones, np.inf, -np.inf, 1, 1], np.float32)
    optimizer = amp.with_master_weights(ADD, bits=bits)
    params, state = step(
        optimizer, *start(weights, optimizer), jnp.array([1, 1, 1, 1, np.nan, np.inf])
    )
    for result in params.astype(jnp.float32), amp.master_weights(params, state):
        np.testing.assert_array_equal(result, [np.nan, np.nan, np.inf, -np.inf, np.nan, np.inf])


def test_a_pruned_weight_is_zero_whatever_its_remainder():
    params, state = start(normal(0, 4096), amp.with_master_weights(ADD))
    assert np.abs(np.asarray(amp.master_weights(0 * params, state))).max() < 1e-38


def test_a_step_that_is_rounded_leaves_the_remainder_right():
    """1 - 2**-24 - 1 is a float32, but its distance from the parameter 1 is not."""
    optimizer = amp.with_master_weights(ADD)
    params, state = step(optimizer, *start(jnp.array([1 - 2**-24]), optimizer), -jnp.ones(1))
    assert abs(amp.master_weights(params, state)[0] + 2**-24) <= 2**-24


def test_integers_and_absent_gradients_pass_through():
    params = {"w": HALF["w"], "index": jnp.arange(3), "absent": None}
    optimizer = amp.with_loss_scaling(amp.with_master_weights(optax.sgd(1.0)))
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    updates, state = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    weights = amp.master_weights(optax.apply_updates(params, updates), state)
    assert_same_bits(weights, {**params, "w": FULL["w"] - 1})


def test_weights_can_be_set_from_shapes_alone():
    shapes = jax.eval_shape(lambda: HALF)
    weights = jax.tree.map(lambda w: np.asarray(w) * np.float32(1.001), FULL)
    state = amp.with_master_weights(ADD).init(HALF)
    assert_same_bits(amp.master_weights(*amp.set_master_weights(shapes, state, weights)), weights)


def test_a_meta_gradient_is_refused_unless_it_stops_before_the_update():
    def loss(params, rate, stop=lambda x: x):
        optimizer = amp.with_master_weights(optax.sgd(rate))
        after = step(optimizer, params, optimizer.init(params), stop(params))
        return amp.master_weights(*after)["w"].sum()

    for argnum in 0, 1:
        with pytest.raises(TypeError, match="with_master_weights cannot be differentiated"):
            jax.eval_shape(jax.grad(jax.jit(loss), argnum), HALF, 0.1)
    first_order = jax.jit(jax.grad(lambda params: loss(params, 0.1, jax.lax.stop_gradient)))
    np.testing.assert_array_equal(first_order(HALF)["w"], 1)
    meta = jax.jit(jax.grad(loss, 1))(FULL, 0.1)
    np.testing.assert_allclose(meta, -FULL["w"].sum(), rtol=1e-4)


def test_setting_and_reading_weights_is_differentiated_as_a_cast():
    through = lambda w: amp.master_weights(*start(w, amp.with_master_weights(ADD))).sum()
    np.testing.assert_array_equal(jax.jit(jax.grad(through))(normal(0, 8)), 1)


SCHEDULE_FREE = optax.contrib.schedule_free(optax.sgd(1e-5), 1e-5)
WEIGHTS = {"w": normal(3, 16, 128, scale=0.05), "scale": normal(4, 8)}
slow = lambda value, id: pytest.param(value, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "inner",
    [
        pytest.param(SCHEDULE_FREE, id="schedule-free"),
        slow(optax.MultiSteps(optax.contrib.schedule_free_adamw(1e-4), 2), "accumulated"),
        slow(optax.contrib.cocob(), "cocob"),
        slow(optax.contrib.dog(), "dog"),
        slow(optax.contrib.dowg(), "dowg"),
        slow(optax.contrib.madgrad(1e-4), "madgrad"),
        slow(optax.contrib.mechanize(SCHEDULE_FREE), "mechanic"),
        slow(optax.contrib.prodigy(), "prodigy"),
        slow(optax.scale_by_distance_over_gradients(), "distance"),
    ],
)
def test_an_optimizer_that_copies_the_weights_starts_from_those_that_are_set(inner):
    optimizer = amp.with_master_weights(inner)
    _, state = amp.set_master_weights(jax.eval_shape(lambda: HALF), optimizer.init(HALF), WEIGHTS)
    # DoG also guesses a first distance, a millionth of the norm that `init` saw.
    assert error(state.inner_state, jax.jit(inner.init)(WEIGHTS)) < 1e-6


def test_schedule_free_weights_are_evaluated_and_set_in_the_middle_of_a_run():
    optimizer, evaluate = amp.with_master_weights(SCHEDULE_FREE), schedule_free_eval_params
    params, state = run(optimizer, HALF, drifting(10))
    weights = amp.master_weights(params, state)
    full, full_state = run(SCHEDULE_FREE, FULL, drifting(10))
    average = evaluate(state.inner_state, weights)
    assert error(moved(average), moved(evaluate(full_state, full))) < 1e-2

    for template in params, HALF, jax.eval_shape(lambda: HALF):
        assert_same_bits(amp.set_master_weights(template, state, weights), (params, state))

    params, state = amp.set_master_weights(params, state, WEIGHTS)
    assert (
        error(moved(evaluate(state.inner_state, WEIGHTS), WEIGHTS), moved(average, weights)) < 0.05
    )


def test_a_copy_of_the_weights_that_cannot_be_set_is_refused():
    with pytest.raises(ValueError, match="own copy of the weights"):
        jax.eval_shape(
            lambda: start(WEIGHTS, amp.with_master_weights(optax.flatten(SCHEDULE_FREE)))
        )
