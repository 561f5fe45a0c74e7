"""Calls the optional C++ kernels in `csrc/` on non-empty `[rows, width]` arrays."""

import importlib
import warnings
from types import ModuleType

import jax
import numpy as np
from jax.typing import DTypeLike

from jmp_rewrite import _compat

_FORWARD = "jmp_rewrite_l2_normalize_forward"
_BACKWARD = "jmp_rewrite_l2_normalize_backward"


def _load_extension() -> ModuleType | None:
    try:
        extension = importlib.import_module("._cpu_kernels", __package__)
    except ImportError:
        return None
    try:
        _compat.register_cpu_kernel(_FORWARD, extension.forward)
        _compat.register_cpu_kernel(_BACKWARD, extension.backward)
    except jax.errors.JaxRuntimeError as error:
        warnings.warn(
            "l2_normalize runs through XLA on the CPU, because this jaxlib refuses its kernel. "
            f"To get the kernel back, upgrade or reinstall jmp_rewrite. jaxlib said: {error}",
            stacklevel=1,
        )
        return None
    return extension


_extension = _load_extension()


def available() -> bool:
    """Whether the extension was built at install, and this jaxlib accepts it."""
    return _extension is not None


def instruction_sets() -> list[str]:
    """The kernels that this processor can run, fastest first."""
    return _extension.instruction_sets.split() if _extension else []


# "fastest" is resolved when the call runs, so a cached executable suits any processor.
def forward(
    x: jax.Array, *, epsilon: float, out_dtype: DTypeLike, instruction_set: str = "fastest"
) -> jax.Array:
    """Normalizes each row of `x`."""
    call = jax.ffi.ffi_call(_FORWARD, jax.ShapeDtypeStruct(x.shape, out_dtype))
    return call(x, epsilon=np.float32(epsilon), instruction_set=instruction_set)


def backward(
    x: jax.Array, g: jax.Array, *, epsilon: float, instruction_set: str = "fastest"
) -> jax.Array:
    """The gradient for `x`, given the gradient `g` for the result of `forward`."""
    call = jax.ffi.ffi_call(_BACKWARD, jax.ShapeDtypeStruct(x.shape, x.dtype))
    return call(x, g, epsilon=np.float32(epsilon), instruction_set=instruction_set)
