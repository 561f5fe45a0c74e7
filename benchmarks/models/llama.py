"""A Llama-style decoder under `scan`: RMSNorm, rotary positions, SwiGLU, grouped queries."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.base import Batch, TextModel
from benchmarks.models.layers import (
    Adapted,
    DType,
    Initializer,
    Tree,
    causal_attention,
    embed,
    linear,
    masked_attention,
    rms_norm,
)


def rotate(x: jax.Array, start: jax.Array | int = 0) -> jax.Array:
    """Rotary positions for `[batch, length, heads, size]`, with float32 angles."""
    _, length, _, size = x.shape
    frequencies = 10_000.0 ** (-jnp.arange(0, size, 2, dtype=jnp.float32) / size)
    angles = (start + jnp.arange(length, dtype=jnp.float32))[:, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def heads(params: Tree, x: jax.Array, dtype: DType, size: int) -> list[jax.Array]:
    y = rms_norm(params["norm"], x, dtype)
    return [linear(params[name], y, dtype).reshape(*x.shape[:2], -1, size) for name in "qkv"]


@partial(jax.jit, static_argnums=(2, 3, 4))
def attention(params: Tree, x: jax.Array, dtype: DType, size: int, kernel: str | None) -> jax.Array:
    q, k, v = heads(params, x, dtype, size)
    y = causal_attention(rotate(q), rotate(k), v, kernel).reshape(x.shape)
    return x + linear(params["out"], y, dtype)


@partial(jax.jit, static_argnums=4)
def cached_attention(
    params: Tree, x: jax.Array, cache: Tree, position: jax.Array, dtype: DType
) -> tuple[jax.Array, Tree]:
    q, k, v = heads(params, x, dtype, cache[0].shape[-1])
    write = lambda old, new: lax.dynamic_update_slice_in_dim(
        old, new.astype(old.dtype), position, 1
    )
    k, v = write(cache[0], rotate(k, position)), write(cache[1], v)
    y = masked_attention(rotate(q, position), k, v, jnp.arange(k.shape[1]) <= position)
    return x + linear(params["out"], y.reshape(x.shape), dtype), (k, v)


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
    checkpoint: bool = False  # Puts each layer under `jax.checkpoint`.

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
        body = jax.checkpoint(layer, prevent_cse=False) if self.checkpoint else layer
        x, _ = lax.scan(body, x, (params["attention"], params["mlp"]))
        return linear(params["head"], rms_norm(params["norm"], x, dtype), dtype), []

    def decode(
        self, params: Tree, cache: Tree, token: jax.Array, position: jax.Array, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        """The logits after one more token. The cache goes through `scan`, as the weights do."""

        def layer(x: jax.Array, inputs: Tree) -> tuple[jax.Array, Tree]:
            x, cache = cached_attention(inputs[0], x, inputs[2], position, dtype)
            return swiglu(inputs[1], x, dtype), cache

        x = embed(params["tokens"], token, dtype)
        x, cache = lax.scan(layer, x, (params["attention"], params["mlp"], cache))
        return linear(params["head"], rms_norm(params["norm"], x, dtype), dtype), cache

    def decoding_shapes(self) -> tuple[Tree, Tree, Tree]:
        """A bfloat16 cache, a token and a position."""
        sizes = self.layers, self.batch_size, self.length, self.kv_heads, self.width // self.heads
        integers = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.int32)
        cache = jax.ShapeDtypeStruct(sizes, jnp.bfloat16)
        return (cache, cache), integers(self.batch_size, 1), integers()

    def adapters(self, new: Initializer, rank: int = 16) -> Tree:
        """LoRA's two matrices, for each kernel of the layers."""
        shapes = self.build(Initializer(None))

        def pair(layers: int, inputs: int, outputs: int) -> Tree:
            a = new.normal(layers, inputs, rank, std=inputs**-0.5)
            return a, new.full(layers, rank, outputs, value=0)

        return {
            block: {name: pair(*w.shape) for name, w in shapes[block].items() if w.ndim == 3}
            for block in ("attention", "mlp")
        }

    def adapted_loss(
        self, adapters: Tree, base: Tree, batch: Batch, dtype: DType = None
    ) -> jax.Array:
        adapted = {
            block: base[block]
            | {name: Adapted(base[block][name], *ab) for name, ab in pairs.items()}
            for block, pairs in adapters.items()
        }
        return self.loss(base | adapted, batch, dtype)[0]


LLAMA_7B = Llama(
    batch_size=1, length=4096, layers=32, width=4096, heads=32, kv_heads=8, hidden=14336
)
LLAMA_70B = dataclasses.replace(
    LLAMA_7B, layers=80, width=8192, heads=64, hidden=28672, vocabulary=128_256
)
