"""Last edits to a forward pass, whose dtypes and saved values are settled. None is transposed."""

from jmp_rewrite._ir.graph import Graph, memoized
from jmp_rewrite._peephole.joining import join_adapters
from jmp_rewrite._peephole.marking import mark_half_code
from jmp_rewrite._peephole.waiting import expand_just_in_time


@memoized
def finished(graph: Graph, differentiated: bool) -> Graph:
    return mark_half_code(join_adapters(expand_just_in_time(graph, differentiated)))
