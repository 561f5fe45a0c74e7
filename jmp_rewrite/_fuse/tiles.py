"""Runs large scores and logits in tiles of rows, which the backward pass computes again.

A region starts at a product, and holds whatever is computed from it that still has its columns.
The user's own ops run on each tile, so any score function or loss will do if it is row-wise.
"""

import numpy as np

from jmp_rewrite._fuse import precision, regions
from jmp_rewrite._fuse.regions import Region
from jmp_rewrite._fuse.splitting import Splitter
from jmp_rewrite._ir.graph import Graph, pruned, reordered
from jmp_rewrite._ir.outcomes import Outcome, Route


def tile(graph: Graph, tile_bytes: int, half: np.dtype, parts_of: Outcome | None = None) -> Graph:
    """With `parts_of`, the graph holds the blocks of that attention, and each is recomputed."""
    graph, tried = pruned(graph), 0
    is_large = lambda dot: dot.site.fusion if parts_of else regions.float32_bytes(dot) > tile_bytes
    while True:
        large = [n for n in graph.nodes if n.name == "dot_general" and is_large(n)]
        if tried == len(large):
            return graph
        if region := regions.around(graph, large[tried], tile_bytes, half):
            graph = _with_loop(graph, region, tile_bytes, half, parts_of)
        else:
            tried += 1


def _with_loop(
    graph: Graph, region: Region, tile_bytes: int, half: np.dtype, outcome: Outcome | None
) -> Graph:
    most = max(1, tile_bytes // region.bytes_per_row)
    count = -(-region.length // most)
    # Tiles that divide the rows evenly need no second copy of the ops.
    even = (region.length // n for n in range(count, 2 * count) if region.length % n == 0)
    size = next(even, most)
    reason = f"in blocks of {size} of its {region.length} rows"
    outcome = (outcome or Outcome(region.pattern, Route.TILES, reason))._replace(tile_rows=size)
    replaced = set(region.nodes[region.nodes.index(region.product) :])
    others = (node for node in graph.nodes if node not in replaced)
    loop = precision.between_casts(Splitter(region, outcome, half).loop(size))
    return pruned(reordered(graph, [*region.positions, *loop, *others]))
