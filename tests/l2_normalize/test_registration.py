"""A CPU kernel that jaxlib refuses costs speed, and nothing else."""

import subprocess
import sys
from pathlib import Path

import pytest

# This handler leaves its FFI version at 0.0, which no jaxlib supports.
PROGRAM = """
import ctypes, sys, types
import jax

if {backend_started}:
    jax.devices()
handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda call_frame: None)
capsule = jax.ffi.pycapsule(handler)
extension = types.SimpleNamespace(l2_normalize_forward=capsule)
sys.modules["jmp_rewrite._kernels._cpu_kernels"] = extension

import jmp_rewrite as amp

print(amp.l2_normalize(jax.numpy.array([0.0, 2.0])).tolist())
"""


@pytest.mark.parametrize("backend_started", [False, True])
def test_a_kernel_of_another_ffi_version_is_left_out(backend_started):
    command = [sys.executable, "-c", PROGRAM.format(backend_started=backend_started)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "[0.0, 1.0]\n", done.stderr
    assert "refuses its kernel" in done.stderr and "API version" in done.stderr
