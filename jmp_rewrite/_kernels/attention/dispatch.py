"""What runs for a kernel, once it is known which device the program is lowered for."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from jax import Array

from jmp_rewrite import _compat, _devices
from jmp_rewrite._kernels.attention import adapter, trial
from jmp_rewrite._kernels.attention.backends import AUTOMATIC, BACKENDS
from jmp_rewrite._kernels.attention.steps import Spec


class Passes(NamedTuple):
    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]]


def passes_for(
    platform: str | None, target: _compat.Target, avals: Sequence[_compat.Aval], spec: Spec
) -> Passes | None:
    """`None` for any device but the kind that the kernel was chosen for."""
    backend = BACKENDS[spec.kernel]
    if not backend.is_plain_ops and not _is_the_device(spec.device, platform, target):
        return None
    if context := backend.tracing(target):
        return _of_kernel(spec, context)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
    for other in AUTOMATIC[AUTOMATIC.index(spec.kernel) + 1 :]:
        context, stand_in = BACKENDS[other].tracing(target), spec._replace(kernel=other)
        if context and not trial.refusal(stand_in, shapes):
            _warn_of_a_stand_in(spec.kernel, other)
            return _of_kernel(stand_in, context)
    _warn_of_a_stand_in(spec.kernel, "a slow loop over rows")
    loops = adapter.forward_by_rows, adapter.backward_by_rows
    return Passes(*(functools.partial(fun, spec=spec) for fun in loops))


def _is_the_device(planned: _devices.Device, platform: str | None, target: _compat.Target) -> bool:
    is_alike = _devices.capability_of(target.device) in (None, planned.compute_capability)
    return is_alike and platform == ("tpu" if planned.platform == "tpu" else "cuda")


def _of_kernel(spec: Spec, context: Callable[[], AbstractContextManager[object]]) -> Passes:
    def run(fun: Callable[..., list[Array]], *args: object) -> list[Array]:
        with context():
            return fun(*args, spec=spec)

    return Passes(functools.partial(run, adapter.forward), functools.partial(run, adapter.backward))


def _warn_of_a_stand_in(kernel: str, stand_in: str) -> None:
    warnings.warn(
        f"The {kernel} attention kernel cannot be built without its device, so {stand_in} stands "
        "in for it, with the same results in about the same memory. Compile on the device to get "
        "the kernel.",
        stacklevel=3,
    )
