"""A call of a function as it is written, with the `autocast` that it has or is given."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jmp_rewrite import _boundary
from jmp_rewrite._autocast import Autocast, inspection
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
        inner = _Unwrapping()
        with inspection(inner), marks.tracing():
            traced = _boundary.trace(fun, args, kwargs, abstract=True, widen=True, expand=True)
        autocast = given.over(next(iter(inner.calls), given))
        return cls((*args, *(kwargs[name] for name in names)), traced, autocast, bool(inner.calls))

    @property
    def graph(self) -> Graph:
        return build.build(self.traced.jaxpr)

    @property
    def arrays(self) -> dict[str, Any]:
        """Each argument's arrays, under the first of their names."""
        named = zip(self.traced.names, self.traced.inputs[self.traced.closed_over :], strict=True)
        first: dict[int, tuple[str, Any]] = {}
        for name, x in named:
            first.setdefault(id(x), (name, x))
        return dict(first.values())

    def with_leaves(self, new: Mapping[int, Any]) -> tuple[Any, ...]:
        """The arguments, with something else in place of the arrays that have these ids."""
        return _boundary.map_leaves(lambda x: new.get(id(x), x), self.arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class _Unwrapping:
    """Runs the outermost `autocast` calls of a function as written, and notes their arguments."""

    calls: list[Autocast] = dataclasses.field(default_factory=list)

    def call(
        self, inner: Autocast, fun: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        self.calls.append(inner)
        return fun(*args, **kwargs)
