"""Which GPU a program is being lowered for."""

import re
from typing import Any

from jmp_rewrite import _compat

# For compiling ahead of time, where a GPU has only a name. To add one, add a row.
_CAPABILITIES = {
    "A100|A30": "8.0",
    "A10|A40": "8.6",
    "L4|L40S?": "8.9",
    "H100|H200|GH200": "9.0",
    "B200|GB200": "10.0",
    "B300|GB300": "10.3",
}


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
    if device.device_kind.startswith("gfx"):
        return device.device_kind
    names = _CAPABILITIES.items()
    return next((c for name, c in names if re.search(rf"\b({name})\b", device.device_kind)), None)
