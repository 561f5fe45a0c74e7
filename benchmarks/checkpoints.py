"""Stands in for a published Llama: random weights in 16, 8 or 4 bits, made on the device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jmp_rewrite as amp
from benchmarks.models import Llama
from benchmarks.models.layers import Initializer, Tree


class DeviceInitializer(Initializer):
    """Makes parameters with JAX, so under `jit` the host never holds them."""

    def __init__(self, key: jax.Array) -> None:
        self._key = key

    def normal(self, *shape: int, std: float) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return std * jax.random.normal(key, shape)

    def full(self, *shape: int, value: float) -> jax.Array:
        return jnp.full(shape, value, jnp.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def weights(model: Llama, bits: int) -> Tree:
    """The layers are made one at a time, so that none but one is ever in float32."""
    one_layer = jax.jit(functools.partial(_stored, dataclasses.replace(model, layers=1), bits))

    def layer(key: jax.Array) -> Tree:
        params = one_layer(key)
        return jax.tree.map(lambda x: x[0], {name: params[name] for name in ("attention", "mlp")})

    keys = jax.random.split(jax.random.key(0), 1 + model.layers)
    return one_layer(keys[0]) | jax.lax.map(layer, keys[1:])


def shapes(model: Llama, bits: int) -> Tree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights.eval_shape(model, bits)
    )


def _stored(model: Llama, bits: int, key: jax.Array) -> Tree:
    """Every width starts from values that 4 bits hold, so all must give the same losses."""

    def quantized(params: Tree, bits: int) -> Tree:
        quantize = amp.quantize_inputs(model.loss, bits=bits, dtype="bfloat16")
        return quantize(params, model.shapes()[1])[0]

    in_half = lambda params: jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    params = quantized(in_half(model.build(DeviceInitializer(key))), 4)
    if bits == 4:
        return params
    params = in_half(amp.dequantize(params))
    return params if bits == 16 else quantized(params, bits)
