"""Attention as three primitives, so that it has every derivative although a kernel has only one.

`forward` also returns the kernel's residuals. Its tangent is `tangent`, whose transpose is
`backward`. Forward mode and second derivatives use plain ops. Devices split the batch, the heads
and the groups.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._kernels import lowering
from jmp_rewrite._kernels.attention import adapter, dispatch, maths
from jmp_rewrite._kernels.attention.steps import Spec

_Names = list[list[str]]  # Of each axis of each array.


def attend(*operands: Array, spec: Spec) -> Array:
    mesh = jax.typeof(operands[0]).sharding.mesh
    is_abstract = not mesh.empty and mesh.abstract_device is None
    return (_ON_AN_ABSTRACT_MESH if is_abstract else _ON_DEVICES).bind(*operands, spec=spec)[0]


def _tangent(*flat: Array, spec: Spec) -> list[Array]:
    operands, _, tangents = adapter.parts(flat, spec)
    fun = functools.partial(maths.reference, spec=spec)
    return [jax.jvp(*_primitives.function_of(fun, operands, spec.moving), list(tangents))[1]]


def _forward_types(
    q: ShapedArray, k: ShapedArray, v: ShapedArray, *_: ShapedArray, spec: Spec
) -> list[ShapedArray]:
    rows_last = lambda axes: (*axes[:-4], axes[-3], axes[-2], axes[-4])
    sharding = q.sharding.update(spec=PartitionSpec(*rows_last(tuple(q.sharding.spec))))
    residual = q.update(shape=rows_last(q.shape), dtype=jnp.dtype("float32"), sharding=sharding)
    return [q.update(shape=(*q.shape[:-1], v.shape[-1])), *[residual] * adapter.RESIDUALS]


def _jvp(forward: Primitive, tangent: Primitive, primals: Any, tangents: Any, *, spec: Spec) -> Any:
    if any(not isinstance(t, ad.Zero) for i, t in enumerate(tangents) if i not in spec.moving):
        return _jvp_through_xla(forward, primals, tangents, spec=spec)  # Of a mask's floats.
    results = forward.bind(*primals, spec=spec)
    moving = [ad.instantiate_zeros(tangents[i]) for i in spec.moving]
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])
    return results, [*tangent.bind(*primals, *results, *moving, spec=spec), *zeros]


def _jvp_through_xla(primitive: Primitive, primals: Any, tangents: Any, *, spec: Spec) -> Any:
    fun = functools.partial(THROUGH_XLA[primitive], spec=spec)
    return jax.jvp(fun, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _transpose(backward: Primitive, cotangents: Any, *flat: Any, spec: Spec) -> list[Array | None]:
    operands, saved, linear = adapter.parts(flat, spec)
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


def _axis_names(avals: Sequence[jax.ShapeDtypeStruct], spec: Spec) -> tuple[_Names, _Names]:
    """Of the operands and of the results, in either pass."""
    (first, _, _, *arrays), _, cotangents = adapter.parts(avals, spec)
    batch = [f"b{i}" for i in range(len(first.shape) - 4)]
    q, k, v, out, scores = ([*batch, *axes] for axes in ("thgd", "shd", "she", "thge", "hgts"))
    operands, results = [q, k, v], [out, *[scores[:-1]] * adapter.RESIDUALS]
    for n, x in enumerate(arrays):  # An axis that is broadcast has a name of its own.
        operands.append(
            [a if size > 1 else f"{a}_{n}" for a, size in zip(scores, x.shape, strict=True)]
        )
    if cotangents:
        return [*operands, *results, out], [operands[i] for i in spec.moving]
    return operands, results


def _sharding_rule(avals: Sequence[jax.ShapeDtypeStruct], *, spec: Spec) -> str:
    return " -> ".join(", ".join(map(" ".join, side)) for side in _axis_names(avals, spec))


def _partition(primitive: Primitive, mesh: Mesh, operands: Any, *, spec: Spec) -> Any:
    """Keeps the queries' sharding, but gathers their rows and features."""
    q, (inputs, outputs) = operands[0], _axis_names(operands, spec)
    split = {
        name: axes
        for name, size, axes in zip(inputs[0], q.shape, q.sharding.spec, strict=False)
        if name not in "td" and not size % math.prod(mesh.shape[a] for a in jax.tree.leaves(axes))
    }

    def on_device(*blocks: Array) -> list[Array]:
        # The gradient of what several devices read is their sum.
        shared = (jax.tree.leaves([split[n] for n in split if n not in names]) for names in outputs)
        pairs = zip(primitive.bind(*blocks, spec=spec), shared, strict=True)
        return [jax.lax.psum(x, tuple(axes)) if axes else x for x, axes in pairs]

    sharding = lambda names: NamedSharding(mesh, PartitionSpec(*map(split.get, names)))
    return on_device, list(map(sharding, outputs)), tuple(map(sharding, inputs))


def _primitive(name: str, **rules: _primitives.Rule) -> Primitive:
    rules.setdefault("jvp", lambda *args, spec: _jvp_through_xla(primitive, *args, spec=spec))
    batch = lambda *args, spec: _batch(primitive, *args, spec=spec)
    primitive: Primitive = _primitives.define(name, batch=batch, multiple_results=True, **rules)
    return primitive


def _define(needs_devices: bool) -> Primitive:
    """All three. Returns `forward`."""
    jvp = lambda *args, spec: _jvp(forward, tangent, *args, spec=spec)
    forward: Primitive = _primitive("attention_forward", abstract_eval=_forward_types, jvp=jvp)
    backward = _primitive(
        "attention_backward", abstract_eval=lambda *avals, spec: [avals[i] for i in spec.moving]
    )
    tangent: Primitive = _primitive(
        "attention_tangent",
        abstract_eval=lambda *avals, spec: adapter.parts(avals, spec)[1][:1],
        impl=_tangent,
        transpose=functools.partial(_transpose, backward),
    )
    THROUGH_XLA[tangent] = _tangent
    for primitive, by_a_kernel, by_plain_ops in [
        (forward, adapter.forward, adapter.plain_forward),
        (backward, adapter.backward, adapter.plain_backward),
    ]:
        THROUGH_XLA[primitive] = functools.partial(by_plain_ops, maths.reference)
        by_rows = functools.partial(by_plain_ops, maths.reference_by_rows)
        lowering.define(
            primitive,
            through_xla=THROUGH_XLA[primitive],
            choose=functools.partial(dispatch.choose, by_a_kernel, by_rows),
            partition=functools.partial(_partition, primitive),
            sharding_rule=_sharding_rule,
            needs_devices=needs_devices,
        )
    return forward


THROUGH_XLA: dict[Primitive, Callable[..., list[Array]]] = {}
# Partitioning needs the devices, and JAX lowers no primitive that does for an abstract mesh.
_ON_DEVICES, _ON_AN_ABSTRACT_MESH = _define(needs_devices=True), _define(needs_devices=False)
