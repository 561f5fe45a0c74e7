"""Switches outside a function's own `autocast` arguments, and the precedence among them all.

Each is a `jax.make_user_context`, which is part of jit's cache key: flipping one retraces.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, overload

import jax
import optax
from jax.typing import DTypeLike

from jmp_rewrite._ir import marks
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._loss_scaling import DynamicLossScale, with_loss_scaling
from jmp_rewrite._policy import FULL_DTYPES, HALF_DTYPES, Policy, check_policy, dtype_name

_enabled = jax.make_user_context(Policy())  # Process-wide; None after disable().
_scope = jax.make_user_context(None)  # A Policy, or a dtype name over the enabled one.
_full_precision = jax.make_user_context(False)


@overload
def enable(
    optimizer: None = None, *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> None: ...
@overload
def enable(
    optimizer: optax.GradientTransformation,
    loss_scale: str | float | DynamicLossScale = "dynamic",
    *,
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
) -> optax.GradientTransformationExtraArgs: ...
def enable(
    optimizer: optax.GradientTransformation | None = None,
    loss_scale: Any = "dynamic",
    *,
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
) -> optax.GradientTransformationExtraArgs | None:
    """Sets the process-wide policy of `autocast` functions that name none, and undoes `disable`.

    Returns:
        `with_loss_scaling(optimizer, loss_scale)`, or `None` without an optimizer.
    """
    check_policy(policy)
    if optimizer is None and loss_scale != "dynamic":
        raise ValueError("loss_scale has no optimizer to apply to: enable(optimizer, loss_scale).")
    policy = _with_dtype(policy or Policy(), dtype)
    wrapped = None if optimizer is None else with_loss_scaling(optimizer, loss_scale)
    _enabled.set_global(policy)
    return wrapped


def disable() -> None:
    """Makes every `autocast` function run as written, until `enable`. Loss scaling goes on.

    Functions that `jax.jit` has cached are traced again. Those compiled ahead of time or exported
    stay as they are.
    """
    _enabled.set_global(None)


def policy_scope(dtype_or_policy: DTypeLike | Policy) -> contextlib.AbstractContextManager[None]:
    """Sets this thread's default policy. `"float32"` and `"float64"` turn every rewrite off.

    Raises:
        ValueError: On entry, if `enable` was given a different half dtype.
    """
    if isinstance(dtype_or_policy, Policy):
        return _enter_scope(dtype_or_policy, dtype_or_policy.dtype)
    name = dtype_name(dtype_or_policy)
    return _enter_scope(name, name)


@contextlib.contextmanager
def _enter_scope(scope: Policy | str, dtype: str) -> Iterator[None]:
    enabled = _enabled.value.dtype if _enabled.value else None
    if dtype in HALF_DTYPES and enabled in HALF_DTYPES and dtype != enabled:
        raise ValueError(
            f"Cannot open a {dtype} scope: {enabled} has already been enabled for this process. "
            f"Call enable(dtype={dtype!r}), or pass dtype= to the autocast that needs it."
        )
    with full_precision() if dtype in FULL_DTYPES else _scope(scope):
        yield


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    with _full_precision(True), marks.marking(Reason.FULL_PRECISION):
        yield


def full_precision(fun: Callable[..., Any] | None = None, /) -> Any:
    """Keeps what it covers in float32, in the backward pass too.

    A context manager and a decorator, for use inside the model. It changes nothing where there is
    no `autocast`.

        with amp.full_precision():
            logits = hidden @ embedding.T
    """
    return _in_full_precision() if fun is None else _in_full_precision()(fun)


def switched_off() -> bool:
    return _enabled.value is None or _full_precision.value


def current_policy(dtype: DTypeLike | None, policy: Policy | None) -> Policy:
    """The policy for these `autocast` arguments. Its dtype may still be "auto"."""
    if policy is None:
        scope, enabled = _scope.value, _enabled.value or Policy()
        policy = scope if isinstance(scope, Policy) else _with_dtype(enabled, scope)
    return _with_dtype(policy, dtype)


def _with_dtype(policy: Policy, dtype: DTypeLike | None) -> Policy:
    return policy if dtype is None else dataclasses.replace(policy, dtype=dtype)  # type: ignore[arg-type]
