"""The derivative of a stretch of ops, as a graph, and what it saves from the forward pass.

Left to JAX, float32 arithmetic saves float32 intermediates, and half precision saves no memory.
So `derive` makes the tangents, `cut` picks the values to save, and `transpose` makes the backward
pass, which recomputes the rest. Products never are. `cotangents` decides what it rounds.
"""

from jmp_rewrite._backward.rule import run_with_derivative

__all__ = ["run_with_derivative"]
