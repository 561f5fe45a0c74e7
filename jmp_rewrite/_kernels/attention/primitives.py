"""Attention as three primitives, so that it has every derivative although a kernel has only one.

`forward` also returns the rows' statistics. Its tangent is `tangent`, whose transpose is
`backward`. Those two take the five operands, then the forward results, then tangents or the
cotangent. Forward mode and second derivatives use plain ops.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jmp_rewrite import _compat
from jmp_rewrite._kernels import lowering
from jmp_rewrite._kernels.attention import maths
from jmp_rewrite._kernels.attention.backends import BACKENDS, linearized, padded
from jmp_rewrite._kernels.attention.maths import MOVING, Spec


def attend(q: Any, k: Any, v: Any, mask: Any, bias: Any, spec: Spec) -> Any:
    rows = q.shape[1]
    q, k, v, spec = padded(q, k, v, spec)
    return forward_p.bind(q, k, v, mask, bias, spec=spec)[0][:, :rows]


def _forward(*operands: Any, spec: Spec) -> list[Any]:
    out = maths.reference(*operands, spec)  # type: ignore[call-arg]
    unused = jnp.zeros_like(out[..., 0].swapaxes(1, 2), jnp.float32)
    return [out, *[unused] * BACKENDS[spec.kernel].statistics]


def _tangent(*operands: Any, spec: Spec) -> list[Any]:
    fun, primals = maths.of_moving(maths.reference, operands, spec)
    return [jax.jvp(fun, primals, list(operands[-4:]))[1]]


def _backward(*operands: Any, spec: Spec) -> list[Any]:
    fun, primals = maths.of_moving(maths.reference, operands, spec)
    return list(jax.vjp(fun, *primals)[1](operands[-1]))


def _kernel_forward(*operands: Any, spec: Spec) -> list[Any]:
    statistics: list[Any] = []

    def kernel(*operands: Any) -> Any:
        out, leaves, _, made = linearized(operands, spec)
        statistics.extend(leaves[i] for i in made[1:])
        return out

    return [maths.with_hidden_rows(kernel, *operands, spec), *statistics]  # type: ignore[call-arg]


def _kernel_backward(*operands: Any, spec: Spec) -> list[Any]:
    saved = operands[5:-1]

    def pull_back(operands: Sequence[Any], cotangent: Any) -> Any:
        _, leaves, tree, made = linearized(operands, spec)
        replaced = dict(zip(made, saved, strict=False))  # So the forward kernel is dead code.
        dq, dk, dv, dbias = tree.unflatten(replaced.get(i, x) for i, x in enumerate(leaves))(
            cotangent
        )
        return dq, dk, dv, None, dbias

    kernel = jax.custom_vjp(lambda *_: saved[0])
    kernel.defvjp(lambda *operands: (saved[0], operands), pull_back)
    fun, primals = maths.of_moving(
        functools.partial(maths.with_hidden_rows, kernel), operands, spec
    )
    return list(jax.vjp(fun, *primals)[1](operands[-1]))


def _choose(
    kernel: Callable[..., Any], platform: str | None, target: Any, avals: Any, *, spec: Spec
) -> Any:
    is_target = platform == ("tpu" if target.device.platform == "tpu" else "cuda")
    if spec.kernel != "xla" and not (is_target and BACKENDS[spec.kernel].runs_on(target.device)):
        return None
    return _compat.without_dead_code(functools.partial(kernel, spec=spec))


def _forward_types(q: Any, k: Any, v: Any, *_: Any, spec: Spec) -> list[Any]:
    batch, rows, heads, _ = q.sharding.spec
    sharding = q.sharding.update(spec=PartitionSpec(batch, heads, rows))
    shape = q.shape[0], q.shape[2], q.shape[1]
    statistic = q.update(shape=shape, dtype=jnp.dtype("float32"), sharding=sharding)
    return [
        q.update(shape=(*q.shape[:3], v.shape[3])),
        *[statistic] * BACKENDS[spec.kernel].statistics,
    ]


def _forward_jvp(primals: Any, tangents: Any, *, spec: Spec) -> tuple[Any, Any]:
    results = forward_p.bind(*primals, spec=spec)
    moving = [ad.instantiate_zeros(tangents[i]) for i in MOVING]
    (tangent,) = tangent_p.bind(*primals, *results, *moving, spec=spec)
    return results, [tangent, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])]


def _jvp_through_xla(primitive: Primitive, primals: Any, tangents: Any, *, spec: Spec) -> Any:
    fun = functools.partial(THROUGH_XLA[primitive], spec=spec)
    return jax.jvp(fun, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangents: Any, *operands: Any, spec: Spec) -> list[Any]:
    gradients = backward_p.bind(*operands[:-4], ad.instantiate_zeros(cotangents[0]), spec=spec)
    pairs = zip(operands[-4:], gradients, strict=True)
    return [None] * len(operands[:-4]) + [
        g if ad.is_undefined_primal(x) else None for x, g in pairs
    ]


def _batch(primitive: Primitive, axis: Any, operands: Any, dims: Any, *, spec: Spec) -> Any:
    """Merges the new axis with the batch, because cuDNN's own rule fails under `vmap(grad)`."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, spec=spec)
        return results, [None] * len(results)
    mapped = [_compat.batch_first(axis, x, dim) for x, dim in zip(operands, dims, strict=True)]
    leading = mapped[0].shape[:2]
    whole = (jnp.broadcast_to(x, (*leading, *x.shape[2:])) for x in mapped)
    merged = [x.reshape(-1, *x.shape[2:]) for x in whole]
    if dims[3] is None and operands[3].shape[0] == 1:
        merged[3] = operands[3]
    results = [x.reshape(*leading, *x.shape[1:]) for x in primitive.bind(*merged, spec=spec)]
    if primitive is backward_p and mapped[4].shape[1] == 1:
        results[3] = results[3].sum(1, keepdims=True)
    return results, [0] * len(results)


def _axis_names(primitive: Primitive, avals: Any, spec: Spec) -> tuple[list[Any], list[Any]]:
    """For each operand and result. `b` is the batch; heads are `k` groups of `g`."""
    heads = "k" if avals[0].shape[2] == avals[1].shape[2] else "(k g)"
    q, k, v, out = ["b", "t", heads, "d"], [*"bskd"], [*"bske"], ["b", "t", heads, "e"]
    mask, bias = (
        [
            name if size > 1 else f"u{n}{i}"
            for i, (name, size) in enumerate(
                zip(("b", heads, "t", "s"), avals[n].shape, strict=True)
            )
        ]
        for n in (3, 4)
    )
    results = [out, *[["b", heads, "t"]] * BACKENDS[spec.kernel].statistics]
    if primitive is forward_p:
        return [q, k, v, mask, bias], results
    return [q, k, v, mask, bias, *results, out], [q, k, v, bias]


def _sharding_rule(primitive: Primitive, avals: Any, *, spec: Spec) -> str:
    sides = _axis_names(primitive, avals, spec)
    return " -> ".join(", ".join(map(" ".join, side)) for side in sides)


def _partition(primitive: Primitive, mesh: Any, operands: Any, *, spec: Spec) -> Any:
    """Keeps the queries' sharding of the batch and the heads, and replicates the rest."""
    given, k = [*operands[0].sharding.spec, None, None, None], operands[1]
    devices = lambda names: math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
    batch = None if k.shape[0] % devices(given[0]) else given[0]
    heads = None if k.shape[2] % devices(given[2]) else given[2]
    split = {"b": batch, "k": heads, "(k g)": heads}
    inputs, outputs = (
        [NamedSharding(mesh, PartitionSpec(*map(split.get, names))) for names in side]
        for side in _axis_names(primitive, operands, spec)
    )
    shared = [names for i, names in enumerate((batch, heads)) if operands[4].shape[i] == 1]
    if primitive is forward_p or not spec.biased or not jax.tree.leaves(shared):
        return None, outputs, tuple(inputs)

    def with_summed_bias(*blocks: Any) -> list[Any]:
        *gradients, dbias = primitive.bind(*blocks, spec=spec)
        return [*gradients, jax.lax.psum(dbias, tuple(jax.tree.leaves(shared)))]

    return with_summed_bias, outputs, tuple(inputs)


def _primitive(name: str, result_types: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = functools.partial(_jvp_through_xla, primitive)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


forward_p = _primitive("attention_forward", _forward_types)
tangent_p = _primitive("attention_tangent", lambda *avals, spec: [avals[5]])
backward_p = _primitive("attention_backward", lambda *avals, spec: [avals[i] for i in MOVING])
THROUGH_XLA = {forward_p: _forward, tangent_p: _tangent, backward_p: _backward}

ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_transposes[tangent_p] = _transpose
tangent_p.def_impl(_tangent)
mlir.register_lowering(tangent_p, mlir.lower_fun(_tangent))
for _kernel_p, _kernel in ((forward_p, _kernel_forward), (backward_p, _kernel_backward)):
    lowering.define(
        _kernel_p,
        through_xla=THROUGH_XLA[_kernel_p],
        choose=functools.partial(_choose, _kernel),
        partition=functools.partial(_partition, _kernel_p),
        sharding_rule=functools.partial(_sharding_rule, _kernel_p),
    )
