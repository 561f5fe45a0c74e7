"""The state of `with_loss_scaling`, and how to find it inside an optimizer state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jmp_rewrite._wrappers import is_nnx_variable


class LossScaleState(NamedTuple):
    """The state of `with_loss_scaling`. Its fields and their order are a checkpoint format.

    Attributes:
      loss_scale: The float32 scale of the next step.
      good_steps: Steps applied since the last skip or the last growth interval.
      finite: Whether the last step was applied. True before the first step.
      skipped: Steps skipped in total. Like the other int32 counters, it saturates.
      consecutive_skips: Steps skipped since the last one that was applied.
      stalled: Whether the last step was skipped with the scale already at its floor.
      inner_state: The state of the wrapped optimizer.
    """

    loss_scale: jax.Array
    good_steps: jax.Array
    finite: jax.Array
    skipped: jax.Array
    consecutive_skips: jax.Array
    stalled: jax.Array
    inner_state: optax.OptState


# These discard their inner state on some steps, and with it the news of an overflow.
_DISCARDING_WRAPPERS = {
    optax.MultiStepsState: (
        "optax.MultiSteps, which accumulates an overflow before it can be skipped. Reorder them: "
        "with_loss_scaling(optax.MultiSteps(optimizer, k))."
    ),
    optax.ApplyIfFiniteState: (
        "optax.apply_if_finite, which hides overflows, so the scale would never fall. Use "
        "with_loss_scaling(optimizer) as the outermost wrapper: it skips those steps itself."
    ),
}


def loss_scale_state(opt_state: Any) -> LossScaleState:
    """Finds the state of `with_loss_scaling` inside an optimizer state.

    Args:
      opt_state: An Optax state, or a pytree that holds one, such as a Flax `TrainState` or an
        `nnx.Optimizer`.

    Returns:
      A named tuple of the scalar arrays `loss_scale`, `good_steps`, `finite` (the last step was
      applied), `skipped`, `consecutive_skips` and `stalled` (it was skipped with the scale at its
      floor), and the wrapped optimizer's `inner_state`.

    Raises:
      ValueError: If there is no such state, more than one, or one inside `optax.MultiSteps` or
        `optax.apply_if_finite`.
    """
    states = find_states(opt_state)
    if not states:
        raise ValueError(
            f"Found no loss scale in this {type(opt_state).__name__}. Wrap the optimizer, "
            "`optimizer = with_loss_scaling(optimizer)`, and pass the state that its `init` or "
            "`update` returns."
        )
    if len(states) > 1:
        raise ValueError(
            f"Found {len(states)} loss scales where one is needed. Pass the state of a single "
            "optimizer, and apply with_loss_scaling to it once, as the outermost wrapper."
        )
    scalars: list[Any]
    *scalars, inner_state = states[0]
    unboxed = (x.get_value() if is_nnx_variable(x) else x for x in scalars)
    return LossScaleState._make([*unboxed, inner_state])


def find_states(tree: Any) -> list[LossScaleState]:
    """Every `LossScaleState` in `tree`, at any depth."""
    kinds = (LossScaleState, *_DISCARDING_WRAPPERS)
    states = []
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kinds)):
        if isinstance(node, LossScaleState):
            states += [node, *find_states(node.inner_state)]
        elif type(node) in _DISCARDING_WRAPPERS and find_states(tuple(node)):
            raise ValueError(f"with_loss_scaling is inside {_DISCARDING_WRAPPERS[type(node)]}")
    return states


def unbatched_state(opt_state: Any, caller: str) -> LossScaleState:
    """`loss_scale_state`, for callers that would broadcast a stack of states wrongly."""
    state = loss_scale_state(opt_state)
    if shape := jnp.shape(state.loss_scale):
        raise ValueError(
            f"{caller} needs one optimizer state, but got a stack of shape {shape}. Call it inside "
            "the pmap, vmap or shard_map, on that device's or member's own state."
        )
    return state
