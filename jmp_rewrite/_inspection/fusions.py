"""What became of each attention and each tiled loss, and the products that a kernel stands for."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from jmp_rewrite import _compat
from jmp_rewrite._inspection.walk import Visit
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Builder, Node, Value, pruned
from jmp_rewrite._ir.outcomes import Route
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._kernels import attention

HUGE_BYTES = 2**30
_ADVICE = "it is over 1 GiB: Policy(tile_bytes=2**27) would compute it in blocks"


@dataclasses.dataclass(frozen=True)
class Fusion:
    kind: str  # "attention", "loss", or "softmax" for one that is no attention.
    kernel: str | None
    reason: str
    path: str  # Of its first product.
    source: str


def rows(visits: Iterable[Visit]) -> list[Fusion]:
    found = {
        v.path: Fusion(fusion.pattern.value, fusion.route_name, fusion.reason, v.path, v.source)
        for v in visits
        if v.node.is_product and (fusion := v.site.fusion) and not v.site.backward
    }
    return list(found.values())


def is_huge(visit: Visit) -> bool:
    return visit.node.name == "dot_general" and 4 * visit.node.outputs[0].size > HUGE_BYTES


def with_advice(fusions: Sequence[Fusion], if_tiled: Sequence[Fusion]) -> list[Fusion]:
    found = {row.path: row for row in fusions}
    tiled = {row.path for row in fusions if row.kernel == Route.TILES}  # By a memory budget.
    for row in (row for row in if_tiled if row.kernel == Route.TILES and row.path not in tiled):
        earlier = f"{found[row.path].reason}; " if row.path in found else ""
        found[row.path] = dataclasses.replace(row, kernel=None, reason=earlier + _ADVICE)
    return list(found.values())


def expand(builder: Builder, kernel: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """Adds a kernel's ops. Its products get the paths of those that it replaced."""
    site = kernel.site
    assert site is not None
    fun = functools.partial(attention.THROUGH_XLA[kernel.primitive], **kernel.params)
    with site.context.manager:
        body = pruned(build.build(_compat.trace_body(fun, [v.aval for v in operands])))
    replaced = site.replaced or (site, site)
    scores, values = (product.inside(site) for product in replaced)
    scores = scores._replace(fusion=site.fusion)

    def copy(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        assert node.site is not None
        made_for = values if attention.VALUES_SCOPE in node.site.scope else scores
        # The backward kernel computes the scores again.
        made_for = made_for._replace(
            recomputed=site.recomputed or (site.backward and not node.site.backward)
        )
        if not node.is_product:
            return builder.copy(
                node, inputs, site=made_for, note=Note(Reason.KERNEL, added=node.is_cast)
            )
        note, half = Note(Reason.PRODUCT, Reason.FUSED), operands[0].dtype
        rounded = [
            v
            if v.is_half
            else builder.cast(v, half, made_for, note._replace(added=True, operand=i))
            for i, v in enumerate(inputs)
        ]
        return builder.copy(node, rounded, site=made_for, note=note)

    return builder.inline(body, operands, copy)
