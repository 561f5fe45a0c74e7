"""Calls the optional C++ kernels in `csrc/` on non-empty `[rows, width]` arrays."""

import importlib
from types import ModuleType

import jax
import numpy as np
from jax.typing import DTypeLike

_FORWARD = "jmp_rewrite_l2_normalize_forward"
_BACKWARD = "jmp_rewrite_l2_normalize_backward"


def _load_extension() -> ModuleType | None:
    try:
        extension = importlib.import_module("._cpu_kernels", __package__)
    except ImportError:
        return None
    jax.ffi.register_ffi_target(_FORWARD, extension.forward, platform="cpu")
    jax.ffi.register_ffi_target(_BACKWARD, extension.backward, platform="cpu")
    return extension


_extension = _load_extension()


def available() -> bool:
    """Whether the extension was built at install."""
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
