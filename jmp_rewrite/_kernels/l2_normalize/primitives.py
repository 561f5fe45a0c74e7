"""The forward and backward passes as primitives, so that a kernel is chosen only at lowering.

By then `vmap` and `autocast` have had their say, and the platform, the GPU and the mesh are known.
Both take `x`, and the backward pass a cotangent too, so the operands tell the passes apart.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jmp_rewrite import _compat
from jmp_rewrite._kernels.l2_normalize import dispatch, maths


def through_xla(
    *operands: Any,
    axes: tuple[int, ...],
    epsilon: float,
    out_dtype: np.dtype,
    mesh_axes: Sequence[str] = (),
) -> Any:
    def total(terms: Any) -> Any:
        local = jnp.sum(terms, axes, keepdims=True)
        return lax.psum(local, tuple(mesh_axes)) if mesh_axes else local

    return maths.apply(*operands, epsilon=epsilon, total=total).astype(out_dtype)


def _abstract_eval(x: Any, *_: Any, out_dtype: np.dtype, **__: Any) -> Any:
    return x.update(dtype=out_dtype, weak_type=False)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    """For second derivatives, which are left to XLA."""
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    _, tangent = jax.jvp(functools.partial(through_xla, **params), tuple(primals), tangents)
    return primitive.bind(*primals, **params), tangent


def _batch(
    primitive: Primitive, axis: Any, operands: Any, dims: Any, *, axes: Any, **params: Any
) -> tuple[Any, int | None]:
    if all(dim is None for dim in dims):
        return primitive.bind(*operands, axes=axes, **params), None
    operands = [_compat.batch_first(axis, x, dim) for x, dim in zip(operands, dims, strict=True)]
    return primitive.bind(*operands, axes=tuple(a + 1 for a in axes), **params), 0


def _lower(primitive: Primitive, platform: str | None, ctx: Any, *args: Any, **params: Any) -> Any:
    target = _compat.lowering_target(ctx)
    kernel = dispatch.choose(platform, target, ctx.avals_in, params["axes"])
    if kernel is None:
        return mlir.lower_fun(through_xla, multiple_results=False)(ctx, *args, **params)
    if target.is_local:
        return _compat.lower_unsharded(functools.partial(_on_rows, kernel, **params), ctx, args)
    partitioned = _partitioned(primitive, ctx.avals_in, params)
    return _compat.lower_unsharded(partitioned, ctx, args)


def _on_rows(kernel: Callable[..., Any], *operands: Any, axes: Any, **params: Any) -> Any:
    shape = operands[0].shape
    rows = [x.reshape(-1, math.prod(shape[a] for a in axes)) for x in operands]
    return kernel(*rows, **params).reshape(shape)


def _partitioned(primitive: Primitive, avals: Any, params: dict[str, Any]) -> Callable[..., Any]:
    """Runs the kernel on each device's rows. XLA would gather an opaque call's operands."""
    rank, axes = avals[0].ndim, params["axes"]
    abstract_mesh = jax.sharding.get_abstract_mesh()

    def partition(mesh: Any, operands: Any, _: Any) -> tuple[Any, ...]:
        spec = [*operands[0].sharding.spec, *[None] * rank][:rank]
        for a in axes:  # An uneven shard is padded, and the padding must not reach the sum.
            if avals[0].shape[a] % math.prod(mesh.shape[n] for n in jax.tree.leaves(spec[a])):
                spec[a] = None
        across = [n for n in jax.tree.leaves([spec[a] for a in axes]) if mesh.shape[n] > 1]

        def on_device(*blocks: Any) -> Any:
            if across:
                return through_xla(*blocks, **params, mesh_axes=across)
            with _compat.without_mesh_axes(abstract_mesh):
                return primitive.bind(*blocks, **params)

        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return mesh, on_device, sharding, (sharding,) * len(operands)

    fun = custom_partitioning(lambda *operands: through_xla(*operands, **params))
    dims = " ".join(f"d{i}" for i in range(rank))
    fun.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, operands, _: operands[0].sharding,
        sharding_rule=f"{', '.join([dims] * len(avals))} -> {dims}",
    )
    return fun


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    _compat.lower_with_devices(primitive)
    for platform in (None, "cpu", "cuda", "rocm"):
        rule = functools.partial(_lower, primitive, platform)
        mlir.register_lowering(primitive, rule, platform)
    return primitive


forward_p = _primitive("l2_normalize")
backward_p = _primitive("l2_normalize_backward")
