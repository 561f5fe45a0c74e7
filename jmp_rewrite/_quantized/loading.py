"""Quantizes an array a block at a time, so that no second copy of it is ever made."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding

from jmp_rewrite._quantized.array import Quantized
from jmp_rewrite._quantized.codes import CODE_DTYPES, SCALE_DTYPE, Layout, encode

_BLOCK = 2**21  # Elements on each device.
Source = jax.Array | np.ndarray | jax.ShapeDtypeStruct
_Advance = Callable[[int], object]  # It is told how many more elements are done.
_Parts = tuple[jax.Array, ...]  # Codes and scales.
_Shardings = tuple[Sharding | None, ...]


def quantize(x: Source, layout: Layout, name: str, advance: _Advance) -> Quantized:
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if is_traced else getattr(x, "sharding", None)
    types = (layout.codes, CODE_DTYPES[layout.bits]), (layout.scales, SCALE_DTYPE)
    parts: Any = tuple(jax.ShapeDtypeStruct(*t, sharding=_fitted(sharding, t[0])) for t in types)
    shardings = tuple(part.sharding for part in parts)
    if is_traced:  # A weight that is not finite gives a scale that is not.
        parts = _with_shardings(functools.partial(encode, layout), shardings)(x)
    elif not isinstance(x, jax.ShapeDtypeStruct):
        parts = _filled(parts, x, layout, name, advance)
    return Quantized(parts[0], parts[1], layout.bits, layout.axis, x.shape[layout.axis])


@jax.ensure_compile_time_eval()
def _filled(
    like: _Parts, x: jax.Array | np.ndarray, layout: Layout, name: str, advance: _Advance
) -> _Parts:
    write = _writer(layout, tuple(part.sharding for part in like))
    parts = tuple(jnp.zeros(part.shape, part.dtype, device=part.sharding) for part in like)
    for n, block in enumerate(blocks := _blocks(x, layout)):
        parts, is_finite = write(parts, x[block], [along.start for along in block])
        if not is_finite:
            raise ValueError(
                f"{name} has a value that is not finite, so it cannot be quantized. Check the "
                "checkpoint, or name the array in quantize_inputs(keep=...)."
            )
        advance(x.size * (n + 1) // len(blocks) - x.size * n // len(blocks))
    return parts


@functools.lru_cache(maxsize=64)
def _writer(layout: Layout, shardings: _Shardings) -> Callable[..., tuple[_Parts, jax.Array]]:
    def write(parts: _Parts, values: jax.Array, corner: Sequence[int]) -> _Parts:
        pairs = zip(parts, encode(layout, values), strict=True)
        return tuple(lax.dynamic_update_slice(whole, part, corner) for whole, part in pairs)

    def step(parts: _Parts, values: jax.Array, corner: Sequence[int]) -> Any:
        return _with_shardings(write, shardings)(parts, values, corner), jnp.isfinite(values).all()

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))


def _blocks(x: jax.Array | np.ndarray, layout: Layout) -> list[tuple[slice, ...]]:
    """Each holds whole groups, and is cut along no sharded axis."""
    local = list(x.sharding.shard_shape(x.shape) if isinstance(x, jax.Array) else x.shape)
    whole, slices = [*layout.shared_axes, layout.axis % x.ndim], []
    for axis, length in enumerate(x.shape):
        size = length
        if axis not in whole and local[axis] == length:
            count = min(length, math.ceil(math.prod(local) / _BLOCK))
            size = local[axis] = math.ceil(length / count)
        # The last block overlaps the one before it, so that all have one shape.
        slices.append([slice(i, i + size) for i in (*range(0, length - size, size), length - size)])
    return list(itertools.product(*slices))


def _fitted(sharding: Sharding | None, shape: Sequence[int]) -> Sharding | None:
    """The same sharding, along each axis that divides into its shards."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    count = lambda names: math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
    pairs = zip(sharding.spec, shape, strict=False)
    return sharding.update(spec=jax.P(*(None if n % count(axes) else axes for axes, n in pairs)))


def _with_shardings(fun: Callable[..., Any], shardings: _Shardings) -> Callable[..., Any]:
    """A group may straddle shards. JAX then has no explicit type for it, but XLA can shard it."""
    is_explicit = isinstance(shardings[0], NamedSharding) and shardings[0].mesh.explicit_axes
    return jax.sharding.auto_axes(fun, out_sharding=shardings) if is_explicit else fun
