"""The one model of cost: the bytes that XLA stores, and the time that a device takes.

`fusion` says which values reach memory, `timeline` for how long, and `roofline` what moving and
multiplying them takes. The plan, the cut, the budget, kernels, float8 and `explain` all ask here.
"""

from jmp_rewrite._cost.fusion import (
    buffer_of,
    cost_of,
    epilogue,
    fuses,
    is_a_view,
    reads_from_memory,
    reduces_across_rows,
    stored,
    waiting,
)
from jmp_rewrite._cost.roofline import (
    block_rows,
    float8_pays,
    flops_of,
    has_few_rows,
    joining_pays,
    kernel_pays,
    seconds_to_move,
)
from jmp_rewrite._cost.timeline import Span, peak_bytes, timeline

__all__ = [
    "Span",
    "block_rows",
    "buffer_of",
    "cost_of",
    "epilogue",
    "float8_pays",
    "flops_of",
    "fuses",
    "has_few_rows",
    "is_a_view",
    "joining_pays",
    "kernel_pays",
    "peak_bytes",
    "reads_from_memory",
    "reduces_across_rows",
    "seconds_to_move",
    "stored",
    "timeline",
    "waiting",
]
