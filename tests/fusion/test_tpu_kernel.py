"""Tokamax's TPU kernel, executed in Pallas's interpreter."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import fusions, largest_error
from helpers import TOLERANCE, normal

import jmp_rewrite as amp
from jmp_rewrite._kernels.attention import BACKENDS, dispatch

POLICY = amp.Policy(device="TPU v5e")
T = 128
QKV = [normal(seed, 2, T, heads, 64) for seed, heads in enumerate((4, 2, 2))]
LEFT = (np.arange(T) >= np.array([[0], [40]]))[:, None, None]


@pytest.fixture
def configs():
    """A spy on the settings that each pass of the kernel asks for."""
    pytest.importorskip("tokamax", exc_type=ImportError)
    from tokamax import config
    from tokamax._src.ops.splash_attention.splash_attention_kernel import SplashConfig

    interpreted = dataclasses.replace(SplashConfig.get_default(), interpret=True)
    on_a_tpu = BACKENDS["tokamax"]._replace(tracing=lambda _: lambda: config.cross_compile(True))
    with (
        mock.patch.dict(BACKENDS, tokamax=on_a_tpu),
        mock.patch.object(dispatch, "_is_the_device", return_value=True),
        mock.patch.object(SplashConfig, "get_default", return_value=interpreted) as spy,
    ):
        yield spy


def attention(edit):
    def f(q, k, v):
        k, v = (jnp.repeat(x, 2, 2) for x in (k, v))
        scores = edit(jnp.einsum("bthd,bshd->bhts", q, k) / 8)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    return f


def causal(s, mask=True):
    return jnp.where(jnp.tri(T, dtype=bool) & mask, s, -1e9)


TAKEN = {
    "causal": causal,
    "left_padded": lambda s: causal(s, LEFT),
    "soft_cap": lambda s: causal(jnp.tanh(s / 2) * 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TAKEN)
def test_it_agrees_with_float32(configs, name):
    f = attention(TAKEN[name])
    assert fusions(f, POLICY, *QKV)[0].kernel == "tokamax"
    assert largest_error(f, POLICY, *QKV) < TOLERANCE["bfloat16"]
    assert configs.call_count >= 2


REFUSED = {
    "window": lambda s: causal(s, ~jnp.tri(T, k=-9, dtype=bool)),
    "mask for each head": lambda s: causal(s, normal(3, 4, 1, T) > 0),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_it_lacks_is_refused(configs, reason):
    (row,) = fusions(attention(REFUSED[reason]), POLICY, *QKV)
    assert row.kernel is None and f"on a TPU it takes no {reason}" in row.reason
