"""Makes an expansion wait for the other operand of its product.

It depends on no activation, so JAX would hoist it out of a differentiated loop, and XLA would merge
the copies that two calls make. Either holds a whole model expanded.
"""

from collections.abc import Sequence

import jax

from jmp_rewrite._cost.roofline import has_few_rows
from jmp_rewrite._ir import expansions, products
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, pruned, replacing
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._kernels.layouts import ROW_MAJOR
from jmp_rewrite._peephole import marking

_NOTE = Note(Reason.EXPANDED, added=True)


def expand_just_in_time(graph: Graph, differentiated: bool) -> Graph:
    found = expansions.find(graph.nodes)

    def visit(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        operands, i = list(inputs), int(node.inputs[1] in found)
        recipe = expansions.recipe(inputs[i])
        held = recipe.inputs
        if differentiated or not has_few_rows(products.rows_times(node, i)):
            *held, operands[1 - i] = builder.barrier([*held, inputs[1 - i]], node.site, _NOTE)

        def copy(step: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            # XLA wants a matmul to sum 4-bit codes along their last axis.
            if step.is_cast and jax.dtypes.itemsize_bits(inputs[0].dtype) < 8:
                inputs = builder.add(ROW_MAJOR, inputs, [inputs[0].aval], step.site, _NOTE)
            return builder.copy(step, inputs)

        (operands[i],) = builder.inline(recipe, held, copy)
        return builder.copy(node, operands, **marking.reading_an_expansion(node))

    readers = (
        n for n in graph.nodes if n.is_product and sum(v in found for v in n.inputs[:2]) == 1
    )
    return pruned(replacing(graph, readers, visit)) if found else graph
