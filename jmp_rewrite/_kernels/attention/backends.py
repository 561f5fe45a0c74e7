"""The kernels, and their known limits. To add one, add it to `BACKENDS`."""

import dataclasses
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_rewrite import _devices

_LOWEST_BIAS = -1e30  # Tokamax multiplies a bias by log2(e), which `finfo.min` does not survive.
_CUDNN_GRID, _CUDNN_ELEMENTS = 65_535, 2**31 - 1  # pytorch#180718
# Its kernel for 8.x plans for the A100's 162 KiB of shared memory. 8.6 and 8.9 have 99.
_TOKAMAX_GPUS = ((8, 0), (9, 0), (10, 0), (10, 3))
_STATIC = dict(static=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """What a kernel is given: `jax.nn.dot_product_attention`'s arguments, and a soft cap."""

    q: Any
    k: Any
    v: Any
    mask: Any = None
    bias: Any = None
    lengths: Any = None  # Of the keys. Never with a mask or a window.
    scale: float = dataclasses.field(default=1, metadata=_STATIC)
    cap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    causal: bool = dataclasses.field(default=False, metadata=_STATIC)
    window: int | None = dataclasses.field(default=None, metadata=_STATIC)


class Backend(NamedTuple):
    run: Callable[[Problem], Any]
    refusal: Callable[[Problem, Any], str | None]  # For a device. It must not read the batch size.
    statistics: int = 0  # How many arrays of one number for each row its backward pass reads.
    takes_lengths: bool = False
    hides_by: Callable[[Any], float] = lambda dtype: math.inf  # What it subtracts, for a mask.
    padded_length: Callable[[int, Problem], int] = lambda length, problem: length
    most_examples: Callable[[Problem], int] = lambda problem: len(problem.q)


def _options(problem: Problem) -> dict[str, Any]:
    sizes = problem.q.shape[1], problem.k.shape[1]
    whole = lambda x: None if x is None else jnp.broadcast_to(x, (*x.shape[:2], *sizes))
    return dict(
        query=problem.q,
        key=problem.k,
        value=problem.v,
        mask=whole(problem.mask),
        bias=whole(problem.bias),
        key_value_seq_lengths=problem.lengths,
        scale=problem.scale,
        is_causal=problem.causal,
        local_window_size=None if problem.window is None else (problem.window, 0),
    )


def _xla(problem: Problem) -> Any:
    # Widened, because a CPU lacks the float16 algorithm that JAX would ask for.
    wide = {name: getattr(problem, name).astype(jnp.float32) for name in "qkv"}
    options = _options(dataclasses.replace(problem, **wide))
    return jax.nn.dot_product_attention(**options, implementation="xla")


def _refused_by_jax(problem: Problem, device: Any) -> str | None:
    if problem.cap:
        return "it takes no soft cap"
    return (
        None if problem.v.shape[-1] == problem.q.shape[-1] else "its keys' and values' sizes differ"
    )


def _cudnn(problem: Problem) -> Any:
    return jax.nn.dot_product_attention(**_options(problem), implementation="cudnn")


def _refused_by_cudnn(problem: Problem, device: Any) -> str | None:
    if (version := _nvidia_version(device)) < (8, 0):
        return _wrong_device(device)
    widest = 256 if version == (9, 0) else 128  # In the backward pass.
    if problem.q.shape[-1] % 8 or problem.q.shape[-1] > widest:
        return f"its head size must be a multiple of 8, up to {widest} on this GPU"
    if problem.bias is not None:  # A float32 one gives NaN gradients (jax#32242).
        return "it would round the bias to half. If that is a mask, pass booleans to jnp.where"
    if problem.q.shape[2] > _CUDNN_GRID or not _examples_for_cudnn(problem):
        return "one example has over 65,535 heads, or 2**31 elements or more"
    return _refused_by_jax(problem, device)


def _length_for_cudnn(length: int, problem: Problem) -> int:
    """JAX trains only at even lengths, and a mask gives NaN at 64 mod 128 (pytorch#196678)."""
    length += length % 2
    return length + 64 if problem.mask is not None and length % 128 == 64 else length


def _examples_for_cudnn(problem: Problem) -> int:
    rows, keys = (_length_for_cudnn(x.shape[1], problem) for x in (problem.q, problem.k))
    sizes = [rows * math.prod(problem.q.shape[2:]), keys * math.prod(problem.k.shape[2:])]
    return min(_CUDNN_GRID, _CUDNN_ELEMENTS // max(sizes))


def _tokamax(problem: Problem) -> Any:
    import tokamax

    if problem.bias is not None:
        problem = dataclasses.replace(problem, bias=jnp.maximum(problem.bias, _LOWEST_BIAS))
    return tokamax.dot_product_attention(
        **_options(problem), logits_soft_cap=problem.cap, implementation="mosaic"
    )


def _refused_by_tokamax(problem: Problem, device: Any) -> str | None:
    if _devices.tpu_generation(device) < 5 and _nvidia_version(device) not in _TOKAMAX_GPUS:
        return _wrong_device(device)
    if importlib.util.find_spec("tokamax") is None:
        return "it is not installed. Install jmp_rewrite with its tokamax extra"
    if not {problem.q.shape[-1], problem.v.shape[-1]} <= {64, 128}:
        return "its head size must be 64 or 128"  # Larger tiles do not fit shared memory.
    if problem.cap and problem.bias is not None:
        return "it would apply the soft cap after the bias"
    if device.platform != "tpu":
        return None
    limits = {
        "float16": problem.q.dtype == jnp.float16,
        "bias": problem.bias is not None,
        "window": problem.window is not None,
        "mask for each head": problem.mask is not None and problem.mask.shape[1] > 1,
        "length that is not a multiple of 128": problem.q.shape[1] % 128
        or problem.k.shape[1] % 128,
    }
    return next((f"on a TPU it takes no {name}" for name, has in limits.items() if has), None)


def _nvidia_version(device: Any) -> tuple[int, int]:
    return _devices.nvidia_version(device.compute_capability) or (0, 0)


def _wrong_device(device: Any) -> str:
    return f"it does not run on this device ({device.device_kind})"


BACKENDS = {
    "cudnn": Backend(
        _cudnn,
        _refused_by_cudnn,
        statistics=1,
        takes_lengths=True,
        hides_by=lambda dtype: 2.0**15 if dtype == jnp.float16 else 2.0**41,
        padded_length=_length_for_cudnn,
        most_examples=_examples_for_cudnn,
    ),
    "tokamax": Backend(_tokamax, _refused_by_tokamax, statistics=2),
    "xla": Backend(_xla, _refused_by_jax, takes_lengths=True),
}
