"""Whether a kernel may take an attention: its known limits, and then a trial on the device.

No list of limits stays complete, and a refusal comes when XLA compiles the user's program. So each
kind of attention is first compiled and run on a few rows, in both passes, against plain ops.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_rewrite import _compat, _devices
from jmp_rewrite._compat.attention import KernelArgs
from jmp_rewrite._kernels.attention import adapter, maths
from jmp_rewrite._kernels.attention.backends import AUTOMATIC, BACKENDS
from jmp_rewrite._kernels.attention.steps import (
    Band,
    Bias,
    Formula,
    Hide,
    Refused,
    Scale,
    ScoreStep,
    Spec,
    Tanh,
)

_TILE = 128  # Kernels treat the last, partial tile of a length in ways of their own.
_TOLERANCE = 4  # In the dtype's epsilons. Kernels that are right stay under one.
_BATCH, _HEADS, _WINDOW, _CAP = 2, 2, 40, 2.0


def first_that_takes(spec: Spec, avals: Sequence[jax.ShapeDtypeStruct]) -> Spec:
    """With the kernel that takes this attention, for a `spec` that names one or says "auto"."""
    is_automatic, reasons = spec.kernel == "auto", []
    for kernel in AUTOMATIC if is_automatic else [spec.kernel]:
        if is_automatic and spec.formula.biases and not BACKENDS[kernel].takes_a_bias_unasked:
            reason: str | None = f"only Policy(attention={kernel!r}) gives it a bias"
        elif not (reason := refusal(spec._replace(kernel=kernel), avals, warn=is_automatic)):
            return spec._replace(kernel=kernel)
        reasons.append(f"{kernel}: {reason}")
    raise Refused("; ".join(reasons))


def refusal(spec: Spec, avals: Sequence[jax.ShapeDtypeStruct], warn: bool = False) -> str | None:
    """Why the kernel that `spec` names does not take this attention, as words for a report.

    With `warn`, the user is told once of a kernel that fails its trial.
    """
    backend, args = BACKENDS[spec.kernel], _kernel_args(spec, tuple(avals))
    if reason := backend.refusal(args, spec.device):
        return reason
    if backend.is_plain_ops or (local := _devices.local_device_like(spec.device)) is None:
        return None
    if not (failure := _failure(spec._replace(formula=Formula()), _shrunk(args), local)):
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


def _shrunk(args: KernelArgs) -> KernelArgs:
    """The types of a small attention whose trial stands for this one's, with heads in groups."""
    (_, rows, heads, features), (_, keys, key_heads, values) = args.q.shape, args.v.shape
    rows, keys = (_length_like(a) + _TILE * (a > b) for a, b in ((rows, keys), (keys, rows)))
    like: Callable[..., Any] = lambda x, *shape: (
        None if x is None else jax.ShapeDtypeStruct((_BATCH, *shape), x.dtype)
    )
    by_head = lambda x: None if x is None else like(x, min(x.shape[1], _HEADS), 1, rows, keys)
    return KernelArgs(
        q=like(args.q, rows, _HEADS, min(heads // key_heads, 2), features),
        k=like(args.k, keys, _HEADS, features),
        v=like(args.v, keys, _HEADS, values),
        mask=by_head(args.mask),
        bias=by_head(args.bias),
        lengths=like(args.lengths),
        cap=args.cap and _CAP,
        causal=args.causal,
        window=None if args.window is None else _WINDOW,
    )


def _length_like(length: int) -> int:
    rest = length % _TILE
    return _TILE + (rest if rest in (0, _TILE // 2) else 2 - rest % 2)


@_compat.cache_until_cleared
def _failure(spec: Spec, case: KernelArgs, device: jax.Device) -> str | None:
    # The user's function is being traced, and a new thread is outside that trace and its mesh.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_errors, spec, case, device).result()
        except Exception as error:  # Libraries and compilers refuse with errors of any type.
            return (str(error).strip() or repr(error)).partition("\n")[0].rstrip(".")
    for name, distance in zip(("result", "gradient"), errors, strict=True):
        if not distance <= _TOLERANCE * float(jnp.finfo(case.q.dtype).eps):
            return f"its {name} is off by {distance:.1%}"
    return None


def _errors(spec: Spec, case: KernelArgs, device: jax.Device) -> tuple[float, float]:
    """Of the result and of the worst gradient, relative to float32."""
    formula, operands, cotangent = _example(case)
    spec = spec._replace(formula=formula)

    def by_the_kernel(cotangent: Array, *operands: Array) -> list[Array]:
        saved = adapter.forward(*operands, spec=spec)
        return [saved[0], *adapter.backward(operands, saved, cotangent, spec)]

    def by_plain_ops(cotangent: Array, *operands: Array) -> list[Array]:
        fun, primals = maths.of_moving(maths.reference, operands, spec)
        out, pull_back = jax.vjp(fun, *(x.astype(jnp.float32) for x in primals))
        return [out, *pull_back(cotangent.astype(jnp.float32))]

    @jax.jit
    def distances(*arrays: Array) -> Array:
        actual = by_the_kernel(*arrays)
        with jax.default_matmul_precision("highest"):
            pairs = zip(actual, by_plain_ops(*arrays), strict=True)
        norm = lambda x: jnp.linalg.norm(x.ravel())
        return jnp.stack([norm(a.astype(e.dtype) - e) / norm(e) for a, e in pairs])

    with jax.default_device(device), jax.transfer_guard("allow"), jax.disable_jit(False):
        found = np.asarray(distances(cotangent, *operands))
    return found[0], found[1:].max()


def _example(case: KernelArgs) -> tuple[Formula, list[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    rows, keys, features = case.q.shape[1], case.k.shape[1], case.q.shape[-1]
    q, k, v, cotangent = (
        rng.standard_normal(shape).astype(case.q.dtype)
        for shape in (
            case.q.shape,
            case.k.shape,
            case.v.shape,
            (*case.q.shape[:-1], case.v.shape[-1]),
        )
    )
    steps: list[ScoreStep] = [Scale(features**-0.5)]
    steps += [Scale(1 / case.cap), Tanh(), Scale(case.cap)] if case.cap else []
    biases = [] if case.bias is None else [rng.standard_normal(case.bias.shape, np.float32)]
    steps += [Bias()] * len(biases)
    masks: list[np.ndarray] = []
    if case.mask is not None:  # No row is empty, so that the kernel computes all of them.
        diagonal = np.arange(rows)[:, None] % keys == np.arange(keys)
        masks.append((rng.random(case.mask.shape) < 0.7) | diagonal)
    if case.lengths is not None:
        masks.append(np.array([keys, keys // 3], np.int32).reshape(_BATCH, 1, 1, 1, 1))
    if (bounds := Band(case.causal, case.window).bounds) or masks:
        steps.append(Hide(-np.inf, bounds=tuple(bounds), array_count=len(masks)))
    return Formula.of(steps), [q, k, v, *biases, *masks], cotangent
