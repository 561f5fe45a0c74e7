"""What a policy says about fusing."""

from typing import Any, NamedTuple


class Options(NamedTuple):
    half: Any
    overridden: frozenset[str] = frozenset()  # Primitives that it treats in a way of its own.
    moves_scales: bool = False
    attention: str = "off"
    tile_bytes: int | None = None
    device: Any = None
