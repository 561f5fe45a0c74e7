"""Builds the CPU kernels. Where that fails, the package installs without them."""

import importlib.metadata
import sysconfig
import warnings
from glob import glob

from setuptools import Extension, setup

# jaxlib refuses a kernel that was built on newer FFI headers than its own.
OLDEST_JAXLIB = "0.10.2"
SOURCES = "jmp_rewrite/_kernels/csrc"
# One binary serves every Python from 3.11, except the free-threaded builds.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def extensions() -> list[Extension]:
    jaxlib = next(iter(importlib.metadata.distributions(name="jaxlib")), None)
    if jaxlib is None or jaxlib.version != OLDEST_JAXLIB:
        message = f"Skipping the CPU kernels, which build on jaxlib {OLDEST_JAXLIB}'s headers."
        warnings.warn(message, stacklevel=1)
        return []
    kernels = Extension(
        "jmp_rewrite._kernels._cpu_kernels",
        sources=sorted(glob(f"{SOURCES}/*.cc")),
        depends=sorted(glob(f"{SOURCES}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        extra_compile_args=[
            "-std=c++17",
            "-O2",
            "-g0",
            "-fno-math-errno",
            "-fvisibility=hidden",
            f"-isystem{jaxlib.locate_file('jaxlib/include')}",
        ],
        py_limited_api=STABLE_ABI,
        optional=True,
    )
    return [kernels]


setup(
    ext_modules=extensions(),
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
