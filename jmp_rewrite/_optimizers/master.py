"""The Optax wrapper that trains bfloat16 parameters as float32 weights."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from jmp_rewrite._optimizers import noise, remainders, surroundings, wrapping
from jmp_rewrite._optimizers.state import MasterWeightsState, find, is_hole
from jmp_rewrite._wrappers import has_dtype, widened, with_extra_args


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
        `with_loss_scaling`, and Optax wrappers that leave the updates alone, go outside. `update`
        needs `params`, and passes extra arguments on.
      bits: The bits of a whole weight. 32 is float32. 24 saves a byte, and rounds at random.
    """
    inner = with_extra_args(optimizer, "with_master_weights")
    if not isinstance(bits, int) or bits not in remainders.DTYPES:
        raise ValueError(f"bits must be 32 or 24, the size of a whole weight; got {bits!r}.")
    dtype = remainders.DTYPES[bits]

    @wrapping.compiled
    def init(params: optax.Params) -> MasterWeightsState:
        jax.tree.map_with_path(_refuse_float16, params)
        inner_state = inner.init(widened(params, jnp.bfloat16))
        wrapping.check_order(inner_state, MasterWeightsState)
        zeros = lambda p: jnp.zeros_like(p, dtype) if _is_half(p) else optax.MaskedNode()
        rest = wrapping.with_typed_holes(params, jax.tree.map(zeros, params))
        state = MasterWeightsState(jnp.zeros((), jnp.uint32), rest, inner_state)
        return wrapping.sharded_like(params, state)

    def update(
        updates: optax.Updates,
        state: MasterWeightsState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, MasterWeightsState]:
        wrapping.check_state(state, MasterWeightsState)
        surroundings.check(sys._getframe(1))
        if params is None:
            raise ValueError(
                "with_master_weights needs the parameters, which hold the upper bits of each "
                "weight. Call optimizer.update(grads, opt_state, params)."
            )
        check = functools.partial(_check_parameter, bits)
        jax.tree.map_with_path(check, state.remainders, params, is_leaf=_is_absent)
        join = lambda rest, param: param if _is_absent(rest) else remainders.join(param, rest)
        weights = jax.tree.map(join, state.remainders, params, is_leaf=_is_absent)
        grads = widened(updates, jnp.bfloat16)
        steps, inner_state = inner.update(grads, state.inner_state, weights, **extra_args)
        # Inverted, so that `with_8bit_state` draws other noise. All arrays share it, so that XLA
        # compiles one kernel for each shape.
        seed, step_dtype = next(noise.seeds(~state.rounding_seed)), _step_dtype(params)

        def advance(remainder: Any, param: Any, step: Any) -> tuple[Any, Any]:
            if remainder is None and _is_half(param) and step is not None:
                raise TypeError(
                    "with_master_weights got a gradient for a bfloat16 parameter that was None "
                    "when the optimizer's `init` saw it. Pass `init` all that is trained."
                )
            if _is_absent(remainder) or step is None:
                return step, remainder
            return remainders.advance(param, remainder, step, seed, step_dtype)

        steps, rest = wrapping.map_to_pair(
            advance, state.remainders, params, steps, is_leaf=_is_absent
        )
        return steps, MasterWeightsState(state.rounding_seed + 1, rest, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _step_dtype(params: optax.Params) -> DTypeLike:
    """Only a float32 step always lands on the new parameter, but Equinox does not cast the sum."""
    equinox = sys.modules.get("equinox")  # It is not a dependency.
    return jnp.bfloat16 if equinox and find(equinox.Module, params) else jnp.float32


def _is_absent(remainder: Any) -> bool:
    """It is None for what Equinox filtered out before `init`, which `params` may still hold."""
    return remainder is None or is_hole(remainder)


def _is_half(x: object) -> bool:
    return has_dtype(x, jnp.bfloat16)


def _refuse_float16(path: KeyPath, param: Any) -> None:
    if has_dtype(param, jnp.float16):
        raise TypeError(
            f"with_master_weights needs bfloat16 parameters, which are the upper half of a "
            f"float32, but params{keystr(path)} is float16. Store it in bfloat16 or float32. "
            "autocast can still compute in float16."
        )


def _check_parameter(bits: int, path: KeyPath, remainder: Any, param: Any) -> None:
    if remainder is None:
        return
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
        remainders.check_dtype(remainder, f"params{keystr(path)}")
        raise TypeError(
            f"The remainder of params{keystr(path)} is {remainder.dtype}, but with_master_weights "
            f"needs {remainders.DTYPES[bits]} for bits={bits}. Use the `bits` that this state was "
            "saved with."
        )
