"""`scaled`: scales cotangents where they enter a function, and unscales them where they leave."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import AbstractToken

from jmp_rewrite import _boundary, _compat
from jmp_rewrite._loss_scaling import homogeneity, stale
from jmp_rewrite._loss_scaling.primitive import scale_cotangent
from jmp_rewrite._loss_scaling.state import unbatched_state

F = TypeVar("F", bound=Callable[..., Any])

# Part of jit's cache key, so a function that was cached outside `scaled` is traced again inside.
_scaling = jax.make_user_context(default_value=False)


def scaled(fun: F, opt_state: Any) -> F:
    """Returns `fun` with its backward pass multiplied by the current loss scale.

    Values and derivatives are those of `fun`. Cotangents are multiplied by the scale at its
    outputs and divided by it at its inputs, closed-over values and refs included. So small
    gradients survive float16 inside, and no scaled loss or gradient is ever seen outside.

    Custom backward rules inside `fun` see scaled cotangents, so they must be linear in them. One
    that is seen not to be, as when it clips, raises a `ValueError`.

    Example:
      >>> opt_state = with_loss_scaling(optax.sgd(0.1)).init(1.0)
      >>> loss = lambda w: w.astype(jnp.float16).astype(jnp.float32) * 2.0**-30
      >>> print(jax.grad(loss)(1.0), jax.grad(scaled(loss, opt_state))(1.0))
      0.0 9.313226e-10

    Args:
      fun: A function that can be traced, as for `jax.jit`.
      opt_state: The state of a `with_loss_scaling` optimizer, in any form that
        `loss_scale_state` accepts. The scale is read now, so call `scaled` inside the train step.
    """
    scale = unbatched_state(opt_state, "scaled").loss_scale
    return _boundary.wrap(fun, _Scaled(stale.read(scale)), scale)


def is_scaling() -> bool:
    """Whether `scaled` is tracing its function on this thread."""
    return _scaling.value


@dataclasses.dataclass(frozen=True)
class _Scaled:
    reading: stale.ScaleReading | None = dataclasses.field(compare=False, repr=False)

    def __call__(
        self, fun: Callable[..., Any], scale: jax.Array, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if is_scaling():
            raise ValueError(
                "scaled is nested inside a function that is already scaled, which would apply the "
                "loss scale twice. Keep only the outermost one, around the whole loss."
            )
        with _scaling(True):
            traced = _boundary.trace(fun, args, kwargs)
        if any(isinstance(x, jax.core.Tracer) for x in traced.inputs):  # Else there is no gradient.
            homogeneity.check_backward_rules(traced.jaxpr)
            if self.reading and scale is self.reading.scale:
                self.reading.note_use()
        scale = _common_scale(jax.lax.stop_gradient(jnp.asarray(scale)))

        # A ref is an input and an output at once.
        refs = {id(x): x for x in traced.inputs if _is_ref(x)}.values()
        inputs = [x if _is_ref(x) else _mark(x, scale, inverse=True) for x in traced.inputs]
        for ref in refs:
            _mark_in_place(ref, scale, inverse=True)
        outputs = _compat.eval_jaxpr(traced.jaxpr, *inputs)
        for ref in refs:
            _mark_in_place(ref, scale, inverse=False)
        return traced.finish([_mark(y, scale, inverse=False) for y in outputs])


def _common_scale(scale: jax.Array) -> jax.Array:
    """Under shard_map cotangents are summed across devices, so all must use the same scale."""
    varying = jax.typeof(scale).manual_axis_type.varying
    return jax.lax.pmin(scale, tuple(sorted(varying, key=str))) if varying else scale


def _is_ref(x: Any) -> bool:
    return _compat.is_ref(jax.typeof(x))


def _mark(x: Any, scale: jax.Array, *, inverse: bool) -> Any:
    """`scale_cotangent`, where `x` can have a cotangent."""
    if not isinstance(x, jax.core.Tracer):
        return x
    aval = jax.typeof(x)
    if isinstance(aval, jax.core.ShapedArray):
        is_inexact = jnp.issubdtype(aval.dtype, jnp.inexact)
        return scale_cotangent(x, scale, inverse=inverse) if is_inexact else x
    if isinstance(aval, AbstractToken):
        return x
    raise TypeError(
        f"scaled cannot scale the cotangent of a {aval}. Pass arrays in and out of the function, "
        "and build this value inside it."
    )


def _mark_in_place(ref: Any, scale: jax.Array, *, inverse: bool) -> None:
    value = ref[...]
    marked = _mark(value, scale, inverse=inverse)
    if marked is not value:
        ref[...] = marked
