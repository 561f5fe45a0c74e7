"""A call of a function as it is written, with the `autocast` that it has or is given."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jmp_rewrite import _boundary
from jmp_rewrite._autocast import Autocast, interceptor
from jmp_rewrite._ir import build, marks
from jmp_rewrite._ir.graph import Graph


class TracedCall(NamedTuple):
    """Arrays are told apart by identity, so one that occurs twice stays one."""

    arguments: tuple[Any, ...]  # Keyword arguments come last.
    traced: _boundary.Traced
    autocast: Autocast
    has_its_own: bool  # The function calls `autocast`.

    @classmethod
    def of(
        cls,
        fun: Callable[..., Any],
        given: Autocast,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> "TracedCall":
        names = list(kwargs)
        # One shape may stand for several arrays.
        distinct = lambda x: copy.copy(x) if isinstance(x, jax.ShapeDtypeStruct) else x
        args, kwargs = _boundary.map_leaves(distinct, (args, kwargs))
        own: list[Autocast] = []

        def as_written(autocast: Autocast, inner: Callable[..., Any]) -> Callable[..., Any]:
            own.append(autocast)
            return inner

        with interceptor(as_written), marks.tracing():
            traced = _boundary.trace(fun, args, kwargs, abstract=True, widen=True, expand=True)
        arguments = (*args, *(kwargs[name] for name in names))
        return cls(arguments, traced, given.over(own[0]) if own else given, bool(own))

    @property
    def graph(self) -> Graph:
        return build.build(self.traced.jaxpr)

    @property
    def arrays(self) -> dict[str, Any]:
        """Each argument's arrays, under the first of their names."""
        first: dict[int, tuple[str, Any]] = {}
        for name, x in zip(self.traced.names, self.traced.arguments, strict=True):
            first.setdefault(id(x), (name, x))
        return dict(first.values())

    def with_leaves(self, new: Mapping[int, Any]) -> tuple[Any, ...]:
        """The arguments, with something else in place of the arrays that have these ids."""
        return _boundary.map_leaves(lambda x: new.get(id(x), x), self.arguments)
