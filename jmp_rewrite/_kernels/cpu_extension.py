"""Loads the optional C++ kernels in `csrc/`."""

import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from jmp_rewrite import _compat

_KERNELS = ("l2_normalize_forward", "l2_normalize_backward", "matvecs")


def _load() -> ModuleType | None:
    try:
        extension = importlib.import_module("._cpu_kernels", __package__)
    except ImportError:
        return None
    try:
        for name in _KERNELS:
            _compat.register_cpu_kernel(f"jmp_rewrite_{name}", getattr(extension, name))
    except (ImportError, jax.errors.JaxRuntimeError) as error:
        warnings.warn(
            "jmp_rewrite leaves l2_normalize and products of few rows to XLA on the CPU, because "
            "this jaxlib refuses its kernels. To get them back, upgrade or reinstall jmp_rewrite. "
            f"jaxlib said: {error}",
            stacklevel=1,
        )
        return None
    return extension


_extension = _load()


def available() -> bool:
    """Whether the extension was built at install, and this jaxlib accepts it."""
    return _extension is not None


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first.

    Each kernel takes one of them, or "fastest". That is resolved when the call runs, so a cached
    executable suits any processor.
    """
    return _extension.instruction_sets.split() if _extension else []


def kernel(name: str, result: jax.ShapeDtypeStruct) -> Callable[..., Any]:
    return jax.ffi.ffi_call(f"jmp_rewrite_{name}", result)
