"""Keeps XLA from transposing a whole stack to suit a product that reads one slice of it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.interpreters import mlir

from jmp_rewrite import _primitives
from jmp_rewrite._compat import stablehlo
from jmp_rewrite._ir.graph import Function


def row_major(x: jax.Array) -> jax.Array:
    """`x`, in that layout unless the constraint would gather its shards or stop an export."""
    return _row_major_p.bind(x)


ROW_MAJOR = Function("row_major", lambda x: [row_major(x)])  # As a graph's node.


def _lower(ctx: mlir.LoweringRuleContext, x: Any) -> Sequence[Any]:
    constrain = lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim))))
    return mlir.lower_fun(constrain, False)(ctx, x) if stablehlo.can_constrain_layouts(ctx) else [x]


_row_major_p = _primitives.define(
    "row_major",
    abstract_eval=lambda x: x,
    impl=lambda x: x,
    transpose=lambda cotangent, _: [cotangent],
)
mlir.register_lowering(_row_major_p, _lower)
