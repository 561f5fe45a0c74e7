"""Loss scaling: keeps float16 cotangents in range, and skips the steps that overflow."""

from jmp_rewrite._loss_scaling.optimizer import with_loss_scaling
from jmp_rewrite._loss_scaling.schedule import DynamicLossScale
from jmp_rewrite._loss_scaling.skip import keep_if_finite
from jmp_rewrite._loss_scaling.state import loss_scale_state
from jmp_rewrite._loss_scaling.transform import is_scaling, scaled

__all__ = [
    "DynamicLossScale",
    "is_scaling",
    "keep_if_finite",
    "loss_scale_state",
    "scaled",
    "with_loss_scaling",
]
