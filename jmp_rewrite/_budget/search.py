"""Takes the fastest schedule that meets a budget, over all sizes of tile."""

import math
from collections.abc import Callable, Sequence

from jmp_rewrite._budget import chain, messages, pieces
from jmp_rewrite._budget.profiles import Role
from jmp_rewrite._budget.schedules import Schedule
from jmp_rewrite._ir.graph import Graph
from jmp_rewrite._plan.plan import Context, Plan, plan

_MARGIN = 0.97  # For the estimate's error.
_NEARLY_THE_LEAST = 1.02  # The last bytes can cost a whole forward pass.
# Tiles, as shares of the least peak so far. Below the first, they must be needed and worth their
# time. Below the second, even the several arrays that a tile needs no longer show in the peak.
_SMALL_TILE, _SMALLEST_TILE = 1 / 16, 1 / 256
_FEWEST_TILE_BYTES = 2**16  # Saving less is not worth planning the function again.
_WEIGHT_OF_TIME = 0.1  # To be worth twice the time, small tiles must save 7% of all memory.

Fused = Callable[[int], tuple[Graph, Context]]  # Fuses the function again, with a size of tile.


def fit(
    planned: Plan, share: float, moving: Sequence[bool], fused: Fused | None
) -> tuple[Plan, str | None]:
    """A plan for the gradient of the `moving` inputs, and a warning if it misses the budget.

    A lower share never gets a higher peak.
    """
    solver, roles = chain.Solver(), [Role(counted=False, moves=moves) for moves in moving]
    untiled = chain.Chain(solver, planned, roles)
    schedules, whole = untiled.solve(only_peak=True).schedules, untiled.unlimited_peak()
    found = [(schedule, planned) for schedule in schedules]
    wanted, seen = _MARGIN * share * whole, [_tile_rows(planned.graph)]
    inputs = zip(planned.graph.inputs, moving, strict=True)
    inputs_and_gradients = sum(pieces.bytes_in(planned, v) * (1 + moves) for v, moves in inputs)

    def fastest(limit: float) -> tuple[Schedule, Plan]:
        fitting = (pair for pair in found if pair[0].peak <= limit)
        return min(fitting, key=lambda pair: (pair[0].seconds, pair[0].peak))

    def least_up_to(limit: float) -> Schedule:
        return fastest(min(limit, _NEARLY_THE_LEAST * min(s.peak for s, _ in found)))[0]

    def price(schedule: Schedule) -> float:
        return (inputs_and_gradients + schedule.peak) * schedule.seconds**_WEIGHT_OF_TIME

    dots = (node for node in planned.graph.walk() if node.name == "dot_general")
    tile_bytes = max((node.outputs[0].bytes for node in dots), default=0)
    least, tiled = least_up_to(math.inf), schedules
    while fused and (tile_bytes := tile_bytes // 2):
        is_small = tile_bytes <= _SMALL_TILE * least.peak
        if is_small and tile_bytes <= max(_SMALLEST_TILE * least.peak, _FEWEST_TILE_BYTES):
            break
        # Smaller tiles are slower than the last ones, even if nothing else is recomputed.
        if least.peak <= wanted and (is_small or tiled[0].seconds >= fastest(wanted)[0].seconds):
            break
        graph, context = fused(tile_bytes)
        if (rows := _tile_rows(graph)) in seen:
            continue
        seen.append(rows)
        with_tiles = plan(graph, context)
        tiled = chain.Chain(solver, with_tiles, roles).solve(only_peak=True).schedules
        if not is_small or min(map(price, tiled)) < min(price(s) for s, _ in found):
            found += [(schedule, with_tiles) for schedule in tiled]
            least = least_up_to(least.peak)

    best, chosen = fastest(max(wanted, least.peak))
    if best.peak >= whole:
        best, chosen = schedules[0]._replace(peak=whole), planned
    is_unmet = 0 < share * whole < best.peak
    warning = messages.unmet(share, whole, best, chosen.graph) if is_unmet else None
    return pieces.scheduled(chosen, best), warning


def _tile_rows(graph: Graph) -> Sequence[int]:
    return [fusion.tile_rows for fusion in graph.fusions() if fusion.tile_rows]
