"""Takes the cheapest choice that meets a budget, over all sizes of tile."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jmp_rewrite._budget import pieces, profiles
from jmp_rewrite._budget.chain import Menus
from jmp_rewrite._budget.choices import Choice
from jmp_rewrite._ir import paths
from jmp_rewrite._ir.graph import Graph, dependents
from jmp_rewrite._plan.plan import Plan

_NEARLY_THE_LEAST = 1.02  # The last bytes can cost a whole forward pass.
_MARGIN = 0.97  # For the estimate's error.
_FEWEST_TILES = 4
_SMALLEST_TILE = 1 / 32  # Of the least peak so far. Smaller ones could only add traffic.


class Fitted(NamedTuple):
    original: Plan  # With the chosen tiles, and no checkpoint.
    plan: Plan
    warnings: list[str]


def fit(planned: Plan, budget: float | None, tiled: Callable[[int], Plan] | None) -> Fitted:
    """`tiled` plans the function again with a size of tile. Without it, none is chosen.

    The choices do not depend on the budget, so a lower one never gets a higher peak.
    """
    if budget is None or budget == 1:
        return Fitted(planned, planned, [])
    if _returns_gradients(planned.graph):
        return Fitted(planned, planned, [_GRADIENT_INSIDE])
    menus = Menus()
    choices = menus.of_function(planned).choices
    found = [(choice, planned) for choice in choices]
    # Cut as a whole, a backward pass may save less than its pieces do.
    roles = [profiles.Role(counted=False)] * len(planned.graph.inputs)
    whole = min(choices[0].peak, profiles.profile(planned, roles).peak)
    wanted = _MARGIN * budget * whole

    def least() -> int:
        return min(choice.peak for choice, _ in found)

    def cheapest(limit: float) -> tuple[Choice, Plan]:
        fitting = (pair for pair in found if pair[0].peak <= limit)
        return min(fitting, key=lambda pair: (pair[0].work, pair[0].peak))

    for plan in _tilings(planned, tiled, least) if tiled else ():
        choices = menus.of_function(plan).choices
        found += [(choice, plan) for choice in choices]
        has_room = _NEARLY_THE_LEAST * least() <= wanted
        if has_room and choices[0].work >= cheapest(wanted)[0].work:
            break  # Smaller tiles cost more still.
    choice, plan = cheapest(max(wanted, _NEARLY_THE_LEAST * least()))
    warnings = [_unmet(budget, whole, choice, plan)] if 0 < budget * whole < choice.peak else []
    return Fitted(plan, pieces.with_steps(plan, choice.steps()) if choice.depth else plan, warnings)


def _tilings(
    planned: Plan, tiled: Callable[[int], Plan], least: Callable[[], int]
) -> Iterator[Plan]:
    """With ever smaller tiles, for as long as they could lower the peak."""
    dots = (node for node in planned.graph.walk() if node.name == "dot_general")
    size = max((node.outputs[0].bytes for node in dots), default=0) // _FEWEST_TILES
    seen = [_tiles(planned.graph)]
    while size > _SMALLEST_TILE * least() > 0:
        plan, size = tiled(size), size // 2
        if (tiles := _tiles(plan.graph)) not in seen:
            seen.append(tiles)
            yield plan


def _tiles(graph: Graph) -> Sequence[str]:
    fusions = (node.site.fusion for node in graph.walk() if node.site and node.site.fusion)
    return [fusion.reason for fusion in fusions if fusion.kernel == "tiles"]


def _returns_gradients(graph: Graph) -> bool:
    """Whether it is a whole train step, or a gradient. A penalty on a gradient is neither."""
    backward = [
        node
        for node in graph.nodes
        if any(
            inner.is_product and site.backward
            for inner, site in paths.locate(Graph([], [node], []))
        )
    ]
    derived = dependents(graph.nodes, (v for node in backward for v in node.outputs))
    weights = {v.shape for v in graph.inputs if v.is_inexact and len(v.shape) > 1}
    return any(v in derived and v.shape in weights for v in graph.outputs)


_GRADIENT_INSIDE = (
    "memory_budget does nothing here, because the gradient is taken inside autocast. Decorate "
    "the loss: jax.grad(autocast(loss, policy=policy))."
)


def _unmet(budget: float, whole: int, choice: Choice, plan: Plan) -> str:
    site, own = choice.worst
    where = f"the layer at {site.path}" if site else "one layer"
    once = dict.fromkeys(
        node.name for node in plan.graph.walk() if not node.call and not pieces.is_repeatable(node)
    )
    return (
        f"memory_budget={budget} cannot be met, so the plan takes the least that it can: "
        f"{choice.peak / whole:.2f} of {in_units(whole)}. Of that, {in_units(own)} is what {where} "
        f"needs at once, and {in_units(choice.peak - own)} is what other layers are recomputed from"
        + (f" or save because {', '.join(once)} cannot run twice" if once else "")
        + ". For less, use a smaller batch and accumulate its gradients."
    )


def in_units(size: int) -> str:
    units = ("bytes", "KiB", "MiB", "GiB", "TiB")
    power = min(max(size.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:,.{int(power > 0)}f} {units[power]}"
