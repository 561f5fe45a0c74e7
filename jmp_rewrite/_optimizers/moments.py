"""The Optax wrapper that holds moments in 8 bits."""

import warnings
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from jmp_rewrite._extra_args import with_extra_args
from jmp_rewrite._optimizers import annotations, codes, noise, whitening, wrapping
from jmp_rewrite._optimizers.codes import FIRST, SECOND, UNROUNDED, CodeFormat
from jmp_rewrite._optimizers.state import EightBitState, PackedMoment
from jmp_rewrite._primitives import without_derivative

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
_HALVES = (jnp.bfloat16, jnp.float16)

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

    def packed_state(params: optax.Params) -> optax.OptState:
        state = wrapping.sharded_like(params, inner.init(params))
        return _with_moments(state, (_pack(*moment) for moment in _moments(state)))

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
        wrapping.check_state(state, EightBitState)
        _check_dtypes(state)

        def step(packed: optax.OptState) -> Step:
            wide = _with_moments(packed, (_unpack(*moment) for moment in _moments(packed)))
            try:
                steps, new = inner.update(updates, wide, params, **extra_args)
            except TypeError:
                # A `cond` may need half moments to be half, and only `init` knows which those are.
                narrow = _cast_like(wide, jax.eval_shape(inner.init, updates))
                steps, new = inner.update(updates, narrow, params, **extra_args)
            if any(map(_is_half, jax.tree.leaves(updates))):  # Undo what float32 moments promoted.
                return _cast_like(steps, updates), _cast_like(new, wide)
            return steps, new

        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((updates, state)))
        (_, preview), (steps, inner_state) = _twice(step, state.inner_state, is_traced)
        # One seed for all the arrays of a moment, so that XLA compiles one kernel for each shape.
        seeds = noise.seeds(state.rounding_seed)
        repacked = (
            _repack(old, form, early, new, next(seeds))
            for (old, form), (early, _), (new, _) in zip(
                *map(_moments, (state.inner_state, preview, inner_state)), strict=True
            )
        )
        return steps, EightBitState(state.rounding_seed + 1, _with_moments(inner_state, repacked))

    return optax.GradientTransformationExtraArgs(init, update)


def _twice(
    step: Callable[[optax.OptState], Step], state: optax.OptState, is_traced: bool
) -> tuple[Step, Step]:
    """`step(state)`, once to find the new scales and once for all else.

    Codes wait for their block's scale. Given one result for both, XLA writes the float32 moments
    to memory in between. Given two, it fuses each pass, and the first computes only the scales.
    """
    if is_traced:
        step = jax.jit(step)
        traced = step.trace(state)
        _check_not_whitened(traced, state)
        if not traced.jaxpr.effects:  # These must happen once.
            apart = (jax.lax.optimization_barrier(packed) for packed, _ in _moments(state))
            return step(state), step(_with_moments(state, apart))
    result = step(state)
    return result, result


def _formats(node: Any) -> dict[str, CodeFormat]:
    kind = type(node)
    return _MOMENTS.get(kind.__name__, {}) if kind.__module__.startswith("optax.") else {}


def _moments(state: optax.OptState) -> list[tuple[Any, CodeFormat]]:
    """Each moment in `state`, packed or not, with its format."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: bool(_formats(node)))
    return [(getattr(node, name), form) for node in nodes for name, form in _formats(node).items()]


def _with_moments(state: optax.OptState, moments: Iterable[Any]) -> optax.OptState:
    """`state` with new moments, given in the order of `_moments`."""
    remaining = iter(moments)

    def replace(node: Any) -> Any:
        fields = {name: next(remaining) for name in _formats(node)}
        return node._replace(**fields) if fields else node

    return jax.tree.map(replace, state, is_leaf=lambda node: bool(_formats(node)))


def _pack(moment: optax.Params, form: CodeFormat) -> PackedMoment:
    def pack(x: jax.Array) -> tuple[jax.Array, jax.Array | optax.MaskedNode]:
        fits_float32 = x.dtype in (jnp.float32, *_HALVES)
        return codes.pack(x, form) if fits_float32 and x.size >= _SMALLEST else (x, _HOLE)

    packed, scales = wrapping.map_to_pair(pack, moment)
    scales = wrapping.with_typed_holes(moment, scales)
    return PackedMoment(packed, annotations.fit_to_blocks(scales, packed))


def _unpack(packed: PackedMoment, form: CodeFormat) -> optax.Params:
    scales, unpack = _by_path(packed.scales), codes.unpack if form.is_rounded else codes.unrounded
    return _replace(packed.codes, scales, lambda path, x: unpack(x, scales[path]))


def _repack(
    old: PackedMoment,
    form: CodeFormat,
    preview: optax.Params,
    moment: optax.Params,
    seed: jax.Array,
) -> PackedMoment:
    """An array whose gradient was `None` is missing from `moment`, and stays as it was."""
    if not form.is_rounded:
        new = _by_path(moment)
        zeros = _replace(old.scales, new, lambda _, scales: jnp.zeros_like(scales))
        as_held = lambda path, x: new[path].astype(x.dtype) if _is_half(x) else new[path]
        return PackedMoment(_replace(old.codes, new, as_held), zeros)

    early, new = _by_path(preview), _by_path(moment)
    rescale = lambda path, s: codes.next_scales(_no_derivative(early[path]), s, form)
    scales = _replace(old.scales, new, rescale)
    new_scales = _by_path(scales)

    def store(path: KeyPath, _: jax.Array) -> jax.Array:
        x = new[path]
        return codes.next_codes(x, new_scales[path], form, seed) if path in new_scales else x

    return PackedMoment(_replace(old.codes, new, store), scales)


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
    for packed, form in _moments(state.inner_state):
        all_codes = _by_path(packed.codes)
        for path, scales in _by_path(packed.scales).items():
            check(f"scales{keystr(path)}", scales, jnp.uint16)
            if form.is_rounded:
                check(f"codes{keystr(path)}", all_codes[path], form.dtype)


def _check_not_whitened(step: jax.stages.Traced, state: optax.OptState) -> None:
    def mark(packed: PackedMoment, form: CodeFormat) -> PackedMoment:
        scaled = _by_path(packed.scales) if form.is_rounded else {}
        return packed._replace(codes=_replace(packed.codes, scaled, lambda *_: Ellipsis))

    marked = jax.tree.leaves(_with_moments(state, (mark(*moment) for moment in _moments(state))))
    outputs = whitening.whitened_outputs(step.jaxpr.jaxpr, [x is Ellipsis for x in marked])
    if any(outputs[: len(jax.tree.leaves(step.out_info[0]))]):
        raise ValueError(
            "The optimizer in with_8bit_state orthogonalizes or whitens a moment, which would "
            "make its rounding noise as large as the update. Keep that optimizer out of the "
            "wrapper, with optax.partition if other parameters have another."
        )


def _by_path(tree: Any) -> dict[KeyPath, jax.Array]:
    """Trees are matched by path, as they may differ in holes, `None` and Flax's annotations."""
    return dict(jax.tree.leaves_with_path(tree))


def _replace(tree: Any, paths: Container[KeyPath], fun: Callable[[KeyPath, jax.Array], Any]) -> Any:
    return jax.tree.map_with_path(lambda path, x: fun(path, x) if path in paths else x, tree)


def _is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in _HALVES


def _cast_like(tree: Any, like: Any) -> Any:
    """Casts to half where `like` is half."""
    halves = {path: x.dtype for path, x in _by_path(like).items() if _is_half(x)}
    return _replace(tree, halves, lambda path, x: x.astype(halves[path]))


def _warn_of_nothing_compressed(has_moments: bool) -> None:
    cause = (
        f"no moment is a float32 or half array of at least {_SMALLEST:,} elements"
        if has_moments
        else "this optimizer's state has no moment that it knows to be safe in 8 bits, such as "
        "those of Adam, Lion, RMSProp and momentum"
    )
    warnings.warn(f"with_8bit_state compressed nothing: {cause}. Remove the wrapper.", stacklevel=3)
