"""What Mosaic GPU has only in some versions of JAX, or keeps private. Importing this is slow."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu import TiledLayout
from jax.experimental.pallas import mosaic_gpu as plgpu

# JAX 0.10.2 aborts the process when it compiles for Ampere, and cannot load part of a single row.
# Up to 0.12.1 there is Triton.
IS_USABLE = jax.__version_info__ >= (0, 12, 1)


def tiled_layout(
    tiles: Sequence[tuple[int, ...]], warp_axes: tuple[int, ...], lane_axes: tuple[int, ...]
) -> Any:
    """Its vectors lie along the last axis. Unlike `Layout.TILED`, it takes axes of size one."""
    tiling = plgpu.Tiling(tuple(tiles))
    layout = TiledLayout(tiling, warp_axes, lane_axes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)
