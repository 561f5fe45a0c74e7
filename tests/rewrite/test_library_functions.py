"""JAX's own functions between two products, as users write them."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import error, normal
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.ode import odeint

import jmp_rewrite as amp

W, X = normal(0, 8, 8, scale=0.3), normal(1, 8, 8)
KEY = jax.random.key(0)


def heads(h):
    return h.reshape(1, 8, 2, 4)


def pallas_double(h):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(h.shape, h.dtype), interpret=True)(h)


FUNCTIONS = {
    "attention": lambda h: jax.nn.dot_product_attention(*[heads(h)] * 3, is_causal=True),
    "max_pool": lambda h: lax.reduce_window(h, -np.inf, lax.max, (2, 2), (1, 1), "SAME"),
    "sum_pool": lambda h: lax.reduce_window(h, 0.0, lax.add, (2, 2), (1, 1), "SAME"),
    "general_reduce": lambda h: h * lax.reduce(h, 0.0, lambda a, b: a + b, (0,)),
    "top_k": lambda h: jnp.tile(lax.top_k(h, 4)[0], 2),
    "sort": lambda h: jnp.take_along_axis(h, jnp.argsort(X), 1) + jnp.sort(h),
    "take_with_fill": lambda h: jnp.take(h, np.arange(1, 9), 0, fill_value=-1e6) / 1e6 + h,
    "take_unique_with_fill": lambda h: (
        h + h.at[jnp.arange(1, 9)].get(mode="fill", fill_value=-1e6, unique_indices=True) / 1e6
    ),
    "cache_update": lambda h: lax.dynamic_update_slice(h, 2 * h[:2], (3, 0)),
    "scatter": lambda h: h.at[np.array([1, 3])].set(h[:2]).at[0].max(h[1]).at[2].mul(h[3]),
    "pad": lambda h: jnp.pad(h[1:], ((1, 0), (0, 0))) + jnp.pad(h[1:], ((0, 1), (0, 0)), "reflect"),
    "clip": lambda h: jnp.clip(h, -1, 1) + lax.clamp(-0.5, h, 0.5) + jax.nn.relu6(h),
    "cumulative": lambda h: lax.cummax(h) + lax.cumlogsumexp(h) + jnp.cumprod(jnp.tanh(h), 0),
    "associative_scan": lambda h: lax.associative_scan(jnp.add, h),
    "dropout": lambda h: jnp.where(jax.random.bernoulli(KEY, 0.5, h.shape), h / 0.5, 0),
    "noise": lambda h: h + jax.random.normal(KEY, h.shape),
    "statistics": lambda h: jax.nn.standardize(h) + jnp.median(h) + jnp.linalg.norm(h, axis=0),
    "resize": lambda h: jax.image.resize(h[:4], (8, 8), "bilinear"),
    "fft": lambda h: jnp.fft.irfft(jnp.fft.rfft(h) * 2j),
    "factorizations": lambda h: (
        h + jnp.linalg.cholesky(h @ h.T + 9 * jnp.eye(8)) + jnp.linalg.qr(h)[0]
    ),
    "solve": lambda h: h + jnp.linalg.solve(h + 9 * jnp.eye(8), h),
    "odeint": lambda h: odeint(lambda y, _: -y, h, jnp.arange(2.0), rtol=1e-4, atol=1e-4)[-1],
    "barrier": lambda h: jnp.add(*lax.optimization_barrier((h, h.T, jnp.arange(3)))[:2]),
    "bitcast": lambda h: h * (lax.bitcast_convert_type(h, jnp.int32) > 0),
    "pallas": lambda h: h * pallas_double(lax.stop_gradient(h)),
    "callback": lambda h: h * jax.pure_callback(np.cos, jax.typeof(h), lax.stop_gradient(h)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient(name):
    def loss(w):
        return jnp.sum(jnp.sin(X) * jnp.tanh(FUNCTIONS[name](X @ w).reshape(8, 8) @ w / 4)) + 10

    transform = jax.jacfwd if name == "general_reduce" else jax.grad  # It has no transpose.
    half = amp.autocast(loss, dtype="float16")
    with jax.enable_checks():
        actual = jax.jit(lambda w: (half(w), transform(half)(w)))(W)
    expected = jax.jit(lambda w: (loss(w), transform(loss)(w)))(W)
    assert error(actual[0], expected[0]) < 2e-3
    assert 0 < error(actual[1], expected[1]) < 6e-3


@pytest.mark.parametrize("mode", [jax.checking_leaks, jax.disable_jit, jax.debug_nans])
def test_debugging_modes(mode, request):
    gc.freeze()  # The check for leaks would search all that earlier tests left, at every trace.
    request.addfinalizer(gc.unfreeze)
    loss = lambda w: jax.nn.softmax(X + jax.jit(lambda h: jax.nn.relu(h) @ w)(X @ w))[0, 0]
    with mode():
        actual = jax.grad(amp.autocast(loss, dtype="float16"))(W)
    assert error(actual, jax.grad(loss)(W)) < 6e-3
