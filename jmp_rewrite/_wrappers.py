"""What the Optax wrappers share: the optimizer inside them, and work on pytrees."""

import sys
from collections.abc import Callable, Container
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

Tree = TypeVar("Tree")
HALVES = (jnp.bfloat16, jnp.float16)


def with_extra_args(optimizer: Any, wrapper: str) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, ready to go inside the wrapper of this name."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"{wrapper} needs an Optax optimizer, such as optax.adam(1e-3); got {optimizer!r}."
        )
    # MultiSteps takes extra arguments but its type does not say so, and Optax would drop them.
    if isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def is_nnx_variable(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Flax is not a dependency.
    return nnx is not None and isinstance(x, nnx.Variable)


def has_dtype(leaf: object, *dtypes: DTypeLike) -> bool:
    """A leaf need not be an array."""
    return getattr(leaf, "dtype", None) in dtypes


def widened(tree: Tree, half: DTypeLike) -> Tree:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if has_dtype(x, half) else x, tree)


def narrowed_like(tree: Tree, like: object) -> Tree:
    """Casts to half where `like` is half."""
    halves = {path: x.dtype for path, x in by_path(like).items() if has_dtype(x, *HALVES)}
    return map_at(halves, lambda path, x: x.astype(halves[path]), tree)


def by_path(tree: object) -> dict[KeyPath, jax.Array]:
    """Trees are matched by path, as they may differ in holes, `None` and Flax's annotations."""
    return dict(jax.tree.leaves_with_path(tree))


def map_at(paths: Container[KeyPath], fun: Callable[[KeyPath, jax.Array], Any], tree: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, x: fun(path, x) if path in paths else x, tree)


def map_nodes(is_wanted: Callable[[Any], object], fun: Callable[[Any], Any], tree: Tree) -> Tree:
    """Maps over the outermost wanted nodes, and leaves the rest alone."""
    is_leaf = lambda node: bool(is_wanted(node))
    return jax.tree.map(lambda node: fun(node) if is_leaf(node) else node, tree, is_leaf=is_leaf)
