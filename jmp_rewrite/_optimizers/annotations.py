"""Flax's sharding annotations on scales, which they inherit from a larger array."""

import math
import sys
from typing import Any

import jax
import optax
from jax.sharding import AbstractMesh, Mesh

from jmp_rewrite._wrappers import is_nnx_variable

AxisNames = str | tuple[str, ...] | None


def fit_to_blocks(scales: optax.Params, codes: optax.Params) -> optax.Params:
    """Replicates the scales along each axis that may have more shards than they can fill."""
    is_box = lambda node: _is_partitioned(node) or is_nnx_variable(node)
    boxes = dict(jax.tree.leaves_with_path(codes, is_leaf=is_box))

    def fit(path: jax.tree_util.KeyPath, node: Any) -> Any:
        return _fit_box(node, boxes[path]) if is_box(node) and jax.tree.leaves(node) else node

    return jax.tree.map_with_path(fit, scales, is_leaf=is_box)


def _is_partitioned(node: Any) -> bool:
    meta = sys.modules.get("flax.core.meta")  # Flax is not a dependency.
    return meta is not None and isinstance(node, meta.Partitioned)


def _fit_box(box: Any, like: Any) -> Any:
    counts, shape = (jax.tree.leaves(x)[0].shape for x in (box, like))
    mesh = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh()
    is_logical = hasattr(box, "rules") or hasattr(box, "sharding_rules")

    def fit(spec: Any, mesh: Mesh | AbstractMesh) -> Any:
        if isinstance(spec, jax.NamedSharding):
            return spec.update(spec=fit(spec.spec, spec.mesh))
        if not isinstance(spec, tuple | list | jax.P):
            return spec
        names = tuple(
            None if count % _shards(name, size, mesh, is_logical) else name
            for name, count, size in zip(spec, counts, shape, strict=False)
        )
        return jax.P(*names) if isinstance(spec, jax.P) else names

    if _is_partitioned(box):
        return box.replace(names=fit(box.names, mesh))
    keys = {"out_sharding", "optimizer_sharding"} & box.get_metadata().keys()
    return box.replace(**{key: fit(box.get_metadata(key), mesh) for key in keys})


def _shards(names: AxisNames, size: int, mesh: Mesh | AbstractMesh, is_logical: bool) -> int:
    """The shards of an axis or, if the mesh or the rules come later, a multiple of that."""
    axes = names if isinstance(names, tuple | list) else (names,)
    if not is_logical and all(axis in mesh.shape for axis in axes):
        return math.prod(mesh.shape[axis] for axis in axes)
    return math.gcd(size, jax.device_count() if mesh.empty else mesh.size)
