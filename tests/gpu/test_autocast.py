"""`autocast` on a GPU, where cuBLAS and cuDNN compute the half products."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import HALVES, TOLERANCE, error, normal, products
from jax import lax

import jmp_rewrite as amp

pytestmark = pytest.mark.gpu


def transformer():
    def loss(params):
        x = normal(0, 4, 32, 64)
        q, k, v = jnp.einsum("btd,ndhe->nbhte", jax.nn.standardize(x), params["qkv"])
        scores = jnp.where(jnp.tri(32, dtype=bool), q @ k.mT / 4, -1e30)
        x += jnp.einsum("bhte,hed->btd", jax.nn.softmax(scores) @ v, params["out"])
        x += jax.nn.gelu(jax.nn.standardize(x) @ params["up"]) @ params["down"]
        return -jax.nn.log_softmax(x)[..., 0].mean()

    shapes = dict(qkv=(3, 64, 4, 16), out=(4, 16, 64), up=(64, 128), down=(128, 64))
    return loss, {name: normal(i + 1, *shapes[name], scale=0.1) for i, name in enumerate(shapes)}


def convolutions():
    def conv(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    def loss(kernels):
        x = normal(0, 8, 16, 16, 16)
        x += conv(jax.nn.silu(jax.nn.standardize(conv(x, kernels[0]), (0, 1, 2))), kernels[1])
        return jnp.mean(x**2)

    return loss, [normal(seed, 3, 3, 16, 16, scale=0.1) for seed in (1, 2)]


def scanned_layers():
    @jax.checkpoint
    def layer(x, w):
        return x + amp.l2_normalize(jnp.tanh(x @ w), -1), None

    def loss(stack):
        return jnp.mean(lax.scan(layer, normal(0, 32, 128, scale=0.1), stack)[0] ** 2)

    return loss, normal(1, 3, 128, 128, scale=0.1)


@functools.cache
def in_float32(model):
    loss, params = model()
    with jax.default_matmul_precision("highest"):  # The default is TF32, no finer than float16.
        return jax.jit(jax.value_and_grad(loss))(params)


def check_against_float32(model, mixed, dtype):
    _, params = model()
    step = jax.jit(jax.value_and_grad(mixed))
    (value, grads), (exact_value, exact_grads) = step(params), in_float32(model)
    assert dtype in products(step, params)
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves((value, grads)))
    assert error(value, exact_value) < TOLERANCE[dtype]
    for actual, exact in zip(jax.tree.leaves(grads), jax.tree.leaves(exact_grads), strict=True):
        assert 0 < error(actual, exact) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("model", [transformer, convolutions, scanned_layers])
def test_gradients_stay_near_float32(model, dtype):
    loss, params = model()
    mixed = amp.autocast(loss, dtype=dtype)
    assert set(products(mixed, params)) == {dtype}
    if dtype == "float16":
        mixed = amp.scaled(mixed, amp.with_loss_scaling(optax.identity()).init(params))
    check_against_float32(model, mixed, dtype)


@pytest.mark.filterwarnings("ignore:This device has no fast half dtype")
def test_auto_runs_in_the_dtype_of_this_device():
    loss, params = transformer()
    auto = amp.scaled(amp.autocast(loss), amp.with_loss_scaling(optax.identity()).init(params))
    dtype = amp.preferred_dtype()
    if dtype is None:
        assert set(products(auto, params)) == {"float32"}
    else:
        assert set(products(auto, params)) == {dtype.name}
        check_against_float32(transformer, auto, dtype.name)


def test_the_architecture_of_an_nvidia_gpu_is_recognized():
    device = jax.devices()[0]
    if "cuda" not in device.client.platform_version.lower():
        pytest.skip("needs an NVIDIA GPU")
    major = int(device.compute_capability.partition(".")[0])
    assert str(amp.preferred_dtype()) == {5: "None", 6: "None", 7: "float16"}.get(major, "bfloat16")


@pytest.mark.filterwarnings("ignore:This device")
def test_float8_gradients_stay_near_float32():
    loss = lambda w: jnp.mean(jnp.tanh(jax.nn.gelu(normal(0, 256, 256) @ w) @ w) ** 2)
    half = amp.autocast(loss, policy=amp.Policy(dtype="float8", force_float8="*"))
    w = normal(1, 256, 256) / 16
    assert 0.01 < error(jax.jit(jax.grad(half))(w), jax.grad(loss)(w)) < 0.2
