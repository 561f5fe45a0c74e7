"""RevNet-56, whose backward pass rebuilds each unit's inputs from its outputs.

A unit maps two streams to `y1 = x1 + f(x2)` and `y2 = x2 + g(y1)`. The first one of a stage
changes their shape, so it cannot be reversed and is differentiated as usual.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import relu

from benchmarks.models.base import ImageModel
from benchmarks.models.layers import BatchNorms, DType, Initializer, Tree, average_pool, conv, dense
from benchmarks.models.resnet import build_stem, stem

Streams = tuple[jax.Array, jax.Array]


@partial(jax.jit, static_argnums=(3, 4))
def residual(
    params: Tree, x: jax.Array, running: Tree, dtype: DType, stride: int
) -> tuple[jax.Array, Tree]:
    norm = BatchNorms(running, dtype)
    for layer, step in zip(params, (1, stride, 1), strict=True):
        x = conv(layer["conv"], relu(norm(layer["norm"], x)), dtype, step)
    return x, norm.moments


@partial(jax.jit, static_argnums=(3, 4))
def widen(
    params: Tree, xs: Streams, running: Tree, dtype: DType, stride: int
) -> tuple[Streams, Tree]:
    def shortcut(x: jax.Array, y: jax.Array) -> jax.Array:
        x = average_pool(x) if stride == 2 else x
        return y + jnp.pad(x, [(0, 0)] * 3 + [(0, y.shape[-1] - x.shape[-1])])

    norm = BatchNorms(running, dtype)
    y1 = shortcut(xs[0], norm.block(residual, params["f"], xs[1], stride))
    y2 = shortcut(xs[1], norm.block(residual, params["g"], y1, 1))
    return (y1, y2), norm.moments


def couple(units: Tree, xs: Streams, running: Tree, dtype: DType) -> tuple[Streams, Tree]:
    norm, (x1, x2) = BatchNorms(running, dtype), xs
    for unit in units:
        x1 = x1 + norm.block(residual, unit["f"], x2, 1)
        x2 = x2 + norm.block(residual, unit["g"], x1, 1)
    return (x1, x2), norm.moments


def _forward(units: Tree, xs: Streams, running: Tree, dtype: DType) -> tuple[Tree, Tree]:
    ys, moments = couple(units, xs, running, dtype)
    return (ys, moments), (units, ys, running)


def _backward(dtype: DType, saved: Tree, cotangents: Tree) -> tuple[Tree, Streams, None]:
    """The moments only feed running averages, so their cotangents are dropped."""
    (units, ys, running), (dys, _) = saved, cotangents
    # Without the barrier, XLA keeps the forward pass's activations in place of rebuilding them.
    (y1, y2), (d1, d2) = lax.optimization_barrier((ys, dys))

    def rerun(params: Tree, x: jax.Array, index: int) -> Tree:
        moments = None if running is None else running[index]
        return jax.vjp(lambda params, x: residual(params, x, moments, dtype, 1)[0], params, x)

    grads = []
    for index, unit in reversed(list(enumerate(units))):
        g, pullback = rerun(unit["g"], y1, 2 * index + 1)
        dg, through_g = pullback(d2)
        y2, d1 = y2 - g, d1 + through_g
        f, pullback = rerun(unit["f"], y2, 2 * index)
        df, through_f = pullback(d1)
        y1, d2 = y1 - f, d2 + through_f
        grads.append({"f": df, "g": dg})
    return grads[::-1], (d1, d2), None


couple_reversibly = jax.custom_vjp(couple, nondiff_argnums=(3,))
couple_reversibly.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RevNet(ImageModel):
    depths: tuple[int, ...] = (2, 2, 3, 2)
    widths: tuple[int, ...] = (128, 256, 512, 832)  # A stage has four times as many channels.
    reversible: bool = True  # False stores the activations: plain autodiff.

    def build(self, new: Initializer) -> Tree:
        def function(inputs: int, width: int) -> Tree:
            inner = width // 2
            sizes = [(1, inputs, inner), (3, inner, inner), (1, inner, 2 * width)]
            return [{"norm": new.norm(size[1]), "conv": new.conv(*size)} for size in sizes]

        stages, stream = [], self.widths[0] // 2
        for depth, width in zip(self.depths, self.widths, strict=True):
            inputs = [stream] + [2 * width] * (depth - 1)
            stream = 2 * width
            stages.append([{"f": function(n, width), "g": function(stream, width)} for n in inputs])
        return {
            "stem": build_stem(new, self.widths[0]),
            "stages": stages,
            "norm": new.norm(2 * stream),
            "head": new.dense(2 * stream, self.classes),
        }

    def apply(
        self, params: Tree, inputs: jax.Array, running: Tree = None, dtype: DType = None
    ) -> tuple[jax.Array, Tree]:
        norm = BatchNorms(running, dtype)
        xs = tuple(jnp.split(norm.block(stem, params["stem"], inputs), 2, -1))
        for stage, (first, *units) in enumerate(params["stages"]):
            xs = norm.block(widen, first, xs, 2 if stage else 1)
            xs = norm.block(couple_reversibly if self.reversible else couple, units, xs)
        x = relu(norm(params["norm"], jnp.concatenate(xs, -1)))
        return dense(params["head"], x.mean((1, 2)), dtype), norm.moments
