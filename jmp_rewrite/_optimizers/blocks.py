"""The blocks of an array that share a scale. They divide its axes, so shards hold whole blocks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

Shape = tuple[int, ...]

# These fix the shapes in checkpoints.
_SHORTEST, _PREFERRED = 32, 128  # Elements in a block.
_ENOUGH_SHARDS = 16
_LARGE = 2**18  # Elements in an array whose update must be fast.


@functools.cache
def grid(shape: Shape) -> Shape:
    """How many blocks an array has along each axis.

    It depends on the shape alone, so that a checkpoint opens on any mesh.
    """
    blocks: list[Shape] = [()]
    for size in reversed(shape):
        blocks = [
            (length, *block)
            for block in blocks
            for length in (_divisors(size) if math.prod(block) < _PREFERRED else [1])
        ]
    long_enough = (block for block in blocks if math.prod(block) >= _SHORTEST)
    best = min(long_enough, key=functools.partial(_drawbacks, shape))
    return tuple(size // length for size, length in zip(shape, best, strict=True))


def _drawbacks(shape: Shape, block: Shape) -> tuple[int | Shape, ...]:
    """What is wrong with a block, the worst first."""
    # On a GPU, XLA fuses a reduction with the update only if it runs along memory.
    outermost = next(axis for axis, length in enumerate(block) if length > 1)
    is_slow = math.prod(shape) >= _LARGE and block[outermost + 1 :] != shape[outermost + 1 :]
    # Meshes are mostly powers of two, which never split a block of odd length.
    counts = (size // length for size, length in zip(shape, block, strict=True) if length % 2 == 0)
    shards = math.gcd(_ENOUGH_SHARDS, *counts)
    # Last, keep to the minor axes, where neighbours are most alike.
    return is_slow, -shards, abs(math.prod(block) - _PREFERRED), block


def _divisors(n: int) -> set[int]:
    return {d for low in range(1, math.isqrt(n) + 1) if n % low == 0 for d in (low, n // low)}


def reduce(
    xs: tuple[jax.Array, ...], initial: tuple[Any, ...], combine: Callable[..., Any], counts: Shape
) -> tuple[jax.Array, ...]:
    """`lax.reduce` over each block, for arrays of one shape."""
    split = _split(xs[0].shape, counts)

    def run(*xs: jax.Array) -> tuple[jax.Array, ...]:
        blocked = tuple(x.reshape(split) for x in xs)
        return tuple(lax.reduce(blocked, initial, combine, range(1, len(split), 2)))

    return _with_sharding(run, xs[0], counts)(*xs)


def spread(per_block: jax.Array, like: jax.Array) -> jax.Array:
    """Gives each element of `like` the value of its block."""
    split = _split(like.shape, per_block.shape)
    run = lambda x: lax.broadcast_in_dim(x, split, range(0, len(split), 2)).reshape(like.shape)
    return _with_sharding(run, like, like.shape)(per_block)


def _split(shape: Shape, counts: Shape) -> Shape:
    """Each axis as two: which block, and where in it."""
    return tuple(n for size, c in zip(shape, counts, strict=True) for n in (c, size // c))


def _with_sharding(fun: Callable[..., Any], like: jax.Array, shape: Shape) -> Callable[..., Any]:
    """Shards results of `shape` like `like` on an explicit mesh, along each axis that allows it.

    A block may straddle shards. JAX then has no type for the split axes, but XLA can shard them.
    """
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec):
        return fun
    shards = [n // m for n, m in zip(like.shape, sharding.shard_shape(like.shape), strict=True)]
    spec = (
        None if n % k else axes for n, k, axes in zip(shape, shards, sharding.spec, strict=True)
    )
    return jax.sharding.auto_axes(fun, out_sharding=sharding.update(spec=jax.P(*spec)))
