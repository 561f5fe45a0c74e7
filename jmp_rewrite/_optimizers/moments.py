"""The Optax wrapper that holds moments in 8 bits."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from jmp_rewrite._optimizers import annotations, codes, noise, whitening, wrapping
from jmp_rewrite._optimizers.codes import FIRST, SECOND, UNROUNDED, CodeFormat
from jmp_rewrite._optimizers.state import EightBitState, PackedMoment
from jmp_rewrite._primitives import without_derivative
from jmp_rewrite._wrappers import (
    HALVES,
    by_path,
    has_dtype,
    map_at,
    map_nodes,
    narrowed_like,
    with_extra_args,
)

# The fields that are decaying averages of gradients or their squares, so that rounding errors
# fade, and that are read element by element, so that they stay small. They go by name, as Optax
# does not export every type. A new row changes the layout of that optimizer's checkpoints, and so
# does `_SMALLEST`.
_MOMENTS: dict[str, dict[str, CodeFormat]] = {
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
    "MuonState": dict(mu=UNROUNDED),  # See whitening.py.
    "ScaleByAdemamixState": dict(m1=FIRST, nu=SECOND),  # `m2` hardly decays.
}
_SMALLEST = 1024  # Elements. Smaller arrays, such as biases, would save next to nothing.
_HOLE = optax.MaskedNode()

Step = tuple[optax.Updates, optax.OptState]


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
    is_checked = False  # Outside `jit`, only the first update is traced to be checked.

    def packed_state(params: optax.Params) -> optax.OptState:
        return _map_moments(_pack, wrapping.sharded_like(params, inner.init(params)))

    def init(params: optax.Params) -> EightBitState:
        inner_state = wrapping.compiled(packed_state)(params)
        wrapping.check_order(inner_state, EightBitState)
        scales = [packed.scales for packed, form in _moments(inner_state) if form.is_rounded]
        if jax.tree.leaves(params) and not jax.tree.leaves(scales):
            _warn_of_nothing_compressed(has_moments=bool(scales))
        return EightBitState(jnp.zeros((), jnp.uint32), inner_state)

    def update(
        updates: optax.Updates,
        state: EightBitState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, EightBitState]:
        nonlocal is_checked
        wrapping.check_state(state, EightBitState)
        _check_dtypes(state)

        def step(packed: optax.OptState) -> Step:
            wide = _map_moments(_unpack, packed)
            try:
                steps, new = inner.update(updates, wide, params, **extra_args)
            except TypeError:
                # A `cond` may need half moments to be half, and only `init` knows which those are.
                narrow = narrowed_like(wide, jax.eval_shape(inner.init, updates))
                steps, new = inner.update(updates, narrow, params, **extra_args)
            if any(has_dtype(x, *HALVES) for x in jax.tree.leaves(updates)):
                # Undo what float32 moments promoted.
                return narrowed_like((steps, new), (updates, wide))
            return steps, new

        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((updates, state))):
            (_, preview), (steps, inner_state) = _twice(jax.jit(step), state.inner_state)
        else:
            steps, inner_state = step(state.inner_state)
            if not is_checked and (traced := _traced_if_possible(step, state.inner_state)):
                _check_not_whitened(traced, state.inner_state)
            preview, is_checked = inner_state, True
        # One seed for all the arrays of a moment, so that XLA compiles one kernel for each shape.
        seeds = noise.seeds(state.rounding_seed)
        before = zip(_moments(state.inner_state), _moments(preview), strict=True)

        def repack(moment: optax.Params, form: CodeFormat) -> PackedMoment:
            (old, _), (early, _) = next(before)
            return _repack(old, form, early, moment, next(seeds))

        return steps, EightBitState(state.rounding_seed + 1, _map_moments(repack, inner_state))

    return optax.GradientTransformationExtraArgs(init, update)


def _twice(step: jax.stages.Wrapped, state: optax.OptState) -> tuple[Step, Step]:
    """`step(state)`, once to find the new scales and once for all else.

    Codes wait for their block's scale. Given one result for both, XLA writes the float32 moments
    to memory in between. Given two, it fuses each pass, and the first computes only the scales.
    """
    traced = step.trace(state)
    _check_not_whitened(traced, state)
    result = step(state)
    if traced.jaxpr.effects:  # These must happen once.
        return result, result
    return result, step(_map_moments(lambda x, _: jax.lax.optimization_barrier(x), state))


def _traced_if_possible(
    step: Callable[[optax.OptState], Step], state: optax.OptState
) -> jax.stages.Traced | None:
    try:
        return jax.jit(step).trace(state)
    except jax.errors.JAXTypeError:  # Its Python code reads the values.
        return None


def _formats(node: Any) -> dict[str, CodeFormat]:
    kind = type(node)
    return _MOMENTS.get(kind.__name__, {}) if kind.__module__.startswith("optax.") else {}


def _moments(state: optax.OptState) -> list[tuple[Any, CodeFormat]]:
    """Each moment in `state`, packed or not, with its format."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: bool(_formats(node)))
    return [(getattr(node, name), form) for node in nodes for name, form in _formats(node).items()]


def _map_moments(fun: Callable[[Any, CodeFormat], Any], state: optax.OptState) -> optax.OptState:
    """Maps over the moments and their formats, in the order of `_moments`."""
    new = lambda node: {k: fun(getattr(node, k), form) for k, form in _formats(node).items()}
    return map_nodes(_formats, lambda node: node._replace(**new(node)), state)


def _packed_arrays(
    state: optax.OptState,
) -> Iterator[tuple[KeyPath, jax.Array, jax.Array, CodeFormat]]:
    """The path, the codes, the scales and the format of each array that has scales."""
    for packed, form in _moments(state):
        all_codes = by_path(packed.codes)
        for path, scales in by_path(packed.scales).items():
            yield path, all_codes[path], scales, form


def _pack(moment: optax.Params, form: CodeFormat) -> PackedMoment:
    def pack(x: jax.Array) -> tuple[jax.Array, jax.Array | optax.MaskedNode]:
        fits_float32 = has_dtype(x, jnp.float32, *HALVES)
        return codes.pack(x, form) if fits_float32 and x.size >= _SMALLEST else (x, _HOLE)

    packed, scales = wrapping.map_to_pair(pack, moment)
    scales = wrapping.with_typed_holes(moment, scales)
    return PackedMoment(packed, annotations.fit_to_blocks(scales, packed))


def _unpack(packed: PackedMoment, form: CodeFormat) -> optax.Params:
    scales, unpack = by_path(packed.scales), codes.unpack if form.is_rounded else codes.unrounded
    return map_at(scales, lambda path, x: unpack(x, scales[path]), packed.codes)


def _repack(
    old: PackedMoment,
    form: CodeFormat,
    preview: optax.Params,
    moment: optax.Params,
    seed: jax.Array,
) -> PackedMoment:
    """An array whose gradient was `None` is missing from `moment`, and stays as it was."""
    early, new = by_path(preview), by_path(moment)
    if not form.is_rounded:
        held = narrowed_like(map_at(new, lambda path, _: new[path], old.codes), old.codes)
        return PackedMoment(held, map_at(new, lambda _, s: jnp.zeros_like(s), old.scales))

    rescale = lambda path, s: codes.scales_for(_no_derivative(early[path]), form, s.shape)
    scales = map_at(new, rescale, old.scales)
    new_scales = by_path(scales)

    def store(path: KeyPath, _: jax.Array) -> jax.Array:
        x = new[path]
        return codes.codes_for(x, new_scales[path], form, seed) if path in new_scales else x

    return PackedMoment(map_at(new, store, old.codes), scales)


_no_derivative = without_derivative(
    "with_8bit_state cannot be differentiated: it stores moments as integers, so later steps "
    "would lose their derivative. For a meta-gradient, use the optimizer without the wrapper. "
    "If you need none, pass the gradients through jax.lax.stop_gradient."
)


def _check_dtypes(state: EightBitState) -> None:
    def check(name: str, x: jax.Array, dtype: DTypeLike) -> None:
        if jnp.result_type(x) != dtype:
            raise TypeError(
                f"The state of with_8bit_state was cast: {name} is {jnp.result_type(x)}, and must "
                f"be {jnp.dtype(dtype)}. Restore it into the result of the optimizer's `init`, "
                "and cast none of its integers."
            )

    check("rounding_seed", state.rounding_seed, jnp.uint32)
    for path, held, scales, form in _packed_arrays(state.inner_state):
        check(f"scales{keystr(path)}", scales, jnp.uint16)
        if form.is_rounded:
            check(f"codes{keystr(path)}", held, form.dtype)


def _check_not_whitened(step: jax.stages.Traced, state: optax.OptState) -> None:
    rounded = {id(held) for _, held, _, form in _packed_arrays(state) if form.is_rounded}
    is_rounded = [id(x) in rounded for x in jax.tree.leaves(state)]
    outputs = whitening.whitened_outputs(step.jaxpr.jaxpr, is_rounded)
    if any(outputs[: len(jax.tree.leaves(step.out_info[0]))]):
        raise ValueError(
            "The optimizer in with_8bit_state orthogonalizes or whitens a moment, which would "
            "make its rounding noise as large as the update. Keep that optimizer out of the "
            "wrapper, with optax.partition if other parameters have another."
        )


def _warn_of_nothing_compressed(has_moments: bool) -> None:
    cause = (
        f"no moment is a float32 or half array of at least {_SMALLEST:,} elements"
        if has_moments
        else "this optimizer's state has no moment that it knows to be safe in 8 bits, such as "
        "those of Adam, Lion, RMSProp and momentum"
    )
    warnings.warn(f"with_8bit_state compressed nothing: {cause}. Remove the wrapper.", stacklevel=3)
