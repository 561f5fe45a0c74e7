"""`calibrate`: from sample batches to a policy.

Ops near the end of half's range are kept first. If the error is still too large, one compiled
simulation, in which each rounding can be switched off, finds the ops that cause most of it.
"""

import bisect
import functools
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.typing import DTypeLike

from jmp_rewrite._inspection.probe import Probed, rounded
from jmp_rewrite._inspection.program import Subject, keeping, replan
from jmp_rewrite._inspection.ranges import RangeMeter, all_finite, relative_error
from jmp_rewrite._policy import Policy
from jmp_rewrite._rewrite.emit import emit_function

# For data that it has not seen: how far values may grow, and the shares of `rtol` to aim at.
_HEADROOM = 4
_MARGINS = (0.7, 0.35, 0.1)
_MAX_RELEASES = 24


class _Sample(NamedTuple):
    jaxpr: Jaxpr  # One for all batches of the same shapes, so that they share what is compiled.
    inputs: list[Any]
    expected: list[Any]


def calibrate(
    fun: Callable[..., Any],
    batches: Iterable[Sequence[Any]],
    *,
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
    rtol: float = 1e-2,
) -> Policy:
    """Finds a policy that keeps `fun` near float32, with as few FLOPs as it can in float32.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> f = lambda x, y: (x @ x, y @ y)
        >>> amp.calibrate(f, [(jnp.eye(2), 1024 * jnp.eye(2))], dtype="float16")
        Policy(dtype='float16', keep_float32=['/dot_general:1'])

    Args:
        fun: The function that the policy is for. An `autocast` around it is unwrapped.
        batches: Tuples of arguments. They are all held in memory, with their outputs.
        dtype: The half dtype.
        policy: The one to start from. Its entries are kept.
        rtol: The largest distance of all outputs from float32, relative to their norm.

    Raises:
        ValueError: If float32 is not finite, or no product can be half within `rtol`.
    """
    subject = Subject.of(fun, dtype, policy)
    if not 0 < rtol < math.inf:
        raise ValueError(f"rtol must be positive and finite, got {rtol!r}. The default is 1e-2.")
    policy = subject.half_policy("calibrate")
    samples, out_of_range = _measure_ranges(subject, policy, batches)
    policy = keeping(policy, out_of_range)
    _progress(f"{len(out_of_range)} ops are out of range or near it")
    if (error := _real_error(samples, policy)) > rtol:
        simulation = _Simulation(samples, policy)
        ranked = simulation.rank((_MARGINS[0] * rtol) ** 2)
        start = policy
        for margin in _MARGINS:
            policy = keeping(start, simulation.fewest_to_keep(ranked, margin * rtol))
            if not replan(samples[0].jaxpr, policy).has_half_product:
                break
            if (error := _real_error(samples, policy)) <= rtol:
                break
        if error > rtol:
            raise ValueError(
                f"Cannot meet the tolerance rtol={rtol:g} with any product in {policy.dtype}: the "
                f"error was {error:.1e} at the last try. Raise rtol, or leave this in float32."
            )
    _progress(f"done: {len(policy.keep_float32)} entries, error {error:.1e}")
    return policy


def _measure_ranges(
    subject: Subject, policy: Policy, batches: Iterable[Sequence[Any]]
) -> tuple[list[_Sample], list[str]]:
    samples, paths = [], []
    meters: dict[Hashable, tuple[Jaxpr, RangeMeter]] = {}
    held = []  # Keys name unhashable leaves by their `id`.
    for number, batch in enumerate(batches):
        if not isinstance(batch, tuple | list):
            raise TypeError(
                f"Each batch is a tuple of the function's arguments, got {type(batch).__name__}. "
                "Write calibrate(fun, [(params, x) for x in data])."
            )
        _progress(f"measuring batch {number}")
        # NumPy token ids would otherwise be constants, and each batch another program.
        batch = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, batch)
        held.append(batch)
        jaxpr, inputs, _ = subject.trace(batch, {})
        if (key := _shapes(batch, inputs)) not in meters:
            meters[key] = jaxpr, RangeMeter(jaxpr, subject.plan_to_run(jaxpr, policy, "calibrate"))
        jaxpr, meter = meters[key]
        expected, ranges = meter(inputs)
        if not all_finite(expected):
            raise ValueError(
                f"The outputs for batch {number} are not finite in float32, so no policy can mend "
                "them. Check the model and the data first, with jax_debug_nans."
            )
        samples.append(_Sample(jaxpr, inputs, expected))
        paths += [r.site.visit.path for r in ranges if r.headroom < _HEADROOM]
    if not samples:
        raise ValueError("batches is empty. Pass at least one tuple of arguments.")
    return samples, list(dict.fromkeys(paths))


def _shapes(batch: Any, inputs: Sequence[Any]) -> Hashable:
    leaves, tree = jax.tree.flatten(batch)
    others = (
        x if isinstance(x, Hashable) else id(x) for x in leaves if not isinstance(x, jax.Array)
    )
    return tree, tuple(others), tuple(map(jax.typeof, inputs))


def _real_error(samples: Sequence[_Sample], policy: Policy) -> float:
    _progress("checking the rewritten function")

    @functools.cache
    def program(jaxpr: Jaxpr) -> Callable[..., Any]:
        return jax.jit(functools.partial(emit_function, jaxpr, replan(jaxpr, policy)))

    return max(relative_error(program(s.jaxpr)(s.inputs), s.expected) for s in samples)


class _Simulation:
    """The float32 function, with the roundings of any set of ops switched on."""

    def __init__(self, samples: Sequence[_Sample], policy: Policy) -> None:
        half = jnp.dtype(policy.dtype)
        probe = lambda x, switch: (jnp.where(switch > 0, rounded(x, half), x), None)
        jaxprs = dict.fromkeys(sample.jaxpr for sample in samples)
        self.programs = {j: Probed(j, replan(j, policy), probe) for j in jaxprs}
        visits = {s.visit.path: s.visit for p in self.programs.values() for s in p.sites}
        self.flops = {path: visit.flops for path, visit in visits.items()}
        self.samples = samples

    def error(self, rounding: Collection[str], samples: Sequence[_Sample]) -> float:
        def run(sample: _Sample) -> float:
            program = self.programs[sample.jaxpr]
            switches = [site.visit.path in rounding for site in program.sites]
            return relative_error(program(sample.inputs, switches), sample.expected)

        return max(map(run, samples))

    def rank(self, budget: float) -> list[str]:
        """The ops by squared error for each FLOP, worst first. Harmless groups are not split."""
        worst = [max(self.samples, key=lambda sample: self.error(self.flops, [sample]))]
        blame, groups = {}, [list(self.flops)]
        while groups:
            group = groups.pop()
            squared = min(self.error(set(group), worst), 1e100) ** 2
            if len(group) > 1 and squared > budget * len(group) / len(self.flops):
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:
                blame.update(dict.fromkeys(group, squared / max(len(group), 1)))
                _progress(f"weighing ops: {len(blame)} of {len(self.flops)}", transient=True)
        least = min((flops for flops in self.flops.values() if flops), default=1)
        return sorted(self.flops, key=lambda path: -blame[path] / max(self.flops[path], least / 10))

    def fewest_to_keep(self, ranked: Sequence[str], target: float) -> list[str]:
        _progress(f"searching for an error of {target:.1e}")

        def suffices(kept: Collection[str]) -> bool:
            return self.error(self.flops.keys() - kept, self.samples) <= target

        count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: suffices(ranked[:n]))
        kept = set(ranked[:count])
        # The last one added may have made others needless.
        for path in sorted(ranked[:count], key=lambda path: -self.flops[path])[:_MAX_RELEASES]:
            if suffices(kept - {path}):
                kept.remove(path)
        return [path for path in self.flops if path in kept]


def _progress(message: str, transient: bool = False) -> None:
    if not transient or sys.stderr.isatty():
        end = "\r" if transient else "\n"
        print(f"calibrate: {message}".ljust(48 * sys.stderr.isatty()), end=end, file=sys.stderr)
