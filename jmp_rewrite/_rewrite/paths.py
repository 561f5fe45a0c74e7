"""Op paths, such as `/encoder/Dense_0/dot_general:3`, and the ops that globs pick by them.

The number counts the products that come earlier in the program. It tells apart layers that have
no scope, and does not depend on shapes.
"""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jmp_rewrite import _compat
from jmp_rewrite._rewrite import calls, marks
from jmp_rewrite._rewrite.op_classes import PRODUCTS

KEPT = "matches keep_float32"


class Kept(NamedTuple):
    """The equations of a jaxpr that stay float32, by index.

    It holds no path, so that calls of one body that are treated alike share one rewrite.
    """

    everything: str | None = None  # The reason, if all of them do.
    ops: frozenset[int] = frozenset()
    calls: frozenset[tuple[int, tuple["Kept", ...]]] = frozenset()


NOTHING = Kept()


class Place(NamedTuple):
    scope: str = ""
    products_before: int = 0

    def path(self, eqn: JaxprEqn) -> str:
        return f"{self.scope}/{eqn.primitive.name}:{self.products_before}"


def locate(jaxpr: Jaxpr, start: Place) -> Iterator[tuple[JaxprEqn, Place]]:
    """Each equation of a jaxpr that begins at `start`, with its own place."""
    count = start.products_before
    for eqn in jaxpr.eqns:
        names = (name for name in _compat.scope_names(eqn) if name != marks.SCOPE)
        yield eqn, Place("/".join([start.scope, *names]), count)
        count += calls.count_products(eqn)


def locate_bodies(bodies: Sequence[Jaxpr], start: Place) -> Iterator[tuple[Jaxpr, Place]]:
    count = start.products_before
    for jaxpr in bodies:
        yield jaxpr, Place(start.scope, count)
        count += calls.count_products_in(jaxpr)


def match_globs(jaxpr: Jaxpr, globs: Sequence[str]) -> tuple[Kept, list[str]]:
    """The ops that the globs match, and the globs that match none."""
    if not globs:
        return NOTHING, []
    any_glob = re.compile("|".join(map(fnmatch.translate, globs)))
    exact, matched = set(globs), []

    def picks(eqn: JaxprEqn, place: Place) -> bool:
        path = place.path(eqn)
        # A path as `explain` prints it matches itself, even with a `[` in a scope's name.
        if found := bool(path in exact or any_glob.match(path)):
            matched.append(path)
        return found

    kept = _select(jaxpr, Place(), picks)
    return kept, [
        glob
        for glob in globs
        if not any(path == glob or fnmatch.fnmatchcase(path, glob) for path in matched)
    ]


def kept_in_rule(rule: Jaxpr, primal: Jaxpr, kept: Kept) -> Kept:
    """Carries `keep_float32` over from a function to its custom derivative rule.

    The rule is traced late, so its products have no numbers. One stays half only if the function
    has products in the same scope, and none of those is kept.
    """
    if kept == NOTHING or kept.everything:
        return kept
    scopes = list(_product_scopes(primal, kept, Place()))
    half = {scope for scope, _ in scopes} - {scope for scope, is_kept in scopes if is_kept}
    return _select(rule, Place(), lambda _, place: place.scope not in half)


def _select(jaxpr: Jaxpr, start: Place, picks: Callable[[JaxprEqn, Place], bool]) -> Kept:
    ops, inner = [], []
    for index, (eqn, place) in enumerate(locate(jaxpr, start)):
        if call := calls.describe(eqn):
            bodies = locate_bodies([branch.jaxpr for branch in call.branches], place)
            kept = tuple(_select(body, body_start, picks) for body, body_start in bodies)
            if any(body != NOTHING for body in kept):
                inner.append((index, kept))
        elif picks(eqn, place):
            ops.append(index)
    return Kept(None, frozenset(ops), frozenset(inner))


def _product_scopes(jaxpr: Jaxpr, kept: Kept, start: Place) -> Iterator[tuple[str, bool]]:
    inner = dict(kept.calls)
    for index, (eqn, place) in enumerate(locate(jaxpr, start)):
        if eqn.primitive.name in PRODUCTS:
            yield place.scope, index in kept.ops
        elif call := calls.describe(eqn):
            bodies = inner.get(index, [NOTHING] * len(call.branches))
            for branch, body_kept in zip(call.branches, bodies, strict=True):
                yield from _product_scopes(branch.jaxpr, body_kept, place)
