"""Automatic mixed precision for JAX."""

from jmp_rewrite._autocast import autocast
from jmp_rewrite._devices import preferred_dtype
from jmp_rewrite._inputs import cast_inputs, quantize_inputs
from jmp_rewrite._inspection import calibrate, compare, diagnose, explain
from jmp_rewrite._kernels.l2_normalize import l2_normalize
from jmp_rewrite._loss_scaling import (
    DynamicLossScale,
    keep_if_finite,
    loss_scale_state,
    scaled,
    with_loss_scaling,
)
from jmp_rewrite._optimizers import (
    master_weights,
    set_master_weights,
    with_8bit_state,
    with_master_weights,
)
from jmp_rewrite._policy import Policy
from jmp_rewrite._quantized import Quantized, dequantize
from jmp_rewrite._switches import disable, enable, full_precision, policy_scope

__all__ = [
    "DynamicLossScale",
    "Policy",
    "Quantized",
    "autocast",
    "calibrate",
    "cast_inputs",
    "compare",
    "dequantize",
    "diagnose",
    "disable",
    "enable",
    "explain",
    "full_precision",
    "keep_if_finite",
    "l2_normalize",
    "loss_scale_state",
    "master_weights",
    "policy_scope",
    "preferred_dtype",
    "quantize_inputs",
    "scaled",
    "set_master_weights",
    "with_8bit_state",
    "with_loss_scaling",
    "with_master_weights",
]
