"""Optax wrappers that shrink weights and optimizer state: bfloat16 weights and 8-bit moments."""

from jmp_rewrite._optimizers.master import with_master_weights
from jmp_rewrite._optimizers.moments import with_8bit_state
from jmp_rewrite._optimizers.weights import master_weights, set_master_weights

__all__ = ["master_weights", "set_master_weights", "with_8bit_state", "with_master_weights"]
