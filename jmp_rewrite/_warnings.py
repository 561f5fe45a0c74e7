"""What a rewrite did not do that the user would expect of it."""

from jmp_rewrite._devices import has_float8_units
from jmp_rewrite._ir.graph import Graph, Node
from jmp_rewrite._ir.outcomes import Pattern, Route
from jmp_rewrite._ir.products import asked_precision
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan import float8
from jmp_rewrite._plan.plan import Plan
from jmp_rewrite._policy import Policy

_NOTHING_TO_GAIN = {Reason.GEOMETRY, Reason.INNER_PRODUCT}
_IN_HALF = {Reason.INNER_AUTOCAST, Reason.ALREADY_HALF, Reason.OTHER_HALF}
_LARGE_SCORES = 2**28  # Bytes in float32, of all layers together.


def about_policy(policy: Policy) -> list[str]:
    return [
        f"{field} has no effect under dtype={policy.dtype!r}. Pass dtype='float8', or drop it."
        for field in ("force_float8", "keep_bfloat16")
        if getattr(policy, field) and policy.dtype != "float8"
    ]


def has_float16_gradients(planned: Plan) -> bool:
    return planned.rules.half.dtype == "float16" and any(
        step.node.is_product and step.node.site and step.node.site.backward and any(step.operands)
        for step in planned.walk()
    )


def about_an_unmatched_glob(field: Reason, glob: str) -> str:
    return (
        f"{field.name.lower()} entry {glob!r} matches no op. Paths look like "
        "'/encoder/Dense_0/dot_general:3'; explain(fun)(*args).ops lists them."
    )


def about_products(planned: Plan) -> list[str]:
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
    if other := next((s.node for s in products if s.note.reason is Reason.OTHER_HALF), None):
        ours = planned.rules.half.dtype
        theirs = next(v.dtype for v in other.inputs if v.dtype != ours)
        warnings.append(
            f"This function has {theirs} products, and autocast runs in {ours}. They stay as "
            f"written, with no attention kernel or tiles, and its float32 products become {ours}. "
            f"Pass dtype='{theirs}', or put them inside full_precision()."
        )
    expected = not _IN_HALF.isdisjoint(reasons) or reasons.keys() <= _NOTHING_TO_GAIN
    if not expected and not any(
        step.node.holds_products and any(step.operands) and not step.bodies for step in steps
    ):
        warnings.append(
            f"autocast rewrote none of this function's products: "
            f"{'; '.join(reason.value for reason in reasons)}. "
            "explain(fun)(*args) gives each one's source line."
        )
    return warnings


def about_attention(graph: Graph, policy: Policy) -> list[str]:
    if (size := _scores_read_by_a_gradient(graph)) >= _LARGE_SCORES:
        return [
            f"The gradient is taken inside autocast, so attention cannot be fused, and "
            f"{size / 2**30:.2f} GiB of scores go through memory. Decorate the loss and not the "
            "step: write jax.grad(autocast(f)), not autocast(jax.grad(f))."
        ]
    if policy.attention in ("auto", "off"):
        return []
    return [
        f"attention={policy.attention!r} does not take an attention: {fusion.reason}. "
        "explain(fun)(*args).fusions gives its source line."
        for fusion in graph.fusions()
        if fusion.pattern is Pattern.ATTENTION
        and fusion.route is not Route.TILES
        and fusion.route_name != policy.attention
    ]


def _scores_read_by_a_gradient(graph: Graph) -> int:
    """The bytes of the attentions that stay as written because JAX differentiated them first."""
    if not any(fusion.is_read_elsewhere for fusion in graph.fusions()):
        return 0
    cotangents = {n.outputs[0].size for n in graph.walk() if n.is_product and n.computes_cotangents}

    def bytes_in(node: Node) -> int:
        if node.call:
            return node.call.repeats * sum(bytes_in(n) for body in node.bodies for n in body.nodes)
        is_read = node.site and node.site.fusion and node.site.fusion.is_read_elsewhere
        return node.outputs[0].bytes if is_read and node.outputs[0].size in cotangents else 0

    return sum(map(bytes_in, graph.nodes))


def _has_float32_product(graph: Graph) -> bool:
    products = (node for node in graph.walk() if node.is_product)
    return any(node.inputs[0].is_float32 and not asked_precision(node) for node in products)


def about_float8(planned: Plan) -> list[str]:
    if not planned.rules.float8:
        return []
    if not any(step.note.reason in float8.CHOSEN for step in planned.walk()):
        return [
            "No product is eligible for float8, so this function runs in bfloat16. "
            "explain(fun)(*args).ops gives the reason for each."
        ]
    if not has_float8_units(device := planned.rules.fusing.device):
        return [
            f"This device ({device.device_kind}) has no float8 units, so float8 is emulated: the "
            "values are right, but it is slower than dtype='bfloat16'."
        ]
    return []
