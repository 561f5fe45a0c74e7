"""ResNet-50, with the stride on each block's 3x3 convolution."""

import dataclasses
from functools import partial

import jax
from jax.nn import relu

from benchmarks.models.base import ImageModel
from benchmarks.models.layers import BatchNorms, DType, Initializer, Tree, conv, dense, max_pool


def build_stem(new: Initializer, width: int) -> Tree:
    return {"conv": new.conv(7, 3, width), "norm": new.norm(width)}


@partial(jax.jit, static_argnums=3)
def stem(params: Tree, x: jax.Array, running: Tree, dtype: DType) -> tuple[jax.Array, Tree]:
    norm = BatchNorms(running, dtype)
    return max_pool(relu(norm(params["norm"], conv(params["conv"], x, dtype, 2)))), norm.moments


@partial(jax.jit, static_argnums=(3, 4))
def bottleneck(
    params: Tree, x: jax.Array, running: Tree, dtype: DType, stride: int
) -> tuple[jax.Array, Tree]:
    norm = BatchNorms(running, dtype)

    def layer(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        return norm(params[name]["norm"], conv(params[name]["conv"], x, dtype, stride))

    y = layer("expand", relu(layer("spatial", relu(layer("reduce", x)), stride)))
    if "shortcut" in params:
        x = layer("shortcut", x, stride)
    return relu(x + y), norm.moments


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNet(ImageModel):
    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64

    def build(self, new: Initializer) -> Tree:
        def layer(size: int, inputs: int, outputs: int) -> Tree:
            return {"conv": new.conv(size, inputs, outputs), "norm": new.norm(outputs)}

        stages, channels = [], self.width
        for stage, depth in enumerate(self.depths):
            width, blocks = self.width * 2**stage, []
            for index in range(depth):
                block = {
                    "reduce": layer(1, channels, width),
                    "spatial": layer(3, width, width),
                    "expand": layer(1, width, 4 * width),
                }
                if index == 0:
                    block["shortcut"] = layer(1, channels, 4 * width)
                blocks.append(block)
                channels = 4 * width
            stages.append(blocks)
        head = new.dense(channels, self.classes)
        return {"stem": build_stem(new, self.width), "stages": stages, "head": head}

    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        norm = BatchNorms(running, dtype)
        x = norm.block(stem, params["stem"], inputs)
        for stage, blocks in enumerate(params["stages"]):
            for index, block in enumerate(blocks):
                x = norm.block(bottleneck, block, x, 2 if stage and not index else 1)
        return dense(params["head"], x.mean((1, 2)), dtype), norm.moments
