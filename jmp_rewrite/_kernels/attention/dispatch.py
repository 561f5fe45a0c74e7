"""What runs for a kernel, once it is known which device the program is lowered for."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jmp_rewrite import _compat, _devices
from jmp_rewrite._kernels.attention import adapter, trial
from jmp_rewrite._kernels.attention.backends import BACKENDS
from jmp_rewrite._kernels.attention.steps import Spec


class Passes(NamedTuple):
    forward: Callable[..., list[Any]]
    backward: Callable[..., list[Any]]


def passes_for(
    platform: str | None, target: _compat.Target, avals: Sequence[Any], spec: Spec
) -> Passes | None:
    """`None` for any device but the kind that the kernel was chosen for."""
    if spec.kernel == "xla":
        return _of_kernel(spec, contextlib.nullcontext)
    capability, planned = _devices.capability_of(target.device), spec.device
    if platform != ("tpu" if planned.platform == "tpu" else "cuda"):
        return None
    if capability not in (None, planned.compute_capability):
        return None
    is_a_device = isinstance(target.device, jax.Device) and target.device.platform != "cpu"
    if spec.kernel == "tokamax" and is_a_device:  # It reads its target from the default device.
        return _of_kernel(spec, lambda: jax.default_device(target.device))
    if spec.kernel == "cudnn" and _compat.reaches_cudnn():
        return _of_kernel(spec, contextlib.nullcontext)
    if spec.kernel == "cudnn" and not is_a_device:  # The program can only be looked at.
        return _of_kernel(spec, lambda: _compat.cudnn_presumed(planned.compute_capability))
    # XLA compiles cuDNN's attention only beside a GPU, and Tokamax needs at least a topology.
    other = spec._replace(kernel="tokamax")
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
    has_another = is_a_device and not trial.refusal(other, shapes)
    warnings.warn(
        f"The {spec.kernel} attention kernel cannot be built without its device, so "
        f"{'Tokamax' if has_another else 'a slow loop over rows'} stands in for it, with the same "
        "results in about the same memory. Compile on the device to get the kernel.",
        stacklevel=2,
    )
    if has_another:
        return passes_for(platform, target, avals, other)
    return Passes(adapter.forward_by_rows, adapter.backward_by_rows)


def _of_kernel(spec: Spec, context: Callable[[], Any]) -> Passes:
    backend = BACKENDS[spec.kernel]

    def run(fun: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        with context():
            return fun(backend, *args, **kwargs)

    return Passes(functools.partial(run, adapter.forward), functools.partial(run, adapter.backward))
