"""The kernels, and their known limits. To add one, add it to `BACKENDS`."""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_rewrite import _compat, _devices
from jmp_rewrite._compat import attention as libraries
from jmp_rewrite._compat.attention import KernelArgs
from jmp_rewrite._devices import Device

_CUDNN_GRID, _CUDNN_ELEMENTS = 65_535, 2**31 - 1  # pytorch#180718
# Its kernel for 8.x plans for the A100's 162 KiB of shared memory. 8.6 and 8.9 have 99.
_TOKAMAX_GPUS = ((8, 0), (9, 0), (10, 0), (10, 3))

_Gradients = Sequence[Array | None]  # Of the queries, keys, values and bias.
_Context = Callable[[], contextlib.AbstractContextManager[object]]


class Backend(NamedTuple):
    forward: Callable[[KernelArgs], Sequence[Array]]  # The result, and then the residuals.
    backward: Callable[..., _Gradients]  # Of the arguments, result, cotangent and named residuals.
    residuals: tuple[str, ...]  # Each is a float32 array of `[batch, heads, rows]`.
    refusal: Callable[[KernelArgs, Device], str | None]  # It must not read the batch size.
    # The context in which it is traced for a target, or `None` if it cannot be built for that.
    tracing: Callable[[_compat.Target], _Context | None] = lambda target: contextlib.nullcontext
    is_plain_ops: bool = False  # It runs on any device, and only when a policy names it.
    takes_lengths: bool = False
    takes_a_bias_unasked: bool = True
    hides_by: Callable[[np.dtype], float] = lambda dtype: math.inf  # What its mask subtracts.
    padded_length: Callable[[int, KernelArgs], int] = lambda length, args: length
    most_examples: Callable[[KernelArgs], int] = lambda args: len(args.q)


def _xla(args: KernelArgs) -> list[Array]:
    # Widened, because a CPU lacks the float16 algorithm that JAX would ask for.
    q, k, v = (x.astype(jnp.float32) for x in (args.q, args.k, args.v))
    out = jax.nn.dot_product_attention(
        *(q, k, v),
        mask=args.whole(args.mask),
        bias=args.bias,
        key_value_seq_lengths=args.lengths,
        scale=args.scale,
        is_causal=args.causal,
        local_window_size=None if args.window is None else (args.window, 0),
        implementation="xla",
    )
    return [out.astype(args.q.dtype)]


def _xla_backward(args: KernelArgs, out: Array, cotangent: Array) -> _Gradients:
    (gradient,) = jax.vjp(_xla, args)[1]([cotangent])
    return gradient.q, gradient.k, gradient.v, gradient.bias


def _refused_by_jax(args: KernelArgs, device: Device) -> str | None:
    if args.cap:
        return "it takes no soft cap"
    return None if args.v.shape[-1] == args.q.shape[-1] else "its keys' and values' sizes differ"


def _tracing_cudnn(target: _compat.Target) -> _Context | None:
    """XLA compiles it only beside a GPU. With no device at all, a program is only looked at."""
    return (
        contextlib.nullcontext if not _has_a_device(target) or libraries.reaches_cudnn() else None
    )


def _refused_by_cudnn(args: KernelArgs, device: Device) -> str | None:
    if (version := _nvidia_version(device)) < (8, 0):
        return _wrong_device(device)
    widest = 256 if version == (9, 0) else 128  # In the backward pass.
    if args.q.shape[-1] % 8 or args.q.shape[-1] > widest:
        return f"its head size must be a multiple of 8, up to {widest} on this GPU"
    if args.bias is not None:  # A float32 one gives NaN gradients (jax#32242).
        return "it would round the bias to half. If that is a mask, pass booleans to jnp.where"
    if args.q.shape[2] > _CUDNN_GRID or not _examples_for_cudnn(args):
        return "one example has over 65,535 heads, or 2**31 elements or more"
    return _refused_by_jax(args, device)


def _length_for_cudnn(length: int, args: KernelArgs) -> int:
    """JAX trains only at even lengths, and a mask gives NaN at 64 mod 128 (pytorch#196678)."""
    length += length % 2
    return length + 64 if args.mask is not None and length % 128 == 64 else length


def _examples_for_cudnn(args: KernelArgs) -> int:
    sizes = (_length_for_cudnn(x.shape[1], args) * math.prod(x.shape[2:]) for x in (args.q, args.k))
    return min(_CUDNN_GRID, _CUDNN_ELEMENTS // max(sizes))


def _tracing_tokamax(target: _compat.Target) -> _Context | None:
    """It reads its target from the default device, so it needs at least a topology."""
    return (lambda: jax.default_device(target.device)) if _has_a_device(target) else None


def _refused_by_tokamax(args: KernelArgs, device: Device) -> str | None:
    # Its `supported_on` takes TPUs from v5.
    if _devices.tpu_generation(device) < 5 and _nvidia_version(device) not in _TOKAMAX_GPUS:
        return _wrong_device(device)
    if importlib.util.find_spec("tokamax") is None:
        return "it is not installed. Install jmp_rewrite with its tokamax extra"
    if not {args.q.shape[-1], args.v.shape[-1]} <= {64, 128}:
        return "its head size must be 64 or 128"  # Larger tiles do not fit shared memory.
    if args.cap and args.bias is not None:
        return "it would apply the soft cap after the bias"
    if device.platform != "tpu":
        return None
    limits = {
        "float16": args.q.dtype == jnp.float16,
        "bias": args.bias is not None,
        "window": args.window is not None,
        "mask for each head": args.mask is not None and args.mask.shape[1] > 1,
        "length that is not a multiple of 128": args.q.shape[1] % 128 or args.k.shape[1] % 128,
    }
    return next((f"on a TPU it takes no {name}" for name, has in limits.items() if has), None)


def _has_a_device(target: _compat.Target) -> bool:
    return isinstance(target.device, jax.Device) and target.device.platform != "cpu"


def _nvidia_version(device: Device) -> tuple[int, int]:
    return _devices.nvidia_version(device.compute_capability) or (0, 0)


def _wrong_device(device: Device) -> str:
    return f"it does not run on this device ({device.device_kind})"


BACKENDS = {  # The best first.
    "cudnn": Backend(
        forward=libraries.cudnn_forward,
        backward=libraries.cudnn_backward,
        residuals=("logsumexp",),
        refusal=_refused_by_cudnn,
        tracing=_tracing_cudnn,
        takes_lengths=True,
        hides_by=libraries.cudnn_hides_by,
        padded_length=_length_for_cudnn,
        most_examples=_examples_for_cudnn,
    ),
    "tokamax": Backend(
        forward=libraries.tokamax_forward,
        backward=libraries.tokamax_backward,
        residuals=("row_max", "row_sum"),
        refusal=_refused_by_tokamax,
        tracing=_tracing_tokamax,
        takes_a_bias_unasked=False,
    ),
    "xla": Backend(_xla, _xla_backward, (), _refused_by_jax, is_plain_ops=True, takes_lengths=True),
}
AUTOMATIC = [name for name, backend in BACKENDS.items() if not backend.is_plain_ops]
