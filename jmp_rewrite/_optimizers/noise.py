"""Noise for stochastic rounding: a random offset for each step, plus each element's position.

An element's noise is uniform and independent from step to step, which is all that rounding needs.
It costs a few additions, where `jax.random` would cost more than the update and not fuse with it.
It is the same on every device and under every sharding, so replicas agree and runs resume exactly.
"""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GOLDEN_RATIO = 0x9E3779B9  # Its multiples spread neighbours evenly over the uint32s.


def seeds(step: jax.Array) -> Iterator[jax.Array]:
    """Independent uint32s for this step.

    Arrays may share one unless their elements meet in the update. Each seed is a constant in the
    kernels that use it, so XLA compiles those anew.
    """
    return (_hash(_hash(step) + np.uint32(index)) for index in itertools.count(1))


def uniform_bits(seed: jax.Array, shape: tuple[int, ...], count: jax.Array | int) -> jax.Array:
    """int32 values from 0 to `2**count - 1`."""
    bits = seed
    for axis, size in enumerate(shape):
        along_axis = tuple(size if i == axis else 1 for i in range(len(shape)))
        stride = np.uint32(_GOLDEN_RATIO * math.prod(shape[axis + 1 :]) % 2**32)
        bits += stride * lax.broadcasted_iota(jnp.uint32, along_axis, axis)
    return (bits >> jnp.asarray(32 - count, jnp.uint32)).astype(jnp.int32)


def _hash(x: jax.Array) -> jax.Array:
    """The finalizer of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
