"""Nested calls, old and high-level alike: how values flow through each, and how to bind it again.

To add a kind of call, add a function that describes it to `_CALLS` or `_HIGH_LEVEL_CALLS`.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
from jax._src import sharding_impls
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jmp_rewrite._compat import jaxprs, sources
from jmp_rewrite._compat.jaxprs import Body


class Kind(enum.Enum):
    FUNCTION = enum.auto()  # A plain call, which means the same when it is inlined.
    CHECKPOINT = enum.auto()
    LOOP = enum.auto()
    REGION = enum.auto()  # A branch, or a call that fixes how its operands are sharded.
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()


@runtime_checkable
class NewBody(Protocol):
    """What takes the place of a body."""

    def __call__(self, *operands: Any) -> list[Any]: ...
    def traced(self, like: Body) -> Body: ...


_Bind = Callable[[Sequence[NewBody], Sequence[Any]], list[Any]]


class Branch(NamedTuple):
    body: Body  # As traced.
    operands: Sequence[int]  # The call's operand for each input of the body.
    returns: bool = True  # Whether the body's outputs are the call's results.


class Call(NamedTuple):
    kind: Kind
    branches: Sequence[Branch]
    # Binds the call with new bodies. A custom derivative has none: it needs new rules too.
    bind: _Bind | None = None
    carried: Sequence[int] = ()  # Operands that are loop state. Their results come first.
    summed: Sequence[int] = ()  # Operands whose gradient is a sum over iterations or devices.
    repeats: int = 1  # How often the body runs, where that is known.
    transposable: bool = True  # Otherwise, as for a `while_loop`, no gradient passes through it.
    rule_by_jax: bool = False  # A custom derivative that is JAX's own, such as relu's.
    rule_sees_zeros: bool = False  # A custom rule that is told which operands are perturbed.
    closed_over: int = 0  # How many leading operands a custom rule is not given.
    # The same call with other operands, given how many are shared, carried and scanned. Every body
    # takes them all, in that order. `None` if its operands are fixed, as by shardings or by a rule.
    resized: Callable[[int, int, int], "Call"] | None = None
    bind_with_length: Callable[..., list[Any]] | None = None  # A `scan`'s `bind`, for any length.

    @property
    def jax_function(self) -> str | None:
        """The name of the function, if it is one of JAX's own with a custom derivative."""
        body = self.branches[0].body
        return (
            jaxprs.open_body(body)[0].debug_info.func_name.lstrip("_") if self.rule_by_jax else None
        )


_LOW_LEVEL_NAMES = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
    "Scan3": "scan",
}


def name_of(eqn: JaxprEqn) -> str:
    """The primitive's name. A high-level call that a flag switches on has that of its old form."""
    return _LOW_LEVEL_NAMES.get(high_level_name(eqn), eqn.primitive.name)


def call_names() -> set[str]:
    return set(_CALLS)


def describe(eqn: JaxprEqn) -> Call | None:
    """The structure of a nested call, or `None` if the rewrite does not enter this equation."""
    handler = _CALLS.get(eqn.primitive.name) or _HIGH_LEVEL_CALLS.get(high_level_name(eqn))
    return None if handler is None else handler(eqn)


def hidden_bodies(eqn: JaxprEqn) -> list[Body]:
    """The code inside an equation that is not entered."""
    if high_level_name(eqn):
        return [_expanded(eqn)] if _has_only_arrays(eqn) else []
    return [] if "update_jaxpr" in eqn.params else list(jaxprs_in_params(eqn.params))


def runs_own_code(eqn: JaxprEqn) -> bool:
    """Whether an equation that is not entered may lack a forward-mode rule."""
    return bool(high_level_name(eqn) or hidden_bodies(eqn))


def high_level_name(eqn: JaxprEqn) -> str:
    return type(eqn.params["_prim"]).__name__ if eqn.primitive.name == "call_hi_primitive" else ""


def _has_only_arrays(eqn: JaxprEqn) -> bool:
    return all(jaxprs.is_array(v.aval) for v in (*eqn.invars, *eqn.outvars))


def _rebind(eqn: JaxprEqn, operands: Sequence[Any], **params: Any) -> list[Any]:
    return jaxprs.bind(eqn.primitive, operands, {**eqn.params, **params})


def _one_body(kind: Kind, param: str, eqn: JaxprEqn) -> Call:
    body = eqn.params[param]

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        return _rebind(eqn, operands, **{param: bodies[0].traced(body)})

    return Call(kind, [Branch(body, range(len(eqn.invars)))], bind)


def _resizable(call: Call, bind: _Bind | None = None) -> Call:
    """For a call that is no loop. `bind` takes any number of operands, as its own may."""

    def resized(shared: int, carried: int, scanned: int) -> Call:
        first = call.branches[0].operands[0]  # After a `cond`'s index.
        branches = [b._replace(operands=range(first, first + shared)) for b in call.branches]
        return call._replace(branches=branches, bind=bind or call.bind, resized=resized)

    return call._replace(resized=resized)


def _function(param: str, eqn: JaxprEqn) -> Call:
    inline = lambda bodies, operands: bodies[0](*operands)
    return _resizable(_one_body(Kind.FUNCTION, param, eqn), inline)


def _checkpoint(eqn: JaxprEqn) -> Call:
    """Its body cannot hold constants, and gains those of any `jit` that is inlined into it."""
    body, pinned = eqn.params["jaxpr"], eqn.params["prevent_cse"]

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        jaxpr, consts = jaxprs.open_body(bodies[0].traced(body))
        if not consts and len(operands) == len(eqn.invars):
            return _rebind(eqn, operands, jaxpr=jaxpr)
        # JAX 0.10 miscounts a flag for each operand if the derivative has constants too.
        flag, jaxpr = any(jax.tree.leaves(pinned)), jaxprs.constants_as_inputs(jaxpr)
        return _rebind(eqn, [*consts, *operands], jaxpr=jaxpr, prevent_cse=flag)

    return _resizable(Call(Kind.CHECKPOINT, [Branch(body, range(len(eqn.invars)))], bind))


def _jit(eqn: JaxprEqn) -> Call:
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    plain = all(isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings)
    is_function = plain and not any(layouts)
    return _function("jaxpr", eqn) if is_function else _one_body(Kind.REGION, "jaxpr", eqn)


def _custom_rule(kind: Kind, eqn: JaxprEqn) -> Call | None:
    if any(jaxprs.is_ref(v.aval) for v in eqn.invars):
        return None  # Such a rule may write gradients to the ref, at its traced dtype.
    body = eqn.params["call_jaxpr"]
    functions = (jaxprs.open_body(body)[0], eqn.params.get("jvp_jaxpr_fun"))
    return Call(
        kind,
        [Branch(body, range(len(eqn.invars)))],
        rule_by_jax=all(f and sources.is_defined_by_jax(f.debug_info) for f in functions),
        rule_sees_zeros=eqn.params["symbolic_zeros"],
        closed_over=eqn.params["num_consts"],
    )


def _scan(eqn: JaxprEqn) -> Call:
    if "ft_in" in eqn.params:  # From JAX 0.11.
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    call = _scan_of(eqn, consts, carry, len(eqn.invars) - consts - carry)
    as_traced = _one_body(Kind.LOOP, "jaxpr", eqn)

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        # A body that keeps its trace is not compiled again in each eager call.
        chosen = as_traced if isinstance(bodies[0], NewBody) else call
        assert chosen.bind is not None
        return chosen.bind(bodies, operands)

    return call._replace(bind=bind)


def _scan_of(eqn: JaxprEqn, shared: int, carried: int, scanned: int) -> Call:
    length, reverse, unroll = (eqn.params[name] for name in ("length", "reverse", "unroll"))
    end = shared + carried

    def bind(length: int, bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        def step(state: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = bodies[0](*operands[:shared], *state, *slices)
            return outputs[:carried], outputs[carried:]

        state, stacks = list(operands[shared:end]), list(operands[end:])
        given = None if stacks else length  # JAX refuses a symbolic one.
        state, stacks = jax.lax.scan(step, state, stacks, given, reverse, unroll)
        return [*state, *stacks]

    return Call(
        Kind.LOOP,
        [Branch(eqn.params["jaxpr"], range(end + scanned))],
        functools.partial(bind, length),
        carried=range(shared, end),
        summed=range(shared),
        repeats=length,
        resized=functools.partial(_scan_of, eqn),
        bind_with_length=bind,
    )


def _while(eqn: JaxprEqn) -> Call:
    first = eqn.params["cond_nconsts"]
    shared = first + eqn.params["body_nconsts"]
    return _while_of(eqn, range(first), range(first, shared), range(shared, len(eqn.invars)))


def _while_of(eqn: JaxprEqn, of_cond: range, of_body: range, carried: range) -> Call:
    """The ranges are positions among the operands."""
    cond, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        new = dict(cond_jaxpr=bodies[0].traced(cond), body_jaxpr=bodies[1].traced(body))
        counts = dict(cond_nconsts=len(of_cond), body_nconsts=len(of_body))
        return _rebind(eqn, [operands[i] for i in (*of_cond, *of_body, *carried)], **new, **counts)

    def resized(shared: int, carried: int, scanned: int) -> Call:
        return _while_of(eqn, range(shared), range(shared), range(shared, shared + carried))

    branches = [Branch(cond, [*of_cond, *carried], False), Branch(body, [*of_body, *carried])]
    summed = range(carried.start)
    return Call(Kind.LOOP, branches, bind, carried, summed, transposable=False, resized=resized)


def _cond(eqn: JaxprEqn) -> Call:
    traced = eqn.params["branches"]

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        pairs = zip(bodies, traced, strict=True)
        return _rebind(eqn, operands, branches=tuple(new.traced(old) for new, old in pairs))

    branches = [Branch(body, range(1, len(eqn.invars))) for body in traced]
    return _resizable(Call(Kind.REGION, branches, bind))


def _shard_map(eqn: JaxprEqn) -> Call:
    manual = eqn.params["newly_manual_axes"]

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        mapped = jax.shard_map(
            lambda *blocks: tuple(bodies[0](*blocks)),
            mesh=eqn.params["mesh"],
            in_specs=tuple(eqn.params["in_specs"]),
            out_specs=tuple(eqn.params["out_specs"]),
            axis_names=manual,
            check_vma=eqn.params["check_vma"],
        )
        return list(mapped(*operands))

    specs = enumerate(eqn.params["in_specs"])
    shared = [i for i, spec in specs if not manual <= set(jax.tree.leaves(spec.partitions))]
    branch = Branch(eqn.params["jaxpr"], range(len(eqn.invars)))
    devices = math.prod(eqn.params["mesh"].shape[axis] for axis in manual)
    return Call(Kind.REGION, [branch], bind, summed=shared, repeats=devices)


def _expanded(eqn: JaxprEqn) -> Body:
    """What a high-level primitive computes, in ordinary ones."""
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    with eqn.ctx.manager:
        return jaxprs.trace_body(expand, [v.aval for v in eqn.invars])


def _high_level_rule(kind: Kind, eqn: JaxprEqn) -> Call | None:
    if not _has_only_arrays(eqn):
        return None
    prim = eqn.params["_prim"]
    traced = getattr(prim, "traced", None)
    return Call(
        kind,
        [Branch(_expanded(eqn), range(len(eqn.invars)))],
        rule_sees_zeros=True,
        rule_by_jax=False if traced is None else sources.is_defined_by_jax(traced.jaxpr.debug_info),
    )


def _high_level_checkpoint(eqn: JaxprEqn) -> Call:
    prim = eqn.params["_prim"]

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        return list(type(prim)(**{**prim.params, "jaxpr": bodies[0].traced(prim.jaxpr)})(*operands))

    return Call(Kind.CHECKPOINT, [Branch(prim.jaxpr, range(len(eqn.invars)))], bind)


def _high_level_scan(eqn: JaxprEqn) -> Call:
    """Its state is in refs, which keep their dtype."""
    prim = eqn.params["_prim"]

    def bind(bodies: Sequence[NewBody], operands: Sequence[Any]) -> list[Any]:
        params = {**prim.params, "jaxpr": bodies[0].traced(prim.jaxpr)}
        return list(type(prim)(**params)(list(operands)))

    branch = Branch(prim.jaxpr, range(len(eqn.invars)))
    summed = [i for i, sliced in enumerate(prim.extensives) if not sliced]
    return Call(Kind.LOOP, [branch], bind, summed=summed, repeats=prim.length)


_Handlers = dict[str, Callable[[JaxprEqn], Call | None]]
_CALLS: _Handlers = {
    "jit": _jit,  # pmap is jit(shard_map).
    "closed_call": functools.partial(_function, "call_jaxpr"),
    "call": functools.partial(_function, "call_jaxpr"),
    "eval_jaxpr": functools.partial(_function, "call_jaxpr"),
    "remat2": _checkpoint,
    "custom_jvp_call": functools.partial(_custom_rule, Kind.CUSTOM_JVP),
    "custom_vjp_call": functools.partial(_custom_rule, Kind.CUSTOM_VJP),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
_HIGH_LEVEL_CALLS: _Handlers = {
    "CustomJVPTraced": functools.partial(_high_level_rule, Kind.CUSTOM_JVP),
    "CustomRoot": functools.partial(_high_level_rule, Kind.CUSTOM_JVP),
    "Einsum": functools.partial(_high_level_rule, Kind.CUSTOM_JVP),
    "CustomVJPTraced": functools.partial(_high_level_rule, Kind.CUSTOM_VJP),
    "RematTraced": _high_level_checkpoint,
    "Scan3": _high_level_scan,
}
