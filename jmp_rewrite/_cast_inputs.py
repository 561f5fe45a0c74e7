"""`cast_inputs`: stores in half the arguments that `autocast` would round anyway."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from jmp_rewrite import _boundary
from jmp_rewrite._autocast import Autocast, inspection
from jmp_rewrite._ir import build, marks
from jmp_rewrite._policy import FULL_DTYPES, Policy, half_dtype
from jmp_rewrite._rewrite import roundable_inputs


def cast_inputs(
    fun: Callable[..., Any], *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> Callable[..., tuple[Any, ...]]:
    """Casts the arguments of `fun` that only half products read: kernels, tables and caches.

    Norm scales, biases and frequencies stay float32. Run `autocast(fun, half_inputs=True)` on the
    result.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> layer = lambda kernel, bias, x: jnp.tanh(x) @ kernel + bias
        >>> args = jnp.ones((8, 8)), jnp.ones(8), jnp.ones(8)
        >>> [x.dtype.name for x in amp.cast_inputs(layer, dtype="bfloat16")(*args)]
        ['bfloat16', 'float32', 'float32']

    Returns:
        A function from the arguments, or their `jax.ShapeDtypeStruct`s, to a tuple of the same.
        Shardings are kept.
    """
    _boundary.check_callable(fun)
    given = Autocast.checked(dtype, policy)

    def cast(*args: Any) -> tuple[Any, ...]:
        # Leaves are told apart by identity, and one shape may stand for several arrays.
        args = jax.tree.map(lambda x: copy.copy(x) if _is_shape(x) else x, args)
        inner = _Unwrapping()
        with inspection(inner), marks.tracing():
            traced = _boundary.trace(fun, args, {}, abstract=True, widen=True)
        resolved = given.over(next(iter(inner.calls), given)).resolved_policy()
        if resolved.dtype in FULL_DTYPES:
            return args
        half = half_dtype(resolved)
        roundable = roundable_inputs(build.build(traced.jaxpr), resolved)
        kept = {id(x) for x, can in zip(traced.inputs, roundable, strict=True) if not can}
        chosen = {id(x) for x in traced.inputs if id(x) not in kept and x.dtype == "float32"}
        to_half = lambda x: x.update(dtype=half) if _is_shape(x) else x.astype(half)
        return jax.tree.map(lambda x: to_half(x) if id(x) in chosen else x, args)

    return cast


def _is_shape(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True, eq=False)
class _Unwrapping:
    """Runs the outermost `autocast` calls of a function as written, and notes their arguments."""

    calls: list[Autocast] = dataclasses.field(default_factory=list)

    def call(
        self, inner: Autocast, fun: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        self.calls.append(inner)
        return fun(*args, **kwargs)
