"""Runs part of a graph. Pieces that repeat, as layers do, are traced and transposed only once."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jmp_rewrite._rewrite.location import located_at
from jmp_rewrite._rewrite.residuals.graph import Node, Value, needed_for

_MIN_SHARED_NODES = 5  # A call costs about as much to trace as this many equations.
_MIN_REPEATS = 3


def evaluate(outputs: Sequence[Value], given: dict[Value, Any]) -> list[Any]:
    nodes = needed_for(outputs, given)
    # Program order, with what a derivative recomputes just ahead of its first reader.
    leaders = sorted([node for node in nodes if node.linear] or nodes, key=lambda node: node.order)
    nodes = needed_for([*(node.outputs[0] for node in leaders), *outputs], given)
    last_reader: dict[Value, Node | None] = {v: node for node in nodes for v in node.inputs}
    last_reader.update(dict.fromkeys(outputs))
    pieces = [_Piece.of(run, last_reader) for run in _runs(nodes)]
    repeats, env = Counter(pieces), dict(given)
    for piece in pieces:
        if len(piece.nodes) >= _MIN_SHARED_NODES and repeats[piece] >= _MIN_REPEATS:
            with located_at(piece.nodes[0].eqn, piece.scopes):
                results = _shared(piece, *(_read(env, v) for v in piece.inputs))
            env.update(zip(piece.outputs, results, strict=True))
        else:
            _run(piece.nodes, env, 0)
        dead = [v for node in piece.nodes for v in node.inputs if last_reader[v] is node]
        for v in dead:
            env.pop(v, None)
        piece.forget_graph()
    return [_read(env, v) for v in outputs]


def signature(nodes: Sequence[Node], inputs: Sequence[Value], outer_scopes: int = 0) -> Hashable:
    """Equal for pieces that compute the same from their inputs, on the same source lines."""
    numbers: dict[Value, Any] = {v: i for i, v in enumerate(inputs)}
    parts: list[Any] = [tuple(v.aval for v in inputs)]
    for node in nodes:
        eqn = node.eqn
        reads = tuple(numbers[v] if v in numbers else _literal(v) for v in node.inputs)
        where = node.scopes.stack[outer_scopes:], eqn.source_info.traceback, eqn.ctx
        parts.append((eqn.primitive, tuple(eqn.params.items()), node.edits, reads, where))
        numbers.update({v: len(numbers) + i for i, v in enumerate(node.outputs)})
    return tuple(parts)


@dataclasses.dataclass(eq=False)
class _Piece:
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    scopes: Any  # Those that all its nodes are in.
    key: Hashable
    hash: int

    @classmethod
    def of(cls, nodes: list[Node], last_reader: dict[Value, Node | None]) -> "_Piece":
        if len(nodes) < _MIN_SHARED_NODES:
            return cls(nodes, [], [], None, None, 0)
        made, inside = _made(nodes), set(nodes)
        reads = (v for node in nodes for v in node.inputs if v not in made and not _is_literal(v))
        inputs = list(dict.fromkeys(reads))
        results = [v for node in nodes for v in node.outputs]
        escapes = tuple(v in last_reader and last_reader[v] not in inside for v in results)
        outputs = [v for v, escape in zip(results, escapes, strict=True) if escape]
        scopes = nodes[0].scopes[: _users_scopes(nodes[0])]
        key = signature(nodes, inputs, len(scopes)), escapes
        return cls(nodes, inputs, outputs, scopes, key, hash(key))

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Piece) and self.key == other.key

    def forget_graph(self) -> None:
        """`jit` keeps its static arguments."""
        self.nodes, self.inputs, self.outputs = [], [], []


def repeated(piece: _Piece, *inputs: Any) -> list[Any]:
    env = dict(zip(piece.inputs, inputs, strict=True))
    _run(piece.nodes, env, len(piece.scopes))
    return [env[v] for v in piece.outputs]


_shared = jax.jit(repeated, static_argnums=0)


def _runs(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Splits where the user's scope changes, and at the sums that end a residual block."""
    run: list[Node] = []
    for node in nodes:
        if run and (_scope(node) != _scope(run[-1]) or _is_unique(node) or _is_unique(run[-1])):
            yield run
            run = []
        run.append(node)
        if _ends_a_block(node):
            yield run
            run = []
    if run:
        yield run


def _ends_a_block(node: Node) -> bool:
    ages = [node.order - v.node.order for v in node.inputs if v.node]
    return node.name == "add" and max(ages, default=0) > 2 * _MIN_SHARED_NODES


def _is_unique(node: Node) -> bool:
    return node.name == "custom_jvp_call"  # Its rule is a closure, which cannot be compared.


def _users_scopes(node: Node) -> int:
    names = [entry.name for entry in node.scopes.stack]
    return next((i for i, name in enumerate(names) if name.startswith("jit(")), len(names))


def _scope(node: Node) -> tuple[Any, ...]:
    return node.scopes.stack[: _users_scopes(node)]


def _run(nodes: Sequence[Node], env: dict[Value, Any], outer_scopes: int) -> None:
    for node in nodes:
        with located_at(node.eqn, node.scopes[outer_scopes:]):
            results = node.run([_read(env, v) for v in node.inputs])
        env.update(zip(node.outputs, results, strict=True))


def _made(nodes: Sequence[Node]) -> set[Value]:
    return {v for node in nodes for v in node.outputs}


def _read(env: dict[Value, Any], value: Value) -> Any:
    return env[value] if value.constant is None else value.constant


def _is_literal(value: Value) -> bool:
    return value.constant is not None and (
        not isinstance(value.constant, jax.Array) and np.ndim(value.constant) == 0
    )


def _literal(value: Value) -> Hashable:
    return (value.aval, np.asarray(value.constant).tobytes()) if _is_literal(value) else value
