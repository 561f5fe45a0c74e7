"""The Optax wrapper that skips overflowed steps and adjusts the scale."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jmp_rewrite._loss_scaling import schedule, skip, stale, unscaled
from jmp_rewrite._loss_scaling.schedule import DynamicLossScale
from jmp_rewrite._loss_scaling.state import LossScaleState, find_states
from jmp_rewrite._wrappers import (
    by_path,
    has_dtype,
    map_at,
    narrowed_like,
    widened,
    with_extra_args,
)

_ALREADY_WRAPPED = (
    "This optimizer already has loss scaling. Apply with_loss_scaling (or enable) to it once, as "
    "the outermost wrapper."
)


class _LossScaledOptimizer(optax.GradientTransformationExtraArgs):
    """A type of its own, so that a second wrap is refused before `init`."""


def with_loss_scaling(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    loss_scale: str | float | DynamicLossScale = "dynamic",
    *,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` to skip steps that overflow, and to keep the scale that `scaled` uses.

    The result takes true gradients. If any is not finite, it returns zero updates and leaves the
    state of `optimizer` bit-identical. It then adjusts the scale. It warns if, in the same `jit`,
    its gradients come from float16 products with no `scaled` around them, and raises if they
    come from a `scaled` that has not followed a dynamic scale.

    Example:
      >>> optimizer = with_loss_scaling(optax.sgd(0.1))
      >>> opt_state = optimizer.init(jnp.ones(2))
      >>> updates, opt_state = optimizer.update(jnp.array([1.0, jnp.inf]), opt_state)
      >>> print(updates, opt_state.loss_scale)
      [0. 0.] 16384.0

    Args:
      optimizer: The whole optimizer, clipping and `optax.MultiSteps` included: this wrapper must
        be the outermost. Extra arguments of `update` are passed on to it.
      loss_scale: `"dynamic"`, a `DynamicLossScale`, or a number for a fixed scale.
      axis_name: The `shard_map`, `pmap` or `vmap` axis, or tuple of axes, along which `update`
        gets different gradients. All devices along it then skip together. Not needed under a
        sharded `jax.jit`, or once the gradients have been averaged.
    """
    if isinstance(optimizer, _LossScaledOptimizer):
        raise ValueError(_ALREADY_WRAPPED)
    inner = with_extra_args(optimizer, "with_loss_scaling")
    settings = schedule.as_settings(loss_scale)
    warned: set[str] = set()
    guard = stale.Guard()

    def init(params: optax.Params) -> LossScaleState:
        inner_state = inner.init(jax.tree.map(_as_differentiable, params))
        if find_states(inner_state):
            raise ValueError(_ALREADY_WRAPPED)
        state = schedule.initial_state(settings, inner_state)
        guard.note_issued(state.loss_scale)
        return state

    def update(
        updates: optax.Updates,
        state: LossScaleState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, LossScaleState]:
        if not isinstance(state, LossScaleState):
            raise ValueError(
                f"Found no loss scale in this {type(state).__name__}. Pass the state from `init` "
                "of the optimizer that with_loss_scaling returned, not of the one that it wraps."
            )
        if settings.min_scale < settings.max_scale:
            guard.check(updates, state.loss_scale)
        unscaled.check(updates, state.loss_scale, settings, warned)
        # An integer's gradient is float0, on which Optax cannot do arithmetic.
        integers = {path for path, g in by_path(updates).items() if has_dtype(g, jax.dtypes.float0)}
        grads = map_at(integers, lambda _, g: jnp.zeros(g.shape, jnp.float32), updates)
        finite = skip.all_finite(grads, axis_name)
        step = lambda grads: inner.update(grads, state.inner_state, params, **extra_args)
        if _in_float16(grads):  # Their squares would overflow, so the optimizer gets float32.
            as_written = jax.eval_shape(lambda: step(grads))
            steps, inner_state = narrowed_like(step(widened(grads, jnp.float16)), as_written)
        else:
            steps, inner_state = step(grads)
        # Such a step or moment may not fit float16, although the gradients did.
        if narrow := _in_float16((steps, inner_state)):
            finite &= skip.all_finite(narrow, axis_name)
        steps = skip.select(finite, steps, jax.tree.map(jnp.zeros_like, steps))
        # Weak integer zeros, which `optax.apply_updates` adds to any integer without rounding.
        steps = map_at(integers, lambda _, x: jnp.full(x.shape, 0), steps)
        inner_state = skip.select(finite, inner_state, state.inner_state)
        state = schedule.advance(settings, state, finite)._replace(inner_state=inner_state)
        guard.note_issued(state.loss_scale)
        return steps, state

    return _LossScaledOptimizer(init, update)


def _in_float16(tree: object) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if has_dtype(x, jnp.float16)]


def _as_differentiable(param: Any) -> Any:
    """Gives an integer the float32 moments that its first update would, so types stay fixed."""
    is_integer = hasattr(param, "dtype") and any(
        jnp.issubdtype(param.dtype, kind) for kind in (jnp.integer, jnp.bool_)
    )
    return jnp.asarray(param, jnp.float32) if is_integer else param
