"""Which half dtype each accelerator runs fast. To add an architecture, add a row.

docs/devices.md gives the sources.
"""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_rewrite._kernels import targets

_CPU_INFO = Path("/proc/cpuinfo")
# A row holds from its version up to the next row, so newer hardware gets the last answer.
_NVIDIA = [
    ((7, 0), "float16"),  # Volta, Turing
    ((8, 0), "bfloat16"),  # Ampere and later
]
_AMD = [
    ((9, 0, 0x6), "float16"),  # Vega 20, CDNA 1
    ((9, 0, 0x9), None),  # Vega APU
    ((9, 0, 0xA), "bfloat16"),  # CDNA 2
    ((9, 0, 0xC), None),  # Vega APU
    ((9, 4, 0x0), "bfloat16"),  # CDNA 3 and later
    ((10, 1, 0x0), None),  # RDNA 1 without dot-product instructions
    ((10, 1, 0x1), "float16"),  # RDNA 1 with them
    ((10, 1, 0x3), None),  # RDNA 1 APU
    ((10, 3, 0x0), "float16"),  # RDNA 2
    ((11, 0, 0x0), "bfloat16"),  # RDNA 3 and later
]


def preferred_dtype(device: Any = None) -> np.dtype | None:
    """The half dtype that `device` runs fast, or `None` if it has none, like a CPU.

    Args:
        device: A `jax.Device`. Defaults to the one that JAX would compute on.
    """
    device = default_device() if device is None else device
    if not hasattr(device, "platform"):
        raise TypeError(f"Expected a device such as jax.devices()[0], got {device!r}.")
    name = "bfloat16" if device.platform == "tpu" else _gpu_dtype(device)
    return None if name is None else jnp.dtype(name)


def cpu_has_bfloat16_units() -> bool:
    """Whether Linux lists AVX512-BF16 or AMX, which XLA uses for matmuls from JAX 0.12."""
    return _CPU_INFO.exists() and bool(re.search(r"(avx512|amx)_bf16", _CPU_INFO.read_text()))


def has_float8_units(device: Any) -> bool:
    """For e4m3fn and e5m2. CDNA 3 has only other float8 formats."""
    if device.platform == "tpu":
        return targets.tpu_generation(device) >= 7
    capability = targets.capability_of(device) or ""
    is_recent_amd = bool(re.match(r"gfx(95|12)", capability))
    return is_recent_amd or (targets.nvidia_version(capability) or (0, 0)) >= (8, 9)


class Device(NamedTuple):
    """What planning reads of a device, which need not be at hand."""

    platform: str
    device_kind: str
    compute_capability: str

    @classmethod
    def of(cls, device: Any) -> "Device":
        return cls(device.platform, device.device_kind, targets.capability_of(device) or "")

    @classmethod
    def named(cls, name: str | None) -> "Device":
        """The one that a policy names, which for `None` is the default device."""
        default = default_device()
        if name is None or name == device_name(default):
            return cls.of(default)
        if capability := targets.capability_named(name):
            return cls("gpu", name, capability)
        return cls("tpu" if name.upper().startswith("TPU") else "cpu", name, "")

    @property
    def memory_bytes(self) -> int | None:
        """What JAX may allocate on it, if it is at hand. Otherwise what its name says it has."""
        if self.platform != "cpu" and self == Device.of(default := default_device()):
            # A device that is only compiled for has no allocator to ask.
            with contextlib.suppress(AttributeError, jax.errors.JaxRuntimeError):
                if limit := (default.memory_stats() or {}).get("bytes_limit"):
                    return limit
        return targets.memory_named(self.device_kind)


def device_name(device: Any) -> str:
    """A name from which `Device.named` tells the architecture, on any machine."""
    if isinstance(device, str):
        if not (targets.capability_named(device) or re.match(r"(?i)tpu|cpu$", device)):
            raise ValueError(
                f"Unknown device {device!r}. Pass a jax.Device, one of {list(targets.GPUS)}, an "
                "architecture such as 'sm_90' or 'gfx942', a TPU such as 'TPU v5e', or 'cpu'."
            )
        return device
    if not hasattr(device, "device_kind"):
        raise TypeError(f"device must be a jax.Device or a name such as 'H100', got {device!r}.")
    name, capability = device.device_kind, targets.capability_of(device)
    if capability == targets.capability_named(name):
        return name
    nvidia = targets.nvidia_version(capability or "")
    return f"{name} (sm_{nvidia[0]}{nvidia[1]})" if nvidia else f"{name} ({capability})"


def default_device() -> Any:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    is_named = device is None or isinstance(device, str)
    return jax.local_devices(backend=device)[0] if is_named else device


def _gpu_dtype(device: Any) -> str | None:
    if device.platform not in ("gpu", "cuda", "rocm"):
        return None
    capability = str(getattr(device, "compute_capability", ""))
    if amd := re.match(r"gfx(\d+)([\da-f])([\da-f])\b", capability):
        return _look_up(_AMD, (int(amd[1]), int(amd[2], 16), int(amd[3], 16)))
    if nvidia := re.match(r"(\d+)\.(\d+)", capability):
        return _look_up(_NVIDIA, (int(nvidia[1]), int(nvidia[2])))
    return None


def _look_up(table: list[Any], version: tuple[int, ...]) -> str | None:
    return next((dtype for start, dtype in reversed(table) if start <= version), None)
