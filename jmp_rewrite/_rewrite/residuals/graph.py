"""A function and its derivative as one flat graph, which can be edited and run in parts."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jmp_rewrite import _compat
from jmp_rewrite._compat import Aval

_SYMBOLIC_SIZE = 128  # Any large value ranks tensors the same way.


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    aval: Aval
    node: "Node | None" = None  # None for inputs and constants.
    linear: bool = False  # It depends on the tangents.
    constant: Any = None

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def size(self) -> int:
        return _size(getattr(self.aval, "shape", ()))

    @property
    def made_by(self) -> str | None:
        return self.node.name if self.node else None


@functools.lru_cache(maxsize=1024)
def _size(shape: tuple[Any, ...]) -> int:
    return math.prod(size if isinstance(size, int) else _SYMBOLIC_SIZE for size in shape)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    run: Callable[[Sequence[Any]], Sequence[Any]]
    eqn: JaxprEqn
    scopes: Any
    edits: tuple[Hashable, ...] = ()  # How `run` differs from `eqn`.
    order: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def linear(self) -> bool:
        return self.outputs[0].linear

    def edit(
        self, how: Hashable, run: Callable[..., Any], inputs: list[Value] | None = None
    ) -> None:
        """Computes the same outputs another way. `how` must tell that way from any other."""
        self.edits, self.run = (*self.edits, how), run
        self.inputs = self.inputs if inputs is None else inputs


def build(jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a jaxpr that was traced under `jax.jvp`, with its `jit` calls inlined."""
    return _inline(jaxpr, inputs, None, {})


def _inline(body: Any, inputs: Sequence[Value], outer: Any, casts: dict[Any, Value]) -> list[Value]:
    jaxpr, consts = _compat.open_body(body)
    env = dict(zip(jaxpr.invars, inputs, strict=True))
    env.update({v: Value(v.aval, constant=x) for v, x in zip(jaxpr.constvars, consts, strict=True)})

    def read(atom: Any) -> Value:
        return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        operands, name = list(map(read, eqn.invars)), eqn.primitive.name
        # The caller's transformation adds its own `jvp(...)`.
        scopes = eqn.source_info.name_stack
        scopes = scopes[1:] if outer is None else outer + scopes
        if name == "jit" and _compat.is_plain_jit(eqn):
            scopes = scopes.extend(f"jit({eqn.params['name']})")
            results = _inline(eqn.params["jaxpr"], operands, scopes, casts)
        else:
            node = Node(name, operands, [], functools.partial(_compat.bind, eqn), eqn, scopes)
            linear = any(v.linear for v in operands)
            results = node.outputs = [Value(v.aval, node, linear) for v in eqn.outvars]
            if name == "convert_element_type" and not linear:
                results = [_same_cast(results[0], operands[0], casts)]
        env.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _same_cast(result: Value, operand: Value, casts: dict[Any, Value]) -> Value:
    """Emit repeats and undoes casts for the tangents' sake. As primals they are one tensor."""
    if operand.node and is_widening(operand) and operand.node.inputs[0].aval == result.aval:
        return operand.node.inputs[0]
    return casts.setdefault((operand, result.aval), result)


def is_half(value: Value) -> bool:
    return value.dtype in (jax.numpy.bfloat16, jax.numpy.float16)


def is_widening(value: Value) -> bool:
    return (
        value.node is not None
        and value.node.name == "convert_element_type"
        and value.dtype == "float32"
        and is_half(value.node.inputs[0])
    )


def needed_for(outputs: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
    """The nodes that compute `outputs` from `given`, each after those that it reads."""
    seen, order = set(), []
    pending = [(v.node, False) for v in reversed(list(outputs)) if v not in given]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(v.node, False) for v in reversed(node.inputs) if v not in given]
    return order  # type: ignore[return-value]
