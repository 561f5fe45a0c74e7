"""Tracing, reading and binding jaxprs."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax._src import ad_util, config, core, sharding_impls, source_info_util, util
from jax._src.interpreters import ad, mlir
from jax._src.interpreters import partial_eval as pe
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Literal, Var

Atom: TypeAlias = Var | Literal
Aval: TypeAlias = Any
Body: TypeAlias = Any  # A jaxpr as an equation holds it: closed or not, by primitive and version.

_F = TypeVar("_F", bound=Callable[..., Any])
_ended_traces: weakref.WeakSet[Any] = weakref.WeakSet()  # JAX does not mark them.


def cache_on_jaxpr(fun: _F) -> _F:
    """Memoizes `fun` for as long as its first argument lives, which no result may refer to."""
    return util.weakref_lru_cache(fun)  # type: ignore[return-value]


def trace_flat(
    fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], debug_info: DebugInfo
) -> tuple[Jaxpr, list[Any]]:
    """Traces a function of flat arrays. The jaxpr takes the returned constants, then `avals`."""

    def run(*tracers: Any) -> Sequence[Any]:
        outputs = fun(*tracers)
        _ended_traces.add(core.trace_ctx.trace)
        return outputs

    wrapped = linear_util.wrap_init(run, debug_info=debug_info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, avals)
    return pe.convert_constvars_jaxpr(jaxpr), list(consts)


def is_stale(x: Any) -> bool:
    """Whether `x` is a tracer from a `trace_flat` that has returned."""
    return isinstance(x, core.Tracer) and x._trace in _ended_traces


def trace_body(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], like: Body) -> Body:
    """Traces `fun` to a jaxpr that can take the place of `like` in an equation."""
    wrapped = linear_util.wrap_init(fun, debug_info=open_body(like)[0].debug_info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, avals)
    return ClosedJaxpr(jaxpr, consts) if isinstance(like, ClosedJaxpr) else jaxpr


def open_body(body: Body) -> tuple[Jaxpr, Sequence[Any]]:
    """The jaxpr and the values of its `constvars`."""
    return (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())


def eval_jaxpr(body: Body, *inputs: Any) -> list[Any]:
    return core.eval_jaxpr(*open_body(body), *inputs)


def bind(eqn: JaxprEqn, operands: Sequence[Any], **params: Any) -> list[Any]:
    """Applies the equation's primitive to `operands`, with some parameters replaced."""
    primitive = eqn.primitive
    out = primitive.bind(*operands, **primitive.get_bind_params({**eqn.params, **params}))
    return list(out) if primitive.multiple_results else [out]


def checkpoint(fun: Callable[..., Any], *args: Any, prevent_cse: bool) -> Any:
    """Calls `jax.checkpoint(fun)` in the form that can be transposed, whatever the flags say."""
    with config.remat3(False):
        return jax.checkpoint(fun, prevent_cse=prevent_cse)(*args)


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether a `jit` asks for no sharding or layout, so that inlining it loses nothing."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return all(isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings) and not any(
        (*params["in_layouts"], *params["out_layouts"])
    )


def is_opaque_call(eqn: JaxprEqn) -> bool:
    """Whether an equation runs code of its own, which may have no forward-mode rule."""
    if "update_jaxpr" in eqn.params:  # A scatter's is only its `+`.
        return False
    return eqn.primitive.name == "call_hi_primitive" or any(core.jaxprs_in_params(eqn.params))


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def dtype_of(atom: Atom) -> Any:
    """The dtype of an array, and `None` for refs, tokens and user-defined types."""
    return atom.aval.dtype if isinstance(atom.aval, core.ShapedArray) else None


def shape_of(atom: Atom) -> tuple[Any, ...]:
    return atom.aval.shape if isinstance(atom.aval, core.ShapedArray) else ()


def zeros(aval: Aval) -> Any:
    return ad_util.zeros_like_aval(aval)


def scope_names(eqn: JaxprEqn) -> list[str]:
    """The equation's `jax.named_scope`s, without the `jvp(...)` that transformations add."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if isinstance(entry, source_info_util.Scope)]


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether reverse-mode differentiation made this equation."""
    stack = eqn.source_info.name_stack.stack
    return any(isinstance(e, source_info_util.Transform) and e.name == "transpose" for e in stack)


def user_frames(traceback: Any) -> Iterator[tuple[str, int]]:
    """The file and line of each frame outside JAX and the standard library, innermost first."""
    return ((f.file_name, f.start_line) for f in source_info_util.user_frames(traceback))


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in eqn.params:  # From JAX 0.11.
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def custom_jvp_rule(eqn: JaxprEqn, zeros: Sequence[bool]) -> tuple[Jaxpr, list[Any], list[bool]]:
    """The user's rule, its constants, and which of its output tangents are symbolic zeros.

    The jaxpr takes the constants, the primals and the other tangents, and returns likewise.
    """
    jaxpr, consts, out_zeros = eqn.params["jvp_jaxpr_fun"].call_wrapped(*zeros)
    return pe.convert_constvars_jaxpr(jaxpr), list(consts), list(out_zeros)


def primitive_names() -> set[str]:
    """The name of every primitive that JAX can lower or differentiate, users' own included."""
    tables: list[Any] = [
        mlir._lowerings,
        *mlir._platform_specific_lowerings.values(),
        ad.primitive_jvps,
    ]
    return {primitive.name for table in tables for primitive in table}
