"""Flax NNX objects at the boundary.

They are mutable graphs: flattened as pytrees, they would lose BatchNorm and RNG updates. So the
function runs on a copy, and what it changed there, and only that, is replayed on the originals.
A model that is only read is never written, and may therefore belong to an outer trace.
"""

import dataclasses
import inspect
import sys
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class _Node:
    """Stands for the NNX object at this position in the arguments' graph."""

    index: int


class Plain:
    """The boundary of a call with no NNX object in it."""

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
    if inspect.ismethod(fun) and _is_node(fun.__self__):
        call = (jax.tree_util.Partial(fun.__func__, fun.__self__), *arguments)
    roots = [leaf for leaf in jax.tree.leaves(call, _is_node) if _is_node(leaf)]
    if not roots:
        return Plain(), call
    graph = _Graph(roots)
    return graph, (*_hide(call, graph.originals), graph.state)


class _Graph(Plain):
    def __init__(self, roots: list[Any]) -> None:
        self.nnx = sys.modules["flax.nnx"]
        self.originals = self._nodes(roots)
        self.graphdef, self.state = self.nnx.split(roots, graph=True)

    def attach(self, call: Any) -> Any:
        *call, state = call
        self.copies = self._nodes(self.nnx.merge(self.graphdef, state, copy=True))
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
        collected = _hide((result, written, deleted), self.copies)
        del self.copies, self.before  # They hold tracers.
        return collected

    def apply(self, collected: Any) -> Any:
        result, written, deleted = _reveal(collected, self.originals)
        for node, fields, names in zip(self.originals, written, deleted, strict=True):
            for name, value in fields.items():
                if name == "raw_value" and isinstance(node, self.nnx.Variable):
                    node.set_raw_value(value)
                else:
                    setattr(node, name, value)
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
    return jax.tree.map(lambda x: nodes[x.index] if isinstance(x, _Node) else x, tree)
