"""Half code, adapters, caches and quantized weights on a GPU, against float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TOLERANCE, error, normal, products

import jmp_rewrite as amp
from benchmarks.models import Llama
from benchmarks.models.layers import Initializer

pytestmark = pytest.mark.gpu

# Heads of 64 and 128 positions are sizes that cuDNN's attention takes.
MODEL = Llama(
    batch_size=2, length=128, vocabulary=128, layers=2, width=128, heads=2, kv_heads=1, hidden=256
)
mixed = functools.partial(amp.autocast, dtype="bfloat16", half_inputs=True)


def cast(tree, dtype):
    return jax.tree.map(lambda x: np.asarray(x).astype(dtype), tree)


def in_float32(fun, *args):
    with jax.default_matmul_precision("highest"):  # The default is TF32, no finer than float16.
        return jax.jit(fun)(*args)


@functools.cache
def published(bits=16):
    params = cast(MODEL.init(), jnp.bfloat16)
    if bits == 16:
        return params
    quantize = amp.quantize_inputs(MODEL.loss, bits=bits, dtype="bfloat16")
    params = jax.jit(lambda params: quantize(params, MODEL.batch())[0])(params)
    assert params["mlp"]["up"].bits == bits
    return params


def widened(params):
    return cast(amp.dequantize(params), np.float32)


def test_half_code_keeps_its_dtypes_and_stays_near_float32():
    loss = lambda params, dtype=None: MODEL.loss(params, MODEL.batch(), dtype)[0]
    half = amp.autocast(functools.partial(loss, dtype=jnp.bfloat16), dtype="bfloat16")
    grads = jax.jit(jax.grad(half))(published())
    assert all(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(grads))
    assert error(grads, in_float32(jax.grad(loss), widened(published()))) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("rows", [4, 2048])
def test_an_adapter_smaller_than_a_rounding_step_is_kept(rows):
    x, base = cast((normal(0, rows, 256), normal(1, 256, 256) / 16), jnp.bfloat16)
    a, b = normal(2, 256, 8) / 16, normal(3, 8, 256) * 1e-4
    layer = lambda x, base, a, b: x @ base + x @ a @ b
    half = jax.jit(mixed(layer))
    effect = np.asarray(half(x, base, a, b) - half(x, base, a, 0 * b), float)
    exact = np.asarray(x, float) @ np.asarray(a, float) @ np.asarray(b, float)
    # One rounding of the sum adds noise to the effect, but leaves its size.
    assert np.sum(effect * exact) / np.sum(exact**2) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_adapters_get_the_gradients_of_float32(bits):
    adapters = jax.tree.map(lambda x: x + 0.002, MODEL.adapters(Initializer(1), rank=8))
    gradient, batch = jax.jit(jax.grad(mixed(MODEL.adapted_loss))), MODEL.batch()
    exact = in_float32(jax.grad(MODEL.adapted_loss), adapters, widened(published(bits)), batch)
    assert "bfloat16" in products(gradient, adapters, published(bits), batch)
    assert 0 < error(gradient(adapters, published(bits), batch), exact) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(("bits", "rows"), [(16, 2), (8, 1), (8, 32), (4, 1), (4, 32)])
def test_decoding_from_a_donated_cache_under_scan_agrees_with_one_pass(bits, rows):
    model = dataclasses.replace(MODEL, batch_size=rows, length=8)
    decode, tokens = jax.jit(mixed(model.decode), donate_argnums=1), model.batch()[0]
    cache, logits = jax.tree.map(jnp.zeros_like, model.decoding_shapes()[0]), []
    for position in range(model.length):
        new, cache = decode(published(bits), cache, tokens[:, position, None], position)
        logits.append(new)
    exact, _ = in_float32(model.apply, widened(published(bits)), tokens)
    assert cache[0].dtype == jnp.bfloat16
    assert 0 < error(np.concatenate(logits, 1), exact) < TOLERANCE["bfloat16"]
