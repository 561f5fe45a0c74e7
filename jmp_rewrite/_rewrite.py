"""The stages in a row: keep, fuse, plan and emit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_rewrite import _fuse
from jmp_rewrite._devices import default_device
from jmp_rewrite._emit.program import emit
from jmp_rewrite._ir import interpreter, marks, paths
from jmp_rewrite._ir.graph import Graph
from jmp_rewrite._ir.products import asked_precision
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._kernels.casts import cast
from jmp_rewrite._plan.plan import Context, Plan, plan
from jmp_rewrite._plan.rules import Format, Rules
from jmp_rewrite._policy import Policy


class Rewrite(NamedTuple):
    plan: Plan
    warnings: list[str]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the rewritten function, and returns outputs of exactly the traced types."""
        traced = self.plan.graph.outputs
        outputs = interpreter.run(emit(self.plan, (None,) * len(traced), True), inputs)
        return [_with_type(x, v.aval) for x, v in zip(outputs, traced, strict=True)]


def rewrite(graph: Graph, policy: Policy, closed_over: Sequence[Any] = ()) -> Rewrite:
    """`closed_over` holds the values of the leading inputs, in which masks are looked for."""
    rules = rules_of(policy)
    graph, unmatched = paths.keep(graph, policy.keep_float32, policy.ops)
    graph = _fuse.fuse(graph, rules.fusing, dict(enumerate(closed_over)))
    if marks.labelling.value:
        graph = paths.unshared(graph)
    planned = plan(graph, Context.of_function(graph, rules))
    warnings = [
        f"keep_float32 entry {glob!r} matches no op. Paths look like "
        "'/encoder/Dense_0/dot_general:3'; explain(fun)(*args).ops lists them."
        for glob in unmatched
    ]
    return Rewrite(planned, warnings + _about_products(planned) + _about_attention(graph, policy))


def rules_of(policy: Policy) -> Rules:
    rules = Rules(Format(jnp.dtype(policy.dtype)), tuple(policy.ops.items()), policy.guards)
    options = _fuse.Options(
        half=rules.half.dtype,
        overridden=frozenset(policy.ops),
        moves_scales=rules.guards and rules.has_narrow_range,
        attention=policy.attention,
        tile_bytes=policy.tile_bytes,
        device=default_device(),
    )
    return rules._replace(fusing=options)


def _about_products(planned: Plan) -> list[str]:
    steps = planned.walk()
    warnings = [
        f"autocast does not enter {step.node.name}, so the products in it run as written. If that "
        "is as it should be, put the call inside full_precision()."
        for step in steps
        if not step.node.call
        and not step.node.kept
        and any(map(_has_float32_product, step.node.bodies))
    ]
    products = [step for step in steps if step.node.is_product]
    reasons = dict.fromkeys(step.note.reason for step in products)
    expected = Reason.INNER_AUTOCAST in reasons or reasons.keys() <= {Reason.GEOMETRY}
    if not expected and not any(
        step.node.holds_products and any(step.operands) and not step.bodies for step in steps
    ):
        warnings.append(
            f"autocast rewrote none of this function's products: "
            f"{'; '.join(reason.value for reason in reasons)}. "
            "explain(fun)(*args) gives each one's source line."
        )
    return warnings


def _about_attention(graph: Graph, policy: Policy) -> list[str]:
    if policy.attention in ("auto", "off"):
        return []
    fusions = (node.site.fusion for node in graph.walk() if node.site and node.site.fusion)
    return [
        f"attention={policy.attention!r} leaves an attention as written: {fusion.reason}. "
        "explain(fun)(*args).fusions gives its source line."
        for fusion in fusions
        if fusion.kind == "attention" and not fusion.kernel
    ]


def _has_float32_product(graph: Graph) -> bool:
    products = (node for node in graph.walk() if node.is_product)
    return any(node.inputs[0].is_float32 and not asked_precision(node) for node in products)


def _with_type(x: Any, aval: Any) -> Any:
    if isinstance(x, jax.Array) and jax.typeof(x).weak_type == aval.weak_type:
        return x
    return cast(x, aval.dtype, aval.weak_type)
