"""`calibrate`: from sample batches to a policy."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_rewrite._inspection.errors import all_finite
from jmp_rewrite._inspection.program import Subject
from jmp_rewrite._inspection.search import Blame, keep_out_of_range
from jmp_rewrite._inspection.simulation import Simulation
from jmp_rewrite._inspection.trial import Arguments, Trial
from jmp_rewrite._policy import Policy

# For data that it has not seen: how far values may grow, and the shares of `rtol` to aim at.
_HEADROOM = 4
_MARGINS = (0.7, 0.35, 0.1)
_MOST_BLAMED = 5


def calibrate(
    fun: Callable[..., Any],
    batches: Iterable[Sequence[Any]],
    *,
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
    rtol: float = 1e-2,
) -> Policy:
    """Finds a policy that keeps `fun` near float32, with as few FLOPs as it can in float32.

    Progress goes to stderr, and ends with the error and the share of FLOPs that is left in half.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> f = lambda x, y: (x @ x, y @ y)
        >>> amp.calibrate(f, [(jnp.eye(8), 1e5 * jnp.eye(8))], dtype="float16")
        Policy(dtype='float16', keep_float32=['/dot_general:1'])

    Args:
        fun: The function that the policy is for, or one that calls `autocast` on it, such as a
            train step.
        batches: Tuples of arguments. They are all held in memory, with their outputs.
        dtype: The half dtype.
        policy: The one to start from. Its entries are kept.
        rtol: The largest distance of all outputs from float32, relative to their norm, and the
            largest share of wrong elements in an integer or boolean output.

    Raises:
        ValueError: If float32 is not finite, or no product can be half within `rtol`. It then
            names the products that cause the most error.
    """
    subject = Subject.of(fun, dtype, policy)
    if not 0 < rtol < math.inf:
        raise ValueError(f"rtol must be positive and finite, got {rtol!r}. The default is 1e-2.")
    trial = Trial.first("calibrate", subject, map(_as_arguments, batches))
    if not trial.batches:
        raise ValueError("batches is empty. Pass at least one tuple of arguments.")
    for number, batch in enumerate(trial.batches):
        if not all_finite(batch.expected):
            raise ValueError(
                f"The outputs for batch {number} are not finite in float32, so no policy can mend "
                "them. Check the model and the data first, with jax_debug_nans."
            )
    trial = keep_out_of_range(trial, lambda r: r.row.headroom < _HEADROOM, rtol)
    if trial.error > rtol and trial.policy.dtype == "float8":
        float8_roundings = Simulation(trial.programs, trial.batches, only_float8=True)
        trial, _ = _keep_until_within(trial, float8_roundings, rtol, "keep_bfloat16")
    if trial.error > rtol:
        trial, blame = _keep_until_within(trial, trial.simulation, rtol, "keep_float32")
        if trial.error > rtol:
            raise ValueError(_only_float32(trial, rtol, blame))
    entries = len(trial.policy.keep_float32 + trial.policy.keep_bfloat16)
    trial.progress(
        f"done: {entries} entries, error {trial.error:.1e}, "
        f"{trial.half_flop_fraction:.1%} of product FLOPs in half"
    )
    return trial.policy


def _as_arguments(batch: Sequence[Any]) -> Arguments:
    if not isinstance(batch, tuple | list):
        raise TypeError(
            f"Each batch is a tuple of the function's arguments, got {type(batch).__name__}. "
            "Write calibrate(fun, [(params, x) for x in data])."
        )
    # NumPy token ids would otherwise be constants, and each batch another program.
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, batch), {}


def _keep_until_within(
    start: Trial, simulation: Simulation, rtol: float, field: str
) -> tuple[Trial, Blame]:
    """Adds to this field of the policy. The simulation is not exact, so each step aims lower."""
    trial, blame = start, Blame(start, simulation, _MARGINS[0] * rtol)
    for margin in _MARGINS:
        kept = blame.cheapest_to_keep(margin * rtol)
        leaves_a_product = any(simulation.flops[path] for path in simulation.flops.keys() - kept)
        if field == "keep_float32" and not leaves_a_product:
            break
        trial = start.keeping(kept, field)
        if trial.error <= rtol:
            break
    return trial, blame


def _only_float32(trial: Trial, rtol: float, blame: Blame) -> str:
    errors, first_at = blame.errors, blame.simulation.first_at
    products = [path for path, flops in blame.simulation.flops.items() if flops] or list(errors)
    worst = sorted(products, key=lambda path: -errors[path])[:_MOST_BLAMED]
    lines = [f"\n  {errors[p]:.1e}  {p} at {first_at[p].visit.source}" for p in worst]
    if len(products) > len(worst):
        lines.append(f"\n  ... and {len(products) - len(worst)} more")
    blamed = " Most to blame, with the error that each causes alone:" if lines else ""
    return (
        f"Cannot meet the tolerance rtol={rtol:g} with any product in {trial.policy.dtype}: the "
        f"error was {trial.error:.1e} at the last try. Raise rtol, or leave this in float32."
        f"{blamed}{''.join(lines)}"
    )
