"""Reading and writing the float32 weights that parameters and their optimizer's state share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jmp_rewrite._optimizers import remainders
from jmp_rewrite._optimizers.state import MasterWeightsState, find
from jmp_rewrite._wrappers import has_dtype, is_nnx_variable, map_nodes, widened

Params = TypeVar("Params")
State = TypeVar("State")

# The field in which an optimizer holds a copy of the weights, which it steers them by. They go by
# name, as Optax does not export every type.
_COPIES = {
    "COCOBState": "init_particles",
    "DoGState": "init_params",
    "DoWGState": "init_params",
    "MadgradState": "x0",
    "MechanicState": "x0",
    "ProdigyState": "params0",
    "ScaleByDistanceOverGradientsState": "init_params",
    "ScheduleFreeState": "z",
}


class _Stored(NamedTuple):
    """The two parts of the weights, by name."""

    params: dict[str, Any]
    remainders: dict[str, jax.Array]

    def weight(self, name: str) -> Any:
        param, rest = self.params[name], self.remainders.get(name)
        return widened(param, jnp.bfloat16) if rest is None else remainders.join(param, rest)


def master_weights(params: Params, opt_state: Any) -> Params:
    """The float32 weights that `with_master_weights` is training, for a checkpoint or an export.

    Args:
      params: The parameters, from the same step as `opt_state`. Those that are not bfloat16 are
        returned as they are.
      opt_state: An Optax state, or a pytree that holds one, such as a Flax `TrainState` or an
        `nnx.Optimizer`.
    """
    stored = _Stored(_by_name(params), _remainders(params, opt_state))
    return _map_named(lambda name, _: stored.weight(name), params)


def set_master_weights(params: Params, opt_state: State, weights: Params) -> tuple[Params, State]:
    """The inverse of `master_weights`. It starts a run from float32 weights with no bit lost.

    Example:
      >>> weights = jnp.array([1.001, 3.14159])
      >>> params = weights.astype(jnp.bfloat16)
      >>> opt_state = with_master_weights(optax.adam(1e-3)).init(params)
      >>> params, opt_state = set_master_weights(params, opt_state, weights)
      >>> print(params, master_weights(params, opt_state))
      [1 3.14062] [1.001   3.14159]

    Args:
      params: The parameters, or their `jax.ShapeDtypeStruct`s. They give dtypes and shardings.
      opt_state: Their optimizer's state, in any form that `master_weights` accepts.
      weights: A pytree like `params`. With `bits=24` they are rounded to that.

    Returns:
      The parameters and the state to go on with. Use both: a cast breaks ties another way. An
      optimizer's own copy of the weights, such as a schedule-free one's, moves with them.
    """
    before, given = _remainders(params, opt_state), _by_name(weights)
    found = dict(before)

    def store(name: str, param: Any) -> Any:
        if not hasattr(param, "dtype"):
            return param
        if name not in given or jnp.shape(given[name]) != param.shape:
            has = f"shape {jnp.shape(given[name])}" if name in given else "nothing"
            raise ValueError(
                f"set_master_weights needs weights like the parameters, but {name!r} has shape "
                f"{param.shape} in params and {has} in weights."
            )
        is_placed = not isinstance(param, jax.core.Tracer) and getattr(param, "committed", True)
        weight = jax.device_put(
            given[name], getattr(param, "sharding", None) if is_placed else None
        )
        if name not in found:
            return weight.astype(param.dtype)
        param, found[name] = remainders.split(weight, found[name].dtype)
        return param

    new_params = _map_named(store, params)
    old, new = _Stored(_by_name(params), before), _Stored(_by_name(new_params), found)

    def refill(state: MasterWeightsState) -> MasterWeightsState:
        return state._replace(
            remainders=_map_named(lambda name, _: found[name], state.remainders),
            inner_state=_move_copies(state, old, new),
        )

    return new_params, map_nodes(lambda x: isinstance(x, MasterWeightsState), refill, opt_state)


def _move_copies(state: MasterWeightsState, old: _Stored, new: _Stored) -> optax.OptState:
    """The inner state, with its copies of the weights as far from the new ones as from the old."""
    has_copy = lambda node: type(node).__name__ in _COPIES
    if not any(map(has_copy, jax.tree.leaves(state.inner_state, is_leaf=has_copy))):
        return state.inner_state
    is_fresh = jnp.all(jax.tree.leaves(state.rounding_seed)[0] == 0)
    has_shapes = any(isinstance(x, jax.ShapeDtypeStruct) for x in old.params.values())
    is_template = has_shapes or _only_parameters_differ(old, new)

    def move(name: str, copy: jax.Array) -> jax.Array:
        if name not in new.params or new.params[name].shape != copy.shape:
            raise ValueError(
                "set_master_weights cannot match this optimizer's own copy of the weights to the "
                "parameters. Remove what reshapes them, such as optax.flatten."
            )
        weight = new.weight(name)
        shift = 0 if has_shapes else jnp.where(is_template, 0, weight - old.weight(name))
        return jnp.where(is_fresh, weight, copy + shift).astype(copy.dtype)

    def visit(node: Any) -> Any:
        field = _COPIES[type(node).__name__]
        node = node._make(map_nodes(has_copy, visit, list(node)))  # One may wrap another.
        return node._replace(**{field: _map_named(move, getattr(node, field))})

    return map_nodes(has_copy, visit, state.inner_state)


def _only_parameters_differ(old: _Stored, new: _Stored) -> jax.Array:
    """Whether the state was saved with the new weights, so the old parameters are not its own."""
    same = lambda a, b: jnp.array([jnp.all(a[n] == b[n]) for n in new.remainders], bool).all()
    return same(old.remainders, new.remainders) & ~same(old.params, new.params)


def _remainders(params: Any, opt_state: Any) -> dict[str, jax.Array]:
    """The remainders by name, of one wrapper or of several under masks."""
    if not (states := find(MasterWeightsState, opt_state)):
        raise ValueError(
            f"Found no master weights in this {type(opt_state).__name__}. Wrap the optimizer, "
            "`optimizer = with_master_weights(optimizer)`, and pass the state that its `init` or "
            "`update` returns."
        )
    found, by_name = {}, _by_name(params)
    for state in states:
        for name, remainder in _by_name(state.remainders).items():
            if name in found:
                raise ValueError(
                    f"Found two master weights for {name!r}. Pass the state of a single optimizer."
                )
            param: Any = by_name.get(name)
            if not has_dtype(param, jnp.bfloat16) or param.shape != remainder.shape:
                raise ValueError(
                    f"This state is for a bfloat16 parameter {name!r} of shape {remainder.shape}, "
                    "and params has none. Pass the parameters that the optimizer's `update` gets."
                )
            remainders.check_dtype(remainder, repr(name))
            found[name] = remainder
    return found


def _map_named(fun: Callable[[str, Any], Any], tree: Params) -> Params:
    """Maps over names and leaves. An NNX model, its state and its pure dict give the same names."""

    def visit(path: jax.tree_util.KeyPath, node: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return jax.tree.map(lambda leaf: fun(name, leaf), node)

    return jax.tree.map_with_path(visit, tree, is_leaf=is_nnx_variable)


def _by_name(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    _map_named(leaves.setdefault, tree)
    return leaves
