"""Refuses the Optax transformations around `with_master_weights` that would spoil its training.

Its updates are 0 or one step of bfloat16, and its state has counted them, so whatever edits them
stops training. Optax tells a transformation nothing of what is around it: this reads the stack.
"""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from jmp_rewrite._optimizers.state import MasterWeightsState, find
from jmp_rewrite._wrappers import by_path, has_dtype

# They pass each parameter on as it is, and keep or drop its update together with the new state.
_HARMLESS = {"MultiSteps", "masked", "partition", "with_extra_args_support"}


def check(frame: FrameType | None) -> None:
    """Checks each of Optax's frames from `frame` outwards, whatever lies between them."""
    while frame and frame.f_code is not _untouched_by.__code__:
        if frame.f_globals.get("__name__", "").startswith("optax."):
            name = frame.f_code.co_qualname.partition(".")[0]
            if fault := _fault(name, frame.f_locals):
                raise ValueError(
                    f"with_master_weights is inside {name}, which {fault}. Reorder them: "
                    f"with_master_weights({name}(...))."
                )
        frame = frame.f_back


def _fault(name: str, variables: Mapping[str, Any]) -> str | None:
    """What is wrong with a wrapper. One that is unknown, or that Optax has rewritten, is wrong."""
    match name, variables:
        case _ if name in _HARMLESS:
            return None
        case "inject_hyperparams", {"dtype": dtype}:
            if jnp.dtype(dtype).itemsize >= 4:
                return None
            return (
                f"rounds hyperparameters to {jnp.dtype(dtype)}, so that 0.999 can become 1, unless "
                "it is given hyperparam_dtype=jnp.float32"
            )
        case "chain", {"update_fns": fns, "state": states, "new_state": done}:
            return _fault_of_chain(fns, states, len(done), variables)
        case "named_chain", {"transforms": links, "state": states, "new_state": done}:
            fns, states = zip(*((link.update, states[key]) for key, link in links), strict=True)
            return _fault_of_chain(fns, states, len(done), variables)
    return "may change the parameters that it sees, or the updates that its state has counted"


def _fault_of_chain(
    fns: Sequence[optax.TransformUpdateExtraArgsFn],
    states: Sequence[optax.OptState],
    position: int,
    variables: Mapping[str, Any],
) -> str | None:
    """Other links may do anything to other parameters, as they do under masks."""
    wrapped = find(MasterWeightsState, states[position])
    ours = {path for state in wrapped for path in by_path(state.remainders)}
    for path, x in by_path(states[:position]).items():
        if has_dtype(x, jnp.bfloat16) and any(path[i:] in ours for i in range(len(path) + 1)):
            return f"keeps state{keystr(path)} in bfloat16, where its small changes are lost"
    later = list(zip(fns, states, strict=True))[position + 1 :]
    if later and not ours <= _untouched_by(later, variables):
        return "would change its updates after it has counted them in its state"
    return None


def _untouched_by(
    links: Sequence[tuple[optax.TransformUpdateExtraArgsFn, optax.OptState]],
    variables: Mapping[str, Any],
) -> set[KeyPath]:
    """The paths of the updates that `links` return as they got them. `check` stops at this call."""
    untouched: set[KeyPath] = set()

    def run(updates: optax.Updates) -> None:
        given = by_path(updates)
        for update, state in links:
            updates, _ = update(updates, state, variables["params"], **variables["extra_args"])
        untouched.update(p for p, x in by_path(updates).items() if x is given.get(p))

    jax.eval_shape(run, variables["updates"])
    return untouched
