"""Whether a kernel may take an attention: its known limits, and then a trial on the device.

No list of limits stays complete, and a refusal comes when XLA compiles the user's program. So each
kind of attention is first compiled and run on a few rows, in both passes, against plain ops.
"""

import functools
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_rewrite import _compat, _devices
from jmp_rewrite._kernels.attention import adapter, maths
from jmp_rewrite._kernels.attention.backends import AUTOMATIC, BACKENDS, KernelArgs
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


class _TrialCase(NamedTuple):
    """The attentions that one trial stands for."""

    dtype: np.dtype
    rows: int
    keys: int
    features: int
    value_features: int
    groups: int
    causal: bool
    window: bool
    cap: bool
    lengths: bool
    mask_heads: int  # Zero for no mask, and one for a mask that heads share.
    bias_heads: int

    @classmethod
    def of(cls, args: KernelArgs) -> "_TrialCase":
        (_, rows, heads, features), (_, keys, key_heads, values) = args.q.shape, args.v.shape
        heads_of = lambda x: 0 if x is None else min(x.shape[1], _HEADS)
        return cls(
            dtype=args.q.dtype,
            rows=_length_like(rows) + _TILE * (rows > keys),
            keys=_length_like(keys) + _TILE * (keys > rows),
            features=features,
            value_features=values,
            groups=min(heads // key_heads, 2),
            causal=args.causal,
            window=args.window is not None,
            cap=args.cap is not None,
            lengths=args.lengths is not None,
            mask_heads=heads_of(args.mask),
            bias_heads=heads_of(args.bias),
        )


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
    if not (failure := _failure(spec._replace(formula=Formula()), _TrialCase.of(args), local)):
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


def _length_like(length: int) -> int:
    rest = length % _TILE
    return _TILE + (rest if rest in (0, _TILE // 2) else 2 - rest % 2)


@_compat.cache_until_cleared
def _failure(spec: Spec, case: _TrialCase, device: jax.Device) -> str | None:
    # The user's function is being traced, and a new thread is outside that trace and its mesh.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_errors, spec, case, device).result()
        except Exception as error:  # Libraries and compilers refuse with errors of any type.
            return (str(error).strip() or repr(error)).partition("\n")[0].rstrip(".")
    for name, distance in zip(("result", "gradient"), errors, strict=True):
        if not distance <= _TOLERANCE * float(jnp.finfo(case.dtype).eps):
            return f"its {name} is off by {distance:.1%}"
    return None


def _errors(spec: Spec, case: _TrialCase, device: jax.Device) -> tuple[float, float]:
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
        actual = _compat.without_dead_code(by_the_kernel)(*arrays)
        with jax.default_matmul_precision("highest"):
            pairs = zip(actual, by_plain_ops(*arrays), strict=True)
        norm = lambda x: jnp.linalg.norm(x.ravel())
        return jnp.stack([norm(a.astype(e.dtype) - e) / norm(e) for a, e in pairs])

    with jax.default_device(device), jax.transfer_guard("allow"), jax.disable_jit(False):
        found = np.asarray(distances(cotangent, *operands))
    return found[0], found[1:].max()


def _example(case: _TrialCase) -> tuple[Formula, list[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    half = lambda *shape: rng.standard_normal((_BATCH, *shape)).astype(case.dtype)
    scores = lambda heads: (_BATCH, heads, 1, case.rows, case.keys)
    steps: list[ScoreStep] = [Scale(case.features**-0.5)]
    steps += [Scale(1 / _CAP), Tanh(), Scale(_CAP)] if case.cap else []
    biases, masks = [], []
    if case.mask_heads:
        masks.append(rng.random(scores(case.mask_heads)) < 0.7)
        # No row is empty, so that the kernel computes all of them.
        masks[0][..., np.arange(case.rows), np.arange(case.rows) % case.keys] = True
    if case.lengths:
        masks.append(np.array([case.keys, case.keys // 3], np.int32).reshape(_BATCH, 1, 1, 1, 1))
    if case.bias_heads:
        steps.append(Bias())
        biases.append(rng.standard_normal(scores(case.bias_heads), np.float32))
    if masks or case.causal:
        band = Band(case.causal, _WINDOW if case.window else None, ())
        steps.append(Hide(-np.inf, bounds=tuple(band.bounds), array_count=len(masks)))
    q, cotangent = (
        half(case.rows, _HEADS, case.groups, n) for n in (case.features, case.value_features)
    )
    k, v = (half(case.keys, _HEADS, n) for n in (case.features, case.value_features))
    return Formula.of(steps), [q, k, v, *biases, *masks], cotangent
