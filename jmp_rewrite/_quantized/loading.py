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
_Parts = tuple[jax.Array, jax.Array]  # Codes and scales.
_Shardings = tuple[Sharding | None, ...]


def quantize(x: Source, layout: Layout, name: str, advance: Callable[[int], Any]) -> Quantized:
    """`advance` is told how many more elements are done."""
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if is_traced else getattr(x, "sharding", None)
    types = (layout.codes, CODE_DTYPES[layout.bits]), (layout.scales, SCALE_DTYPE)
    shardings = tuple(_fitted(sharding, shape) for shape, _ in types)
    parts: Sequence[Any]
    if isinstance(x, jax.ShapeDtypeStruct):
        parts = [
            jax.ShapeDtypeStruct(*t, sharding=s) for t, s in zip(types, shardings, strict=True)
        ]
    elif is_traced:  # A weight that is not finite gives a scale that is not.
        parts = _with_shardings(functools.partial(_encoded, layout=layout), shardings)(x)
    else:
        with jax.ensure_compile_time_eval():
            parts = [jnp.zeros(*t, device=s) for t, s in zip(types, shardings, strict=True)]
            parts = _filled(tuple(parts), x, layout, shardings, name, advance)
    return Quantized(parts[0], parts[1], layout.bits, layout.axis, x.shape[layout.axis])


def _filled(
    parts: Any,
    x: jax.Array | np.ndarray,
    layout: Layout,
    shardings: _Shardings,
    name: str,
    advance: Callable[[int], Any],
) -> _Parts:
    block = _block(x, layout)
    # The last block overlaps the one before it, so that all have one shape.
    along = ([*range(0, n - size, size), n - size] for n, size in zip(x.shape, block, strict=True))
    corners = list(itertools.product(*along))
    for n, corner in enumerate(corners):
        values = x[tuple(slice(i, i + size) for i, size in zip(corner, block, strict=True))]
        parts, is_finite = _writer(layout, shardings)(parts, values, corner)
        if not is_finite:
            raise ValueError(
                f"{name} has a value that is not finite, so it cannot be quantized. Check the "
                "checkpoint, or name the array in quantize_inputs(keep=...)."
            )
        advance(x.size * (n + 1) // len(corners) - x.size * n // len(corners))
    return parts


@functools.lru_cache(maxsize=64)
def _writer(layout: Layout, shardings: _Shardings) -> Callable[..., tuple[_Parts, jax.Array]]:
    def write(parts: _Parts, values: jax.Array, corner: Sequence[int]) -> tuple[jax.Array, ...]:
        pairs = zip(parts, _encoded(values, layout), strict=True)
        return tuple(lax.dynamic_update_slice(whole, part, corner) for whole, part in pairs)

    def step(parts: _Parts, values: jax.Array, corner: Sequence[int]) -> Any:
        return _with_shardings(write, shardings)(parts, values, corner), jnp.isfinite(values).all()

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))


def _encoded(x: jax.Array, layout: Layout) -> _Parts:
    return encode(x, layout.bits, layout.axis, layout.scales[layout.axis], _shared_axes(layout))


def _shared_axes(layout: Layout) -> list[int]:
    """Those, but for the groups' own, along which one scale serves all."""
    axes = range(len(layout.codes))
    return [a for a in axes if layout.scales[a] < layout.codes[a] and a != axes[layout.axis]]


def _block(x: jax.Array | np.ndarray, layout: Layout) -> list[int]:
    """It holds whole groups, and is cut along no sharded axis."""
    local = list(x.sharding.shard_shape(x.shape) if isinstance(x, jax.Array) else x.shape)
    block, whole = list(x.shape), [*_shared_axes(layout), layout.axis % x.ndim]
    for axis in (a for a in range(x.ndim) if a not in whole and local[a] == x.shape[a]):
        count = min(local[axis], math.ceil(math.prod(local) / _BLOCK))
        block[axis] = local[axis] = math.ceil(local[axis] / count)
    return block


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
