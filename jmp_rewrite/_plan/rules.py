"""Formats, and the part of a policy that does not depend on where an op is."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jmp_rewrite._compat import Call, Kind
from jmp_rewrite._fuse import Options
from jmp_rewrite._ir.graph import Graph, Node
from jmp_rewrite._ir.ops import OpClass
from jmp_rewrite._ir.products import asked_precision
from jmp_rewrite._ir.reasons import Reason

_CLASS_REASONS = {
    OpClass.ALLOW: Reason.PRODUCT,
    OpClass.CLEAR: Reason.EXACT,
    OpClass.INFER: Reason.ARITHMETIC,
    OpClass.DENY: Reason.NEEDS_RANGE,
}
# A policy knows the library's ops by the primitives that they replace.
_OWN_NAMES = {"relu": "max", "scale": "mul"}


class Format(NamedTuple):
    """How a float32 value is held instead. Where a plan has `None`, it stays as traced."""

    dtype: np.dtype
    saturating: bool = False  # Finite values beyond the dtype's range become its largest.
    quantized: np.dtype | None = None  # A product then scales it into this dtype.


class Rules(NamedTuple):
    half: Format
    fusing: Options  # For a custom rule, which is traced late.
    overrides: tuple[tuple[str, str], ...] = ()
    guards: bool = True
    float8: bool = False
    differentiated: bool = True  # Otherwise no gradient is ever summed through a loop.
    is_mapped: bool = False  # The call is in a `vmap` that is differentiated.

    @property
    def has_narrow_range(self) -> bool:
        return self.half.dtype == np.float16

    def sums_gradients_in(self, call: Call) -> bool:
        return call.transposable and (self.differentiated or call.kind is not Kind.LOOP)

    def gives_a_rule_to(self, node: Node) -> bool:
        """Whether it is a loop whose own derivative widens the half operands that it sums over."""
        call, is_pure = node.call, node.movable and all(v.dtype is not None for v in node.inputs)
        is_summing = call is not None and call.kind is Kind.LOOP and self.sums_gradients_in(call)
        return is_summing and is_pure and all(map(self.allows_a_jvp_rule, node.bodies))

    def allows_a_jvp_rule(self, graph: Graph) -> bool:
        """JAX cannot map the tangents of a `custom_vjp`, which such a rule would hold."""
        kinds = (node.call.kind for node in graph.walk() if node.call)
        return not self.is_mapped or Kind.CUSTOM_VJP not in kinds

    def override(self, node: Node) -> OpClass | None:
        name = _OWN_NAMES.get(node.name, node.name)
        return next((OpClass(value) for key, value in self.overrides if key == name), None)

    def classify(self, node: Node) -> tuple[OpClass | None, Reason]:
        """An op's class, from the op alone. `None` means that it runs as traced."""
        if node.kept:
            return None, node.kept
        override = self.override(node)
        op_class = override or node.op.op_class
        if op_class is None:
            return None, Reason.UNKNOWN_OP
        if node.is_cast and not node.outputs[0].is_float32:
            return None, Reason.OWN_CAST
        if op_class is OpClass.ALLOW and (reason := self._why_not_allowed(node)):
            return None, reason
        return op_class, Reason.BY_POLICY if override else _CLASS_REASONS[op_class]

    def _why_not_allowed(self, node: Node) -> Reason | None:
        if node.is_product and all(v.is_half for v in node.inputs[:2]):
            is_own = all(v.dtype == self.half.dtype for v in node.inputs[:2])
            return Reason.ALREADY_HALF if is_own else Reason.OTHER_HALF
        if not any(v.is_float32 for v in node.inputs):
            return Reason.NOT_FLOAT32
        if not node.is_product:
            return None
        if not all(v.is_float32 or self._holds(v.dtype) for v in (*node.inputs[:2], *node.outputs)):
            return Reason.MIXED_TYPES
        return asked_precision(node)

    def _holds(self, dtype: np.dtype) -> bool:
        if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating):
            return float(jnp.finfo(dtype).max) <= float(jnp.finfo(self.half.dtype).max)
        return dtype.itemsize == 1 or dtype == self.half.dtype
