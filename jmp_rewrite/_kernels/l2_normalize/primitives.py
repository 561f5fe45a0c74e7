"""The forward and backward passes as primitives.

Both take `x`, and the backward pass a cotangent too, so the operands tell the passes apart.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._kernels import lowering
from jmp_rewrite._kernels.l2_normalize import dispatch, maths


def through_xla(
    *operands: jax.Array,
    axes: tuple[int, ...],
    epsilon: float,
    out_dtype: np.dtype,
    mesh_axes: Sequence[str] = (),
) -> jax.Array:
    def total(terms: jax.Array) -> jax.Array:
        local = jnp.sum(terms, axes, keepdims=True)
        return lax.psum(local, tuple(mesh_axes)) if mesh_axes else local

    return maths.apply(*operands, epsilon=epsilon, total=total).astype(out_dtype)


def _partition(mesh: Any, operands: Any, **params: Any) -> tuple[Any, Any, Any]:
    x, axes = operands[0], params["axes"]
    spec = [*x.sharding.spec, *[None] * x.ndim][: x.ndim]
    for a in axes:  # An uneven shard is padded, and the padding must not reach the sum.
        if x.shape[a] % math.prod(mesh.shape[n] for n in jax.tree.leaves(spec[a])):
            spec[a] = None
    across = [n for n in jax.tree.leaves([spec[a] for a in axes]) if mesh.shape[n] > 1]
    on_device = functools.partial(through_xla, **params, mesh_axes=across) if across else None
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return on_device, sharding, (sharding,) * len(operands)


def _sharding_rule(avals: Sequence[ShapedArray], **_: object) -> str:
    dims = " ".join(f"d{i}" for i in range(avals[0].ndim))
    return f"{', '.join([dims] * len(avals))} -> {dims}"


def _primitive(name: str) -> Primitive:
    def jvp(primals: Sequence[jax.Array], tangents: Any, **params: Any) -> tuple[jax.Array, ...]:
        """For second derivatives, which are left to XLA."""
        tangents = list(map(ad.instantiate_zeros, tangents))
        _, tangent = jax.jvp(functools.partial(through_xla, **params), list(primals), tangents)
        return primitive.bind(*primals, **params), tangent

    def batch(axis: Any, operands: Any, dims: Any, *, axes: tuple[int, ...], **params: Any) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, axes=axes, **params), None
        operands = (_compat.batch_first(axis, *pair) for pair in zip(operands, dims, strict=True))
        return primitive.bind(*operands, axes=tuple(a + 1 for a in axes), **params), 0

    result_type = lambda x, *_, out_dtype, **__: x.update(dtype=out_dtype, weak_type=False)
    primitive: Primitive = _primitives.define(name, abstract_eval=result_type, jvp=jvp, batch=batch)
    lowering.define(
        primitive,
        through_xla=through_xla,
        choose=dispatch.choose,
        partition=_partition,
        sharding_rule=_sharding_rule,
    )
    return primitive


forward_p = _primitive("l2_normalize")
backward_p = _primitive("l2_normalize_backward")
