"""Every op of a program at any depth, with its path, source line and reason."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jmp_rewrite import _compat
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Graph, Node, Site
from jmp_rewrite._ir.reasons import Note, Reason

_FRAMEWORK_FILE = re.compile(
    r"[/\\](flax|haiku|equinox|keras|optax|chex|diffrax|einops|jaxtyping|opt_einsum)[/\\]"
    r"|[/\\]jmp_rewrite[/\\]_"
)


class Visit(NamedTuple):
    node: Node
    graph: Graph
    site: Site  # In the whole function.
    note: Note
    caller: "Visit | None"
    repeats: int

    @classmethod
    def of(cls, node: Node, graph: Graph, caller: "Visit | None") -> "Visit":
        site = node.site or (caller.site if caller else _NOWHERE)
        site = site.inside(caller.site) if caller and node.site else site
        if site.replaced and not node.is_product:
            # A cast for a kernel belongs to the product that reads it. The values come third.
            site = site.replaced[bool(node.note and node.note.operand == 2)].inside(site)
        note = node.note or Note(node.kept or (caller.note.reason if caller else Reason.OUTSIDE))
        if not note.added and not site.backward:
            site = site._replace(op=node.name)  # The parts of a softmax have their own paths.
        repeats = (
            caller.repeats * (caller.node.call.repeats if caller.node.call else 1) if caller else 1
        )
        return cls(node, graph, site, note, caller, repeats)

    @property
    def path(self) -> str:
        return self.site.path

    @property
    def source(self) -> str:
        return _source(self.site.traceback) or (self.caller.source if self.caller else "unknown")

    @property
    def reason(self) -> str:
        if self.note.reason is Reason.NOT_ENTERED:
            call = self.caller
            while call and call.note.reason is Reason.NOT_ENTERED:
                call = call.caller
            return f"inside {call.node.name if call else 'a call'}, which runs as traced"
        return f"{self.note}; {Reason.RECOMPUTED.value}" if self.site.recomputed else str(self.note)

    @property
    def flops(self) -> int:
        return self.repeats * products.flops(self.node) if self.node.is_product else 0

    @property
    def computes_cotangents(self) -> bool:
        return self.site.backward and not self.site.recomputed

    @property
    def is_rewritten(self) -> bool:
        """Whether its half values are the rewrite's, and not the function's own."""
        return bool(self.node.note) and not self.node.kept and self.note.reason not in _AS_WRITTEN


_AS_WRITTEN = (
    *(Reason.OWN_CAST, Reason.NOT_FLOAT32, Reason.MIXED_TYPES),
    *(Reason.ALREADY_HALF, Reason.OTHER_HALF),
)
_NOWHERE = Site("", "", 0, False, None, None, None)


def walk(graph: Graph, caller: Visit | None = None) -> Iterator[Visit]:
    """In program order. A call comes after its bodies, as its results do."""
    for node in graph.nodes:
        visit = Visit.of(node, graph, caller)
        for body in node.bodies:
            yield from walk(body, visit)
        yield visit


@functools.lru_cache(maxsize=4096)
def _source(traceback: Any) -> str | None:
    for file, line in _compat.user_frames(traceback):
        if re.search(r"jmp_rewrite[/\\]_inspection[/\\]", file):
            return None  # Frames further out are those of the inspection's caller.
        if not _FRAMEWORK_FILE.search(file):
            return f"{file}:{line}"
    return None
