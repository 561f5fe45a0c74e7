"""The example's Llama computes the published architecture."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import error
from tiny_llama import CONFIG, SIZE, reference_logits, write_model

from jmp_rewrite.examples import llama_config, loading
from jmp_rewrite.examples.published import open_model


def test_the_logits_with_and_without_a_cache(tmp_path):
    tensors = write_model(tmp_path, np.float32, tie_word_embeddings=False)
    source = open_model(str(tmp_path))
    model, tokens = source.config.model, np.array([[1, 5, 2, 2, 7, 3]])
    expected = reference_logits(tensors, tokens[0])

    @jax.jit
    def both_ways(params):
        cache = 2 * (jnp.zeros(model.cache_shape(params, 8)),)
        _, cache = model.decode(params, cache, tokens[:, :5], 0)
        whole = model.logits(params, model.layers(params, tokens)[0])
        return whole[0], model.decode(params, cache, tokens[:, 5:], 5)[0][0]

    assert (
        error(both_ways(loading.load(source, source.config.shapes)), (expected, expected[-1]))
        < 1e-5
    )


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(("factor", "low", "high"), [(8, 1, 4), (32, 1, 4), (4, 2, 16)])
def test_llama3_scales_only_the_long_wavelengths(key, factor, low, high):
    rope = dict(rope_type="llama3", factor=factor, low_freq_factor=low, high_freq_factor=high)
    rope |= dict(original_max_position_embeddings=8192)
    config = CONFIG | {key: rope}
    (rope if key == "rope_parameters" else config)["rope_theta"] = 5e5

    def expected(frequency):
        turns = 8192 * frequency / (2 * math.pi)
        if low <= turns <= high:
            kept = (turns - low) / (high - low)
            return (1 - kept) * frequency / factor + kept * frequency
        return frequency if turns > high else frequency / factor

    actual = llama_config.parse(config).model.rope.frequencies(128)
    np.testing.assert_allclose(actual, [expected(5e5 ** (-i / 64)) for i in range(64)], 1e-6)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_linear_scaling_divides_every_frequency(key):
    plain, scaled = (
        llama_config.parse(CONFIG | dict(rope_scaling=rope)).model.rope.frequencies(SIZE)
        for rope in (None, {key: "linear", "factor": 4})
    )
    np.testing.assert_array_equal(scaled, plain / 4)
