"""From an attention that was found, to the node that calls a kernel on it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_rewrite._fuse.layouts import Axis, Factors, Layout, arranged
from jmp_rewrite._fuse.masks import Equals, Index
from jmp_rewrite._fuse.options import Fusion, Options
from jmp_rewrite._fuse.scores import Edit, Refused, Scores, are_one_mask
from jmp_rewrite._ir.graph import Builder, Function, Node, Site, Value
from jmp_rewrite._kernels import attention
from jmp_rewrite._kernels.attention import Spec
from jmp_rewrite._kernels.attention.maths import SWALLOWS_SCORES

_AUTOMATIC = ("cudnn", "tokamax")  # The best first.
_FEWEST_ROWS = 16  # With fewer, as in decoding, the scores are smaller than the keys.


class Roles(NamedTuple):
    """The factors of each array, in its own order, and of each axis that a kernel knows."""

    factors: Factors
    operands: tuple[Value, Value, Value]
    q: Axis
    k: Axis
    v: Axis
    result: Axis
    columns: Axis
    features: Axis
    value_features: Axis


class _Bound(NamedTuple):
    """`offset + sum(slope * position) >= 0`, with a slope for each factor."""

    slopes: tuple[tuple[int, int], ...]
    offset: int


class _Operand(NamedTuple):
    """How to read one that follows the queries, keys and values."""

    factors: Axis
    equals: float | None = None  # Where it is this, the score is kept.
    times: float = 0  # Otherwise it is added, times this.
    fill: float = 0


class _Form(NamedTuple):
    """All that the call needs besides its operands."""

    spec: Spec
    sizes: tuple[int, ...]
    have: Layout  # The factors of the queries, keys, values and result.
    want: tuple[Layout, ...]  # Their axes in the kernel.
    scores: Layout
    shape: tuple[int, ...]
    bounds: tuple[_Bound, ...] = ()
    rest: tuple[_Operand, ...] = ()


class KernelCall(NamedTuple):
    form: _Form
    operands: list[Value]
    result: Value
    site: Site

    def add_to(self, builder: Builder, operands: Sequence[Value]) -> Sequence[Value]:
        return builder.add(_ATTENTION, operands, [self.result.aval], self.site, form=self.form)


def choose(roles: Roles, scores: Scores, first: Node, second: Node, options: Options) -> KernelCall:
    """Raises `Refused` if no kernel that the policy allows takes it."""
    form, operands = _form(roles, scores, second.outputs[0].shape)
    automatic = options.attention == "auto"
    if automatic and math.prod(form.sizes[f] for f in form.scores[2]) < _FEWEST_ROWS:
        raise Refused(f"it has fewer than {_FEWEST_ROWS} queries, so a kernel gains nothing")
    reasons = []
    for kernel in _AUTOMATIC if automatic else (options.attention,):
        form = form._replace(spec=form.spec._replace(kernel=kernel))
        reason = attention.refusal(form.spec, options.device, _kernel_types(form, options.half))
        if not reason and automatic and form.spec.biased:
            reason = f"only Policy(attention={kernel!r}) gives it a bias"
        if not reason:
            break
        reasons.append(f"{kernel}: {reason}")
    else:
        raise Refused("; ".join(reasons))
    if not _keeps_its_sharding(form, operands, second.outputs[0]):
        raise Refused("it is sharded along other axes than the batch and the heads")
    assert first.site is not None and second.site is not None
    fusion = Fusion("attention", kernel, _description(form.spec), (first.site, second.site))
    site = first.site._replace(op="attention", scope="", number=0, fusion=fusion)
    return KernelCall(form, operands, second.outputs[0], site)


def _form(roles: Roles, scores: Scores, shape: tuple[int, ...]) -> tuple[_Form, list[Value]]:
    factors, edits = roles.factors, scores.edits
    bounds = [_bound(t, e, factors) for e in edits for t in e.terms if isinstance(t, Index)]
    bounds = [bound for bound in dict.fromkeys(bounds) if not _always_holds(bound, factors)]
    arrays = [(t, e) for e in edits for t in e.terms if isinstance(t, Equals)]

    shared = tuple(f for f in roles.q if f in roles.k and f not in roles.features)
    own = [f for f in roles.q if f not in roles.k]
    bounded = {f for bound in bounds for f, _ in bound.slopes}
    rows = tuple(sorted(own, key=lambda f: (f in bounded, factors.sizes[f]))[-1:])
    heads = shared[-1:] if len(shared) > 1 or shared != roles.q[:1] else ()
    batch, groups = shared[: len(shared) - len(heads)], tuple(f for f in own if f not in rows)
    want = (
        (batch, rows, heads + groups, roles.features),
        (batch, roles.columns, heads, roles.features),
        (batch, roles.columns, heads, roles.value_features),
        (batch, rows, heads + groups, roles.value_features),
    )
    have = roles.q, roles.k, roles.v, roles.result
    spec = Spec("", scores.scale, scores.cap)
    form = _Form(
        spec, tuple(factors.sizes), have, want, (batch, heads + groups, rows, roles.columns), shape
    )

    band, others = _band(bounds, rows, roles.columns, factors)
    only_a_band = band and not others and not arrays and all(e.fill is not None for e in edits)
    if only_a_band:
        return form._replace(spec=spec._replace(**band)), list(roles.operands)
    if not are_one_mask(edits):
        rest = tuple(
            _Operand(_factors_of(e, factors), e.selects, e.factor, e.fill or 0) for e in edits
        )
        form = form._replace(spec=spec._replace(biased=True), rest=rest)
        return form, [*roles.operands, *(edit.operand for edit in edits)]
    if bounds or arrays:
        fill, additive = edits[0].fill or 0, edits[0].selects is None
        if additive and fill > SWALLOWS_SCORES:  # A row that it hides sees every column.
            band, others = {}, bounds
        spec = spec._replace(masked=True, fill=fill, additive=additive, **band)
    rest = tuple(
        _Operand(factors.final(*(e.layout[a] for a in t.axes if a is not None)), t.number)
        for t, e in arrays
    )
    form = form._replace(spec=spec, bounds=tuple(others), rest=rest)
    return form, [*roles.operands, *(term.array for term, _ in arrays)]


def _factors_of(edit: Edit, factors: Factors) -> Axis:
    return factors.final(*(edit.layout[a] for a, size in enumerate(edit.operand.shape) if size > 1))


def _bound(term: Index, edit: Edit, factors: Factors) -> _Bound:
    slopes = []
    for slope, axis in zip(term.slopes, edit.layout, strict=False):
        parts = factors.final(axis) if slope else ()
        slopes += [(f, slope * factors.size(parts[i + 1 :])) for i, f in enumerate(parts)]
    return _Bound(tuple(sorted(slopes)), term.offset)


def _always_holds(bound: _Bound, factors: Factors) -> bool:
    return (
        bound.offset + sum(min(0, slope * (factors.sizes[f] - 1)) for f, slope in bound.slopes) >= 0
    )


def _band(
    bounds: Sequence[_Bound], rows: Axis, columns: Axis, factors: Factors
) -> tuple[dict[str, Any], list[_Bound]]:
    """The spec's fields for a causal mask or a window, and the bounds that those leave."""
    if len(rows) != 1 or len(columns) != 1 or factors.size(rows) != factors.size(columns):
        return {}, list(bounds)
    behind, ahead = (tuple(sorted([(rows[0], sign), (columns[0], -sign)])) for sign in (1, -1))
    if _Bound(behind, 0) not in bounds:
        return {}, list(bounds)
    windows = [bound for bound in bounds if bound.slopes == ahead and bound.offset >= 0]
    implied = [bound for bound in bounds if bound.slopes == behind and bound.offset >= 0]
    band = dict(causal=True, window=min((bound.offset for bound in windows), default=None))
    return band, [bound for bound in bounds if bound not in windows + implied]


def _kernel_types(form: _Form, half: Any) -> list[Any]:
    shape = lambda layout: tuple(math.prod(form.sizes[f] for f in axis) for axis in layout)
    types = [jax.ShapeDtypeStruct(shape(layout), half) for layout in form.want[:3]]
    return types + [jax.ShapeDtypeStruct(shape(form.scores), dtype) for dtype in (bool, "float32")]


def _keeps_its_sharding(form: _Form, operands: Sequence[Value], result: Value) -> bool:
    """On a mesh with explicit axes, a reshape that would need a collective is an error."""
    if not any(part for v in operands for part in v.aval.sharding.spec.partitions):
        return True
    try:
        (found,) = jax.eval_shape(
            functools.partial(_attend, form=form), *(v.aval for v in operands)
        )
    except Exception:  # JAX's error for this has no public name.
        return False
    return found.sharding.spec == result.aval.sharding.spec


def _description(spec: Spec) -> str:
    parts = {
        "causal": spec.causal,
        f"a window of {(spec.window or 0) + 1}": spec.window is not None,
        "a mask": spec.masked,
        "a bias": spec.biased,
        "a soft cap": spec.cap,
    }
    return ", ".join(name for name, present in parts.items() if present) or "no mask"


def _attend(*operands: Any, form: _Form) -> list[Any]:
    q, k, v = (
        arranged(*x, form.sizes) for x in zip(operands, form.have, form.want[:3], strict=False)
    )
    as_scores = lambda x, factors: arranged(x, factors, form.scores, form.sizes)
    mask, bias = jnp.ones((1,) * 4, bool), jnp.zeros((1,) * 4, jnp.float32)
    for bound in form.bounds:
        terms = (as_scores(slope * jnp.arange(form.sizes[f]), (f,)) for f, slope in bound.slopes)
        mask &= sum(terms, bound.offset) >= 0
    for x, how in zip(operands[3:], form.rest, strict=True):
        x = as_scores(jnp.asarray(x), how.factors)
        if how.equals is None:
            bias += how.times * x
        else:
            kept = x == jnp.asarray(how.equals, x.dtype)
            mask, bias = mask & kept, jnp.where(kept, bias, how.fill) if form.spec.biased else bias
    if form.spec.biased and any(how.equals is not None for how in form.rest):
        q = jnp.where(mask.any(-1, keepdims=True).swapaxes(1, 2), q, 0)  # Such rows ignore it.
    mask = mask if form.spec.masked else jnp.ones((1,) * 4, bool)
    out = attention.attend(q, k, v, mask, bias, form.spec)
    factors = tuple(f for axis in form.want[3] for f in axis)
    return [
        arranged(out, factors, tuple((f,) for f in form.have[3]), form.sizes).reshape(form.shape)
    ]


_ATTENTION = Function("attention", _attend)
