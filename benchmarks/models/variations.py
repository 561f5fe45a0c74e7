"""Stacks of feed-forward layers: plain ones, a mixture of experts, and LoRA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.base import TextModel
from benchmarks.models.layers import (
    Adapted,
    DType,
    Initializer,
    Tree,
    cast,
    dense,
    embed,
    layer_norm,
    linear,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLP(TextModel):
    vocabulary: int = 4096
    layers: int = 4
    width: int = 1024

    def layer(self, new: Initializer) -> Tree:
        return {
            "up": new.dense(self.width, 4 * self.width),
            "down": new.dense(4 * self.width, self.width),
        }

    def branch(self, params: Tree, x: jax.Array, dtype: DType) -> jax.Array:
        return dense(params["down"], jax.nn.gelu(dense(params["up"], x, dtype)), dtype)

    def build(self, new: Initializer) -> Tree:
        return {
            "tokens": new.normal(self.vocabulary, self.width, std=1),
            "layers": [
                {"norm": new.norm(self.width), **self.layer(new)} for _ in range(self.layers)
            ],
            "norm": new.norm(self.width),
            "head": new.normal(self.width, self.vocabulary, std=self.width**-0.5),
        }

    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        x = embed(params["tokens"], inputs, dtype)
        for layer in params["layers"]:
            x = x + self.branch(layer, layer_norm(layer["norm"], x, dtype), dtype)
        return linear(params["head"], layer_norm(params["norm"], x, dtype), dtype), []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """Each expert picks its tokens. The router is float32 by hand too, as is usual."""

    experts: int = 8

    def layer(self, new: Initializer) -> Tree:
        std = self.width**-0.5
        return {
            "router": new.normal(self.width, self.experts, std=std),
            "up": new.normal(self.experts, self.width, 2 * self.width, std=std),
            "down": new.normal(self.experts, 2 * self.width, self.width, std=std),
        }

    def branch(self, params: Tree, x: jax.Array, dtype: DType) -> jax.Array:
        tokens = x.reshape(-1, self.width)
        scores = jax.nn.softmax(linear(params["router"], tokens, jnp.float32))
        gates, chosen = lax.top_k(scores.T, 2 * len(tokens) // self.experts)
        up, down, gates = cast(x.dtype, params["up"], params["down"], gates)
        y = jax.nn.gelu(tokens[chosen] @ up) @ down * gates[..., None]
        return jnp.zeros_like(tokens).at[chosen].add(y).reshape(x.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRA(MLP):
    rank: int = 16

    def layer(self, new: Initializer) -> Tree:
        def adapted(inputs: int, outputs: int) -> Tree:
            shapes = dict(frozen=(inputs, outputs), a=(inputs, self.rank), b=(self.rank, outputs))
            return {name: new.normal(*shape, std=inputs**-0.5) for name, shape in shapes.items()}

        return {
            "up": adapted(self.width, 4 * self.width),
            "down": adapted(4 * self.width, self.width),
        }

    def branch(self, params: Tree, x: jax.Array, dtype: DType) -> jax.Array:
        def adapted(params: Tree, x: jax.Array) -> jax.Array:
            frozen = lax.stop_gradient(params["frozen"])
            return linear(Adapted(frozen, params["a"], params["b"]), x, dtype)

        return adapted(params["down"], jax.nn.gelu(adapted(params["up"], x)))
