"""One level of a diffusion UNet: group norms, SiLU, and a time embedding added to every pixel."""

import dataclasses

import jax
import jax.numpy as jnp

from benchmarks.models.base import ImageModel
from benchmarks.models.layers import DType, Initializer, Tree, cast, conv, dense, group_norm


@dataclasses.dataclass(frozen=True, kw_only=True)
class UNet(ImageModel):
    batch_size: int = 32
    image_size: int = 64
    blocks: int = 4
    width: int = 128
    groups: int = 32

    def build(self, new: Initializer) -> Tree:
        def layer(inputs: int) -> Tree:
            return {
                "kernel": new.conv(3, inputs, self.width),
                "bias": new.full(self.width, value=0),
            }

        def block() -> Tree:
            return {
                "convs": [layer(self.width) for _ in range(2)],
                "norms": [new.norm(self.width) for _ in range(2)],
                "time": new.dense(self.width, self.width),
            }

        return {
            "stem": layer(3),
            "blocks": [block() for _ in range(self.blocks)],
            "norm": new.norm(self.width),
            "head": new.dense(self.width, self.classes),
        }

    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        def layer(params: Tree, x: jax.Array) -> jax.Array:
            y = conv(params["kernel"], x, dtype)
            return y + cast(y.dtype, params["bias"])[0]

        def activation(params: Tree, x: jax.Array) -> jax.Array:
            return jax.nn.silu(group_norm(params, x, self.groups, dtype))

        time = jnp.sin(inputs[:, 0, 0, :1] * jnp.arange(self.width))
        x = layer(params["stem"], inputs)
        for block in params["blocks"]:
            (first, second), norms = block["convs"], block["norms"]
            y = (
                layer(first, activation(norms[0], x))
                + dense(block["time"], time, dtype)[:, None, None]
            )
            x = x + layer(second, activation(norms[1], y))
        return dense(params["head"], activation(params["norm"], x).mean((1, 2)), dtype), []
