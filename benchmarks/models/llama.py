"""A Llama-style decoder under `scan`: RMSNorm, rotary positions, SwiGLU, grouped queries."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.base import TextModel
from benchmarks.models.layers import (
    DType,
    Initializer,
    Tree,
    causal_attention,
    embed,
    linear,
    rms_norm,
)


def rotate(x: jax.Array) -> jax.Array:
    """Rotary positions for `[batch, length, heads, size]`, with float32 angles."""
    _, length, _, size = x.shape
    frequencies = 10_000.0 ** (-jnp.arange(0, size, 2, dtype=jnp.float32) / size)
    angles = jnp.arange(length, dtype=jnp.float32)[:, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


@partial(jax.jit, static_argnums=(2, 3, 4))
def attention(params: Tree, x: jax.Array, dtype: DType, size: int, kernel: str | None) -> jax.Array:
    y = rms_norm(params["norm"], x, dtype)
    q, k, v = (linear(params[name], y, dtype).reshape(*x.shape[:2], -1, size) for name in "qkv")
    y = causal_attention(rotate(q), rotate(k), v, kernel).reshape(x.shape)
    return x + linear(params["out"], y, dtype)


@partial(jax.jit, static_argnums=2)
def swiglu(params: Tree, x: jax.Array, dtype: DType) -> jax.Array:
    y = rms_norm(params["norm"], x, dtype)
    y = jax.nn.silu(linear(params["gate"], y, dtype)) * linear(params["up"], y, dtype)
    return x + linear(params["down"], y, dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama(TextModel):
    layers: int = 12
    width: int = 1024
    heads: int = 16
    kv_heads: int = 4
    hidden: int = 2816

    def build(self, new: Initializer) -> Tree:
        def kernels(inputs: int, outputs: int) -> Tree:
            return new.normal(self.layers, inputs, outputs, std=inputs**-0.5)

        width, shared = self.width, self.width // self.heads * self.kv_heads
        return {
            "tokens": new.normal(self.vocabulary, width, std=width**-0.5),
            "attention": {
                "norm": new.full(self.layers, width, value=1),
                **{name: kernels(width, width) for name in ("q", "out")},
                **{name: kernels(width, shared) for name in ("k", "v")},
            },
            "mlp": {
                "norm": new.full(self.layers, width, value=1),
                **{name: kernels(width, self.hidden) for name in ("gate", "up")},
                "down": kernels(self.hidden, width),
            },
            "norm": new.full(width, value=1),
            "head": new.normal(width, self.vocabulary, std=width**-0.5),
        }

    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        def layer(x: jax.Array, params: Tree) -> tuple[jax.Array, None]:
            x = attention(params[0], x, dtype, self.width // self.heads, self.kernel)
            return swiglu(params[1], x, dtype), None

        x = embed(params["tokens"], inputs, dtype)
        x, _ = lax.scan(layer, x, (params["attention"], params["mlp"]))
        return linear(params["head"], rms_norm(params["norm"], x, dtype), dtype), []
