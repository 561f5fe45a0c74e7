"""What the wrappers share: the order that they go in, and a state that is born sharded."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jmp_rewrite._loss_scaling.state import LossScaleState
from jmp_rewrite._optimizers.state import EightBitState, MasterWeightsState, find, is_hole
from jmp_rewrite._wrappers import by_path, is_nnx_variable

State = TypeVar("State")

_OUTERMOST_FIRST: dict[type, str] = {
    LossScaleState: "with_loss_scaling",
    MasterWeightsState: "with_master_weights",
    EightBitState: "with_8bit_state",
}


def check_order(inner_state: optax.OptState, kind: type) -> None:
    """Refuses a wrapper inside that of `kind` that belongs outside it."""
    outer = _OUTERMOST_FIRST[kind]
    for other, inner in _OUTERMOST_FIRST.items():
        if other is kind:
            break
        if find(other, inner_state):
            raise ValueError(
                f"{inner} is inside {outer}. Reorder them: {inner}({outer}(optimizer))."
            )
    if find(kind, inner_state):
        raise ValueError(f"This optimizer already has {outer}. Apply it once.")


def check_state(state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise ValueError(
            f"{_OUTERMOST_FIRST[kind]} got a {type(state).__name__} for its state. Pass the state "
            "from `init` of the optimizer that it returned, and restore a checkpoint with that "
            "state as the target."
        )


def compiled(init: Callable[[optax.Params], State]) -> Callable[[optax.Params], State]:
    """Op by op, `init` would hold all the float32 weights and moments that we exist to avoid."""
    return lambda params: jax.jit(lambda params: init(params))(params)


def sharded_like(params: optax.Params, state: State) -> State:
    """Shards each array of `state` like the parameter whose path ends its own.

    Under `jit`, XLA replicates zeros, which depend on nothing. So make them depend on it.
    """
    never = jax.lax.optimization_barrier(False)
    arrays = by_path(params)

    def shard(path: jax.tree_util.KeyPath, x: Any) -> Any:
        for start in range(len(path) + 1):
            param = arrays.get(path[start:])
            if param is not None and param.ndim and _is_alike(x, param):
                return jnp.where(never, param.astype(x.dtype), x)
        return x

    return jax.tree.map_with_path(shard, state)


def _is_alike(x: Any, param: jax.Array) -> bool:
    is_real = lambda dtype: any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer))
    return jnp.shape(x) == param.shape and is_real(x.dtype) and is_real(param.dtype)


class _TypedHole(optax.MaskedNode):
    """A `MaskedNode` that is stored as one, for trainers that ask each variable for its dtype."""

    dtype = jnp.dtype(bool)


def with_typed_holes(params: optax.Params, tree: optax.Params) -> optax.Params:
    """Gives a dtype to each NNX variable of `tree` that has a hole where `params` has an array."""

    def visit(param: Any, node: Any) -> Any:
        if is_nnx_variable(param) and jax.tree.leaves(param) and not jax.tree.leaves(node):
            return jax.tree.map(lambda _: _TypedHole(), node, is_leaf=is_hole)
        return node

    return jax.tree.map(visit, params, tree, is_leaf=is_nnx_variable)


def map_to_pair(
    fun: Callable[..., tuple[Any, Any]],
    tree: Any,
    *rest: Any,
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[Any, Any]:
    """`jax.tree.map` for a function with two results. It returns a tree of each."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    pairs = list(map(fun, leaves, *map(structure.flatten_up_to, rest)))
    return structure.unflatten(a for a, _ in pairs), structure.unflatten(b for _, b in pairs)
