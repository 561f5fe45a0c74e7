"""Which kernel serves a shape on a target. XLA serves whatever none of them does."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.core import ShapedArray

from jmp_rewrite import _compat
from jmp_rewrite._devices import Device, capability_of, nvidia_version, preferred_dtype
from jmp_rewrite._kernels import cpu_extension

# Takes `x`, or `x` and a cotangent, as `[rows, width]`, with `epsilon` and `out_dtype`.
Kernel = Callable[..., jax.Array]


def choose(
    platform: str | None,
    target: _compat.Target,
    avals: Sequence[ShapedArray],
    *,
    axes: tuple[int, ...],
    epsilon: float,
    out_dtype: np.dtype,
) -> Callable[..., jax.Array] | None:
    shape, dtypes = avals[0].shape, [out_dtype, *(aval.dtype for aval in avals)]
    if (
        not all(isinstance(size, int) and size > 0 for size in shape)
        or not axes
        or axes != tuple(range(len(shape) - len(axes), len(shape)))  # Rows must be contiguous.
        or any(dtype not in ("float32", "bfloat16", "float16") for dtype in dtypes)
    ):
        return None
    rows, width = math.prod(shape[: axes[0]]), math.prod(shape[axes[0] :])
    if platform == "cpu":
        kernel: Kernel | None = on_cpu if cpu_extension.available() else None
    else:
        kernel = _on_gpu(platform, capability_of(target.device), rows, width, dtypes)
    if kernel is None:
        return None
    return lambda *operands: kernel(
        *(x.reshape(rows, width) for x in operands), epsilon=epsilon, out_dtype=out_dtype
    ).reshape(shape)


def on_cpu(
    *operands: jax.Array, epsilon: float, out_dtype: np.dtype, instruction_set: str = "fastest"
) -> jax.Array:
    name = "l2_normalize_forward" if len(operands) == 1 else "l2_normalize_backward"
    call = cpu_extension.kernel(name, jax.ShapeDtypeStruct(operands[0].shape, out_dtype))
    return call(*operands, epsilon=np.float32(epsilon), instruction_set=instruction_set)


def _on_gpu(
    platform: str | None, capability: str | None, rows: int, width: int, dtypes: Sequence[np.dtype]
) -> Kernel | None:
    if (
        capability is None
        # A program can be lowered for another platform than that of the device at hand.
        or platform != ("rocm" if capability.startswith("gfx") else "cuda")
        # The architectures with fast bfloat16 are also those that Pallas compiles for.
        or preferred_dtype(Device("gpu", "", capability)) != "bfloat16"
        or rows * width >= 2**31  # The kernels' offsets are not known to be safe beyond this.
    ):
        return None
    # Importing Pallas takes a second.
    from jmp_rewrite._compat.mosaic import IS_USABLE
    from jmp_rewrite._kernels.l2_normalize import mosaic, triton

    version = nvidia_version(capability)
    # Code for another architecture than the GPU's aborts the process.
    runs_mosaic = IS_USABLE and version is not None and version == _compat.mosaic_architecture()
    if runs_mosaic and mosaic.block_for(rows, width, dtypes):
        return mosaic.kernel
    return triton.kernel if width <= triton.MAX_WIDTH and _compat.triton_can_lower() else None
