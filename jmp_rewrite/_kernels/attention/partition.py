"""How attention's primitives are split among devices: by batch, heads and groups."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec

from jmp_rewrite._kernels.attention.adapter import RESIDUALS
from jmp_rewrite._kernels.attention.steps import Spec

_Names = list[list[str]]


def sharding_rule(backward: bool, avals: Sequence[Any], *, spec: Spec) -> str:
    sides = _axis_names(backward, avals, spec)
    return " -> ".join(", ".join(map(" ".join, side)) for side in sides)


def partition(primitive: Primitive, backward: bool, mesh: Any, operands: Any, *, spec: Spec) -> Any:
    """Keeps the queries' sharding, but gathers their rows and features."""
    q, (inputs, outputs) = operands[0], _axis_names(backward, operands, spec)
    split = {
        name: axes
        for name, size, axes in zip(inputs[0], q.shape, q.sharding.spec, strict=False)
        if name not in "td" and not size % math.prod(mesh.shape[a] for a in jax.tree.leaves(axes))
    }

    def on_device(*blocks: Any) -> list[Any]:
        results = primitive.bind(*blocks, spec=spec)
        # The gradient of what several devices read is their sum.
        shared = (jax.tree.leaves([split[n] for n in split if n not in names]) for names in outputs)
        pairs = zip(results, shared, strict=True)
        return [jax.lax.psum(x, tuple(axes)) if axes else x for x, axes in pairs]

    sharding = lambda names: NamedSharding(mesh, PartitionSpec(*map(split.get, names)))
    return on_device, list(map(sharding, outputs)), tuple(map(sharding, inputs))


def _axis_names(backward: bool, avals: Sequence[Any], spec: Spec) -> tuple[_Names, _Names]:
    """Of the operands and of the results."""
    batch = [f"b{i}" for i in range(len(avals[0].shape) - 4)]
    q, k, v, out, residual = ([*batch, *axes] for axes in ("thgd", "shd", "she", "thge", "hgt"))
    results = [out, *[residual] * RESIDUALS]
    arrays = avals[3 : -len(results) - 1] if backward else avals[3:]
    operands = [q, k, v] + [
        [
            name if size > 1 else f"u{n}_{i}"
            for i, (name, size) in enumerate(zip([*residual, "s"], x.shape, strict=True))
        ]
        for n, x in enumerate(arrays)
    ]
    if backward:
        return [*operands, *results, out], [operands[i] for i in spec.moving]
    return operands, results
