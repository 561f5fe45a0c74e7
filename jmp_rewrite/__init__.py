"""Automatic mixed precision for JAX."""

from jmp_rewrite._loss_scaling import (
    DynamicLossScale,
    keep_if_finite,
    loss_scale_state,
    scaled,
    with_loss_scaling,
)

__all__ = [
    "DynamicLossScale",
    "keep_if_finite",
    "loss_scale_state",
    "scaled",
    "with_loss_scaling",
]
