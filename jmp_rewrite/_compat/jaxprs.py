"""Tracing, reading and binding jaxprs."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax._src import ad_util, config, core, effects, util
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn

Aval: TypeAlias = Any
Body: TypeAlias = Any  # A jaxpr as an equation holds it: closed or not, by primitive and version.

_F = TypeVar("_F", bound=Callable[..., Any])
_ended_traces: weakref.WeakSet[Any] = weakref.WeakSet()  # JAX does not mark them.
_UNNAMED = DebugInfo("jmp_rewrite", "autocast", None, None)
_flat_trees: Any = getattr(pe, "ft", None) or vars(pe)["FlatTree"]  # The class is JAX 0.10's.


def cache_on_jaxpr(fun: _F) -> _F:
    """Memoizes `fun` for as long as its first argument lives, which no result may refer to."""
    return util.weakref_lru_cache(fun, trace_context_in_key=False)  # type: ignore[return-value]


def cache_traces(fun: _F) -> _F:
    """Memoizes `fun` for each setting of the flags and meshes that tracing depends on."""
    return util.cache()(fun)


def trace_context() -> Hashable:
    return config.trace_context()


def trace_flat(
    fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], debug_info: DebugInfo = _UNNAMED
) -> tuple[Jaxpr, list[Any]]:
    """Traces a function of flat arrays. The jaxpr takes the returned constants, then `avals`."""

    def run(*tracers: Any) -> Sequence[Any]:
        outputs = fun(*tracers)
        _ended_traces.add(core.trace_ctx.trace)
        return outputs

    jaxpr, consts = open_body(_trace(run, avals, debug_info))
    return constants_as_inputs(jaxpr), list(consts)


def _trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], debug_info: DebugInfo) -> Body:
    # JAX caches a trace for as long as its function lives, and this one dies at once.
    uncached = lambda *tracers: list(fun(*tracers))
    return pe.trace_to_jaxpr(uncached, _flat_trees.flatten_args(*avals), debug_info)[0]


def is_stale(x: Any) -> bool:
    """Whether `x` is a tracer from a `trace_flat` that has returned."""
    return isinstance(x, core.Tracer) and x._trace in _ended_traces


def trace_body(
    fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], like: Body | None = None
) -> Body:
    """Traces `fun` to a closed jaxpr, or to an open one if `like` is and it needs no constants."""
    is_alike = like is not None and len(open_body(like)[0].invars) == len(avals)
    debug_info = open_body(like)[0].debug_info if is_alike else _UNNAMED
    closed = _trace(fun, avals, debug_info)
    is_closed = like is None or isinstance(like, ClosedJaxpr) or closed.consts
    return closed if is_closed else closed.jaxpr


def traced_so_far(values: Sequence[Any]) -> tuple[list[JaxprEqn], list[Any]]:
    """The equations of the `jit` or loop body that is being traced, and each value's variable.

    A value that it does not hold has `None`. Only checks depend on this, so where JAX has moved
    these internals, nothing has been traced.
    """
    try:
        trace: Any = core.trace_ctx.trace
        while isinstance(trace, batching.BatchTrace):
            values = [trace.to_batch_info(x)[0] for x in values]
            trace = trace.parent_trace
        variables = [x.val if getattr(x, "_trace", None) is trace else None for x in values]
        return trace.frame.get_eqns(), variables
    except AttributeError:  # Also where ops run at once, as there is no frame.
        return [], [None] * len(values)


def inputs_fixed_across_steps() -> set[Any]:
    """The variables of `traced_so_far` that hold a constant, or what a loop's body closes over."""
    trace: Any = core.trace_ctx.trace
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    is_loop = trace.frame.debug_info.traced_for in ("scan", "while_body", "while_loop", "fori_loop")
    closed_over = trace.frame.constvar_to_val.items()
    values = ((v, getattr(x, "canonical", x)) for v, x in closed_over)  # JAX may box them.
    return {v for v, x in values if is_loop or not isinstance(x, core.Tracer)}


def is_inside_jit() -> bool:
    trace: Any = core.trace_ctx.trace
    while trace is not None:
        if hasattr(trace, "frame") and trace.frame.debug_info.traced_for == "jit":
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def is_in_a_differentiated_vmap() -> bool:
    """Whether a `vmap` will meet what is bound now, and then a derivative will."""
    trace: Any = core.trace_ctx.trace
    is_mapped = False
    while trace is not None and not isinstance(trace, ad.JVPTrace | ad.LinearizeTrace):
        is_mapped |= isinstance(trace, batching.BatchTrace)
        trace = getattr(trace, "parent_trace", None)
    return is_mapped and trace is not None


def open_body(body: Body) -> tuple[Jaxpr, Sequence[Any]]:
    """The jaxpr and the values of its `constvars`."""
    return (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())


def constants_as_inputs(jaxpr: Jaxpr) -> Jaxpr:
    return pe.convert_constvars_jaxpr(jaxpr)


def batch_body(body: Body, axis: Any, dims: Sequence[int | None]) -> tuple[Body, Sequence[Any]]:
    """A closed jaxpr under a batching rule's axis, and where its outputs have that axis."""
    return batching.batch_jaxpr2(body, axis, tuple(dims))


def with_current_axes(rule: _F) -> _F:
    """JAX may trace a derivative rule after the `vmap` whose axis name it uses has returned."""
    sizes = dict(core.get_axis_env().axis_sizes)

    def with_axes(*args: Any) -> Any:
        with core.extend_axis_env_nd(sizes.items()):
            return rule(*args)

    return with_axes if sizes else rule  # type: ignore[return-value]


def with_jvp(fun: Callable[..., Any], jvp: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.custom_jvp`, for a rule that takes symbolic zeros and may use named axes."""
    custom = jax.custom_jvp(fun)
    custom.defjvp(with_current_axes(jvp), symbolic_zeros=True)
    return custom


def jvp_of_nonzeros(
    fun: Callable[..., Sequence[Any]], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`jax.jvp`, with a `SymbolicZero` for each tangent that is known to be zero, in and out."""
    moving = [not isinstance(t, SymbolicZero) for t in tangents]
    body = trace_body(fun, list(map(jax.typeof, primals)))
    derived, nonzero = ad.jvp_jaxpr(body, moving, False)
    results = eval_jaxpr(derived, *primals, *itertools.compress(tangents, moving))
    return outputs_and_tangents(results, nonzero)


def outputs_and_tangents(
    results: Sequence[Any], nonzero: Sequence[bool]
) -> tuple[list[Any], list[Any]]:
    """What a JVP rule returns, from the outputs followed by their tangents that are not zero."""
    outputs, tangents = list(results[: len(nonzero)]), iter(results[len(nonzero) :])
    return outputs, [
        next(tangents) if moves else SymbolicZero(jax.typeof(x).to_tangent_aval())
        for x, moves in zip(outputs, nonzero, strict=True)
    ]


def fits_a_custom_rule(jaxpr: Jaxpr) -> bool:
    """Whether JAX lets a function with a custom derivative have these inputs and effects."""
    refused = effects.custom_derivatives_allowed_effects.filter_not_in(jaxpr.effects)
    return not refused and all(is_array(v.aval) for v in (*jaxpr.invars, *jaxpr.outvars))


def eval_jaxpr(body: Body, *inputs: Any) -> list[Any]:
    return core.eval_jaxpr(*open_body(body), *inputs)


def bind(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """Applies a primitive, given its parameters as an equation holds them."""
    out = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(out) if primitive.multiple_results else [out]


def is_array(aval: Aval) -> bool:
    """Refs, tokens and user-defined types are not."""
    return isinstance(aval, core.ShapedArray)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def sliced(aval: Aval, axis: int | None = 0) -> Aval:
    """The type of one slice that `scan` or `vmap` takes."""
    return aval if axis is None else core.mapped_aval(aval.shape[axis], axis, aval)


def zeros(aval: Aval) -> Any:
    return ad_util.zeros_like_aval(aval)


def primitive_names() -> set[str]:
    """The name of every primitive that JAX can lower or differentiate, users' own included."""
    tables: list[Any] = [
        mlir._lowerings,
        *mlir._platform_specific_lowerings.values(),
        ad.primitive_jvps,
    ]
    return {primitive.name for table in tables for primitive in table}
