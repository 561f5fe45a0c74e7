"""Tracing a function of any Python arguments to a jaxpr."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import DebugInfo, Jaxpr
from jax.tree_util import KeyPath

from jmp_rewrite import _compat, _quantized
from jmp_rewrite._boundary import nnx_state, stateful
from jmp_rewrite._boundary.wrapping import as_pytree


class Traced(NamedTuple):
    jaxpr: Jaxpr
    inputs: list[Any]  # Closed-over values, then arguments.
    closed_over: int
    finish: Callable[[Sequence[Any]], Any]  # Flat outputs to the result; applies state updates.
    names: Sequence[str] = ()  # Of the arguments, such as "args[0]['kernel']".

    @property
    def arguments(self) -> list[Any]:
        return self.inputs[self.closed_over :]


def trace(
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    abstract: bool = False,
    widen: bool = False,
    expand: bool = False,
) -> Traced:
    """Traces `fun` over the arrays among its arguments. Other leaves pass through, in and out.

    With `abstract`, a `jax.ShapeDtypeStruct` stands for an array. With `widen`, half arguments
    are traced as float32. With `expand`, `fun` gets a float32 array for each `Quantized`.
    """
    name = jax.api_util.debug_info("jmp_rewrite", fun, (), {}).func_src_info
    objects = nnx_state.Detached(fun, tuple(args), dict(kwargs))
    call = objects.call
    if expand:
        call = _map_quantized(lambda path, x: _quantized.checked(x, _argument_name(path)), call)
    is_traced = functools.partial(_is_traced, abstract=abstract)
    inputs, with_inputs = _partition(call, is_traced)
    names = tuple(_argument_name(p) for p, x in jax.tree.leaves_with_path(call) if is_traced(x))
    with_outputs: Callable[[Sequence[Any]], Any]

    def flat_fun(*tracers: jax.Array) -> list[jax.Array]:
        nonlocal with_outputs
        given = with_inputs(tracers)
        given = _map_quantized(lambda _, x: _quantized.expanded(x), given) if expand else given
        inner, inner_args, inner_kwargs = objects.attach(given)
        with stateful.refuse_updates(fun, call):
            result = inner(*inner_args, **inner_kwargs)
        outputs, with_outputs = _partition(objects.collect(result), _is_computed)
        return outputs

    avals = [jax.typeof(x) for x in inputs]
    if widen:
        scales = {id(x.scales) for x in quantized_in(call)}
        is_widened = (is_half(x) and id(x) not in scales for x in inputs)
        pairs = zip(avals, is_widened, strict=True)
        avals = [a.update(dtype=np.dtype("float32")) if widened else a for a, widened in pairs]
    jaxpr, consts = _compat.trace_flat(flat_fun, avals, DebugInfo("jmp_rewrite", name, names, None))
    finish = lambda outputs: objects.apply(with_outputs(outputs))
    return Traced(jaxpr, consts + inputs, len(consts), finish, names)


def quantized_in(tree: Any) -> list[_quantized.Quantized]:
    return list(filter(_quantized.is_quantized, jax.tree.leaves(tree, _quantized.is_quantized)))


def takes_quantized(fun: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """A bound method's object counts, as an NNX model's does."""
    return bool(quantized_in((as_pytree(fun), args, kwargs)))


def _map_quantized(fun: Callable[[KeyPath, _quantized.Quantized], Any], tree: Any) -> Any:
    if not quantized_in(tree):
        return tree
    visit = lambda path, x: fun(path, x) if _quantized.is_quantized(x) else x
    return jax.tree.map_with_path(visit, tree, is_leaf=_quantized.is_quantized)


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


def _partition(
    tree: Any, is_chosen: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The chosen leaves, and a function that makes the tree with others in their place."""
    leaves, treedef = jax.tree.flatten(tree)
    count, rest = len(leaves), {i: x for i, x in enumerate(leaves) if not is_chosen(x)}

    def combine(chosen: Sequence[Any]) -> Any:
        given = iter(chosen)
        flat = [rest[i] if i in rest else next(given) for i in range(count)]
        return jax.tree.unflatten(treedef, flat)

    return [x for i, x in enumerate(leaves) if i not in rest], combine


def _argument_name(path: Sequence[Any]) -> str:
    return ("fun", "args", "kwargs", "state")[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))
