"""The function under inspection: unwrapped, traced and planned as `autocast` would."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr
from jax.typing import DTypeLike

from jmp_rewrite import _boundary, _switches
from jmp_rewrite._autocast import Autocast
from jmp_rewrite._policy import FULL_DTYPES, Policy
from jmp_rewrite._rewrite import marks, paths
from jmp_rewrite._rewrite.facts import Rules
from jmp_rewrite._rewrite.plan import Plan, plan_function


class Subject(NamedTuple):
    fun: Callable[..., Any]
    autocast: Autocast

    @classmethod
    def of(
        cls, fun: Callable[..., Any], dtype: DTypeLike | None, policy: Policy | None
    ) -> "Subject":
        """These arguments come first, then those of an `autocast` around `fun`."""
        _boundary.check_callable(fun)
        given = Autocast.checked(dtype, policy)
        inner, outer = _boundary.unwrap(fun)
        if not isinstance(outer, Autocast):
            return cls(fun, given)
        names_dtype = policy is not None and policy.dtype != "auto"
        dtype = given.dtype or (None if names_dtype else outer.dtype)
        return cls(inner, Autocast(dtype, policy or outer.policy))

    def policy(self) -> Policy:
        requested = _switches.current_policy(self.autocast.dtype, self.autocast.policy)
        return self.autocast.resolve_auto(requested)

    def half_policy(self, caller: str) -> Policy:
        if (policy := self.policy()).dtype in FULL_DTYPES:
            raise ValueError(
                f"{caller} compares half precision with float32, and the dtype here is "
                f"{policy.dtype}. Pass dtype='float16' or dtype='bfloat16'."
            )
        return policy

    def trace(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], abstract: bool = False
    ) -> _boundary.Traced:
        """The result is never finished, so state updates are not applied."""
        with marks.tracing():
            return _boundary.trace(self.fun, args, kwargs, abstract=abstract)

    def plan_to_run(self, jaxpr: Jaxpr, policy: Policy, caller: str) -> Plan:
        plan = self.autocast.plan(jaxpr, policy)
        if not plan.has_half_product and marks.INNER_AUTOCAST in plan.product_reasons:
            raise ValueError(
                f"{caller} needs float32 code, and this function is already rewritten inside. "
                f"Pass the original, as in {caller}(jax.grad(loss_fn), dtype='float16'), "
                "not jax.grad or jax.jit of an autocast function."
            )
        return plan


def replan(jaxpr: Jaxpr, policy: Policy) -> Plan:
    """`Autocast.plan` without its warnings."""
    kept, _ = paths.match_globs(jaxpr, policy.keep_float32)
    return plan_function(jaxpr, Rules.of(policy.dtype, policy.ops), kept)


def keeping(policy: Policy, entries: Sequence[str]) -> Policy:
    return dataclasses.replace(policy, keep_float32=(*policy.keep_float32, *entries))
