"""Whether a kernel may take an attention: its known limits, and then a trial on the device.

No list of limits stays complete, and a refusal comes when XLA compiles the user's program. So each
kind of attention is first compiled and run on a few rows, in both passes, against plain ops.
"""

import functools
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_rewrite import _compat, _devices
from jmp_rewrite._kernels.attention import adapter, maths
from jmp_rewrite._kernels.attention.backends import BACKENDS, Problem
from jmp_rewrite._kernels.attention.steps import Bias, Hide, Scale, Spec, Step, Tanh

_TILE = 128  # Kernels treat the last, partial tile of a length in ways of their own.
_TOLERANCE = 4  # In the dtype's epsilons. Kernels that are right stay under one.
_BATCH, _HEADS, _WINDOW, _CAP = 2, 2, 40, 2.0


class _Kind(NamedTuple):
    """The attentions that one trial stands for."""

    dtype: Any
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
    def of(cls, problem: Problem) -> "_Kind":
        (_, rows, heads, features), (_, keys, key_heads, values) = problem.q.shape, problem.v.shape
        heads_of = lambda x: 0 if x is None else min(x.shape[1], _HEADS)
        return cls(
            dtype=problem.q.dtype,
            rows=_length_like(rows) + _TILE * (rows > keys),
            keys=_length_like(keys) + _TILE * (keys > rows),
            features=features,
            value_features=values,
            groups=min(heads // key_heads, 2),
            causal=problem.causal,
            window=problem.window is not None,
            cap=problem.cap is not None,
            lengths=problem.lengths is not None,
            mask_heads=heads_of(problem.mask),
            bias_heads=heads_of(problem.bias),
        )


def refusal(spec: Spec, avals: Sequence[Any], warn: bool = False) -> str | None:
    """Why the kernel that `spec` names does not take this attention, as words for a report.

    With `warn`, the user is told once of a kernel that fails its trial.
    """
    problem = _problem(spec, tuple(avals))
    if reason := BACKENDS[spec.kernel].refusal(problem, spec.device):
        return reason
    if spec.kernel == "xla" or (local := _devices.local_device_like(spec.device)) is None:
        return None
    if not (failure := _failure(spec._replace(steps=()), _Kind.of(problem), local)):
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
def _problem(spec: Spec, avals: tuple[Any, ...]) -> Problem:
    backend = BACKENDS[spec.kernel]
    with _compat.without_mesh_axes(jax.sharding.get_abstract_mesh()):
        return jax.eval_shape(functools.partial(adapter.problem, backend, spec=spec), *avals)


def _length_like(length: int) -> int:
    rest = length % _TILE
    return _TILE + (rest if rest in (0, _TILE // 2) else 2 - rest % 2)


@_compat.cache_until_cleared
def _failure(spec: Spec, kind: _Kind, device: Any) -> str | None:
    # The user's function is being traced, and a new thread is outside that trace and its mesh.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_errors, spec, kind, device).result()
        except Exception as error:  # Libraries and compilers refuse with errors of any type.
            return (str(error).strip() or repr(error)).partition("\n")[0].rstrip(".")
    for name, distance in zip(("result", "gradient"), errors, strict=True):
        if not distance <= _TOLERANCE * float(jnp.finfo(kind.dtype).eps):
            return f"its {name} is off by {distance:.1%}"
    return None


def _errors(spec: Spec, kind: _Kind, device: Any) -> tuple[float, float]:
    """Of the result and of the worst gradient, relative to float32."""
    steps, operands, cotangent = _example(kind)
    spec, backend = spec._replace(steps=steps), BACKENDS[spec.kernel]

    def by_the_kernel(cotangent: Any, *operands: Any) -> list[Any]:
        saved = adapter.forward(backend, *operands, spec=spec)
        return [saved[0], *adapter.backward(backend, operands, saved, cotangent, spec)]

    def by_plain_ops(cotangent: Any, *operands: Any) -> list[Any]:
        fun, primals = maths.of_moving(maths.reference, operands, spec)
        out, pull_back = jax.vjp(fun, *(x.astype(jnp.float32) for x in primals))
        return [out, *pull_back(cotangent.astype(jnp.float32))]

    @jax.jit
    def distances(*arrays: Any) -> Any:
        actual = _compat.without_dead_code(by_the_kernel)(*arrays)
        with jax.default_matmul_precision("highest"):
            pairs = zip(actual, by_plain_ops(*arrays), strict=True)
        norm = lambda x: jnp.linalg.norm(x.ravel())
        return jnp.stack([norm(a.astype(e.dtype) - e) / norm(e) for a, e in pairs])

    with jax.default_device(device), jax.transfer_guard("allow"), jax.disable_jit(False):
        found = np.asarray(distances(cotangent, *operands))
    return found[0], found[1:].max()


def _example(kind: _Kind) -> tuple[tuple[Step, ...], list[Any], Any]:
    rng = np.random.default_rng(0)
    half = lambda *shape: rng.standard_normal((_BATCH, *shape)).astype(kind.dtype)
    scores = lambda heads: (_BATCH, heads, 1, kind.rows, kind.keys)
    steps: list[Step] = [Scale(kind.features**-0.5)]
    steps += [Scale(1 / _CAP), Tanh(), Scale(_CAP)] if kind.cap else []
    arrays: list[Any] = []
    if kind.mask_heads:
        arrays.append(rng.random(scores(kind.mask_heads)) < 0.7)
    if kind.lengths:
        arrays.append(np.array([kind.keys, kind.keys // 3], np.int32).reshape(_BATCH, 1, 1, 1, 1))
    masks = tuple(range(len(arrays)))
    if kind.mask_heads:  # No row is lost, so that the kernel computes all of them.
        arrays[0][..., np.arange(kind.rows), np.arange(kind.rows) % kind.keys] = True
    if kind.bias_heads:
        steps.append(Bias(len(arrays)))
        arrays.append(rng.standard_normal(scores(kind.bias_heads), np.float32))
    if masks or kind.causal:
        window = _WINDOW if kind.window else None
        steps.append(Hide(-np.inf, causal=kind.causal, window=window, arrays=masks))
    q, cotangent = (
        half(kind.rows, _HEADS, kind.groups, n) for n in (kind.features, kind.value_features)
    )
    k, v = (half(kind.keys, _HEADS, n) for n in (kind.features, kind.value_features))
    return tuple(steps), [q, k, v, *arrays], cotangent
