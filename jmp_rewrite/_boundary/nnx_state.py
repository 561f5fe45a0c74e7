"""Flax NNX objects at the boundary.

They are mutable graphs: flattened as pytrees, they would lose BatchNorm and RNG updates. So the
function runs on a copy, and what it changed there, and only that, is replayed on the originals.
A model that is only read is never written, and may therefore belong to an outer trace.
"""

import dataclasses
import sys
from collections.abc import Callable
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


class Plain:
    """The boundary of a process that does not use NNX."""

    def attach(self, call: Any) -> Any:
        """Inside the trace: the function and its arguments."""
        return call

    def collect(self, result: Any) -> Any:
        """Inside the trace: a pytree of the result and all state updates."""
        return result

    def apply(self, collected: Any) -> Any:
        """Outside the trace: makes the updates and returns the result."""
        return collected


def detach(call: tuple[Any, ...]) -> tuple[Plain, tuple[Any, ...]]:
    """Turns `(fun, args, kwargs)` into a pytree without mutable objects."""
    if "flax.nnx" not in sys.modules:
        return Plain(), call
    fun, *arguments = call
    if _roots(opened := as_pytree(fun)):
        call = (opened, *arguments)
    graph = _Graph(_roots(call))  # Even if empty: the function may create objects.
    return graph, (*_hide(call, graph.originals), graph.state)


def map_leaves(fun: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, after which an NNX object that had two names is still one object."""
    modules, call = detach((None, tree))
    return modules.attach(jax.tree.map(fun, call))[1]


class _Graph(Plain):
    def __init__(self, roots: list[Any]) -> None:
        self.nnx = sys.modules["flax.nnx"]
        self.originals = self._nodes(roots)
        self.graphdef, self.state = self.nnx.split(roots, graph=True)

    def attach(self, call: Any) -> Any:
        *call, state = call
        self.copies = self._nodes(self.nnx.merge(self.graphdef, state, copy=True))
        for copy, original in zip(self.copies, self.originals, strict=True):
            is_variable = isinstance(original, self.nnx.Variable)
            if is_variable and isinstance(ref := original.get_raw_value(), jax.Ref):
                copy.set_raw_value(ref)  # Flax has copied it, and writes would go to the copy.
        self.before = [
            {name: jax.tree.flatten(value, _is_node) for name, value in self._fields(copy).items()}
            for copy in self.copies
        ]
        return _reveal(call, self.copies)

    def collect(self, result: Any) -> Any:
        written, deleted = [], []
        for copy, before in zip(self.copies, self.before, strict=True):
            after = self._fields(copy)
            written.append({k: v for k, v in after.items() if not _same(v, before.get(k))})
            deleted.append([name for name in before if name not in after])
        # New objects cross one at a time, or one with two names would come out as two.
        known = {id(copy) for copy in self.copies}
        reached = self._nodes(_roots((result, written)))
        nodes = self.copies + [node for node in reached if id(node) not in known]
        blanks = []
        for node in nodes[len(self.copies) :]:
            is_variable = isinstance(node, self.nnx.Variable)
            blanks.append(node if is_variable else _Blank.like(node))
            written.append({} if is_variable else self._fields(node))
            deleted.append([])
        self.is_data = [dict(getattr(node, "_pytree__nodes", {})) for node in nodes]
        del self.copies, self.before  # They hold tracers.
        return blanks, _hide((result, written, deleted), nodes)

    def apply(self, collected: Any) -> Any:
        blanks, changes = collected
        nodes = self.originals + [x.create() if isinstance(x, _Blank) else x for x in blanks]
        result, written, deleted = _reveal(changes, nodes)
        for node, fields, names, is_data in zip(nodes, written, deleted, self.is_data, strict=True):
            if isinstance(node, self.nnx.Variable):
                _update_variable(node, fields, names)
                continue
            for name, value in fields.items():
                kind = self.nnx.data if is_data.get(name) or _has_data(value) else self.nnx.static
                node._setattr(name, kind(value))
            for name in names:
                delattr(node, name)
        return result

    def _nodes(self, roots: list[Any]) -> list[Any]:
        found = (node for _, node in self.nnx.iter_graph(roots, graph=True) if _is_node(node))
        return list({id(node): node for node in found}.values())

    def _fields(self, node: Any) -> dict[str, Any]:
        if isinstance(node, self.nnx.Variable):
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
    is_data = sys.modules["flax.nnx"].is_data
    return any(map(is_data, jax.tree.leaves(value, is_data)))


def _roots(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, _is_node) if _is_node(leaf)]


def _is_node(x: Any) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _same(value: Any, flat_before: Any) -> bool:
    if flat_before is None:
        return False
    (leaves, tree), (old_leaves, old_tree) = jax.tree.flatten(value, _is_node), flat_before
    return tree == old_tree and all(a is b for a, b in zip(leaves, old_leaves, strict=True))


def _hide(tree: Any, nodes: list[Any]) -> Any:
    stand_ins = {id(node): _Node(i) for i, node in enumerate(nodes)}
    return jax.tree.map(
        lambda x: stand_ins.get(id(x), x), tree, is_leaf=lambda x: id(x) in stand_ins
    )


def _reveal(tree: Any, nodes: list[Any]) -> Any:
    reveal = lambda x: nodes[x.index] if isinstance(x, _Node) else x
    return jax.tree.map(reveal, tree, is_leaf=is_quantized)  # A tied one stays one object.
