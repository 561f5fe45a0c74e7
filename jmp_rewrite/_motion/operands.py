"""Gives a call other operands, and bodies that make the old ones from them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jmp_rewrite import _compat
from jmp_rewrite._compat import Aval, Kind
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value, with_fields


class Operands(NamedTuple):
    """A call's operands or a body's inputs, each under any key."""

    shared: dict[object, Value]  # A body gets these whole.
    carried: dict[object, Value]
    scanned: dict[object, Value]

    @classmethod
    def of(cls, node: Node, values: Sequence[Value]) -> "Operands":
        """By position. A `cond`'s index is left out."""
        call, found = node.call, cls({}, {}, {})
        assert call is not None
        for i in sorted({i for branch in call.branches for i in branch.operands}):
            is_scanned = call.kind is Kind.LOOP and i not in call.summed
            group = found.scanned if is_scanned else found.shared
            (found.carried if i in call.carried else group)[i] = values[i]
        return found

    def merged(self) -> dict[object, Value]:
        return self.shared | self.carried | self.scanned


INDEX = "index"  # The key of a scan's index.
# From a builder, the body's position in the call, and its new inputs, to its outputs.
BodyMaker = Callable[[Builder, int, dict[object, Value]], Sequence[Value]]


def add_call(
    builder: Builder,
    node: Node,
    old: Sequence[Value],
    new: Operands,
    make_body: BodyMaker,
    finish: Callable[[Graph], Graph],
    results: Sequence[Aval] = (),
) -> Sequence[Value]:
    """Adds `node` with the operands `new` in place of `old`. `finish` is applied to each body."""
    assert node.call is not None and node.call.resized is not None
    call, bodies = node.call.resized(*map(len, new)), []
    for position in range(len(node.bodies)):
        inner = Builder()
        inputs = {key: Value(v.aval) for key, v in (new.shared | new.carried).items()}
        inputs |= {key: Value(_compat.sliced(v.aval)) for key, v in new.scanned.items()}
        outputs = make_body(inner, position, inputs)
        bodies.append(finish(Graph(list(inputs.values()), inner.nodes, outputs)))
    operands = [*old[: call.branches[0].operands[0]], *new.merged().values()]
    return builder.copy(node, operands, results, call=call, bodies=bodies)


def add_index(builder: Builder, scan: Node, operands: Operands) -> None:
    assert scan.call is not None
    length = scan.call.repeats
    count = lambda: jnp.arange(length, dtype=jnp.int32)
    operands.scanned[INDEX] = build.add_traced(builder, count, [], scan.site)


def add_slice(builder: Builder, stack: Value, index: Value, site: Site | None) -> Value:
    take = lambda x, i: lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)
    return build.add_traced(builder, take, [stack, index], site)


def in_bodies(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """The same object if nothing changes. Ops cannot be traced for a `shard_map` from outside."""
    entered = (n for n in graph.nodes if n.call and n.holds_products and n.name != "shard_map")
    bodies = {node: list(map(rewrite, node.bodies)) for node in entered}
    if all(new == list(node.bodies) for node, new in bodies.items()):
        return graph
    return with_fields(graph, lambda node: dict(bodies=bodies.get(node, node.bodies)))
