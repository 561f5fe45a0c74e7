"""DenseNet-121: every layer reads all the earlier features of its stage."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax.nn import relu

from benchmarks.models.base import ImageModel
from benchmarks.models.layers import BatchNorms, DType, Initializer, Tree, average_pool, conv, dense
from benchmarks.models.resnet import build_stem, stem


@partial(jax.jit, static_argnums=3)
def grow(params: Tree, x: jax.Array, running: Tree, dtype: DType) -> tuple[jax.Array, Tree]:
    norm, y = BatchNorms(running, dtype), x
    for layer in params:
        y = conv(layer["conv"], relu(norm(layer["norm"], y)), dtype)
    return jnp.concatenate([x, y], -1), norm.moments


@partial(jax.jit, static_argnums=3)
def transition(params: Tree, x: jax.Array, running: Tree, dtype: DType) -> tuple[jax.Array, Tree]:
    norm = BatchNorms(running, dtype)
    return average_pool(conv(params["conv"], relu(norm(params["norm"], x)), dtype)), norm.moments


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseNet(ImageModel):
    depths: tuple[int, ...] = (6, 12, 24, 16)
    growth: int = 32

    def build(self, new: Initializer) -> Tree:
        def layer(size: int, inputs: int, outputs: int) -> Tree:
            return {"norm": new.norm(inputs), "conv": new.conv(size, inputs, outputs)}

        stages, channels, inner = [], 2 * self.growth, 4 * self.growth
        for depth in self.depths:
            stage = {"blocks": []}
            if stages:
                stage["transition"] = layer(1, channels, channels // 2)
                channels //= 2
            for _ in range(depth):
                stage["blocks"].append([layer(1, channels, inner), layer(3, inner, self.growth)])
                channels += self.growth
            stages.append(stage)
        return {
            "stem": build_stem(new, 2 * self.growth),
            "stages": stages,
            "norm": new.norm(channels),
            "head": new.dense(channels, self.classes),
        }

    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        norm = BatchNorms(running, dtype)
        x = norm.block(stem, params["stem"], inputs)
        for stage in params["stages"]:
            if "transition" in stage:
                x = norm.block(transition, stage["transition"], x)
            for block in stage["blocks"]:
                x = norm.block(grow, block, x)
        x = relu(norm(params["norm"], x))
        return dense(params["head"], x.mean((1, 2)), dtype), norm.moments
