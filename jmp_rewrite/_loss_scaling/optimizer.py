"""The Optax wrapper that skips overflowed steps and adjusts the scale."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jmp_rewrite._extra_args import with_extra_args
from jmp_rewrite._loss_scaling import schedule, skip, stale, unscaled
from jmp_rewrite._loss_scaling.schedule import DynamicLossScale
from jmp_rewrite._loss_scaling.state import LossScaleState, find_states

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
        grads = jax.tree.map(lambda g: _float_zeros(g) if _is_float0(g) else g, updates)
        finite = skip.all_finite(grads, axis_name)
        steps, inner_state = _update_in_range(inner, grads, state.inner_state, params, extra_args)
        # Such a step or moment may not fit float16, although the gradients did.
        if narrow := list(filter(_is_float16, jax.tree.leaves((steps, inner_state)))):
            finite &= skip.all_finite(narrow, axis_name)
        steps = skip.select(finite, steps, jax.tree.map(jnp.zeros_like, steps))
        if any(map(_is_float0, jax.tree.leaves(updates))):
            # Weak integer zeros, which `optax.apply_updates` adds to any integer without rounding.
            steps = jax.tree.map(
                lambda g, step: jnp.full(g.shape, 0) if _is_float0(g) else step, updates, steps
            )
        inner_state = skip.select(finite, inner_state, state.inner_state)
        state = schedule.advance(settings, state, finite)._replace(inner_state=inner_state)
        guard.note_issued(state.loss_scale)
        return steps, state

    return _LossScaledOptimizer(init, update)


def _update_in_range(
    inner: optax.GradientTransformationExtraArgs,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    extra_args: dict[str, Any],
) -> tuple[optax.Updates, optax.OptState]:
    """Runs the optimizer on float16 gradients in float32, where their squares do not overflow."""
    if not any(map(_is_float16, jax.tree.leaves(grads))):
        return inner.update(grads, state, params, **extra_args)
    as_written = jax.eval_shape(lambda: inner.update(grads, state, params, **extra_args))
    wide = jax.tree.map(lambda g: g.astype(jnp.float32) if _is_float16(g) else g, grads)
    return jax.tree.map(
        lambda x, like: x.astype(like.dtype) if _is_float16(like) else x,
        inner.update(wide, state, params, **extra_args),
        as_written,
    )


def _is_float16(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.float16


def _is_float0(x: Any) -> bool:
    return getattr(x, "dtype", None) == jax.dtypes.float0


def _float_zeros(x: Any) -> jax.Array:
    """Stands in for the float0 gradient of an integer, on which Optax cannot do arithmetic."""
    return jnp.zeros(x.shape, jnp.float32)


def _as_differentiable(param: Any) -> Any:
    """Gives an integer the float32 moments that its first update would, so types stay fixed."""
    is_integer = hasattr(param, "dtype") and any(
        jnp.issubdtype(param.dtype, kind) for kind in (jnp.integer, jnp.bool_)
    )
    return jnp.asarray(param, jnp.float32) if is_integer else param
