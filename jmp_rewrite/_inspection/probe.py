"""Runs a function in float32, and lets a probe see each value that its plan stores in half.

Nothing is rounded unless the probe does it, so one overflow cannot poison what follows.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Jaxpr, Literal

from jmp_rewrite import _compat
from jmp_rewrite._compat import Body
from jmp_rewrite._inspection.walk import Visit, walk
from jmp_rewrite._rewrite import calls
from jmp_rewrite._rewrite.facts import is_float32
from jmp_rewrite._rewrite.location import located_at
from jmp_rewrite._rewrite.plan import Plan


class Site(NamedTuple):
    """An operand or result that is half."""

    visit: Visit
    role: str  # "operand" or "result".
    number: int
    rounded_here: bool  # Otherwise an earlier op stored it in half.
    backward: bool  # It is a cotangent, which a loss scale multiplies.


# From a value and its site's setting, to the value that the program goes on with, and statistics.
Probe = Callable[[Any, Any], tuple[Any, Any]]


class Probed:
    """One compiled program for any settings, which it fetches from the host as it runs."""

    def __init__(self, jaxpr: Jaxpr, plan: Plan, probe: Probe) -> None:
        self.sites = _find_sites(jaxpr, plan)
        self._index = {(s.visit.position, s.role, s.number): i for i, s in enumerate(self.sites)}
        self._probe = probe
        self._program = jax.jit(lambda inputs: _Body(self, jaxpr, ())(*inputs))
        self._settings = np.zeros(len(self.sites), np.float32)
        self._record: Callable[[int, Any], None] = lambda site, statistics: None

    def __call__(
        self,
        inputs: Sequence[Any],
        settings: Sequence[float],
        record: Callable[[int, Any], None] = lambda site, statistics: None,
    ) -> list[Any]:
        self._settings, self._record = np.asarray(settings, np.float32), record
        outputs = jax.block_until_ready(self._program(list(inputs)))
        jax.effects_barrier()
        return outputs

    def _report(self, sites: Sequence[int], statistics: Any) -> None:
        for site, row in zip(sites, np.asarray(statistics, np.float64), strict=True):
            self._record(site, row)


def rounded(x: Any, half: np.dtype) -> Any:
    """`x.astype(half).astype(float32)`, in a form that XLA does not remove."""
    info = jnp.finfo(half)
    normal = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    if info.nexp == 8:
        return normal
    step = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / step) * step, normal)


@dataclasses.dataclass
class _Body:
    """The function, or the body of a loop, branch or `shard_map`. Other calls are inlined."""

    owner: Probed
    body: Body
    position: tuple[int, ...]

    def traced(self) -> Body:
        avals = [v.aval for v in _compat.open_body(self.body)[0].invars]
        return _compat.trace_body(self, avals, like=self.body)

    def __call__(self, *operands: Any) -> list[Any]:
        owner, seen = self.owner, {}
        shape = jax.ShapeDtypeStruct((len(owner.sites),), np.float32)
        settings: Any = io_callback(lambda: owner._settings, shape) if owner.sites else None

        def see(position: tuple[int, ...], role: str, values: Sequence[Any]) -> list[Any]:
            values = list(values)
            for number, x in enumerate(values):
                if (site := owner._index.get((position, role, number))) is not None:
                    values[number], statistics = owner._probe(jnp.asarray(x), settings[site])
                    seen.update({} if statistics is None else {site: statistics})
            return values

        outputs = self._run(self.body, self.position, operands, see)
        if sites := list(seen):
            jax.debug.callback(lambda rows: owner._report(sites, rows), jnp.stack([*seen.values()]))
        return outputs

    def _run(
        self, body: Body, prefix: tuple[int, ...], operands: Sequence[Any], see: Callable[..., Any]
    ) -> list[Any]:
        jaxpr, consts = _compat.open_body(body)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else env[atom]

        for index, eqn in enumerate(jaxpr.eqns):
            position, call = (*prefix, index), calls.describe(eqn)
            with located_at(eqn):
                values = see(position, "operand", list(map(read, eqn.invars)))
                if call is None:
                    results = _compat.bind(eqn, values)
                elif call.bind is None or (
                    eqn.primitive.name == "jit" and _compat.is_plain_jit(eqn)
                ):
                    results = self._run(call.branches[0].body, (*position, 0), values, see)
                else:
                    branches = enumerate(call.branches)
                    bodies = [_Body(self.owner, b.body, (*position, i)) for i, b in branches]
                    inline = eqn.primitive.name == "remat2"  # It refuses callbacks' effects.
                    results = bodies[0](*values) if inline else call.bind(bodies, values)
                env.update(zip(eqn.outvars, see(position, "result", results), strict=True))
        return list(map(read, jaxpr.outvars))


def _find_sites(jaxpr: Jaxpr, plan: Plan) -> list[Site]:
    sites: list[Site] = []
    cotangents: set[Any] = set()
    for visit in walk(jaxpr, plan):
        step, eqn = visit.step, visit.step.eqn
        # A backward op's other operands are residuals. Variables are told apart by their call.
        scope = visit.position[:-1]
        operands = [not isinstance(v, Literal) and (scope, v) in cotangents for v in eqn.invars]
        if visit.backward:
            cotangents.update((scope, v) for v in eqn.outvars)
        if step.follows:
            continue
        for i, (v, half) in enumerate(zip(eqn.invars, step.reads_half, strict=True)):
            if half and step.runs_in_half and is_float32(v) and 0 not in _compat.shape_of(v):
                sites.append(Site(visit, "operand", i, not visit.half_operands[i], operands[i]))
        for i, (v, half) in enumerate(zip(eqn.outvars, step.stores_half, strict=True)):
            inside = bool(step.bodies) and step.makes_half[i]
            if half and not inside and 0 not in _compat.shape_of(v):
                sites.append(Site(visit, "result", i, True, visit.backward))
    return sites
