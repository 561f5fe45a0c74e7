"""Op paths, such as `/encoder/Dense_0/dot_general:3`, and the ops that a policy keeps by them.

The number counts the products that come earlier in the program. It tells apart layers that have
no scope, and does not depend on shapes.
"""

import fnmatch
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jmp_rewrite._ir.graph import Graph, Node, Site, memoized, with_fields
from jmp_rewrite._ir.reasons import Reason


class _Selection(NamedTuple):
    """The nodes of a graph that are kept, by index.

    It holds no path, so that calls of one body that are treated alike share one rewrite.
    """

    nodes: tuple[tuple[int, Reason], ...] = ()
    calls: tuple[tuple[int, tuple["_Selection", ...]], ...] = ()


_NOTHING = _Selection()
_Picker = Callable[[Node, Site], Reason | None]


def keep(
    graph: Graph, globs: Mapping[Reason, Sequence[str]], denied: Container[str]
) -> tuple[Graph, list[tuple[Reason, str]]]:
    """Marks the denied calls, and each op with the first reason whose globs match it.

    Also gives the globs that match nothing.
    """
    entries = [(reason, glob) for reason in globs for glob in globs[reason]]
    if not entries and not any(node.call and node.name in denied for node in graph.walk()):
        return graph, []
    patterns = {r: re.compile("|".join(map(fnmatch.translate, g))) for r, g in globs.items() if g}
    matched = []

    def pick(node: Node, site: Site) -> Reason | None:
        if node.call:
            return Reason.DENIED_CALL if node.name in denied else None
        for reason, pattern in patterns.items():
            # A path as `explain` prints it matches itself, even with a `[` in a scope's name.
            if site.path in globs[reason] or pattern.match(site.path):
                matched.append(site.path)
                return reason
        return None

    kept = _apply(graph, _select(graph, None, pick))
    return kept, [
        (reason, glob)
        for reason, glob in entries
        if not any(path == glob or fnmatch.fnmatchcase(path, glob) for path in matched)
    ]


def keep_in_rule(rule: Graph, call: Node) -> Graph:
    """Carries what is kept over from a function to its custom derivative rule.

    The rule is traced late, so its products have no numbers. If `keep_float32` matches anything in
    the function, one stays half only where the function has products, none kept, in the same scope.
    """
    if call.kept:
        return kept_whole(rule, call.kept)
    (primal,) = call.bodies
    if not any(node.kept is Reason.KEEP_FLOAT32 for node in primal.walk()):
        return rule
    products = [(site.scope, node.kept) for node, site in locate(primal) if node.is_product]
    half = {scope for scope, _ in products} - {scope for scope, kept in products if kept}

    def pick(node: Node, site: Site) -> Reason | None:
        return None if node.call or site.scope in half else Reason.KEEP_FLOAT32

    return _apply(rule, _select(rule, None, pick))


def locate(graph: Graph, call: Site | None = None) -> Iterator[tuple[Node, Site]]:
    """Each node at any depth, once for each call of its body, with its site in the whole."""
    for node in graph.nodes:
        site = _site(node, call)
        yield node, site
        for body in node.bodies:
            yield from locate(body, site)


@memoized
def kept_whole(graph: Graph, reason: Reason) -> Graph:
    return with_fields(graph, lambda node: _kept(node, reason))


def _kept(node: Node, reason: Reason) -> dict[str, Any]:
    return dict(kept=node.kept or reason, bodies=[kept_whole(body, reason) for body in node.bodies])


@memoized
def placed(graph: Graph, scope: str, number: int) -> Graph:
    """The same graph, where it begins in `scope` and after `number` products."""

    def moved(site: Site) -> Site:
        return site._replace(scope=scope + site.scope, number=number + site.number)

    return with_fields(graph, lambda n: {} if _site(n).whole else dict(site=moved(_site(n))))


@memoized
def in_backward_pass(graph: Graph) -> Graph:
    """For the body of a transposed call, whose own equations do not say so."""

    def changes(node: Node) -> dict[str, Any]:
        bodies = list(map(in_backward_pass, node.bodies))
        return dict(site=_site(node)._replace(backward=True), bodies=bodies)

    return with_fields(graph, changes)


def unshared(graph: Graph, scope: str = "", number: int = 0, last: float = float("inf")) -> Graph:
    """Gives each call a body of its own, with whole paths. No number goes beyond `last`."""

    def changes(node: Node) -> dict[str, Any]:
        site = _site(node)
        site = site._replace(scope=scope + site.scope, number=int(min(number + site.number, last)))
        bodies = [unshared(body, site.scope, site.number, last) for body in node.bodies]
        return dict(site=site._replace(whole=True), bodies=bodies)

    return with_fields(graph, changes)


def _site(node: Node, call: Site | None = None) -> Site:
    assert node.site is not None
    return node.site if call is None else node.site.inside(call)


def _select(graph: Graph, call: Site | None, pick: _Picker) -> _Selection:
    nodes, calls = [], []
    for index, node in enumerate(graph.nodes):
        site = _site(node, call)
        if reason := pick(node, site):
            nodes.append((index, reason))
        elif node.bodies:
            inner = tuple(_select(body, site, pick) for body in node.bodies)
            if any(selection != _NOTHING for selection in inner):
                calls.append((index, inner))
    return _Selection(tuple(nodes), tuple(calls))


@memoized
def _apply(graph: Graph, selection: _Selection) -> Graph:
    if selection == _NOTHING:
        return graph
    reasons = {graph.nodes[index]: reason for index, reason in selection.nodes}
    inner = {graph.nodes[index]: bodies for index, bodies in selection.calls}

    def changes(node: Node) -> dict[str, Any]:
        if (reason := reasons.get(node)) in (Reason.KEEP_BFLOAT16, Reason.FORCE_FLOAT8):
            return dict(asked=reason)
        if node in inner:
            return dict(bodies=list(map(_apply, node.bodies, inner[node])))
        return _kept(node, reason) if reason else {}

    return with_fields(graph, changes)
