"""The `autocast` decorator."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
from jax.typing import DTypeLike

from jmp_rewrite import _boundary, _switches, _warnings
from jmp_rewrite._devices import Device, cpu_has_bfloat16_units, preferred_dtype
from jmp_rewrite._ir import marks
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._loss_scaling import is_scaling, unscaled
from jmp_rewrite._policy import FULL_DTYPES, Policy, check_policy, dtype_name
from jmp_rewrite._rewrite import Rewrite, run_widened
from jmp_rewrite._warn_once import warn_once

_P = ParamSpec("_P")
_R = TypeVar("_R")

# While a tool traces: from each outermost `Autocast` and its function, to what runs in their place.
interceptor = jax.make_user_context(None)


@overload
def autocast(
    fun: Callable[_P, _R],
    /,
    *,
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
    half_inputs: bool = False,
) -> Callable[_P, _R]: ...
@overload
def autocast(
    *, dtype: DTypeLike | None = None, policy: Policy | None = None, half_inputs: bool = False
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def autocast(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
    half_inputs: bool = False,
) -> Callable[..., Any]:
    """Rewrites a float32 function to run its matmuls and convolutions in half precision.

    Other arithmetic stays float32, and so do the parameters, the outputs and the gradients. `fun`
    is traced, so it must be pure, as for `jax.jit`.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> dot = amp.autocast(jnp.dot, dtype="bfloat16")
        >>> dot(jnp.full((2, 8), 1.003, "float32"), jnp.ones(8))  # bfloat16 rounds 1.003 to 1.
        Array([8., 8.], dtype=float32)

    Args:
        fun: Any callable. One that is a pytree, like an Equinox module, stays a pytree. Leaves of
            its arguments that are neither JAX arrays nor floating NumPy arrays are not traced.
            Without `fun`, the result is a decorator.
        dtype: `"bfloat16"`, `"float16"`, `"float8"`, `"auto"`, or `"float32"` for no rewrite. It
            overrides the policy's.
        policy: Defaults to that of `policy_scope`, then that of `enable`, then `Policy()`.
        half_inputs: Whether float32 code may be given half arguments, such as those from
            `cast_inputs`. They are traced as float32, and not widened in memory. An output that
            is such an argument, or an in-place update of one, comes back in its dtype, and so does
            its gradient. That holds when the rewrite is off, too.

    Returns:
        A function with the signature and the output types of `fun`.
    """
    call = Autocast.checked(dtype, policy, half_inputs)
    if fun is None:
        return functools.partial(autocast, dtype=dtype, policy=policy, half_inputs=half_inputs)
    return _boundary.wrap(fun, call)


@dataclasses.dataclass(frozen=True)
class Autocast:
    """The arguments of one `autocast`, and the call that they make."""

    dtype: str | None
    policy: Policy | None
    warned: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)
    half_inputs: bool = False

    @classmethod
    def checked(
        cls, dtype: DTypeLike | None, policy: Policy | None, half_inputs: bool = False
    ) -> "Autocast":
        check_policy(policy)
        if not isinstance(half_inputs, bool):
            raise TypeError(f"half_inputs must be True or False, got {half_inputs!r}.")
        return cls(None if dtype is None else dtype_name(dtype), policy, half_inputs=half_inputs)

    def over(self, inner: "Autocast") -> "Autocast":
        """These arguments where they are given, and otherwise those of `inner`."""
        names_dtype = self.policy is not None and self.policy.dtype != "auto"
        dtype = self.dtype or (None if names_dtype else inner.dtype)
        return Autocast(
            dtype, self.policy or inner.policy, self.warned, self.half_inputs or inner.half_inputs
        )

    def __call__(
        self, fun: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        requested = _switches.current_policy(self.dtype, self.policy)
        if (intercept := interceptor.value) and requested.dtype not in FULL_DTYPES:
            with interceptor(None):
                return intercept(self, fun)(*args, **kwargs)
        bare = self.dtype is None and self.policy is None
        if _switches.switched_off() or (bare and marks.enclosing() in (True, requested)):
            return self._as_written(fun, args, kwargs)
        policy = self.resolve_auto(requested)
        if policy.dtype in FULL_DTYPES:
            with marks.marking(Reason.INNER_AUTOCAST):
                return self._as_written(fun, args, kwargs)
        with marks.tracing(requested if bare else True), unscaled.undecided() as unscaled_updates:
            traced = self._trace(fun, args, kwargs)
        rewritten = Rewrite(traced, policy)
        for message in (*_warnings.about_policy(policy), *rewritten.warnings):
            self._warn(message)
        if unscaled_updates and _warnings.has_float16_gradients(rewritten.plan):
            self._warn(unscaled.MESSAGE)
        with marks.marking(Reason.INNER_AUTOCAST):
            outputs = rewritten(traced.inputs)
        return traced.finish(outputs)

    def _as_written(self, fun: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self.half_inputs and not _boundary.takes_quantized(fun, args, kwargs):
            return fun(*args, **kwargs)
        traced = self._trace(fun, args, kwargs)
        return traced.finish(run_widened(traced))

    def _trace(self, fun: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _boundary.Traced:
        try:
            return _boundary.trace(fun, args, kwargs, widen=self.half_inputs, expand=True)
        except (TypeError, ValueError) as error:
            if not self.half_inputs and any(
                map(_boundary.is_half, jax.tree.leaves((fun, args, kwargs)))
            ):
                with contextlib.suppress(Exception):  # The first error is the one to show.
                    _boundary.trace(fun, args, kwargs, widen=True, expand=True)
                    error.add_note(
                        "To run float32 code on half arguments, use autocast(half_inputs=True)."
                    )
            raise

    def resolved_policy(self) -> Policy:
        return self.resolve_auto(_switches.current_policy(self.dtype, self.policy))

    def resolve_auto(self, policy: Policy) -> Policy:
        if policy.dtype != "auto":
            return policy
        device = Device.named(policy.device)
        dtype = preferred_dtype(device)
        if dtype is None and device.platform == "cpu" and cpu_has_bfloat16_units():
            self._warn(
                "This device has no fast half dtype for every op, so autocast runs the function as "
                "written. But this CPU has bfloat16 instructions, which speed up matmuls from JAX "
                "0.12: pass dtype='bfloat16', and measure it with compare."
            )
        elif dtype is None:
            self._warn(
                "This device has no fast half dtype, so autocast runs the function as written. "
                "To rewrite it anyway, pass dtype='bfloat16' or dtype='float16'."
            )
        elif dtype == "float16" and not is_scaling():
            self._warn(
                "autocast chose float16 for this device, in which small gradients underflow. "
                "To train, use with_loss_scaling(optimizer) and scaled(loss_fn, opt_state). For "
                "inference, pass dtype='float16' to silence this."
            )
        return dataclasses.replace(policy, dtype="float32" if dtype is None else dtype.name)

    def _warn(self, message: str) -> None:
        warn_once(message, self.warned)
