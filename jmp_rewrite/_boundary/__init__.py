"""The crossing between Python arguments and flat arrays, for `autocast` and `scaled` alike."""

from jmp_rewrite._boundary.nnx_state import map_leaves
from jmp_rewrite._boundary.tracing import Traced, is_half, quantized_in, takes_quantized, trace
from jmp_rewrite._boundary.wrapping import check_callable, unwrap, wrap

__all__ = [
    "Traced",
    "check_callable",
    "is_half",
    "map_leaves",
    "quantized_in",
    "takes_quantized",
    "trace",
    "unwrap",
    "wrap",
]
