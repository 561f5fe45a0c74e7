"""Tries a kernel on the device before it is used.

No list of limits stays complete, and a refusal comes when XLA compiles the user's program. So each
kind of attention is first compiled and run on a few rows, in both passes, against plain ops.
"""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jmp_rewrite import _compat, _devices
from jmp_rewrite._compat.attention import KernelArgs
from jmp_rewrite._kernels.attention import adapter, maths, steps
from jmp_rewrite._kernels.attention.steps import Scale, Spec

_TILE = 128  # Kernels treat the last, partial tile of a length in ways of their own.
_TOLERANCE = 4  # In the dtype's epsilons. Kernels that are right stay under one.
_BATCH, _HEADS, _WINDOW, _CAP = 2, 2, 40, 2.0

_Types = tuple[ShapeDtypeStruct, ...]


def failure(spec: Spec, args: KernelArgs) -> str | None:
    """How the kernel fails on arguments of this kind. `None` too if the device is not at hand."""
    if (device := _devices.local_device_like(spec.device)) is None:
        return None
    formula, types = _small_like(args)
    return _failure(spec._replace(formula=formula), types, device)


def _small_like(args: KernelArgs) -> tuple[steps.Formula, _Types]:
    """A small attention whose trial stands for this one's, and the types of its operands."""
    (_, rows, heads, features), (_, keys, key_heads, values) = args.q.shape, args.v.shape
    rows, keys = (_length_like(a) + _TILE * (a > b) for a, b in ((rows, keys), (keys, rows)))
    like = lambda x, *shape: [] if x is None else [ShapeDtypeStruct((_BATCH, *shape), x.dtype)]
    by_head = lambda x: [] if x is None else like(x, min(x.shape[1], _HEADS), 1, rows, keys)
    q = like(args.q, rows, _HEADS, min(heads // key_heads, 2), features)
    k, v = like(args.k, keys, _HEADS, features), like(args.v, keys, _HEADS, values)
    biases, masks = by_head(args.bias), by_head(args.mask) + like(args.lengths, 1, 1, 1, 1)
    edits: list[steps.ScoreStep] = [Scale(features**-0.5)]
    edits += [Scale(1 / _CAP), steps.Tanh(), Scale(_CAP)] if args.cap else []
    edits += [steps.Bias()] * len(biases)
    bounds = steps.Band(args.causal, None if args.window is None else _WINDOW).bounds
    if bounds or masks:
        edits.append(steps.Hide(-np.inf, bounds=tuple(bounds), array_count=len(masks)))
    return steps.Formula.of(edits), (*q, *k, *v, *biases, *masks)


def _length_like(length: int) -> int:
    rest = length % _TILE
    return _TILE + (rest if rest in (0, _TILE // 2) else 2 - rest % 2)


@_compat.cache_until_cleared
def _failure(spec: Spec, types: _Types, device: jax.Device) -> str | None:
    # The user's function is being traced, and a new thread is outside that trace and its mesh.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_errors, spec, types, device).result()
        except Exception as error:  # Libraries and compilers refuse with errors of any type.
            return (str(error).strip() or repr(error)).partition("\n")[0].rstrip(".")
    for name, distance in zip(("result", "gradient"), errors, strict=True):
        if not distance <= _TOLERANCE * float(jnp.finfo(types[0].dtype).eps):
            return f"its {name} is off by {distance:.1%}"
    return None


def _errors(spec: Spec, types: _Types, device: jax.Device) -> tuple[float, float]:
    """Of the result and of the worst gradient, relative to float32."""
    (q, k, v, *_), rng = types, np.random.default_rng(0)
    rows, keys = q.shape[1], k.shape[1]

    def example(x: ShapeDtypeStruct) -> np.ndarray:
        if x.dtype == bool:  # No row is empty, so that the kernel computes all of them.
            return (rng.random(x.shape) < 0.7) | (
                np.arange(rows)[:, None] % keys == np.arange(keys)
            )
        if x.dtype == jnp.int32:
            return np.array([keys, keys // 3], np.int32).reshape(x.shape)
        return rng.standard_normal(x.shape).astype(x.dtype)

    @jax.jit
    def distances(cotangent: Array, *operands: Array) -> Array:
        saved = adapter.forward(*operands, spec=spec)
        actual = saved[0], *adapter.backward(*operands, *saved, cotangent, spec=spec)
        cotangent, *qkv = (x.astype(jnp.float32) for x in (cotangent, *operands[:3]))
        with jax.default_matmul_precision("highest"):
            out = maths.reference(*qkv, *operands[3:], spec=spec)
            gradients = maths.gradients(maths.reference, [*qkv, *operands[3:]], cotangent, spec)
        pairs, norm = zip(actual, [out, *gradients], strict=True), jnp.linalg.vector_norm
        return jnp.stack([norm(a.astype(e.dtype) - e) / norm(e) for a, e in pairs])

    result = ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), q.dtype)
    with jax.default_device(device), jax.transfer_guard("allow"), jax.disable_jit(False):
        found = np.asarray(distances(*map(example, [result, *types])))
    return found[0], found[1:].max()
