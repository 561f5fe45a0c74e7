"""Skipping a step on the device: a finiteness test, and selects that fuse with the update."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmp_rewrite._loss_scaling.state import unbatched_state
from jmp_rewrite._wrappers import Tree, is_nnx_variable

_ARRAY_LIKE = (jax.Array, np.ndarray, np.generic, int, float, complex)


def keep_if_finite(opt_state: Any, new: Tree, old: Tree) -> Tree:
    """Returns `new` if the optimizer applied its last step, and `old` if it skipped it.

    Use it for what the forward pass updates, such as BatchNorm statistics, which an overflow
    would otherwise ruin for good::

        updates, opt_state = optimizer.update(grads, opt_state, params)
        batch_stats = keep_if_finite(opt_state, new_batch_stats, batch_stats)

    Args:
      opt_state: The optimizer state *after* this step's update, in any form that
        `loss_scale_state` accepts.
      new: A pytree of this step's values.
      old: The same pytree from before the step. NNX variables change in place, so take it with
        `nnx.clone`.
    """
    finite = unbatched_state(opt_state, "keep_if_finite").finite
    if _mutable_ids(new) & _mutable_ids(old):
        raise ValueError(
            "keep_if_finite got the same NNX variable or ref in `new` and `old`, so its old value "
            "is lost. Copy it before the step: `old = nnx.clone(nnx.state(model, nnx.BatchStat))`, "
            "or `old = ref[...]`."
        )
    jax.tree.map_with_path(_check_selectable, new, old)
    return select(finite, new, old)


def all_finite(tree: Any, axis_name: Hashable | None) -> jax.Array:
    """Whether every leaf of `tree` is finite, on every device along `axis_name`."""
    finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool).all()
    if axis_name is None:
        return finite
    return jax.lax.pmin(finite.astype(jnp.int32), axis_name) == 1


def select(finite: jax.Array, new: Tree, old: Tree) -> Tree:
    """`new` if `finite`, else `old`. Unlike a `cond`, it fuses, and a GPU never awaits the host."""
    return jax.tree.map(lambda n, o: n if _is_same(n, o) else jnp.where(finite, n, o), new, old)


def _is_same(new: Any, old: Any) -> bool:
    """Spares unchanged leaves a select, which keeps the static leaves of a module static."""
    return new is old or (type(new) is type(old) in (int, float, str) and new == old)


def _mutable_ids(tree: Any) -> set[int]:
    leaves = jax.tree.leaves(tree, is_leaf=is_nnx_variable)
    return {id(x) for x in leaves if is_nnx_variable(x) or isinstance(x, jax.Ref)}


def _check_selectable(path: jax.tree_util.KeyPath, new: Any, old: Any) -> None:
    if _is_same(new, old):
        return
    where = jax.tree_util.keystr(path)
    if not (isinstance(new, _ARRAY_LIKE) and isinstance(old, _ARRAY_LIKE)):
        raise TypeError(
            f"keep_if_finite can only choose between arrays, but new{where} is {new!r} and "
            f"old{where} is {old!r}. Leave this leaf out."
        )
    if np.shape(new) != np.shape(old):
        raise ValueError(
            f"keep_if_finite needs equal shapes, but new{where} has {np.shape(new)} and "
            f"old{where} has {np.shape(old)}. Pass the same state from after and before the step."
        )
