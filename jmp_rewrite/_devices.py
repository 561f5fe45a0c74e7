"""What is known of each accelerator: its half dtype, its memory and its speed.

To add an architecture or a model, add a row. The sources of the dtypes are these:

- NVIDIA's tensor cores take float16 from compute capability 7.0, and bfloat16 from 8.0:
  https://nvidia.github.io/TransformerEngine/support_matrix.html
- AMD's float16 needs `v_dot2_f32_f16`, which gfx906, gfx1011 and gfx1012 have and gfx900 and
  gfx1010 lack: https://gist.github.com/rigred/a2c6b98be16008f97dd9e899ec80fa87, and
  `has_fast_fp16_support` in XLA's `RocmComputeCapability`. Neither lists the APUs gfx909, gfx90c
  and gfx1013, which get the answer of gfx900 and gfx1010.
- AMD's bfloat16 is `has_bf16_dtype_support` in the same class. That includes gfx908, which gets
  float16 here because the `bf16_1k` matrix instructions begin with gfx90a (the same table).
"""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device


class Gpu(NamedTuple):
    capability: str
    gibibytes: int  # Of the largest model with this name, unless the name gives its own.
    terabytes_per_second: float
    teraflops: int  # Of dense half products that accumulate in float32.


# For planning and compiling ahead of time, where a GPU has only a name. The first match counts.
GPUS = {
    "V100": Gpu("7.0", 32, 0.9, 125),
    "T4": Gpu("7.5", 15, 0.32, 65),
    "A100": Gpu("8.0", 80, 2.04, 312),
    "A30": Gpu("8.0", 24, 0.93, 165),
    "A10": Gpu("8.6", 22, 0.6, 125),
    "A10G": Gpu("8.6", 22, 0.6, 70),
    "A40": Gpu("8.6", 45, 0.7, 150),
    "RTX 3090": Gpu("8.6", 24, 0.94, 71),
    "L4": Gpu("8.9", 22, 0.3, 121),
    "L40": Gpu("8.9", 45, 0.86, 181),
    "L40S": Gpu("8.9", 45, 0.86, 362),
    "RTX 4090": Gpu("8.9", 24, 1.01, 165),
    "H100 NVL": Gpu("9.0", 93, 3.9, 835),
    "H100": Gpu("9.0", 80, 3.35, 989),
    "H200": Gpu("9.0", 140, 4.8, 989),
    "GH200 144G": Gpu("9.0", 141, 4.9, 989),
    "GH200": Gpu("9.0", 95, 4.0, 989),
    "B200": Gpu("10.0", 179, 8.0, 2250),
    "GB200": Gpu("10.0", 185, 8.0, 2500),
    "B300": Gpu("10.3", 268, 8.0, 2250),
    "GB300": Gpu("10.3", 277, 8.0, 2500),
    "RTX 5090": Gpu("12.0", 32, 1.79, 210),
    "MI250X": Gpu("gfx90a", 64, 1.64, 192),
    "MI300X": Gpu("gfx942", 192, 5.3, 1307),
}
_CPU_INFO = Path("/proc/cpuinfo")
# A row holds from its version up to the next row, so newer hardware gets the last answer.
_Dtypes = list[tuple[tuple[int, ...], str | None]]
_NVIDIA: _Dtypes = [
    ((7, 0), "float16"),  # Volta, Turing
    ((8, 0), "bfloat16"),  # Ampere and later
]
_AMD: _Dtypes = [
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
    device = get_default_device() if device is None else device
    if not hasattr(device, "platform"):
        raise TypeError(f"Expected a device such as jax.devices()[0], got {device!r}.")
    if device.platform not in ("gpu", "cuda", "rocm"):
        return jnp.dtype("bfloat16") if device.platform == "tpu" else None
    capability = str(getattr(device, "compute_capability", ""))
    table, version = _NVIDIA, tuple(nvidia_version(capability) or ())
    if amd := re.match(r"gfx(\d+)([\da-f])([\da-f])\b", capability):
        table, version = _AMD, (int(amd[1]), int(amd[2], 16), int(amd[3], 16))
    name = next((dtype for start, dtype in reversed(table) if start <= version), None)
    return jnp.dtype(name) if name else None


def cpu_has_bfloat16_units() -> bool:
    """Whether Linux lists AVX512-BF16 or AMX, which XLA uses for matmuls from JAX 0.12."""
    return _CPU_INFO.exists() and bool(re.search(r"(avx512|amx)_bf16", _CPU_INFO.read_text()))


def has_float8_units(device: Any) -> bool:
    """For e4m3fn and e5m2. CDNA 3 has only other float8 formats."""
    if device.platform == "tpu":
        return tpu_generation(device) >= 7
    capability = capability_of(device) or ""
    is_recent_amd = bool(re.match(r"gfx(95|12)", capability))
    return is_recent_amd or (nvidia_version(capability) or (0, 0)) >= (8, 9)


class Device(NamedTuple):
    """What planning reads of a device, which need not be at hand."""

    platform: str
    device_kind: str
    compute_capability: str

    @classmethod
    def named(cls, name: str | None) -> "Device":
        """The one that a policy names, which for `None` is the default device."""
        default = get_default_device()
        if name is None or name == device_name(default):
            return cls(default.platform, default.device_kind, capability_of(default) or "")
        if capability := _capability_named(name):
            return cls("gpu", name, capability)
        return cls("tpu" if name.upper().startswith("TPU") else "cpu", name, "")

    @property
    def memory_bytes(self) -> int | None:
        """What JAX may allocate on it, if it is at hand. Otherwise what its name says it has."""
        if self.platform != "cpu" and self == Device.named(None):
            # A device that is only compiled for has no allocator to ask.
            with contextlib.suppress(AttributeError, jax.errors.JaxRuntimeError):
                if limit := (get_default_device().memory_stats() or {}).get("bytes_limit"):
                    return limit
        name = self.device_kind
        if mig_slice := re.search(r"\dg\.(\d+)gb", name):
            return int(mig_slice[1]) * 10**9  # Profiles round up.
        # The size in "GH200 480GB" is that of the CPU beside it.
        if "GH200" not in name.upper() and (stated := re.search(r"(\d+) ?GB\b", name)):
            return int(stated[1]) * 2**30
        return gpu.gibibytes * 2**30 if (gpu := _gpu_named(name)) else None

    @property
    def model(self) -> Gpu:
        """The row that has its speed: its own, one of its architecture, or else the H100's."""
        alike = (gpu for gpu in GPUS.values() if gpu.capability == self.compute_capability)
        return _gpu_named(self.device_kind) or next(alike, GPUS["H100"])


def device_name(device: Any) -> str:
    """A name from which `Device.named` tells the architecture, on any machine."""
    if isinstance(device, str):
        if not (_capability_named(device) or re.match(r"(?i)tpu|cpu$", device)):
            raise ValueError(
                f"Unknown device {device!r}. Pass a jax.Device, one of {list(GPUS)}, an "
                "architecture such as 'sm_90' or 'gfx942', a TPU such as 'TPU v5e', or 'cpu'."
            )
        return device
    if not hasattr(device, "device_kind"):
        raise TypeError(f"device must be a jax.Device or a name such as 'H100', got {device!r}.")
    name, capability = device.device_kind, capability_of(device)
    if capability == _capability_named(name):
        return name
    nvidia = nvidia_version(capability or "")
    return f"{name} (sm_{nvidia[0]}{nvidia[1]})" if nvidia else f"{name} ({capability})"


def local_device_like(device: Device) -> Any:
    """One of this process's devices that has the same architecture, or `None`."""
    wanted = device.compute_capability or device.platform
    alike = (d for d in jax.local_devices() if (capability_of(d) or d.platform) == wanted)
    return next(alike, None)


def tpu_generation(device: Any) -> int:
    """5 for "TPU v5 lite", 7 for "TPU7x", and 0 if its name does not say."""
    found = re.search(r"TPU[ _-]?v?(\d+)", device.device_kind, re.I)
    return int(found[1]) if found else 0


def nvidia_version(capability: str) -> tuple[int, int] | None:
    """(9, 0) for "9.0", and `None` for an AMD GPU."""
    version = re.match(r"(\d+)\.(\d+)", capability)
    return (int(version[1]), int(version[2])) if version else None


def capability_of(device: Any) -> str | None:
    if capability := getattr(device, "compute_capability", None):
        return str(capability)
    return _capability_named(device.device_kind)


def _capability_named(name: str) -> str | None:
    """From a GPU's model, or from its architecture: "sm_90" or "gfx942"."""
    if nvidia := re.search(r"\bsm_(\d+)(\d)a?\b", name):
        return f"{nvidia[1]}.{nvidia[2]}"
    if amd := re.search(r"\bgfx[\da-f]+\b", name):
        return amd[0]
    gpu = _gpu_named(name)
    return gpu.capability if gpu else None


def _gpu_named(name: str) -> Gpu | None:
    found = (gpu for model, gpu in GPUS.items() if re.search(rf"\b{model}\b", name, re.I))
    return next(found, None)
