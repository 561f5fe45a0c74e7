"""Takes the cheapest choice that meets a budget, over all sizes of tile."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jmp_rewrite._budget import messages, pieces, profiles
from jmp_rewrite._budget.chain import Menus
from jmp_rewrite._budget.choices import Choice
from jmp_rewrite._budget.profiles import Role
from jmp_rewrite._ir.graph import Graph
from jmp_rewrite._plan.plan import Plan

_MARGIN = 0.97  # For the estimate's error.
_NEARLY_THE_LEAST = 1.02  # The last bytes can cost a whole forward pass.
_FEWEST_TILES = 4
_SMALLEST_TILE = 1 / 16  # Of the least peak so far. Smaller ones could only add traffic.

Tiled = Callable[[int], Plan]  # Plans the function again, with a size of tile.


class Fitted(NamedTuple):
    plan: Plan
    warning: str | None


def fit(planned: Plan, share: float, moving: Sequence[bool], tiled: Tiled | None) -> Fitted:
    """For the gradient of the `moving` inputs.

    The choices do not depend on the share, so a lower one never gets a higher peak.
    """
    menus, roles = Menus(), [Role(counted=False, moves=moves) for moves in moving]
    choices = menus.of_function(planned, roles).choices
    found = [(choice, planned) for choice in choices]
    # Cut as a whole, a backward pass may save less than its pieces do.
    as_a_whole = profiles.of_gradient(planned, roles)
    whole = min(choices[0].peak, as_a_whole.peak if as_a_whole else choices[0].peak)
    wanted = _MARGIN * share * whole

    def least() -> int:
        return min(choice.peak for choice, _ in found)

    def cheapest(limit: float) -> tuple[Choice, Plan]:
        fitting = (pair for pair in found if pair[0].peak <= limit)
        return min(fitting, key=lambda pair: (pair[0].work, pair[0].peak))

    for plan in _tilings(planned, tiled, least) if tiled else ():
        choices = menus.of_function(plan, roles).choices
        found += [(choice, plan) for choice in choices]
        if _NEARLY_THE_LEAST * least() <= wanted and choices[0].work >= cheapest(wanted)[0].work:
            break  # Smaller tiles cost more still.
    choice, plan = cheapest(max(wanted, _NEARLY_THE_LEAST * least()))
    if choice.peak >= whole:
        choice, plan = found[0][0]._replace(peak=whole), planned
    is_unmet = 0 < share * whole < choice.peak
    return Fitted(
        pieces.with_steps(plan, choice.steps()) if choice.depth else plan,
        messages.unmet(share, whole, choice, plan.graph) if is_unmet else None,
    )


def _tilings(planned: Plan, tiled: Tiled, least: Callable[[], int]) -> Iterator[Plan]:
    """With ever smaller tiles, for as long as they could lower the peak."""
    dots = (node for node in planned.graph.walk() if node.name == "dot_general")
    size = max((node.outputs[0].bytes for node in dots), default=0) // _FEWEST_TILES
    seen = [_tiles(planned.graph)]
    while size > _SMALLEST_TILE * least() > 0:
        plan, size = tiled(size), size // 2
        if (tiles := _tiles(plan.graph)) not in seen:
            seen.append(tiles)
            yield plan


def _tiles(graph: Graph) -> Sequence[int]:
    return [fusion.tile_rows for fusion in graph.fusions() if fusion.tile_rows]
