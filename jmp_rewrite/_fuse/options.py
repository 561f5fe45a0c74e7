"""What a policy says about fusing."""

from typing import NamedTuple

import numpy as np

from jmp_rewrite._devices import Device


class Options(NamedTuple):
    half: np.dtype
    device: Device
    overridden: frozenset[str] = frozenset()  # Primitives that it treats in a way of its own.
    guards: bool = True
    moves_scales: bool = False
    attention: str = "off"
    tile_bytes: int | None = None
