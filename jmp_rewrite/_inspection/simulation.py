"""A program in float32, with the roundings of any set of ops switched on. It is compiled once."""

from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmp_rewrite._inspection.errors import Batch, output_error
from jmp_rewrite._inspection.iterations import Iteration
from jmp_rewrite._inspection.probe import Probed, Rounding
from jmp_rewrite._inspection.program import Program

_MOST = 0.75  # Of an error. Independent errors add as squares, so this is over half of it.


class Simulation:
    def __init__(
        self, programs: Sequence[Program], batches: Sequence[Batch], only_float8: bool = False
    ) -> None:
        """With `only_float8`, the other roundings are always on."""
        self._batches, self._runs = batches, [Probed(program, self._probe) for program in programs]
        roundings = [r for run in self._runs for r in run.roundings if r.can_be_kept]
        self._always_on = {r for r in roundings if only_float8 and not r.is_float8}
        self.first_at: dict[str, Rounding] = {}  # For each path that can be switched.
        for rounding in (r for r in roundings if r not in self._always_on):
            self.first_at.setdefault(rounding.visit.path, rounding)
        self.flops = dict.fromkeys(self.first_at, 0)
        for visit in (v for program in programs for v in program.visits if v.path in self.flops):
            self.flops[visit.path] = max(self.flops[visit.path], visit.flops)

    def error(
        self,
        paths: Collection[str],
        loss_scale: float = 1,
        batches: Sequence[Batch] = (),
        during: Callable[[Iteration], bool] = lambda iteration: True,
    ) -> float:
        """With the ops at these paths rounding, and cotangents `loss_scale` times larger."""

        def scale(rounding: Rounding, iteration: Iteration) -> float:
            is_on = rounding in self._always_on or rounding.visit.path in paths
            return (loss_scale if rounding.scaled else 1) if is_on and during(iteration) else 0

        self._scale, batches = scale, batches or self._batches
        return max(output_error(self._runs[n](x), expected) for n, x, expected in batches)

    def _probe(self, x: jax.Array, rounding: Rounding, indices: Sequence[jax.Array]) -> jax.Array:
        """Rounds `x` as if it were `scale` times larger, or with a scale of zero, not at all."""
        fetch = lambda at: np.float32(self._scale(rounding, tuple(map(int, at))))
        # It is pure within a run, and an explicit mesh takes no `io_callback`.
        scale = jax.pure_callback(fetch, jax.ShapeDtypeStruct((), np.float32), indices)
        given, limit = x * scale if rounding.scaled else x, rounding.limit
        if rounding.saturates:
            given = jnp.where(jnp.isfinite(given), jnp.clip(given, -limit, limit), given)
        stored = rounding.apply(given)
        return jnp.where(scale > 0, stored / scale if rounding.scaled else stored, x)

    def worst_iteration(self, path: str, loss_scale: float) -> Iteration:
        """The one in which the op's rounding does most of its harm, if there is one."""

        def error_of(indices: Sequence[int]) -> float:
            depth = len(found)
            during = lambda at: len(at) > depth and at[:depth] == found and at[depth] in indices
            return self.error({path}, loss_scale, during=during)

        found: Iteration = ()
        error = self.error({path}, loss_scale)
        for scan in self.first_at[path].scans:
            indices = range(scan.length)
            while len(indices) > 1:  # Bisects, as long as one half causes most of the error.
                halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
                indices = next((x for x in halves if error_of(x) >= _MOST * error), range(0))
            if not indices:
                return ()
            found += (indices[0],)
        return found
