"""Takes the fastest schedule that meets a budget, over all sizes of tile."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jmp_rewrite._budget import chain, messages, pieces
from jmp_rewrite._budget.profiles import Role
from jmp_rewrite._budget.schedules import Schedule
from jmp_rewrite._ir.graph import Graph
from jmp_rewrite._plan.plan import Context, Plan, plan

_MARGIN = 0.97  # For the estimate's error.
_NEARLY_THE_LEAST = 1.02  # The last bytes can cost a whole forward pass.
# Ever smaller tiles save ever less. At this weight, twice the time must save 7% of the peak.
_WEIGHT_OF_TIME = 0.1
# Tiles, as shares of the least peak so far. Below the first, they are tried only if nothing fits.
# Below the second, even the several arrays that a tile needs no longer show in the peak.
_SMALL_TILE, _SMALLEST_TILE = 1 / 16, 1 / 256
_FEWEST_TILE_BYTES = 2**16  # Saving less is not worth planning the function again.

Fused = Callable[[int], tuple[Graph, Context]]  # Fuses the function again, with a size of tile.


class Fitted(NamedTuple):
    plan: Plan
    warning: str | None


class _Candidates:
    """The schedules found so far, each with its plan."""

    def __init__(self) -> None:
        self._found: list[tuple[Schedule, Plan]] = []
        self.least = float("inf")  # The lowest peak that is worth its time. It never rises.

    def add(self, schedules: Sequence[Schedule], planned: Plan) -> None:
        self._found += [(schedule, planned) for schedule in schedules]
        lowest = min((s for s, _ in self._found), key=lambda s: s.peak * s.seconds**_WEIGHT_OF_TIME)
        self.least = self.fastest(min(self.least, _NEARLY_THE_LEAST * lowest.peak))[0].peak

    def fastest(self, limit: float) -> tuple[Schedule, Plan]:
        fitting = (pair for pair in self._found if pair[0].peak <= limit)
        return min(fitting, key=lambda pair: (pair[0].seconds, pair[0].peak))


def fit(planned: Plan, share: float, moving: Sequence[bool], fused: Fused | None) -> Fitted:
    """For the gradient of the `moving` inputs. A lower share never gets a higher peak."""
    solver, candidates = chain.Solver(), _Candidates()
    roles = [Role(counted=False, moves=moves) for moves in moving]
    untiled = chain.Chain(solver, planned, roles)
    schedules, whole = untiled.solve(only_peak=True).schedules, untiled.unlimited_peak()
    candidates.add(schedules, planned)
    wanted, seen = _MARGIN * share * whole, [_tile_rows(planned.graph)]

    def may_help(tile_bytes: int) -> bool:
        least = candidates.least
        if tile_bytes <= _SMALL_TILE * least:
            return least > wanted and tile_bytes > max(_SMALLEST_TILE * least, _FEWEST_TILE_BYTES)
        # Smaller tiles are slower than the last ones, even if nothing else is recomputed.
        return least > wanted or only_tiled.seconds < candidates.fastest(wanted)[0].seconds

    dots = (node for node in planned.graph.walk() if node.name == "dot_general")
    tile_bytes, only_tiled = max((node.outputs[0].bytes for node in dots), default=0), schedules[0]
    while fused and may_help(tile_bytes := tile_bytes // 2):
        graph, context = fused(tile_bytes)
        if (rows := _tile_rows(graph)) not in seen:
            seen.append(rows)
            tiled = chain.Chain(solver, plan(graph, context), roles)
            only_tiled, *others = tiled.solve(only_peak=True).schedules
            candidates.add([only_tiled, *others], tiled.plan)

    best, chosen = candidates.fastest(max(wanted, candidates.least))
    if best.peak >= whole:
        best, chosen = schedules[0]._replace(peak=whole), planned
    is_unmet = 0 < share * whole < best.peak
    return Fitted(
        pieces.with_steps(chosen, best.steps()) if best.depth else chosen,
        messages.unmet(share, whole, best, chosen.graph) if is_unmet else None,
    )


def _tile_rows(graph: Graph) -> Sequence[int]:
    return [fusion.tile_rows for fusion in graph.fusions() if fusion.tile_rows]
