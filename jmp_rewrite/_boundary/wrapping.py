"""Wrappers that look like the function they wrap, and stay pytrees if it is one."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jmp_rewrite import _compat


def check_callable(fun: Any) -> None:
    if isinstance(fun, str | np.dtype | type(jax.numpy.float32)) or (
        isinstance(fun, type) and issubclass(fun, np.generic)
    ):
        raise TypeError(
            f"Expected a function to wrap, got the dtype {fun!r}. Give it by keyword, as in "
            "@autocast(dtype=jnp.bfloat16)."
        )
    if not callable(fun):
        raise TypeError(
            f"Expected a function to wrap, got {type(fun).__name__}: {fun!r:.80}. Pass the "
            "function itself, not its result, and give options by keyword (dtype=...)."
        )


def wrap(fun: Callable[..., Any], call: Callable[..., Any], *dynamic: Any) -> Any:
    """A function like `fun` that runs `call(fun, *dynamic, args, kwargs)`.

    `call` must be hashable, and equal where it does the same: it is part of a pytree's structure.
    """
    check_callable(fun)
    if not jax.tree_util.all_leaves([fun]):
        return _WrappedPytree(fun, call, dynamic)

    # Not copying `__dict__`: a jitted function's `lower` would bypass the wrapper.
    @functools.wraps(fun, updated=())
    @_compat.hiding_frames
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(fun, *dynamic, args, kwargs)

    # It names the wrapper too, because other decorators copy attributes onto theirs.
    wrapper._jmp_rewrite = (id(wrapper), call, dynamic)  # type: ignore[attr-defined]
    return wrapper


def unwrap(fun: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    """The `fun` and `call` that `wrap` was given, or `fun` and `None` for any other function."""
    if isinstance(fun, _WrappedPytree):
        return fun.__wrapped__, fun.call
    owner, call, _ = getattr(fun, "__dict__", {}).get("_jmp_rewrite", (None, None, ()))
    return (fun.__wrapped__, call) if owner == id(fun) else (fun, None)  # type: ignore[attr-defined]


def as_pytree(fun: Any) -> Any:
    """`fun`, with what methods, partials and `wrap` have bound to it among its leaves."""
    partial = jax.tree_util.Partial
    if not jax.tree_util.all_leaves([fun]):
        return fun
    if inspect.ismethod(fun):
        return partial(fun.__func__, fun.__self__)
    if type(fun) is functools.partial:
        return partial(operator.call, as_pytree(fun.func), *fun.args, **fun.keywords)
    inner, call = unwrap(fun)
    return fun if call is None else _WrappedPytree(as_pytree(inner), call, fun._jmp_rewrite[2])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class _WrappedPytree:
    __wrapped__: Callable[..., Any]
    call: Callable[..., Any] = dataclasses.field(metadata=dict(static=True))
    dynamic: tuple[Any, ...]

    @_compat.hiding_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.__wrapped__, *self.dynamic, args, kwargs)

    def __repr__(self) -> str:
        return f"{self.call!r}({self.__wrapped__!r})"
