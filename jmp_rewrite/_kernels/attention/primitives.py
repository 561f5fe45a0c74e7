"""Attention as three primitives, so that it has every derivative although a kernel has only one.

`forward` also returns the kernel's residuals. Its tangent is `tangent`, whose transpose is
`backward`. Forward mode and second derivatives use plain ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._kernels import lowering
from jmp_rewrite._kernels.attention import adapter, dispatch, maths, partition
from jmp_rewrite._kernels.attention.steps import Spec

_RESULTS = 1 + adapter.RESIDUALS


class _Parts(NamedTuple):
    """The operands of `tangent` or of `backward`."""

    operands: Sequence[Any]  # Of `forward`,
    saved: Sequence[Any]  # and its results.
    linear: Sequence[Any]  # The tangents, or the cotangent.

    @classmethod
    def of(cls, flat: Sequence[Any], linear: int) -> "_Parts":
        count = len(flat) - _RESULTS - linear
        return cls(flat[:count], flat[count:-linear], flat[-linear:])


class _Primitives(NamedTuple):
    forward: Primitive
    tangent: Primitive
    backward: Primitive


def attend(*operands: Array, spec: Spec) -> Array:
    mesh = jax.typeof(operands[0]).sharding.mesh
    is_abstract = not mesh.empty and mesh.abstract_device is None
    primitives = _ON_AN_ABSTRACT_MESH if is_abstract else _ON_DEVICES
    return primitives.forward.bind(*operands, spec=spec)[0]


def _forward(*operands: Array, spec: Spec) -> list[Array]:
    return adapter.without_residuals(maths.reference(*operands, spec=spec))


def _tangent(*flat: Array, spec: Spec) -> list[Array]:
    parts = _Parts.of(flat, len(spec.moving))
    fun, primals = maths.of_moving(maths.reference, parts.operands, spec)
    return [jax.jvp(fun, primals, list(parts.linear))[1]]


def _backward(*flat: Array, spec: Spec) -> list[Array]:
    operands, _, (cotangent,) = _Parts.of(flat, 1)
    return maths.gradients(maths.reference, operands, cotangent, spec)


def _forward_kernel(platform: str | None, target: Any, avals: Any, *, spec: Spec) -> Any:
    passes = dispatch.passes_for(platform, target, avals, spec)
    return passes and passes.forward


def _backward_kernel(platform: str | None, target: Any, avals: Any, *, spec: Spec) -> Any:
    if not (passes := dispatch.passes_for(platform, target, _Parts.of(avals, 1).operands, spec)):
        return None

    def run(*flat: Any) -> list[Any]:
        operands, saved, (cotangent,) = _Parts.of(flat, 1)
        return passes.backward(operands, saved, cotangent)

    return run


def _forward_types(q: Any, k: Any, v: Any, *_: Any, spec: Spec) -> list[Any]:
    rows_last = lambda axes: (*axes[:-4], axes[-3], axes[-2], axes[-4])
    sharding = q.sharding.update(spec=PartitionSpec(*rows_last(tuple(q.sharding.spec))))
    residual = q.update(shape=rows_last(q.shape), dtype=jnp.dtype("float32"), sharding=sharding)
    return [q.update(shape=(*q.shape[:-1], v.shape[-1])), *[residual] * adapter.RESIDUALS]


def _tangent_types(*avals: Any, spec: Spec) -> list[Any]:
    return [_Parts.of(avals, len(spec.moving)).saved[0]]


def _backward_types(*avals: Any, spec: Spec) -> list[Any]:
    return [avals[i] for i in spec.moving]


def _forward_jvp(own: _Primitives, primals: Any, tangents: Any, *, spec: Spec) -> tuple[Any, Any]:
    if any(not isinstance(t, ad.Zero) for i, t in enumerate(tangents) if i not in spec.moving):
        return _jvp_through_xla(own.forward, primals, tangents, spec=spec)  # Of a mask's floats.
    results = own.forward.bind(*primals, spec=spec)
    moving = [ad.instantiate_zeros(tangents[i]) for i in spec.moving]
    (tangent,) = own.tangent.bind(*primals, *results, *moving, spec=spec)
    return results, [tangent, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])]


def _jvp_through_xla(primitive: Primitive, primals: Any, tangents: Any, *, spec: Spec) -> Any:
    fun = functools.partial(THROUGH_XLA[primitive], spec=spec)
    return jax.jvp(fun, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _transpose(backward: Primitive, cotangents: Any, *flat: Any, spec: Spec) -> list[Any]:
    operands, saved, linear = _Parts.of(flat, len(spec.moving))
    gradients = backward.bind(*operands, *saved, ad.instantiate_zeros(cotangents[0]), spec=spec)
    pairs = zip(linear, gradients, strict=True)
    wanted = [g if ad.is_undefined_primal(x) else None for x, g in pairs]
    return [None] * (len(flat) - len(linear)) + wanted


def _batch(primitive: Primitive, axis: Any, operands: Any, dims: Any, *, spec: Spec) -> Any:
    """The new axis is one more batch axis. Only a device merges them, so each stays sharded."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, spec=spec)
        return results, [None] * len(results)
    mapped = [
        x[None]
        if dim is None and i - 3 in spec.formula.mask_arrays
        else _compat.batch_first(axis, x, dim)
        for i, (x, dim) in enumerate(zip(operands, dims, strict=True))
    ]
    results = primitive.bind(*mapped, spec=spec)
    return results, [0] * len(results)


def _primitive(name: str, through_xla: Callable[..., list[Array]], **rules: Any) -> Primitive:
    rules.setdefault("jvp", lambda *args, spec: _jvp_through_xla(primitive, *args, spec=spec))
    batch = lambda *args, spec: _batch(primitive, *args, spec=spec)
    primitive: Primitive = _primitives.define(name, batch=batch, multiple_results=True, **rules)
    THROUGH_XLA[primitive] = through_xla
    return primitive


def _define(needs_devices: bool) -> _Primitives:
    jvp = lambda *args, spec: _forward_jvp(defined, *args, spec=spec)
    forward = _primitive("attention_forward", _forward, abstract_eval=_forward_types, jvp=jvp)
    backward = _primitive("attention_backward", _backward, abstract_eval=_backward_types)
    tangent = _primitive(
        "attention_tangent",
        _tangent,
        abstract_eval=_tangent_types,
        impl=_tangent,
        transpose=functools.partial(_transpose, backward),
    )
    defined: _Primitives = _Primitives(forward, tangent, backward)
    for primitive, choose in ((forward, _forward_kernel), (backward, _backward_kernel)):
        lowering.define(
            primitive,
            through_xla=THROUGH_XLA[primitive],
            choose=choose,
            partition=functools.partial(partition.partition, primitive, primitive is backward),
            sharding_rule=functools.partial(partition.sharding_rule, primitive is backward),
            needs_devices=needs_devices,
        )
    return defined


THROUGH_XLA: dict[Primitive, Callable[..., list[Any]]] = {}
# Partitioning needs the devices, and JAX lowers no primitive that does for an abstract mesh.
_ON_DEVICES, _ON_AN_ABSTRACT_MESH = _define(needs_devices=True), _define(needs_devices=False)
