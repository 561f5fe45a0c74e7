"""Which kernel serves a shape on a target. XLA serves whatever none of them does."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jmp_rewrite import _compat
from jmp_rewrite._devices import capability_of, nvidia_version, preferred_dtype
from jmp_rewrite._kernels.l2_normalize import cpu

Kernel = Callable[..., Any]


def choose(
    platform: str | None,
    target: _compat.Target,
    avals: Sequence[Any],
    axes: tuple[int, ...],
    out_dtype: np.dtype,
) -> Kernel | None:
    shape = avals[0].shape
    if (
        not all(isinstance(size, int) and size > 0 for size in shape)
        or not axes
        or axes != tuple(range(len(shape) - len(axes), len(shape)))  # Rows must be contiguous.
        or any(aval.dtype not in ("float32", "bfloat16", "float16") for aval in avals)
    ):
        return None
    if platform == "cpu":
        return _on_cpu if cpu.available() else None
    capability = capability_of(target.device)
    # A program can be lowered for another platform than that of the device at hand.
    if capability is None or platform != ("rocm" if capability.startswith("gfx") else "cuda"):
        return None
    if math.prod(shape) >= 2**31:  # The kernels' offsets are not known to be safe beyond this.
        return None
    rows, width = math.prod(shape[: axes[0]]), math.prod(shape[axes[0] :])
    return _on_gpu(capability, rows, width, [out_dtype, *(aval.dtype for aval in avals)])


def _on_cpu(x: Any, cotangent: Any = None, *, epsilon: float, out_dtype: Any) -> Any:
    if cotangent is None:
        return cpu.forward(x, epsilon=epsilon, out_dtype=out_dtype)
    return cpu.backward(x, cotangent, epsilon=epsilon)


def _on_gpu(capability: str, rows: int, width: int, dtypes: Sequence[np.dtype]) -> Kernel | None:
    # Importing Pallas takes a second.
    from jmp_rewrite._compat.mosaic import IS_USABLE
    from jmp_rewrite._kernels.l2_normalize import mosaic, triton

    # The architectures with fast bfloat16 are also those that Pallas compiles for.
    if (
        preferred_dtype(SimpleNamespace(platform="gpu", compute_capability=capability))
        != "bfloat16"
    ):
        return None
    version = nvidia_version(capability)
    # Code for another architecture than the GPU's aborts the process.
    runs_mosaic = IS_USABLE and version is not None and version == _compat.mosaic_architecture()
    if runs_mosaic and mosaic.block_for(rows, width, dtypes):
        return mosaic.kernel
    if triton.fits(width) and _compat.triton_can_lower():
        return triton.kernel
    return None
