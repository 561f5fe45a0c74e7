"""Tracing a function of any Python arguments to a jaxpr."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import DebugInfo, Jaxpr

from jmp_rewrite import _compat
from jmp_rewrite._boundary import nnx_state, stateful


class Traced(NamedTuple):
    jaxpr: Jaxpr
    inputs: list[Any]  # Closed-over values, then arguments.
    closed_over: int
    finish: Callable[[Sequence[Any]], Any]  # Flat outputs to the result; applies state updates.
    names: Sequence[str] = ()  # Of the arguments, such as "args[0]['kernel']".


def trace(
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    abstract: bool = False,
    widen: bool = False,
) -> Traced:
    """Traces `fun` over the arrays among its arguments. Other leaves pass through, in and out.

    With `abstract`, a `jax.ShapeDtypeStruct` stands for an array. With `widen`, half arguments
    are traced as float32.
    """
    name = jax.api_util.debug_info("jmp_rewrite", fun, (), {}).func_src_info
    modules, call = nnx_state.detach((fun, tuple(args), dict(kwargs)))
    paths_and_leaves, in_tree = jax.tree.flatten_with_path(call)
    leaves = [leaf for _, leaf in paths_and_leaves]
    traced = [i for i, leaf in enumerate(leaves) if _is_traced(leaf, abstract)]
    out_tree: Any = None
    out_leaves: list[Any] = []
    computed: list[int] = []

    def flat_fun(*tracers: Any) -> list[Any]:
        nonlocal out_tree
        inner, inner_args, inner_kwargs = modules.attach(
            jax.tree.unflatten(in_tree, _replace(leaves, traced, tracers))
        )
        with stateful.refuse_updates(fun, leaves):
            result = inner(*inner_args, **inner_kwargs)
        outs, out_tree = jax.tree.flatten(modules.collect(result))
        computed.extend(i for i, out in enumerate(outs) if _is_computed(out))
        out_leaves.extend(_replace(outs, computed, [None] * len(computed)))
        return [outs[i] for i in computed]

    def finish(outputs: Sequence[Any]) -> Any:
        return modules.apply(out_tree.unflatten(_replace(out_leaves, computed, outputs)))

    names = tuple(_argument_name(paths_and_leaves[i][0]) for i in traced)
    inputs = [leaves[i] for i in traced]
    avals = [jax.typeof(x) for x in inputs]
    avals = [a.update(dtype=np.dtype("float32")) if widen and is_half(a) else a for a in avals]
    jaxpr, consts = _compat.trace_flat(flat_fun, avals, DebugInfo("jmp_rewrite", name, names, None))
    return Traced(jaxpr, consts + inputs, len(consts), finish, names)


def is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _is_traced(leaf: Any, abstract: bool) -> bool:
    if isinstance(leaf, np.ndarray):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return _is_array(leaf) or (abstract and isinstance(leaf, jax.ShapeDtypeStruct))


def _is_computed(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and _is_array(leaf)


def _is_array(leaf: Any) -> bool:
    # Refs stay as they are and reach the jaxpr as constants, so that two names for one are one.
    return isinstance(leaf, jax.Array) and not _compat.is_ref(jax.typeof(leaf))


def _replace(items: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    items = list(items)
    for position, value in zip(positions, values, strict=True):
        items[position] = value
    return items


def _argument_name(path: Sequence[Any]) -> str:
    return ("fun", "args", "kwargs", "state")[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))
