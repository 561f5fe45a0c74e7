"""`cast_inputs`: stores in half the arguments that `autocast` would round anyway."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_rewrite import _boundary
from jmp_rewrite._autocast import Autocast, inspection
from jmp_rewrite._ir import build, marks
from jmp_rewrite._kernels.casts import saturating_cast_p
from jmp_rewrite._policy import FULL_DTYPES, Policy, half_dtype
from jmp_rewrite._rewrite import roundable_inputs
from jmp_rewrite._warn_once import warn_once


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

    An array that occurs twice is cast once. One whose values half cannot hold stays float32, with
    a warning. Under `jax.jit` values are not known, and those beyond half's range are clamped.

    Returns:
        A function from the arguments, or their `jax.ShapeDtypeStruct`s, to a tuple of the same, in
        the order given: keyword arguments come last. Shardings are kept.
    """
    _boundary.check_callable(fun)
    given = Autocast.checked(dtype, policy)

    def cast(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        names = list(kwargs)
        # Leaves are told apart by identity, and one shape may stand for several arrays.
        args, kwargs = _boundary.map_leaves(
            lambda x: copy.copy(x) if _is_shape(x) else x, (args, kwargs)
        )
        inner = _Unwrapping()
        with inspection(inner), marks.tracing():
            traced = _boundary.trace(fun, args, kwargs, abstract=True, widen=True)
        resolved = given.over(next(iter(inner.calls), given)).resolved_policy()
        if resolved.dtype not in FULL_DTYPES:
            roundable = roundable_inputs(build.build(traced.jaxpr), resolved)
            halves = _in_half(_chosen(traced, roundable), half_dtype(resolved), given.warned)
            args, kwargs = _boundary.map_leaves(lambda x: halves.get(id(x), x), (args, kwargs))
        return (*args, *(kwargs[name] for name in names))

    return cast


def _chosen(traced: _boundary.Traced, roundable: Sequence[bool]) -> dict[str, Any]:
    """By name, the float32 arguments that are roundable in every place where they occur."""
    kept = {id(x) for x, can in zip(traced.inputs, roundable, strict=True) if not can}
    named = zip(traced.names, traced.inputs[traced.closed_over :], strict=True)
    first = {id(x): (name, x) for name, x in reversed(list(named))}
    return {name: x for name, x in first.values() if id(x) not in kept and x.dtype == "float32"}


def _in_half(arrays: Mapping[str, Any], half: np.dtype, warned: set[str]) -> dict[int, Any]:
    """By the identity of the original, the half copy of each array that fits."""
    halves, info = {}, jnp.finfo(half)
    for name, x in arrays.items():
        if _is_shape(x):
            halves[id(x)] = x.update(dtype=half)
        elif isinstance(x, jax.core.Tracer):
            halves[id(x)] = saturating_cast_p.bind(x, dtype=half)
        elif not (peak := _largest_finite(x)) or float(info.tiny) <= peak <= float(info.max):
            halves[id(x)] = x.astype(half)
        else:
            warn_once(
                f"cast_inputs leaves {name} in float32: its largest value is {peak:.3g}, and "
                f"{half.name} is accurate from {float(info.tiny):.3g} to {float(info.max):.5g}. "
                "If a product reads it unscaled, that is rounded all the same: see diagnose.",
                warned,
            )
    return halves


def _largest_finite(x: Any) -> float:
    """A mask's -inf is the same in half."""
    with jax.ensure_compile_time_eval():
        return float(_peak(x))


@jax.jit
def _peak(x: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(x), initial=0, where=jnp.isfinite(x))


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
