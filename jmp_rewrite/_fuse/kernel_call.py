"""From an attention that was found, to the node that calls a kernel on it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jmp_rewrite import _compat
from jmp_rewrite._fuse import forms
from jmp_rewrite._fuse.forms import Form
from jmp_rewrite._fuse.layouts import Layout, arranged
from jmp_rewrite._fuse.matching import Match
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._ir.graph import Builder, Function, Site, Value
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route
from jmp_rewrite._kernels import attention
from jmp_rewrite._kernels.attention.steps import NormalForm, Refused, Spec

_AUTOMATIC = ("cudnn", "tokamax")  # The best first.
_FEWEST_ROWS = 16  # With fewer, as in decoding, the scores are smaller than the keys.


class _Signature(NamedTuple):
    """All that the call needs besides its operands."""

    form: Form
    spec: Spec
    have: Layout  # The factors of the queries, keys, values and result.
    want: tuple[Layout, ...]  # Their axes in the kernel.
    shape: tuple[int, ...]


class KernelCall(NamedTuple):
    signature: _Signature
    operands: list[Value]
    result: Value
    site: Site

    def add_to(self, builder: Builder, operands: Sequence[Value]) -> Sequence[Value]:
        avals = [self.result.aval]
        return builder.add(_ATTENTION, operands, avals, self.site, signature=self.signature)


def choose(match: Match, options: Options) -> KernelCall:
    """Raises `Refused` if no kernel that the policy allows takes it."""
    if match.after:
        raise Refused(f"its weights pass through {match.after[0][0].name}, as under dropout")
    signature, operands = _signature(match.without_repeats())
    result, first, second = match.chain.second.outputs[0], match.chain.first, match.chain.second
    if not _keeps_its_sharding(signature, operands, result, options.half):
        signature, operands = _signature(match)
    normal, roles = NormalForm.of(signature.form.steps), signature.form.roles
    if not _keeps_its_sharding(signature, operands, result, options.half):
        raise Refused("it is sharded along other axes than the batch and the heads")
    # A mask costs a kernel one more pass over the keys, which few queries do not pay for.
    fewest = match.factors.size(match.features) // 2 if normal.mask_arrays else 0
    queries = roles.size(roles.rows)
    if options.attention != "xla" and (
        queries < _FEWEST_ROWS or queries * roles.size(roles.groups) < fewest
    ):
        raise Refused("it has so few queries that a kernel would move more than it saves")
    types = _kernel_types(signature, _unsharded(operands, options.half))
    spec = _first_that_takes(signature.spec._replace(device=options.device), types, options)
    assert first.site is not None and second.site is not None
    fusion = Outcome(Pattern.ATTENTION, Route.KERNEL, _description(normal), spec.kernel)
    site = first.site._replace(
        op="attention", scope="", number=0, fusion=fusion, replaced=(first.site, second.site)
    )
    return KernelCall(signature._replace(spec=spec), operands, result, site)


def _first_that_takes(spec: Spec, types: Sequence[Any], options: Options) -> Spec:
    automatic, reasons = options.attention == "auto", []
    for kernel in _AUTOMATIC if automatic else (options.attention,):
        if automatic and kernel == "tokamax" and NormalForm.of(spec.steps).biases:
            reason: str | None = "only Policy(attention='tokamax') gives it a bias"
        elif not (reason := attention.refusal(spec._replace(kernel=kernel), types, automatic)):
            return spec._replace(kernel=kernel)
        reasons.append(f"{kernel}: {reason}")
    raise Refused("; ".join(reasons))


def _signature(match: Match) -> tuple[_Signature, list[Value]]:
    form, rest = forms.form_of(match, match.edits)
    roles, final, given = form.roles, match.factors.final, (match.q, match.k, match.v)
    d, e = final(match.features), final(match.value_features)
    queries = *roles.batch, roles.rows, roles.heads, roles.groups
    keys = *roles.batch, roles.keys, roles.heads
    want = (*queries, d), (*keys, d), (*keys, e), (*queries, e)
    have = *(final(*x.layout) for x in given), final(*match.result)
    signature = _Signature(form, Spec(form.steps), have, want, match.chain.second.outputs[0].shape)
    return signature, [*(x.value for x in given), *rest]


def _unsharded(operands: Sequence[Value], half: Any) -> tuple[Any, ...]:
    dtypes = [half] * 3 + [v.dtype for v in operands[3:]]
    return tuple(map(jax.ShapeDtypeStruct, (v.shape for v in operands), dtypes))


@_compat.cache_traces
def _kernel_types(signature: _Signature, operands: tuple[Any, ...]) -> list[Any]:
    with _compat.without_mesh_axes(jax.sharding.get_abstract_mesh()):
        return jax.eval_shape(functools.partial(_kernel_operands, signature), *operands)


def _keeps_its_sharding(
    signature: _Signature, operands: Sequence[Value], result: Value, half: Any
) -> bool:
    """On a mesh with explicit axes, a reshape that would need a collective is an error."""
    if not any(part for v in operands for part in v.aval.sharding.spec.partitions):
        return True
    avals = [v.aval_in(half) for v in operands[:3]] + [v.aval for v in operands[3:]]
    try:
        (found,) = jax.eval_shape(functools.partial(_attend, signature=signature), *avals)
    except Exception:  # JAX's error for this has no public name.
        return False
    return found.sharding.spec == result.aval.sharding.spec


def _description(form: NormalForm) -> str:
    parts = {
        "causal": form.causal,
        f"a window of {(form.window or 0) + 1}": form.window is not None,
        "a mask": form.mask_arrays,
        "a bias": form.biases,
        "a soft cap": form.cap,
    }
    return ", ".join(name for name, present in parts.items() if present) or "no mask"


@attention.usual_promotion()
def _kernel_operands(signature: _Signature, *operands: Any) -> list[Any]:
    layouts = zip(operands[:3], signature.have, signature.want, strict=False)
    sizes = signature.form.roles.sizes
    return [*(arranged(*x, sizes) for x in layouts), *signature.form.arrays(operands[3:])]


def _attend(*operands: Any, signature: _Signature) -> list[Any]:
    out = attention.attend(*_kernel_operands(signature, *operands), spec=signature.spec)
    factors = tuple(f for axis in signature.want[3] for f in axis)
    layout = tuple((f,) for f in signature.have[3])
    return [arranged(out, factors, layout, signature.form.roles.sizes).reshape(signature.shape)]


_ATTENTION = Function("attention", _attend)
