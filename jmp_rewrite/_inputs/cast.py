"""`cast_inputs`: stores in half the arguments that `autocast` would round anyway."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_rewrite import _boundary
from jmp_rewrite._autocast import Autocast
from jmp_rewrite._inputs.tracing import TracedCall
from jmp_rewrite._kernels.casts import saturating_cast_p
from jmp_rewrite._policy import FULL_DTYPES, Policy, half_dtype
from jmp_rewrite._rewrite import survey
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
        call = TracedCall.of(fun, given, args, kwargs)
        resolved = call.autocast.resolved_policy()
        if resolved.dtype in FULL_DTYPES:
            return call.with_leaves({})
        analysis, uses = survey(call.graph, resolved)
        pairs = zip(call.traced.inputs, analysis.graph.inputs, strict=True)
        kept = {id(x) for x, v in pairs if not uses.of(v).is_storable}
        chosen = {
            n: x for n, x in call.arrays.items() if id(x) not in kept and x.dtype == "float32"
        }
        return call.with_leaves(_in_half(chosen, half_dtype(resolved), given.warned))

    return cast


def _in_half(arrays: Mapping[str, Any], half: np.dtype, warned: set[str]) -> dict[int, Any]:
    """By the identity of the original, the half copy of each array that fits."""
    halves, info = {}, jnp.finfo(half)
    for name, x in arrays.items():
        if isinstance(x, jax.ShapeDtypeStruct):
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
