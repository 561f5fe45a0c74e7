"""The search for ops to keep in float32. `diagnose` reports one step of it, and `calibrate` all.

Ops whose values are out of half's range come first. After that, one compiled simulation, in which
each rounding can be switched off, ranks the ops by the error that they cause for their FLOPs.
"""

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from jmp_rewrite._inspection.ranges import Range
from jmp_rewrite._inspection.simulation import Simulation
from jmp_rewrite._inspection.trial import Trial

_MAX_ROUNDS = 3  # Keeping an op changes the plan, which may then store another value that is large.
_MAX_RELEASES = 24
_LARGEST_ERROR = 1e100  # Stands for one that is not finite, so that it can be squared.


def paths_of(ranges: Iterable[Range]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(r.rounding.visit.path for r in ranges if r.rounding.can_be_kept))


def keep_out_of_range(trial: Trial, is_at_risk: Callable[[Range], bool], target: float) -> Trial:
    """Keeps the ops that have such a value, and looks again while the error is over `target`."""
    for _ in range(_MAX_ROUNDS):
        at_risk = paths_of(filter(is_at_risk, trial.ranges))
        if not (paths := [path for path in at_risk if path not in trial.policy.keep_float32]):
            break
        trial = trial.keeping(paths)
        if trial.error <= target:
            break
    return trial


class Blame:
    """The error that each op's roundings cause alone."""

    def __init__(
        self, trial: Trial, simulation: Simulation, tolerable: float, loss_scale: float = 1
    ) -> None:
        """Bisects the ops, but not a group that causes no more than its share of `tolerable`."""
        self.simulation, self._loss_scale = simulation, loss_scale
        self.errors: dict[str, float] = {}
        paths = list(simulation.flops)
        worst = max(trial.batches, key=lambda batch: simulation.error(set(paths), 1, [batch]))
        groups = [paths] if paths else []
        while groups:
            group = groups.pop()
            error = min(simulation.error(set(group), loss_scale, [worst]), _LARGEST_ERROR)
            # Independent errors add as squares.
            share = min(tolerable, _LARGEST_ERROR) * math.sqrt(len(group) / len(paths))
            if len(group) > 1 and (error > share or group is paths):
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:
                self.errors.update(dict.fromkeys(group, error / math.sqrt(len(group))))
                trial.progress(f"weighing ops: {len(self.errors)} of {len(paths)}", transient=True)

    def cheapest_to_keep(self, target: float) -> Sequence[str]:
        """Few FLOPs' worth of ops, without whose roundings the error is within `target`."""
        flops = self.simulation.flops
        least = min(filter(None, flops.values()), default=1) / 10  # For ops that are no product.
        ranked = sorted(flops, key=lambda path: -(self.errors[path] ** 2) / max(flops[path], least))

        def suffices(kept: Collection[str]) -> bool:
            return self.simulation.error(flops.keys() - kept, self._loss_scale) <= target

        count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: suffices(ranked[:n]))
        kept = set(ranked[:count])
        # The last one added may have made others needless.
        for path in sorted(ranked[:count], key=lambda path: -flops[path])[:_MAX_RELEASES]:
            if suffices(kept - {path}):
                kept.remove(path)
        return [path for path in flops if path in kept]
