"""`calibrate`: from sample batches to a policy.

Ops near the end of half's range are kept first. If the error is still too large, one compiled
simulation, in which each rounding can be switched off, finds the ops that cause most of it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.errors import all_finite, output_error
from jmp_rewrite._inspection.program import Subject, check_runnable, keeping
from jmp_rewrite._inspection.ranges import RangeMeter
from jmp_rewrite._inspection.simulation import Sample, Simulation
from jmp_rewrite._inspection.walk import Visit, half_flop_fraction
from jmp_rewrite._ir.ops import OPS, Family
from jmp_rewrite._policy import Policy

# For data that it has not seen: how far values may grow, and the shares of `rtol` to aim at.
_HEADROOM = 4
_MARGINS = (0.7, 0.35, 0.1)
_MOST_BLAMED = 5
_PRODUCTS = {name for name, op in OPS.items() if op.family is Family.PRODUCT}

_progress = functools.partial(display.progress, "calibrate")


class _Group(NamedTuple):
    """Batches of the same shapes, which share what is compiled."""

    example: Sequence[Any]
    arguments: list[list[Any]]
    expected: list[list[Any]]


class _Blamed(NamedTuple):
    visit: Visit
    error: float  # With no other op rounding.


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
    subject, policy, groups, out_of_range = _measure_ranges(subject, batches)
    policy = keeping(policy, out_of_range)
    _progress(f"{len(out_of_range)} ops are out of range or near it")
    error = _real_error(subject.with_policy(policy), groups)
    if error > rtol and policy.dtype == "float8":
        policy, error, _ = _search(subject, policy, groups, rtol, error, float8=True)
    if error > rtol:
        policy, error, blamed = _search(subject, policy, groups, rtol, error)
        if error > rtol:
            raise ValueError(_only_float32(policy, rtol, error, blamed))
    share = half_flop_fraction(subject.with_policy(policy).look(groups[0].example, {})[2])
    entries = len(policy.keep_float32 + policy.keep_bfloat16)
    _progress(f"done: {entries} entries, error {error:.1e}, {share:.1%} of product FLOPs in half")
    return policy


def _only_float32(policy: Policy, rtol: float, error: float, blamed: Sequence[_Blamed]) -> str:
    products = [op for op in blamed if op.visit.site.op in _PRODUCTS] or blamed
    worst = sorted(products, key=lambda op: -op.error)[:_MOST_BLAMED]
    lines = [f"\n  {op.error:.1e}  {op.visit.path} at {op.visit.source}" for op in worst]
    more = f"\n  ... and {len(products) - len(worst)} more" * (len(products) > len(worst))
    return (
        f"Cannot meet the tolerance rtol={rtol:g} with any product in {policy.dtype}: the error "
        f"was {error:.1e} at the last try. Raise rtol, or leave this in float32."
        + f" Most to blame, with the error that each causes alone:{''.join(lines)}{more}"
        * bool(lines)
    )


def _measure_ranges(
    subject: Subject, batches: Iterable[Sequence[Any]]
) -> tuple[Subject, Policy, list[_Group], list[str]]:
    groups: dict[Hashable, _Group] = {}
    tools, paths, policy = {}, [], None
    for number, batch in enumerate(batches):
        if not isinstance(batch, tuple | list):
            raise TypeError(
                f"Each batch is a tuple of the function's arguments, got {type(batch).__name__}. "
                "Write calibrate(fun, [(params, x) for x in data])."
            )
        _progress(f"measuring batch {number}")
        # NumPy token ids would otherwise be constants, and each batch another program.
        batch = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, batch)
        reference = subject.reference(batch, {})
        if (key := _shapes(batch, reference.arguments)) not in groups:
            subject, program, graph = subject.look(batch, {})
            check_runnable(program, "calibrate")
            groups[key], policy = _Group(batch, [], []), program.policy
            tools[key] = reference.compiled(), program, RangeMeter(graph)
        run_reference, program, meter = tools[key]
        if not all_finite(expected := run_reference(reference.arguments)):
            raise ValueError(
                f"The outputs for batch {number} are not finite in float32, so no policy can mend "
                "them. Check the model and the data first, with jax_debug_nans."
            )
        groups[key].arguments.append(reference.arguments)
        groups[key].expected.append(expected)
        ranges = meter(program.inputs(reference.arguments))
        paths += [r.rounding.visit.path for r in ranges if r.headroom < _HEADROOM]
    if policy is None:
        raise ValueError("batches is empty. Pass at least one tuple of arguments.")
    return subject, policy, list(groups.values()), list(dict.fromkeys(paths))


def _shapes(batch: Any, inputs: Sequence[Any]) -> Hashable:
    leaves, tree = jax.tree.flatten(batch)
    others = (
        x if isinstance(x, Hashable) else id(x) for x in leaves if not isinstance(x, jax.Array)
    )
    return tree, tuple(others), tuple(map(jax.typeof, inputs))


def _real_error(subject: Subject, groups: Sequence[_Group]) -> float:
    _progress("checking the rewritten function")
    errors: list[float] = []
    for group in groups:
        run = subject.trace(group.example, {}).compiled()
        errors += map(output_error, map(run, group.arguments), group.expected)
    return max(errors)


def _search(
    subject: Subject,
    start: Policy,
    groups: Sequence[_Group],
    rtol: float,
    error: float,
    float8: bool = False,
) -> tuple[Policy, float, list[_Blamed]]:
    """Moves ops to float32, or with `float8`, products from that to bfloat16."""
    samples = []
    for group in groups:
        _, program, graph = subject.with_policy(start).look(group.example, {})
        pairs = zip(group.arguments, group.expected, strict=True)
        samples += [Sample(graph, program.inputs(arguments), out) for arguments, out in pairs]
    simulation = Simulation(samples, only_float8=float8)
    flops, policy = simulation.flops, start
    blame = simulation.blame(
        (_MARGINS[0] * rtol) ** 2,
        lambda done: _progress(f"weighing ops: {done} of {len(flops)}", transient=True),
    )
    least = min(filter(None, flops.values()), default=1)
    ranked = sorted(flops, key=lambda path: -blame[path] / max(flops[path], least / 10))
    for margin in _MARGINS:
        _progress(f"searching for an error of {margin * rtol:.1e}")
        kept = simulation.fewest_to_keep(ranked, margin * rtol)
        if float8:
            policy = dataclasses.replace(start, keep_bfloat16=(*start.keep_bfloat16, *kept))
        elif any(flops[path] for path in flops.keys() - kept):
            policy = keeping(start, kept)
        else:
            break
        if (error := _real_error(subject.with_policy(policy), groups)) <= rtol:
            break
    return policy, error, [_Blamed(simulation.visits[p], math.sqrt(blame[p])) for p in flops]
