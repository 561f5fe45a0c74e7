"""Layers whose `dtype` does what Flax's does.

Parameters and statistics stay float32. A product casts its operands to `dtype`, and a norm casts
its result. With `dtype=None` the operands' own dtypes decide, so float32 code holds no cast.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Tree = Any
DType = DTypeLike | None
EPSILON = 1e-5


class Initializer:
    """Makes parameters in NumPy, which compiles nothing. With no seed it makes only shapes."""

    def __init__(self, seed: int | None) -> None:
        self._rng = None if seed is None else np.random.default_rng(seed)

    def normal(self, *shape: int, std: float) -> Any:
        if self._rng is None:
            return jax.ShapeDtypeStruct(shape, np.float32)
        return np.float32(std) * self._rng.standard_normal(shape, np.float32)

    def full(self, *shape: int, value: float) -> Any:
        if self._rng is None:
            return jax.ShapeDtypeStruct(shape, np.float32)
        return np.full(shape, value, np.float32)

    def conv(self, size: int, inputs: int, outputs: int) -> Any:
        return self.normal(size, size, inputs, outputs, std=math.sqrt(2 / (size * size * inputs)))

    def dense(self, inputs: int, outputs: int) -> Tree:
        kernel = self.normal(inputs, outputs, std=inputs**-0.5)
        return {"kernel": kernel, "bias": self.full(outputs, value=0)}

    def norm(self, width: int) -> Tree:
        return {"scale": self.full(width, value=1), "bias": self.full(width, value=0)}


def cast(dtype: DType, *arrays: jax.Array) -> list[jax.Array]:
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    return [jnp.asarray(x, dtype) for x in arrays]


class Adapted(NamedTuple):
    """A frozen kernel with LoRA's two matrices."""

    base: jax.Array
    a: jax.Array
    b: jax.Array


def linear(kernel: jax.Array | Adapted, x: jax.Array, dtype: DType) -> jax.Array:
    if isinstance(kernel, Adapted):
        update = linear(kernel.b, linear(kernel.a, x, dtype), dtype)
        return linear(kernel.base, x, dtype) + 2 * update
    return jnp.dot(*cast(dtype, x, kernel))


def dense(params: Tree, x: jax.Array, dtype: DType) -> jax.Array:
    x, kernel, bias = cast(dtype, x, params["kernel"], params["bias"])
    return jnp.dot(x, kernel) + bias


def conv(kernel: jax.Array, x: jax.Array, dtype: DType, stride: int = 1) -> jax.Array:
    x, kernel = cast(dtype, x, kernel)
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)


def embed(table: jax.Array, tokens: jax.Array, dtype: DType) -> jax.Array:
    return jnp.take(cast(dtype, table)[0], tokens, axis=0)


def max_pool(x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def average_pool(x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, kernel: str | None) -> jax.Array:
    """Of `[batch, length, heads, size]`. Without a kernel, in the operands' dtype, as in Flax."""
    if kernel == "tokamax":
        import tokamax

        return tokamax.dot_product_attention(q, k, v, is_causal=True, implementation="mosaic")
    if kernel:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
    return masked_attention(q, k, v, jnp.tri(q.shape[1], dtype=bool))


def masked_attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    shape, groups = q.shape, "g" * (q.shape != (*q.shape[:2], *k.shape[2:]))
    q = q.reshape(*shape[:2], k.shape[2], -1, shape[3]) if groups else q
    scores = jnp.einsum(f"bqh{groups}d,bkhd->bh{groups}qk", q / math.sqrt(shape[3]), k)
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    return jnp.einsum(f"bh{groups}qk,bkhd->bqh{groups}d", weights, v).reshape(shape)


def _moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    mean = x.mean(axes)
    return mean, jnp.maximum(0.0, jnp.square(x).mean(axes) - jnp.square(mean))


def _normalize(
    params: Tree, x: jax.Array, mean: jax.Array, variance: jax.Array, dtype: DType
) -> jax.Array:
    y = (x - mean) * (lax.rsqrt(variance + EPSILON) * params["scale"]) + params["bias"]
    return y.astype(jnp.result_type(x, params["scale"]) if dtype is None else dtype)


def layer_norm(params: Tree, x: jax.Array, dtype: DType) -> jax.Array:
    mean, variance = _moments(x, (-1,))
    return _normalize(params, x, mean[..., None], variance[..., None], dtype)


def group_norm(params: Tree, x: jax.Array, groups: int, dtype: DType) -> jax.Array:
    moments = _moments(x.reshape(*x.shape[:-1], groups, -1), (1, 2, 4))
    mean, variance = (jnp.repeat(m, x.shape[-1] // groups, 1)[:, None, None] for m in moments)
    return _normalize(params, x, mean, variance, dtype)


def rms_norm(scale: jax.Array, x: jax.Array, dtype: DType) -> jax.Array:
    squares = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    y = x * (lax.rsqrt(squares + EPSILON) * scale)
    return y.astype(jnp.result_type(x, scale) if dtype is None else dtype)


class BatchNorms:
    """The batch norms of one function, in call order: hands out and collects their moments."""

    def __init__(self, running: Tree, dtype: DType) -> None:
        self._running, self._dtype = running, dtype
        self.moments: list[Tree] = []

    def __call__(self, params: Tree, x: jax.Array) -> jax.Array:
        self.moments.append(self._next() or _moments(x, (0, 1, 2)))
        return _normalize(params, x, *self.moments[-1], self._dtype)

    def block(self, block: Callable[..., Any], params: Tree, x: Tree, *static: Any) -> Tree:
        """Calls a function that has batch norms of its own."""
        y, moments = block(params, x, self._next(), self._dtype, *static)
        self.moments.append(moments)
        return y

    def _next(self) -> Tree:
        return None if self._running is None else self._running[len(self.moments)]
