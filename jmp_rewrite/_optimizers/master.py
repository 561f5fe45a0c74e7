"""The Optax wrapper that trains bfloat16 parameters as float32 weights."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from jmp_rewrite._extra_args import with_extra_args
from jmp_rewrite._optimizers import noise, remainders, wrapping
from jmp_rewrite._optimizers.state import MasterWeightsState, find, is_hole


def with_master_weights(
    optimizer: optax.GradientTransformation | optax.MultiSteps, *, bits: int = 32
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` to train bfloat16 parameters without losing small updates.

    The state holds only the bits that the parameters lack, so `optimizer` sees float32 weights
    and gradients. Apply the updates as they are, with `optax.apply_updates`. Parameters of other
    dtypes pass through.

    Example:
      >>> optimizer = with_master_weights(optax.sgd(2**-10))
      >>> params = jnp.ones(1, jnp.bfloat16)
      >>> updates, opt_state = optimizer.update(params, optimizer.init(params), params)
      >>> params = optax.apply_updates(params, updates)
      >>> print(params, master_weights(params, opt_state))
      [1] [0.99902344]

    Args:
      optimizer: The whole optimizer, with its learning rate, clipping and `with_8bit_state`. Only
        `with_loss_scaling` goes outside. Extra arguments of `update` are passed on.
      bits: The bits of a whole weight. 32 is float32. 24 saves a byte, and rounds at random.
    """
    inner = with_extra_args(optimizer, "with_master_weights")
    if not isinstance(bits, int) or bits not in remainders.DTYPES:
        raise ValueError(f"bits must be 32 or 24, the size of a whole weight; got {bits!r}.")
    dtype = remainders.DTYPES[bits]

    @wrapping.compiled
    def init(params: optax.Params) -> MasterWeightsState:
        jax.tree.map_with_path(_refuse_float16, params)
        inner_state = inner.init(jax.tree.map(_widen, params))
        wrapping.check_order(inner_state, MasterWeightsState)
        zeros = lambda p: jnp.zeros_like(p, dtype) if _is_half(p) else optax.MaskedNode()
        state = MasterWeightsState(
            jnp.zeros((), jnp.uint32), jax.tree.map(zeros, params), inner_state
        )
        return wrapping.sharded_like(params, state)

    def update(
        updates: optax.Updates,
        state: MasterWeightsState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, MasterWeightsState]:
        wrapping.check_state(state, MasterWeightsState)
        wrapping.check_updates_are_final(sys._getframe(1))
        if params is None:
            raise ValueError(
                "with_master_weights needs the parameters, which hold the upper bits of each "
                "weight. Call optimizer.update(grads, opt_state, params)."
            )
        check = functools.partial(_check_parameter, bits)
        jax.tree.map_with_path(check, params, state.remainders)
        join = lambda param, rest: param if is_hole(rest) else remainders.join(param, rest)
        weights, grads = jax.tree.map(join, params, state.remainders), jax.tree.map(_widen, updates)
        steps, inner_state = inner.update(grads, state.inner_state, weights, **extra_args)
        # Inverted, so that `with_8bit_state` draws other noise.
        seeds, step_dtype = noise.seeds(~state.rounding_seed), _step_dtype(params)

        def advance(param: Any, remainder: Any, step: Any) -> tuple[Any, Any]:
            if is_hole(remainder) or step is None:
                return step, remainder
            return remainders.advance(param, remainder, step, next(seeds), step_dtype)

        steps, rest = wrapping.map_to_pair(advance, params, state.remainders, steps)
        return steps, MasterWeightsState(state.rounding_seed + 1, rest, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _step_dtype(params: optax.Params) -> DTypeLike:
    """Only a float32 step always lands on the new parameter, but Equinox does not cast the sum."""
    equinox = sys.modules.get("equinox")  # It is not a dependency.
    return jnp.bfloat16 if equinox and find(equinox.Module, params) else jnp.float32


def _is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.bfloat16


def _widen(x: Any) -> Any:
    return x.astype(jnp.float32) if _is_half(x) else x


def _refuse_float16(path: KeyPath, param: Any) -> None:
    if getattr(param, "dtype", None) == jnp.float16:
        raise TypeError(
            f"with_master_weights needs bfloat16 parameters, which are the upper half of a "
            f"float32, but params{keystr(path)} is float16. Store it in bfloat16 or float32. "
            "autocast can still compute in float16."
        )


def _check_parameter(bits: int, path: KeyPath, param: Any, remainder: Any) -> None:
    _refuse_float16(path, param)
    if is_hole(remainder):
        if _is_half(param):
            raise TypeError(
                f"params{keystr(path)} is bfloat16, but it was not when the optimizer's `init` "
                "saw it. Cast the parameters first. To keep all the bits of float32 weights, then "
                "call set_master_weights(params, opt_state, weights)."
            )
    elif not _is_half(param):
        raise TypeError(
            f"params{keystr(path)} is {jnp.result_type(param)}, but it was bfloat16 when the "
            "optimizer's `init` saw it. Apply updates with optax.apply_updates: `param + update` "
            "promotes it."
        )
    elif remainder.dtype != remainders.DTYPES[bits]:
        raise TypeError(
            f"The remainder of params{keystr(path)} is {remainder.dtype}, but bits={bits} needs "
            f"{remainders.DTYPES[bits]}. Use the `bits` that this state was saved with."
        )
