"""Which kernel takes an attention as it is traced, and what runs for that when it is lowered."""

import functools
import warnings
from collections.abc import Callable, Sequence

import jax
from jax import Array

from jmp_rewrite import _compat, _devices
from jmp_rewrite._compat.attention import KernelArgs
from jmp_rewrite._kernels.attention import adapter, trial
from jmp_rewrite._kernels.attention.backends import AUTOMATIC, BACKENDS
from jmp_rewrite._kernels.attention.steps import Refused, Spec

_Pass = Callable[..., list[Array]]


def first_that_takes(spec: Spec, avals: Sequence[jax.ShapeDtypeStruct]) -> Spec:
    """With the kernel that takes this attention, for a `spec` that names one or says "auto"."""
    is_automatic, reasons = spec.kernel == "auto", []
    for kernel in AUTOMATIC if is_automatic else [spec.kernel]:
        if is_automatic and spec.formula.biases and not BACKENDS[kernel].takes_a_bias_unasked:
            reason: str | None = f"only Policy(attention={kernel!r}) gives it a bias"
        elif not (reason := _refusal(spec._replace(kernel=kernel), avals, warn=is_automatic)):
            return spec._replace(kernel=kernel)
        reasons.append(f"{kernel}: {reason}")
    raise Refused("; ".join(reasons))


def choose(
    by_a_kernel: _Pass,
    by_rows: _Pass,
    platform: str | None,
    target: _compat.Target,
    avals: Sequence[_compat.Aval],
    *,
    spec: Spec,
) -> _Pass | None:
    """One of a pass's two forms. `None` on any device but the kind that the kernel is for."""
    if not BACKENDS[spec.kernel].is_plain_ops and not _is_the_device(spec.device, platform, target):
        return None
    if not (context := BACKENDS[spec.kernel].tracing(target)):
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in adapter.parts(avals, spec)[0]]
        later = (spec._replace(kernel=k) for k in AUTOMATIC[AUTOMATIC.index(spec.kernel) + 1 :])
        usable = (
            s for s in later if BACKENDS[s.kernel].tracing(target) and not _refusal(s, shapes)
        )
        stand_in = next(usable, None)
        warnings.warn(
            f"The {spec.kernel} attention kernel cannot be built without its device, so "
            f"{stand_in.kernel if stand_in else 'a slow loop over rows'} stands in for it, with "
            "the same results in about the same memory. Compile on the device to get the kernel.",
            stacklevel=2,
        )
        if stand_in:
            return choose(by_a_kernel, by_rows, platform, target, avals, spec=stand_in)
        return functools.partial(by_rows, spec=spec)

    def run(*operands: Array) -> list[Array]:
        with context():
            return by_a_kernel(*operands, spec=spec)

    return run


def _is_the_device(planned: _devices.Device, platform: str | None, target: _compat.Target) -> bool:
    is_alike = _devices.capability_of(target.device) in (None, planned.compute_capability)
    return is_alike and platform == ("tpu" if planned.platform == "tpu" else "cuda")


def _refusal(spec: Spec, avals: Sequence[jax.ShapeDtypeStruct], warn: bool = False) -> str | None:
    """Why the kernel that `spec` names does not take this attention, as words for a report.

    With `warn`, the user is told once of a kernel that fails its trial.
    """
    backend, args = BACKENDS[spec.kernel], _kernel_args(spec, tuple(avals))
    if reason := backend.refusal(args, spec.device):
        return reason
    if backend.is_plain_ops or not (failure := trial.failure(spec, args)):
        return None
    if warn and not (told := _told(spec.kernel)):
        told.append(failure)
        warnings.warn(
            f"The {spec.kernel} attention kernel failed a trial on this device, so autocast does "
            f"without it, and the results stay right: {failure}. Policy(attention='blocks') skips "
            "the trial.",
            stacklevel=2,
        )
    return f"it failed a trial on this device: {failure}"


@_compat.cache_until_cleared
def _told(kernel: str) -> list[str]:
    return []


@_compat.cache_traces
def _kernel_args(spec: Spec, avals: tuple[jax.ShapeDtypeStruct, ...]) -> KernelArgs:
    with _compat.without_mesh_axes(jax.sharding.get_abstract_mesh()):
        return jax.eval_shape(functools.partial(adapter.kernel_args, spec=spec), *avals)
