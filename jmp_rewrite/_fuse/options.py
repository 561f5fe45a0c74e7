"""What a policy says about fusing, and what a report says came of it."""

from typing import Any, NamedTuple

from jmp_rewrite._ir.graph import Site


class Options(NamedTuple):
    half: Any
    overridden: frozenset[str] = frozenset()  # Primitives that it treats in a way of its own.
    moves_scales: bool = False
    attention: str = "off"
    tile_bytes: int | None = None
    device: Any = None


class Fusion(NamedTuple):
    """Goes in the site of a region's first product, or of the node that replaces the region."""

    kind: str
    kernel: str | None
    reason: str
    products: tuple[Site, ...] = ()  # Those that a kernel replaces, relative to its site.


CLAIMED = Fusion("", None, "")  # Marks a softmax whose attention has been looked at.
