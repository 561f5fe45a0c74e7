"""What a fused attention computes, in plain ops.

Queries are `[batch, rows, heads, features]`. Keys and values may have fewer heads. The mask and the
bias broadcast to `[batch, heads, rows, columns]`, and are placeholders where the spec has none.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MOVING = (0, 1, 2, 4)  # The operands that have derivatives: all but the mask.
VALUES_SCOPE = "values"  # Tells the second product from the first, for reports.
SWALLOWS_SCORES = -1e9  # Added to a score, a constant this low leaves none of its bits.


class Spec(NamedTuple):
    kernel: str
    scale: float
    cap: float | None = None  # Scaled scores pass through `cap * tanh(s / cap)`.
    causal: bool = False
    window: int | None = None  # How many earlier columns a causal row sees.
    masked: bool = False
    biased: bool = False
    fill: float = -math.inf  # What hidden scores become,
    additive: bool = False  # or what is added to them.
    columns: int | None = None  # How many keys there are before the padding, if there is any.


def of_moving(fun: Callable[..., Any], operands: Sequence[Any], spec: Spec) -> tuple[Any, Any]:
    """`fun` as a function of the operands that have derivatives, and those."""
    moving = [operands[i] for i in MOVING]
    return lambda q, k, v, bias: fun(q, k, v, operands[3], bias, spec), moving


def visible(spec: Spec, mask: Any, rows: int, columns: int) -> Any:
    if not spec.causal:
        return mask
    behind = jnp.arange(rows)[:, None] - jnp.arange(columns)
    band = (behind >= 0) & (behind <= (rows if spec.window is None else spec.window))
    return band & mask if spec.masked else band


def reference(q: Any, k: Any, v: Any, mask: Any, bias: Any, spec: Spec) -> Any:
    k, v = (_repeated(x[:, : spec.columns], q) for x in (k, v))
    scores = spec.scale * jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
    if spec.cap:
        scores = spec.cap * jnp.tanh(scores / spec.cap)
    if spec.biased:
        scores += bias
    if spec.masked or spec.causal:
        hidden = scores + spec.fill if spec.additive else spec.fill
        scores = jnp.where(visible(spec, mask, q.shape[1], k.shape[1]), scores, hidden)
    weights = jax.nn.softmax(scores)
    with jax.named_scope(VALUES_SCOPE):
        return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def with_hidden_rows(
    kernel: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any, bias: Any, spec: Spec
) -> Any:
    """Gives a row that sees no column what `reference` does. Kernels give it zeros or NaN."""
    if not spec.masked:
        return kernel(q, k, v, mask, bias)
    hidden = ~visible(spec, mask, q.shape[1], k.shape[1]).any(-1, keepdims=True)
    out = kernel(q, k, v, mask | hidden, bias)
    if spec.additive and spec.fill > SWALLOWS_SCORES:  # The whole row moves by one constant.
        return out
    mean = v.mean(1, keepdims=True, dtype=jnp.float32)
    rows = _repeated(mean, q) * (math.nan if spec.fill == -math.inf else 1)
    if spec.additive:
        # The sum loses the scores, but their gradient still passes through it.
        centred = lax.stop_gradient(v - mean) * spec.scale / v.shape[1]
        slope = jnp.einsum("bthd,bhde->bthe", q, _repeated_moments(k, centred, q))
        rows += _tangent_only(slope)
    return jnp.where(hidden.swapaxes(1, 2), rows.astype(out.dtype), out)


def _repeated(x: Any, q: Any, axis: int = 2) -> Any:
    groups = q.shape[2] // x.shape[axis]
    return x if groups == 1 else jnp.repeat(x, groups, axis)


def _repeated_moments(k: Any, v: Any, q: Any) -> Any:
    return _repeated(jnp.einsum("bshd,bshe->bhde", k, v), q, axis=1)


_tangent_only: Any = jax.custom_jvp(jnp.zeros_like)
_tangent_only.defjvp(lambda primals, tangents: (jnp.zeros_like(primals[0]), tangents[0]))
