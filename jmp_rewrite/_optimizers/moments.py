"""The Optax wrapper that holds moments in 8 bits."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jmp_rewrite._extra_args import with_extra_args
from jmp_rewrite._optimizers import codes, noise, wrapping
from jmp_rewrite._optimizers.codes import FIRST, SECOND, Format
from jmp_rewrite._optimizers.state import EightBitState, PackedMoment, find, is_hole

# The fields that are decaying averages of gradients or their squares, so that rounding errors
# fade. They go by name, as Optax does not export every type. A new row changes the layout of that
# optimizer's checkpoints, and so does `_SMALLEST`.
_MOMENTS: dict[str, dict[str, Format]] = {
    "ScaleByAdamState": dict(mu=FIRST, nu=SECOND),
    "ScaleByAdaDeltaState": dict(e_g=SECOND, e_x=SECOND),
    "ScaleByAdanState": dict(m=FIRST, v=FIRST, n=SECOND),
    "ScaleByAmsgradState": dict(mu=FIRST),  # Its running maximum would keep the noise of `nu`.
    "ScaleByBeliefState": dict(nu=SECOND),  # It subtracts `mu` from the gradient.
    "ScaleByLionState": dict(mu=FIRST),
    "ScaleByNovogradState": dict(mu=FIRST),
    "ScaleByRmsState": dict(nu=SECOND),
    "ScaleByRmsWithCountState": dict(nu=SECOND),
    "TraceState": dict(trace=FIRST),
    "MuonState": dict(mu=FIRST),
    "ScaleByAdemamixState": dict(m1=FIRST, nu=SECOND),  # `m2` hardly decays.
}
_SMALLEST = 1024  # Elements. Smaller arrays, such as biases, would save next to nothing.
_HOLE = optax.MaskedNode()


def with_8bit_state(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` to hold its moments in 8 bits, with a scale for each block.

    Each update unpacks them to float32, runs `optimizer`, and rounds them at random. Under
    `jax.jit` these steps fuse. Other state, and arrays of under 1,024 elements, are left alone.

    Example:
      >>> optimizer = with_8bit_state(optax.adam(1e-3))
      >>> opt_state = optimizer.init(jnp.ones((512, 512)))
      >>> round(sum(x.nbytes for x in jax.tree.leaves(opt_state)) / 512**2, 2)  # It was 8.
      2.13

    Args:
      optimizer: Any chain, mask or partition with Adam, Lion, RMSProp, momentum or the like in
        it. `init` warns if it finds no moment to compress. Extra arguments of `update` are passed
        on. `with_master_weights` and `with_loss_scaling` go outside this wrapper.
    """
    inner = with_extra_args(optimizer, "with_8bit_state")

    def packed_state(params: optax.Params) -> optax.OptState:
        return _pack_state(wrapping.sharded_like(params, inner.init(params)))

    def init(params: optax.Params) -> EightBitState:
        inner_state = wrapping.compiled(packed_state)(params)
        wrapping.check_order(inner_state, EightBitState)
        scales = [moment.scales for moment in find(PackedMoment, inner_state)]
        if jax.tree.leaves(params) and not jax.tree.leaves(scales):
            _warn_of_nothing_compressed(has_moments=bool(scales))
        return EightBitState(jnp.zeros((), jnp.uint32), inner_state)

    def update(
        updates: optax.Updates,
        state: EightBitState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, EightBitState]:
        wrapping.check_state(state, EightBitState)

        def step(packed: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            return inner.update(updates, _map_packed(_unpack, packed), params, **extra_args)

        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((updates, state)))
        (_, preview), (steps, inner_state) = _twice(step, state.inner_state, is_traced)
        rescaled = _map_packed(_rescale, state.inner_state, preview)
        repack = functools.partial(_repack, seeds=noise.seeds(state.rounding_seed))
        new_state = EightBitState(
            state.rounding_seed + 1, _map_packed(repack, rescaled, inner_state)
        )
        return _as_narrow_as(updates, steps), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _twice(step: Callable[[Any], Any], state: optax.OptState, is_traced: bool) -> tuple[Any, Any]:
    """`step(state)`, once to find the new scales and once for all else.

    Codes wait for their block's scale. Given one result for both, XLA writes the float32 moments
    to memory in between. Given two, it fuses each pass, and the first computes only the scales.
    """
    if is_traced:
        step = jax.jit(step)
        if not step.trace(state).jaxpr.effects:  # These must happen once.
            return step(state), step(_map_packed(jax.lax.optimization_barrier, state))
    result = step(state)
    return result, result


def _pack_state(state: optax.OptState) -> optax.OptState:
    def pack_fields(node: Any) -> Any:
        fields = _moments_of(node).items()
        packed = {name: _pack(getattr(node, name), form) for name, form in fields}
        return node._replace(**packed) if packed else node

    return jax.tree.map(pack_fields, state, is_leaf=lambda node: bool(_moments_of(node)))


def _moments_of(node: Any) -> dict[str, Format]:
    kind = type(node)
    return _MOMENTS.get(kind.__name__, {}) if kind.__module__.startswith("optax.") else {}


def _pack(moment: optax.Params, form: Format) -> PackedMoment:
    def pack(x: jax.Array) -> tuple[Any, Any]:
        fits_float32 = x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)
        return codes.pack(x, form) if fits_float32 and x.size >= _SMALLEST else (x, _HOLE)

    packed, scales = wrapping.map_to_pair(pack, moment)
    return PackedMoment(packed, wrapping.with_typed_holes(moment, scales))


def _unpack(moment: PackedMoment) -> optax.Params:
    return jax.tree.map(
        lambda x, scales: x if is_hole(scales) else codes.unpack(x, scales), *moment
    )


def _rescale(old: PackedMoment, moment: optax.Params) -> PackedMoment:
    rescale = lambda x, c, scales: scales if is_hole(scales) else codes.next_scales(x, c, scales)
    return old._replace(scales=jax.tree.map(rescale, moment, *old))


def _repack(old: PackedMoment, moment: optax.Params, seeds: Iterator[jax.Array]) -> PackedMoment:
    repack = lambda x, c, s: x if is_hole(s) else codes.next_codes(x, c, s, next(seeds))
    return old._replace(codes=jax.tree.map(repack, moment, *old))


def _map_packed(fun: Callable[..., Any], state: optax.OptState, *rest: optax.OptState) -> Any:
    """Applies `fun` to each `PackedMoment`. Other leaves come from the last tree."""
    is_packed = lambda node: isinstance(node, PackedMoment)
    visit = lambda *nodes: fun(*nodes) if is_packed(nodes[0]) else nodes[-1]
    return jax.tree.map(visit, state, *rest, is_leaf=is_packed)


def _as_narrow_as(grads: optax.Updates, steps: optax.Updates) -> optax.Updates:
    """Undoes the widening of a half gradient's step by its float32 moments."""
    is_half = lambda g: getattr(g, "dtype", None) in (jnp.bfloat16, jnp.float16)
    if not any(map(is_half, jax.tree.leaves(grads))):
        return steps
    narrow = lambda g, step: optax.tree.cast(step, g.dtype) if is_half(g) else step
    return jax.tree.map(narrow, grads, steps)


def _warn_of_nothing_compressed(has_moments: bool) -> None:
    cause = (
        f"no moment is a float32 or half array of at least {_SMALLEST:,} elements"
        if has_moments
        else "this optimizer's state has no moment that it knows, such as those of Adam, Lion, "
        "RMSProp and momentum"
    )
    warnings.warn(f"with_8bit_state compressed nothing: {cause}. Remove the wrapper.", stacklevel=3)
