"""Which GPU a program is being lowered for."""

import re
from typing import Any, NamedTuple

import jax

from jmp_rewrite import _compat


class Gpu(NamedTuple):
    capability: str
    gibibytes: int  # Of the largest model with this name, unless the name gives its own.


# For planning and compiling ahead of time, where a GPU has only a name. The first match counts.
GPUS = {
    "V100": Gpu("7.0", 32),
    "T4": Gpu("7.5", 15),
    "A100": Gpu("8.0", 80),
    "A30": Gpu("8.0", 24),
    "A10": Gpu("8.6", 22),
    "A10G": Gpu("8.6", 22),
    "A40": Gpu("8.6", 45),
    "RTX 3090": Gpu("8.6", 24),
    "L4": Gpu("8.9", 22),
    "L40": Gpu("8.9", 45),
    "L40S": Gpu("8.9", 45),
    "RTX 4090": Gpu("8.9", 24),
    "H100 NVL": Gpu("9.0", 93),
    "H100": Gpu("9.0", 80),
    "H200": Gpu("9.0", 140),
    "GH200 144G": Gpu("9.0", 141),
    "GH200": Gpu("9.0", 95),
    "B200": Gpu("10.0", 179),
    "GB200": Gpu("10.0", 185),
    "B300": Gpu("10.3", 268),
    "GB300": Gpu("10.3", 277),
    "RTX 5090": Gpu("12.0", 32),
    "MI250X": Gpu("gfx90a", 64),
    "MI300X": Gpu("gfx942", 192),
}


def gpu_named(name: str) -> Gpu | None:
    found = (gpu for model, gpu in GPUS.items() if re.search(rf"\b{model}\b", name, re.I))
    return next(found, None)


def memory_named(name: str) -> int | None:
    """The bytes of memory of a GPU of a known model."""
    if mig_slice := re.search(r"\dg\.(\d+)gb", name):
        return int(mig_slice[1]) * 10**9  # Profiles round up.
    # The size in "GH200 480GB" is that of the CPU beside it.
    if "GH200" not in name.upper() and (stated := re.search(r"(\d+) ?GB\b", name)):
        return int(stated[1]) * 2**30
    gpu = gpu_named(name)
    return gpu.gibibytes * 2**30 if gpu else None


def tpu_generation(device: Any) -> int:
    """5 for "TPU v5 lite", 7 for "TPU7x", and 0 if its name does not say."""
    found = re.search(r"TPU[ _-]?v?(\d+)", device.device_kind, re.I)
    return int(found[1]) if found else 0


def compute_capability(platform: str | None, target: _compat.Target) -> str | None:
    """Such as "9.0" or "gfx942". `None` unless the target is a known GPU of this platform."""
    capability = capability_of(target.device)
    if capability is None:
        return None
    # A program can be lowered for another platform than that of the device at hand.
    own_platform = "rocm" if capability.startswith("gfx") else "cuda"
    return capability if platform == own_platform else None


def nvidia_version(capability: str) -> tuple[int, int] | None:
    """(9, 0) for "9.0", and `None` for an AMD GPU."""
    version = re.match(r"(\d+)\.(\d+)", capability)
    return (int(version[1]), int(version[2])) if version else None


def capability_of(device: Any) -> str | None:
    if capability := getattr(device, "compute_capability", None):
        return str(capability)
    return capability_named(device.device_kind)


def capability_named(name: str) -> str | None:
    """From a GPU's model, or from its architecture: "sm_90" or "gfx942"."""
    if nvidia := re.search(r"\bsm_(\d+)(\d)a?\b", name):
        return f"{nvidia[1]}.{nvidia[2]}"
    if amd := re.search(r"\bgfx[\da-f]+\b", name):
        return amd[0]
    gpu = gpu_named(name)
    return gpu.capability if gpu else None


def local_device_like(device: Any) -> Any:
    """One of this process's devices that has the same architecture, or `None`."""
    for local in jax.local_devices():
        if (capability_of(local) or local.platform) == (
            device.compute_capability or device.platform
        ):
            return local
    return None
