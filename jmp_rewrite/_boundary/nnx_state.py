"""Flax NNX objects at the boundary.

They are mutable graphs: flattened as pytrees, they would lose BatchNorm and RNG updates. So the
function runs on a copy, and what it changed there, and only that, is replayed on the originals.
A model that is only read is never written, and may therefore belong to an outer trace.
"""

import dataclasses
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from jmp_rewrite._boundary.wrapping import as_pytree
from jmp_rewrite._quantized import is_quantized


@dataclasses.dataclass(frozen=True)
class _Node:
    """Stands for the NNX object at this position in the arguments' graph."""

    index: int


@dataclasses.dataclass(frozen=True)
class _Blank:
    """Stands for an NNX object that the function created, without its attributes."""

    cls: type
    state_cls: type
    bookkeeping: dict[str, Any]

    @classmethod
    def like(cls, node: Any) -> "_Blank":
        own = {k: v for k, v in vars(node).items() if k.startswith("_pytree__")}
        return cls(type(node), type(own.pop("_pytree__state")), own)

    def create(self) -> Any:
        node: Any = object.__new__(self.cls)
        vars(node).update(self.bookkeeping, _pytree__state=self.state_cls())
        return node


def map_leaves(fun: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, after which an NNX object that had two names is still one object."""
    objects = Detached(None, tree)
    return objects.attach(jax.tree.map(fun, objects.call))[1]


class Detached:
    """`call` has the function, its arguments and then their state, without mutable objects."""

    def __init__(self, fun: Callable[..., Any] | None, *arguments: Any) -> None:
        call = (opened if _roots(opened := as_pytree(fun)) else fun, *arguments)
        self.originals = _nodes(roots := _roots(call))
        split: Any = _nnx().split(roots, graph=True) if roots else (None, None)
        self.graphdef, state = split
        self.call = (*_hide(call, self.originals), state)

    def attach(self, call: Any) -> Any:
        """Inside the trace: the function and its arguments."""
        *call, state = call
        roots = _nnx().merge(self.graphdef, state, copy=True) if self.originals else []
        self.copies = _nodes(roots)
        for copy, original in zip(self.copies, self.originals, strict=True):
            if _is_variable(original) and isinstance(ref := original.get_raw_value(), jax.Ref):
                copy.set_raw_value(ref)  # Flax has copied it, and writes would go to the copy.
        self.before = [
            {name: jax.tree.flatten(value, _is_node) for name, value in _fields(copy).items()}
            for copy in self.copies
        ]
        return _reveal(call, self.copies)

    def collect(self, result: Any) -> Any:
        """Inside the trace: a pytree of the result and all state updates."""
        written, deleted = [], []
        for copy, before in zip(self.copies, self.before, strict=True):
            after = _fields(copy)
            written.append({k: v for k, v in after.items() if not _same(v, before.get(k))})
            deleted.append([name for name in before if name not in after])
        # New objects cross one at a time, or one with two names would come out as two.
        known = {id(copy) for copy in self.copies}
        new = [node for node in _nodes(_roots((result, written))) if id(node) not in known]
        nodes, blanks = self.copies + new, [x if _is_variable(x) else _Blank.like(x) for x in new]
        written += [{} if _is_variable(node) else _fields(node) for node in new]
        deleted += [[] for _ in new]
        self.is_data = [dict(getattr(node, "_pytree__nodes", {})) for node in nodes]
        del self.copies, self.before  # They hold tracers.
        return blanks, _hide((result, written, deleted), nodes)

    def apply(self, collected: Any) -> Any:
        """Outside the trace: makes the updates and returns the result."""
        blanks, changes = collected
        nodes = self.originals + [x.create() if isinstance(x, _Blank) else x for x in blanks]
        result, written, deleted = _reveal(changes, nodes)
        for node, fields, names, is_data in zip(nodes, written, deleted, self.is_data, strict=True):
            if _is_variable(node):
                _update_variable(node, fields, names)
                continue
            for name, value in fields.items():
                kind = _nnx().data if is_data.get(name) or _has_data(value) else _nnx().static
                node._setattr(name, kind(value))
            for name in names:
                delattr(node, name)
        return result


def _nodes(roots: list[Any]) -> list[Any]:
    found = _nnx().iter_graph(roots, graph=True) if roots else ()
    return list({id(node): node for _, node in found if _is_node(node)}.values())


def _fields(node: Any) -> dict[str, Any]:
    if _is_variable(node):
        return {**node.get_metadata(), "raw_value": node.get_raw_value()}
    return {k: v for k, v in vars(node).items() if not k.startswith("_pytree__")}


def _update_variable(variable: Any, written: dict[str, Any], deleted: list[str]) -> None:
    for name, value in written.items():
        if name == "raw_value":
            variable.set_raw_value(value)
        else:
            variable.set_metadata(name, value)
    for name in deleted:
        variable.del_metadata(name)


def _has_data(value: Any) -> bool:
    is_data = _nnx().is_data
    return any(map(is_data, jax.tree.leaves(value, is_data)))


def _roots(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, _is_node) if _is_node(leaf)]


def _is_node(x: Any) -> bool:
    return "flax.nnx" in sys.modules and isinstance(x, (_nnx().Pytree, _nnx().Variable))


def _is_variable(node: Any) -> bool:
    return isinstance(node, _nnx().Variable)


def _nnx() -> ModuleType:
    """It is never imported here: a process without it has none of its objects."""
    return sys.modules["flax.nnx"]


def _same(value: Any, flat_before: Any) -> bool:
    if flat_before is None:
        return False
    (leaves, tree), (old_leaves, old_tree) = jax.tree.flatten(value, _is_node), flat_before
    return tree == old_tree and all(a is b for a, b in zip(leaves, old_leaves, strict=True))


def _hide(tree: Any, nodes: list[Any]) -> Any:
    stand_ins = {id(node): _Node(i) for i, node in enumerate(nodes)}
    return jax.tree.map(lambda x: stand_ins.get(id(x), x), tree, is_leaf=_is_node)


def _reveal(tree: Any, nodes: list[Any]) -> Any:
    reveal = lambda x: nodes[x.index] if isinstance(x, _Node) else x
    return jax.tree.map(reveal, tree, is_leaf=is_quantized)  # A tied one stays one object.
