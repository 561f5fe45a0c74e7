"""Nested calls: how values flow through each kind, and how to bind it with new bodies.

To add a kind of call, add a function that describes it to `CALLS`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jmp_rewrite import _compat
from jmp_rewrite._compat import Body
from jmp_rewrite._rewrite.op_classes import PRODUCTS


class Rewritten(Protocol):
    """A body after the rewrite."""

    def __call__(self, *operands: Any) -> list[Any]: ...
    def traced(self) -> Body: ...


class Branch(NamedTuple):
    body: Body
    operands: Sequence[int]  # The call's operand for each input of the body.
    returns: bool = True  # Whether the body's outputs are the call's results.

    @property
    def jaxpr(self) -> Jaxpr:
        return _compat.open_body(self.body)[0]


class Call(NamedTuple):
    branches: Sequence[Branch]
    # None for custom derivatives, whose rules need rewriting too: see custom_rules.py.
    bind: Callable[[Sequence[Rewritten], Sequence[Any]], list[Any]] | None
    in_memory: bool  # Operands are stored, not fused into the body, so half saves traffic.
    carried: Sequence[int] = ()  # Operands that are loop state, which stays float32.
    carried_results: Sequence[int] = ()
    summed: Sequence[int] = ()  # Operands whose gradient sums over iterations, in float32.
    repeats: int = 1  # How often the body runs, where that is known.


def describe(eqn: JaxprEqn) -> Call | None:
    """The structure of a nested call, or `None` if the rewrite does not enter this equation."""
    handler = CALLS.get(eqn.primitive.name)
    return None if handler is None else handler(eqn)


def count_products(eqn: JaxprEqn) -> int:
    """The products that an equation is or holds at any depth. A loop's body counts once."""
    if eqn.primitive.name in PRODUCTS:
        return 1
    return sum(map(count_products_in, jaxprs_in_params(eqn.params)))


@_compat.cache_on_jaxpr
def count_products_in(jaxpr: Jaxpr) -> int:
    return sum(map(count_products, jaxpr.eqns))


def _plain(eqn: JaxprEqn, param: str, in_memory: bool) -> Call:
    def bind(bodies: Sequence[Rewritten], operands: Sequence[Any]) -> list[Any]:
        return _compat.bind(eqn, operands, **{param: bodies[0].traced()})

    return Call([Branch(eqn.params[param], range(len(eqn.invars)))], bind, in_memory)


def _jit(eqn: JaxprEqn) -> Call:
    return _plain(eqn, "jaxpr", in_memory=count_products(eqn) > 0)


def _closed_call(eqn: JaxprEqn) -> Call:
    return _plain(eqn, "call_jaxpr", in_memory=count_products(eqn) > 0)


def _checkpoint(eqn: JaxprEqn) -> Call:
    return _plain(eqn, "jaxpr", in_memory=True)


def _custom_rule(eqn: JaxprEqn) -> Call | None:
    if any(_compat.is_ref(v.aval) for v in eqn.invars):
        return None  # Such a rule may write gradients to the ref, at its traced dtype.
    return _closed_call(eqn)._replace(bind=None)


def _scan(eqn: JaxprEqn) -> Call:
    consts, carry = _compat.scan_counts(eqn)
    return _plain(eqn, "jaxpr", in_memory=True)._replace(
        summed=range(consts),
        carried=range(consts, consts + carry),
        carried_results=range(carry),
        repeats=eqn.params["length"],
    )


def _while(eqn: JaxprEqn) -> Call:
    body_start = eqn.params["cond_nconsts"]
    carry = range(body_start + eqn.params["body_nconsts"], len(eqn.invars))

    def bind(bodies: Sequence[Rewritten], operands: Sequence[Any]) -> list[Any]:
        cond, body = (rewritten.traced() for rewritten in bodies)
        return _compat.bind(eqn, operands, cond_jaxpr=cond, body_jaxpr=body)

    branches = [
        Branch(eqn.params["cond_jaxpr"], [*range(body_start), *carry], returns=False),
        Branch(eqn.params["body_jaxpr"], range(body_start, len(eqn.invars))),
    ]
    return Call(branches, bind, in_memory=True, carried=carry, carried_results=range(len(carry)))


def _cond(eqn: JaxprEqn) -> Call:
    def bind(bodies: Sequence[Rewritten], operands: Sequence[Any]) -> list[Any]:
        return _compat.bind(eqn, operands, branches=tuple(body.traced() for body in bodies))

    operands = range(1, len(eqn.invars))
    return Call([Branch(body, operands) for body in eqn.params["branches"]], bind, in_memory=True)


def _shard_map(eqn: JaxprEqn) -> Call:
    def bind(bodies: Sequence[Rewritten], operands: Sequence[Any]) -> list[Any]:
        mapped = jax.shard_map(
            lambda *blocks: tuple(bodies[0](*blocks)),
            mesh=eqn.params["mesh"],
            in_specs=tuple(eqn.params["in_specs"]),
            out_specs=tuple(eqn.params["out_specs"]),
            axis_names=eqn.params["newly_manual_axes"],
            check_vma=eqn.params["check_vma"],
        )
        return list(mapped(*operands))

    # The gradient of an operand that some devices share is a sum over them.
    manual = eqn.params["newly_manual_axes"]
    specs = enumerate(eqn.params["in_specs"])
    shared = [i for i, spec in specs if not manual <= set(jax.tree.leaves(spec.partitions))]
    branch = Branch(eqn.params["jaxpr"], range(len(eqn.invars)))
    devices = math.prod(eqn.params["mesh"].shape[axis] for axis in manual)
    return Call([branch], bind, in_memory=True, summed=shared, repeats=devices)


CALLS: dict[str, Callable[[JaxprEqn], Call | None]] = {
    "jit": _jit,  # pmap is jit(shard_map).
    "closed_call": _closed_call,
    "call": _closed_call,
    "eval_jaxpr": _closed_call,
    "remat2": _checkpoint,
    "custom_jvp_call": _custom_rule,
    "custom_vjp_call": _custom_rule,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
