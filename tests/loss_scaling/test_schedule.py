import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_rewrite as amp

OK, BAD = 1.0, np.inf
INT32_MAX = 2**31 - 1


def history(loss_scale, gradients, /, **start):
    """The state after each step, as a state of stacked arrays."""
    optimizer = amp.with_loss_scaling(optax.sgd(1.0), loss_scale)

    def step(state, gradient):
        _, state = optimizer.update(gradient, state)
        return state, state

    state = optimizer.init(jnp.float32(0))._replace(**start)
    return jax.lax.scan(step, state, jnp.array(gradients, jnp.float32))[1]


def scales(gradients, **settings):
    return history(amp.DynamicLossScale(**settings), gradients).loss_scale.tolist()


def test_defaults():
    assert dataclasses.asdict(amp.DynamicLossScale()) == dict(
        initial=2**15,
        growth_interval=2000,
        growth_factor=2,
        backoff_factor=0.5,
        min_scale=1,
        max_scale=2**32,
        hysteresis=1,
    )
    assert history("dynamic", [OK] * 2000).loss_scale[-2:].tolist() == [2**15, 2**16]


def test_an_overflow_restarts_the_growth_interval():
    assert scales([OK, OK, OK, BAD, OK, OK], initial=8, growth_interval=2) == [8, 16, 16, 8, 8, 16]


def test_hysteresis_counts_overflows_in_a_row():
    assert scales([BAD, OK, BAD, BAD, BAD, OK, BAD], initial=8, hysteresis=2) == [
        8, 8, 8, 4, 2, 2, 2,
    ]  # fmt: skip


def test_scale_stays_within_its_bounds():
    assert scales([OK] * 200, growth_interval=1)[-1] == 2**32
    assert scales([OK] * 9, growth_interval=1, growth_factor=1e30, max_scale=2**126)[-1] == 2**126
    assert scales([BAD] * 200)[-1] == 1
    assert scales([BAD] * 200, min_scale=2**-126)[-1] == 2**-126


def test_stalled_means_skipped_at_the_floor():
    states = history(amp.DynamicLossScale(initial=2), [BAD, BAD, OK])
    assert states.stalled.tolist() == [False, True, False]


@pytest.mark.parametrize("scale", [123, 0.5, 2.0**40, np.float64(8), np.int32(8)])
def test_a_fixed_scale_skips_but_never_moves(scale):
    states = history(scale, [BAD] + [OK] * 2001)
    assert set(states.loss_scale.tolist()) == {scale}
    assert states.skipped[-1] == 1


def test_counters_saturate():
    nearly = jnp.int32(INT32_MAX - 1)
    settings = amp.DynamicLossScale(initial=8, hysteresis=2)
    states = history(settings, [BAD] * 3, skipped=nearly, consecutive_skips=nearly)
    assert states.skipped.tolist() == states.consecutive_skips.tolist() == [INT32_MAX] * 3
    assert states.loss_scale.tolist() == [4, 2, 1]

    settings = amp.DynamicLossScale(growth_interval=INT32_MAX)
    assert history(settings, [OK] * 2, good_steps=nearly).good_steps.tolist() == [0, 1]


def test_a_restored_state_obeys_new_settings():
    settings = amp.DynamicLossScale(initial=4, max_scale=16, growth_interval=10)
    assert history(settings, [OK], loss_scale=jnp.float32(1024)).loss_scale[0] == 16
    assert history(settings, [OK], good_steps=jnp.int32(500)).loss_scale[0] == 8


def numpy_schedule(settings, finites):
    scale, good, skipped, in_a_row = np.float32(settings.initial), 0, 0, 0
    floor, ceiling = np.float32(settings.min_scale), np.float32(settings.max_scale)
    for finite in finites:
        stalled = not finite and scale == floor
        if finite:
            good, in_a_row = good + 1, 0
            if good == settings.growth_interval:
                good, scale = 0, min(scale * np.float32(settings.growth_factor), ceiling)
        else:
            good, skipped, in_a_row = 0, skipped + 1, in_a_row + 1
            if in_a_row >= settings.hysteresis:
                scale = max(scale * np.float32(settings.backoff_factor), floor)
        yield scale, good, finite, skipped, in_a_row, stalled


@hypothesis.settings(max_examples=25, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    bounds=st.lists(st.floats(1e-2, 1e3), min_size=3, max_size=3).map(sorted),
    rules=st.fixed_dictionaries(
        dict(
            growth_interval=st.integers(1, 4),
            growth_factor=st.floats(1.1, 16),
            backoff_factor=st.floats(0.05, 0.9),
            hysteresis=st.integers(1, 3),
        )
    ),
    gradients=st.lists(st.sampled_from([OK, 0, 3e38, BAD, -BAD, np.nan]), min_size=30, max_size=60),
)
def test_schedule_matches_a_numpy_model(bounds, rules, gradients):
    floor, initial, ceiling = bounds
    settings = amp.DynamicLossScale(min_scale=floor, initial=initial, max_scale=ceiling, **rules)
    actual = np.transpose(history(settings, gradients)[:-1])
    np.testing.assert_array_equal(actual, list(numpy_schedule(settings, np.isfinite(gradients))))


@pytest.mark.parametrize("scale", [0, -1.0, np.inf, np.nan, 1e39, 1e-39])
def test_a_scale_must_be_positive_and_finite(scale):
    with pytest.raises(ValueError, match="loss_scale must be positive and finite"):
        amp.with_loss_scaling(optax.sgd(1.0), scale)
    for name in ("initial", "min_scale", "max_scale"):
        with pytest.raises(ValueError, match=f"{name} must be positive and finite"):
            amp.DynamicLossScale(**{name: scale})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(initial=0.5), "min_scale <= initial <= max_scale"),
        (dict(max_scale=2**10), "min_scale <= initial <= max_scale"),
        (dict(growth_factor=1), "growth_factor must be"),
        (dict(growth_factor=np.nan), "growth_factor must be"),
        (dict(backoff_factor=2), "backoff_factor must be"),
        (dict(backoff_factor=0), "backoff_factor must be"),
        (dict(growth_interval=0), "growth_interval must be"),
        (dict(growth_interval=2**31), "growth_interval must be"),
        (dict(hysteresis=1.5), "hysteresis must be"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        amp.DynamicLossScale(**settings)


@pytest.mark.parametrize("value", [None, True, 1j, np.ones(2), amp.DynamicLossScale])
def test_a_scale_must_be_a_number(value):
    with pytest.raises(TypeError, match="loss_scale must be"):
        amp.with_loss_scaling(optax.sgd(1.0), value)
    with pytest.raises(TypeError, match="initial must be a real number"):
        amp.DynamicLossScale(initial=value)


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match='"dynamic", a DynamicLossScale'):
        amp.with_loss_scaling(optax.sgd(1.0), "static")
