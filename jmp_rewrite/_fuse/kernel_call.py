"""The one node that stands for an attention which a kernel takes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jmp_rewrite import _compat
from jmp_rewrite._cost.roofline import kernel_pays
from jmp_rewrite._fuse import scores
from jmp_rewrite._fuse.attention import Attention
from jmp_rewrite._fuse.layouts import Layout, Roles, flat
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._ir import ops
from jmp_rewrite._ir.graph import Function, Node, Value
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route
from jmp_rewrite._kernels import attention as kernels
from jmp_rewrite._kernels.attention.steps import Band, Formula, Refused, Spec


class _Arrangement(NamedTuple):
    """How the node's operands become the kernel's, and the kernel's result the node's."""

    roles: Roles
    layouts: tuple[Layout, ...]  # Of the queries, keys, values and result, in the user's code.
    sources: tuple[scores.Source, ...]

    @classmethod
    def of(cls, attention: Attention, sources: tuple[scores.Source, ...]) -> "_Arrangement":
        given = attention.q, attention.k, attention.v, attention.result
        return cls(attention.roles, tuple(x.layout for x in given), sources)

    @kernels.usual_promotion()
    def kernel_operands(self, *operands: Array) -> list[Array]:
        roles = self.roles
        qkv = zip(operands[:3], self.layouts, roles.kernel_layouts, strict=False)
        moved = [roles.arranged(x, flat(have), want) for x, have, want in qkv]
        return [*moved, *scores.arrays(self.sources, operands[3:], roles)]


def node_for(attention: Attention, options: Options) -> Node:
    """Raises `Refused` if no kernel that the policy allows takes it."""
    if attention.after:
        raise Refused(f"its weights pass through {attention.after[0].name}, as under dropout")
    formula, sources, rest = scores.joined(attention.edits)
    spec, result = Spec(formula, options.attention, options.device), attention.result.value
    for found in (attention.without_repeats(), attention):
        arrangement = _Arrangement.of(found, sources)
        operands = [found.q.value, found.k.value, found.v.value, *rest]
        if _keeps_its_sharding(arrangement, spec, operands, result, options.half):
            break
    else:
        raise Refused("it is sharded along other axes than the batch and the heads")
    roles, named = found.roles, kernels.BACKENDS.get(options.attention)
    rows, groups, features = map(roles.size, (roles.rows, roles.groups, roles.features))
    band = formula.band(rows, roles.size(roles.keys))
    reads_a_mask = bool(formula.mask_arrays or band.others)
    is_a_check = named and named.is_plain_ops
    if not is_a_check and not kernel_pays(rows, groups, features, reads_a_mask):
        raise Refused("it has so few queries that a kernel would move more than it saves")
    dtypes = [options.half] * 3 + [v.dtype for v in rest]
    shapes = tuple(map(jax.ShapeDtypeStruct, (v.shape for v in operands), dtypes))
    spec = kernels.first_that_takes(spec, _kernel_types(arrangement, shapes))

    first, second = attention.nodes[0].site, attention.nodes[-1].site
    assert first is not None and second is not None
    outcome = Outcome(Pattern.ATTENTION, Route.KERNEL, _description(formula, band), spec.kernel)
    site = first._replace(
        op="attention", scope="", number=0, fusion=outcome, replaced=(first, second)
    )
    params = dict(arrangement=arrangement, spec=spec)
    return Node("attention", _ATTENTION, params, ops.OPS["attention"], site, operands, [result])


@_compat.cache_traces
def _kernel_types(
    arrangement: _Arrangement, operands: tuple[jax.ShapeDtypeStruct, ...]
) -> list[jax.ShapeDtypeStruct]:
    with _compat.without_mesh_axes(jax.sharding.get_abstract_mesh()):
        return jax.eval_shape(arrangement.kernel_operands, *operands)


def _keeps_its_sharding(
    arrangement: _Arrangement, spec: Spec, operands: Sequence[Value], result: Value, half: np.dtype
) -> bool:
    """On a mesh with explicit axes, a reshape that would need a collective is an error."""
    if not any(part for v in operands for part in v.aval.sharding.spec.partitions):
        return True
    avals = [v.aval_in(half) for v in operands[:3]] + [v.aval for v in operands[3:]]
    attend = functools.partial(_attend, arrangement=arrangement, spec=spec)
    try:
        (found,) = jax.eval_shape(attend, *avals)
    except Exception:  # JAX's error for this has no public name.
        return False
    return found.sharding.spec == result.aval.sharding.spec


def _description(formula: Formula, band: Band) -> str:
    parts = {
        "causal": band.causal,
        f"a window of {(band.window or 0) + 1}": band.window is not None,
        "a mask": formula.mask_arrays or band.others,
        "a bias": formula.biases,
        "a soft cap": formula.cap,
    }
    return ", ".join(name for name, present in parts.items() if present) or "no mask"


def _attend(*operands: Array, arrangement: _Arrangement, spec: Spec) -> list[Array]:
    out = kernels.attend(*arrangement.kernel_operands(*operands), spec=spec)
    roles, layout = arrangement.roles, arrangement.layouts[3]
    apart = tuple((factor,) for factor in flat(layout))
    out = roles.arranged(out, flat(roles.kernel_layouts[3]), apart)
    return [out.reshape([roles.size(axis) for axis in layout])]


_ATTENTION = Function("attention", _attend)
