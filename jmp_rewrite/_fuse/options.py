"""What a policy says about fusing."""

from typing import NamedTuple


class Options(NamedTuple):
    overridden: frozenset[str] = frozenset()  # Primitives that it treats in a way of its own.
    moves_scales: bool = False
