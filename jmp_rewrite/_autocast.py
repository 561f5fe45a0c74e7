"""The `autocast` decorator."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from jax.extend.core import Jaxpr
from jax.typing import DTypeLike

from jmp_rewrite import _boundary, _switches
from jmp_rewrite._devices import preferred_dtype
from jmp_rewrite._loss_scaling import is_scaling
from jmp_rewrite._policy import FULL_DTYPES, Policy, check_policy, dtype_name
from jmp_rewrite._rewrite import marks, paths
from jmp_rewrite._rewrite.emit import emit_function
from jmp_rewrite._rewrite.facts import Rules
from jmp_rewrite._rewrite.plan import Plan, plan_function

_P = ParamSpec("_P")
_R = TypeVar("_R")


@overload
def autocast(
    fun: Callable[_P, _R], /, *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> Callable[_P, _R]: ...
@overload
def autocast(
    *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def autocast(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
) -> Callable[..., Any]:
    """Rewrites a float32 function to run its matmuls and convolutions in half precision.

    Other arithmetic stays float32, and so do the parameters, the outputs and the gradients. `fun`
    is traced, so it must be pure, as for `jax.jit`.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> square = amp.autocast(lambda x: x @ x, dtype="bfloat16")
        >>> square(jnp.array([[1.01]]))
        Array([[1.015625]], dtype=float32)

    Args:
        fun: Any callable. One that is a pytree, like an Equinox module, stays a pytree.
        dtype: `"bfloat16"`, `"float16"`, `"auto"`, or `"float32"` for no rewrite. It overrides
            the policy's.
        policy: Defaults to that of `policy_scope`, then that of `enable`, then `Policy()`.

    Returns:
        A function with the signature and the output types of `fun`.
    """
    call = Autocast.checked(dtype, policy)
    if fun is None:
        return functools.partial(autocast, dtype=dtype, policy=policy)
    return _boundary.wrap(fun, call)


@dataclasses.dataclass(frozen=True)
class Autocast:
    """The arguments of one `autocast`, and the call that they make."""

    dtype: str | None
    policy: Policy | None
    warned: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    @classmethod
    def checked(cls, dtype: DTypeLike | None, policy: Policy | None) -> "Autocast":
        check_policy(policy)
        return cls(None if dtype is None else dtype_name(dtype), policy)

    def __call__(
        self, fun: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        requested = _switches.current_policy(self.dtype, self.policy)
        bare = self.dtype is None and self.policy is None
        if _switches.switched_off() or (bare and marks.enclosing() in (True, requested)):
            return fun(*args, **kwargs)
        policy = self.resolve_auto(requested)
        if policy.dtype in FULL_DTYPES:
            with marks.marking(marks.INNER_AUTOCAST):
                return fun(*args, **kwargs)
        with marks.tracing(requested if bare else True):
            traced = _boundary.trace(fun, args, kwargs)
        plan = self.plan(traced.jaxpr, policy)
        with marks.marking(marks.INNER_AUTOCAST):
            outputs = emit_function(traced.jaxpr, plan, traced.inputs)
        return traced.finish(outputs)

    def resolve_auto(self, policy: Policy) -> Policy:
        if policy.dtype != "auto":
            return policy
        dtype = preferred_dtype()
        if dtype is None:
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

    def plan(self, jaxpr: Jaxpr, policy: Policy) -> Plan:
        kept, unmatched = paths.match_globs(jaxpr, policy.keep_float32)
        for glob in unmatched:
            self._warn(
                f"keep_float32 entry {glob!r} matches no op. Paths look like "
                "'/encoder/Dense_0/dot_general:3'; explain(fun)(*args).ops lists them."
            )
        plan = plan_function(jaxpr, Rules.of(policy.dtype, policy.ops), kept)
        reasons = plan.product_reasons
        if reasons and not plan.has_half_product and marks.INNER_AUTOCAST not in reasons:
            self._warn(
                f"autocast rewrote none of this function's products: {'; '.join(reasons)}. "
                "explain(fun)(*args) gives each one's source line."
            )
        return plan

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=5)
