"""The 8-bit format, on blocks that are alike, far apart, or at the ends of float32's range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmp_rewrite._optimizers import blocks, codes, noise

SHAPE = (64, 2048)  # Its blocks are 128 values of a row.
FORMATS = pytest.mark.parametrize("form", [codes.FIRST, codes.SECOND], ids=["first", "second"])


def values(form, octaves, top=0):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], SHAPE) if form.signed else 1
    return (signs * 2.0 ** (top - octaves * rng.random(SHAPE))).astype(np.float32)


def stored(x, form):
    return np.asarray(codes.unpack(*codes.pack(x, form)))


@pytest.mark.parametrize("top", [-60, 0.999, 126])
@pytest.mark.parametrize(("octaves", "bits"), [(0.9, 6), (5, 4), (13, 3), (29, 2), (60, 1)])
def test_a_second_moment_keeps_the_bits_that_its_block_leaves(octaves, bits, top):
    x = values(codes.SECOND, octaves, top)
    assert np.abs(stored(x, codes.SECOND) / x - 1).max() <= 2.0 ** -(bits - (top == 0.999))


@pytest.mark.parametrize(("octaves", "bits"), [(4, 5), (8, 4), (15, 3), (30, 2)])
def test_a_first_moment_keeps_its_sign_and_its_size(octaves, bits):
    x = values(codes.FIRST, octaves, top=-0.5)
    ratio = stored(x, codes.FIRST) / x
    assert ratio.min() >= 0.5 and ratio.max() <= 2
    assert np.abs(ratio - 1)[np.abs(x) > 0.5].max() <= 2.0**-bits


@FORMATS
@pytest.mark.parametrize("octaves", [1, 8, 29])
def test_rounding_has_no_bias(form, octaves):
    x = values(form, octaves, top=-0.5)
    (_, scales), total = codes.pack(x, form), 0
    for step in range(64):
        seed = next(noise.seeds(jnp.uint32(step)))
        total += np.asarray(codes.unpack(codes.codes_for(x, scales, form, seed), scales)) / x / 64
    once = np.std(stored(x, form) / x)
    assert abs(total.mean() - 1) < once / 100 and total.std() < once / 6


def test_a_new_scale_does_not_round_the_block_again():
    before = stored(values(codes.SECOND, 9), codes.SECOND)
    for factor in (0.01, 1.37, 5):
        after = before.copy()
        after[:, ::128] = factor
        kept = (np.arange(SHAPE[1]) % 128 > 0) & (before > 2.0**-8)
        np.testing.assert_array_equal(stored(after, codes.SECOND)[kept], before[kept])


@FORMATS
def test_what_is_too_small_for_its_block_can_only_shrink_an_update(form):
    x = values(form, 120)
    tiny = np.abs(x) < 2.0**-80
    y = stored(x, form)[tiny]
    assert (y == 0).all() if form.signed else (y >= x[tiny]).all()


@FORMATS
def test_zeros_stay_zero_and_cost_their_block_no_precision(form):
    x = values(form, 1)
    x[0], x[:, ::3] = 0, 0
    np.testing.assert_allclose(stored(x, form), x, rtol=2**-4)


@FORMATS
def test_a_state_that_was_reset_to_zeros_is_zero(form):
    packed = jax.tree.map(np.zeros_like, codes.pack(values(form, 1), form))
    assert not np.asarray(codes.unpack(*packed)).any()


@FORMATS
def test_a_value_that_is_not_finite_stays_so_and_spares_its_block(form):
    x = values(form, 1)
    x[0, :2] = np.nan, np.inf
    np.testing.assert_allclose(
        np.abs(stored(x, form)), np.where(np.isnan(x), np.inf, abs(x)), 2**-4
    )


@FORMATS
def test_the_bottom_of_float32_is_held_to_within_its_smallest_value(form):
    x = values(form, 8, top=-118)
    np.testing.assert_allclose(stored(x, form), x, rtol=2**-2, atol=2.0**-124)


def test_blocks_divide_any_shape():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(
            rng.choice([1, 2, 3, 7, 12, 64, 100, 1009, 4096], rng.integers(1, 6)).tolist()
        )
        if np.prod(shape) >= 1024:
            block, rest = np.divmod(shape, blocks.grid(shape))
            assert not rest.any() and block.prod() >= 32


def test_the_noise_of_an_element_is_uniform_and_independent():
    draw = lambda step: noise.uniform_bits(next(noise.seeds(step)), (3, 5), 16) / 2**16
    draws = np.asarray(jax.jit(jax.vmap(draw))(np.arange(4096, dtype=np.uint32))).reshape(4096, -1)
    assert np.abs(np.sort(draws, 0) - np.linspace(0, 1, 4096)[:, None]).max() < 0.04
    assert np.abs(np.mean((draws[1:] - 0.5) * (draws[:-1] - 0.5), 0)).max() < 0.06 / 12
