"""One body for all the regions of a graph that have the same ops, as alike layers do."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend import source_info_util

from jmp_rewrite._fuse.regions import Region
from jmp_rewrite._ir import marks
from jmp_rewrite._ir.graph import Builder, Graph, Node, Site, Value, transform


class Shared:
    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def get(
        self, region: Region, site: Site, settings: Hashable, make: Callable[[Site], Any]
    ) -> Any:
        if marks.labelling.value:  # A report gives each its own source line.
            return make(site)
        if (key := (settings, _structure(region, site))) not in self._made:
            self._made[key] = make(site)
        return self._made[key]


def empty_site(site: Site) -> Site:
    """For a new call whose body keeps the sites that its nodes had."""
    return site._replace(scope="", number=0, fusion=None, name_stack=source_info_util.NameStack())


def common_site(nodes: Sequence[Node]) -> Site:
    """For a call that takes the place of these nodes."""
    sites = [node.site for node in nodes if node.site]
    scopes = _common([site.scope.split("/") for site in sites])
    names = _common([site.name_stack.stack for site in sites])
    return sites[0]._replace(
        op="jit", scope="/".join(scopes), name_stack=sites[0].name_stack[: len(names)], fusion=None
    )


def relative(graph: Graph, call: Site) -> Graph:
    """As the body of a call at this site. Nodes from elsewhere, such as a mask's, move to it."""

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        assert node.site is not None
        if node.call and node.call.branches[0].body is None:  # One of ours, at an empty site.
            return builder.copy(node, inputs, bodies=[relative(b, call) for b in node.bodies])
        return builder.copy(node, inputs, site=_relative(node.site, call))

    return transform(graph, visit)


def _relative(site: Site, call: Site) -> Site:
    depth = len(call.name_stack.stack)
    is_inside = site.name_stack.stack[:depth] == call.name_stack.stack
    if not is_inside or not site.scope.startswith(call.scope) or site.number < call.number:
        return empty_site(site)._replace(fusion=site.fusion)
    return site._replace(
        scope=site.scope.removeprefix(call.scope),
        number=site.number - call.number,
        name_stack=site.name_stack[depth:],
    )


def _common(sequences: Sequence[Sequence[Any]]) -> list[Any]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]


def _structure(region: Region, call: Site) -> Hashable:
    numbers = {key: i for i, key in enumerate(region.inputs)}
    found: list[Hashable] = [(v.aval, rows) for v, rows in region.inputs]
    for node, places in zip(region.nodes, region.node_rows, strict=True):
        assert node.site is not None
        keys = list(zip([*node.inputs, *node.outputs], places, strict=True))
        for key in keys[len(node.inputs) :]:
            numbers[key] = len(found)
            found.append((key[0].aval, key[1]))
        operands = tuple(numbers.get(key, _constant(key[0])) for key in keys[: len(node.inputs)])
        site, params = _relative(node.site, call), tuple(node.params.items())
        where = site.scope, node.is_product and site.number, site.backward, site.context
        found.append((node.primitive, params, operands, node.kept, node.asked, where))
    return tuple(found)


def _constant(value: Value) -> Hashable:
    return value if value.scalar is None else (value.aval, value.scalar)
