"""A GPT of GPT-2 small's size, with its layers unrolled and an output layer of its own."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.base import TextModel
from benchmarks.models.layers import (
    DType,
    Initializer,
    Tree,
    causal_attention,
    dense,
    embed,
    layer_norm,
    linear,
    masked_attention,
)


def block(
    params: Tree, x: jax.Array, dtype: DType, heads: int, attend: Callable[..., jax.Array]
) -> jax.Array:
    y = layer_norm(params["attention_norm"], x, dtype)
    q, k, v = (dense(params[name], y, dtype).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    y = attend(q, k, v).reshape(x.shape)
    x = x + dense(params["out"], y, dtype)
    y = jax.nn.gelu(dense(params["up"], layer_norm(params["mlp_norm"], x, dtype), dtype))
    return x + dense(params["down"], y, dtype)


@functools.cache
def _attention(kernel: str | None) -> Callable[..., jax.Array]:
    return functools.partial(causal_attention, kernel=kernel)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT(TextModel):
    vocabulary: int = 50_304
    layers: int = 12
    width: int = 768
    heads: int = 12
    jit_blocks: bool = True
    checkpoint: bool = False  # Puts each layer under `jax.checkpoint`.

    def build(self, new: Initializer) -> Tree:
        def layer(width: int) -> Tree:
            return {
                **{name: new.norm(width) for name in ("attention_norm", "mlp_norm")},
                **{name: new.dense(width, width) for name in ("q", "k", "v", "out")},
                "up": new.dense(width, 4 * width),
                "down": new.dense(4 * width, width),
            }

        return {
            "tokens": new.normal(self.vocabulary, self.width, std=self.width**-0.5),
            "positions": new.normal(self.length, self.width, std=self.width**-0.5),
            "layers": [layer(self.width) for _ in range(self.layers)],
            "norm": new.norm(self.width),
            "head": new.normal(self.width, self.vocabulary, std=self.width**-0.5),
        }

    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        call = jax.jit(block, static_argnums=(2, 3, 4)) if self.jit_blocks else block
        call = jax.checkpoint(call, static_argnums=(2, 3, 4)) if self.checkpoint else call
        x = embed(params["tokens"], inputs, dtype)
        x = x + embed(params["positions"], jnp.arange(self.length), dtype)
        for layer in params["layers"]:
            x = call(layer, x, dtype, self.heads, _attention(self.kernel))
        return linear(params["head"], layer_norm(params["norm"], x, dtype), dtype), []

    def generate(
        self, params: Tree, token: jax.Array, steps: int, dtype: DType = None
    ) -> jax.Array:
        """Greedy tokens, from a cache of `length` positions that starts empty."""

        def step(state: Tree, position: jax.Array) -> tuple[Tree, jax.Array]:
            (caches, token), updated = state, []

            def attend(cache: Tree, q: jax.Array, *new: jax.Array) -> jax.Array:
                pairs = zip(cache, new, strict=True)
                updated.append([lax.dynamic_update_slice_in_dim(*p, position, 1) for p in pairs])
                return masked_attention(q, *updated[-1], jnp.arange(self.length) <= position)

            x = embed(params["tokens"], token, dtype) + embed(
                params["positions"], position[None], dtype
            )
            for layer, cache in zip(params["layers"], caches, strict=True):
                x = block(layer, x, dtype, self.heads, functools.partial(attend, cache))
            token = linear(params["head"], layer_norm(params["norm"], x, dtype), dtype).argmax(-1)
            return (updated, token), token

        empty = jnp.zeros((len(token), self.length, self.heads, self.width // self.heads), dtype)
        return lax.scan(step, ([[empty] * 2] * self.layers, token), jnp.arange(steps))[1]
