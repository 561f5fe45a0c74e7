"""What a user is told when a budget does less than they asked."""

from jmp_rewrite._budget import pieces
from jmp_rewrite._budget.schedules import Schedule
from jmp_rewrite._ir import paths
from jmp_rewrite._ir.graph import Graph, Node, dependents


def unmet(budget: float, whole: int, least: Schedule, graph: Graph) -> str:
    site, own = least.bottleneck
    where = f"the layer at {site.path}" if site else "one layer"
    once = {n.name for n in graph.walk() if not n.call and not pieces.is_repeatable(n)}
    return (
        f"memory_budget={budget:g} cannot be met, so the plan takes the least that it can: "
        f"{least.peak / whole:.2f} of {in_units(whole)}. Of that, {in_units(own)} is what {where} "
        f"needs at once, and {in_units(least.peak - own)} is held meanwhile for the other layers."
        + (f" What holds {', '.join(sorted(once))} is never recomputed." if once else "")
        + " For less, use a smaller batch and accumulate its gradients."
    )


def about_gradients(graph: Graph) -> list[str]:
    """For a function that is a whole train step or a gradient. A penalty on one is neither."""
    backward = (v for node in graph.nodes if _has_backward_product(node) for v in node.outputs)
    derived = dependents(graph.nodes, backward)
    weights = {v.shape for v in graph.inputs if v.is_inexact and len(v.shape) > 1}
    if not any(v in derived and v.shape in weights for v in graph.outputs):
        return []
    return [
        "memory_budget does not apply to a gradient that is taken inside autocast. Decorate the "
        "loss and not the step: write jax.grad(autocast(f)), not autocast(jax.grad(f))."
    ]


def _has_backward_product(node: Node) -> bool:
    located = paths.locate(Graph(node.inputs, [node], node.outputs))
    return any(inner.is_product and site.backward for inner, site in located)


def in_units(size: int) -> str:
    units = ("bytes", "KiB", "MiB", "GiB", "TiB")
    power = min(max(size.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:,.{int(power > 0)}f} {units[power]}"
