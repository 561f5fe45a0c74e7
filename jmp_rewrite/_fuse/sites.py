"""The sites of a new call and of the nodes in its body, so that each op keeps its path."""

import itertools
from collections.abc import Hashable, Sequence

from jax.extend import source_info_util

from jmp_rewrite._ir.graph import Node, Site


def empty(site: Site) -> Site:
    """For a call whose body keeps the sites that its nodes had."""
    return site._replace(scope="", number=0, fusion=None, name_stack=source_info_util.NameStack())


def common(nodes: Sequence[Node]) -> Site:
    """For a call that takes the place of these nodes, with a body that alike layers can share."""
    sites = [node.site for node in nodes if node.site]
    scopes = sites[0].scope.split("/")[: _agreeing([site.scope.split("/") for site in sites])]
    names = sites[0].name_stack[: _agreeing([site.name_stack.stack for site in sites])]
    return sites[0]._replace(scope="/".join(scopes), name_stack=names, fusion=None)


def relative(site: Site, call: Site) -> Site:
    """Undoes `Site.inside`. An op from elsewhere, such as a mask's, moves to the call."""
    depth = len(call.name_stack.stack)
    is_inside = site.name_stack.stack[:depth] == call.name_stack.stack
    if not is_inside or not site.scope.startswith(call.scope) or site.number < call.number:
        return empty(site)
    return site._replace(
        scope=site.scope.removeprefix(call.scope),
        number=site.number - call.number,
        name_stack=site.name_stack[depth:],
    )


def _agreeing(sequences: Sequence[Sequence[Hashable]]) -> int:
    """The length of their common prefix."""
    columns = zip(*sequences, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
