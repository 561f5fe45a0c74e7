"""The kernels, and what each is known to do right. To add one, add it to `BACKENDS`."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_rewrite import _compat
from jmp_rewrite._kernels import targets
from jmp_rewrite._kernels.attention.maths import Spec, of_moving

_LOWEST_BIAS = -1e30  # Tokamax multiplies a bias by log2(e), which `finfo.min` does not survive.


class Backend(NamedTuple):
    run: Callable[..., Any]
    runs_on: Callable[[Any], bool]
    refusal: Callable[[Spec, Any, Any, Any], str | None]
    statistics: int  # How many arrays of one number for each row its backward pass reads.


def refusal(spec: Spec, device: Any, avals: Sequence[Any]) -> str | None:
    """Why the kernel that `spec` names does not take this attention, as words for a report."""
    backend = BACKENDS[spec.kernel]
    if not backend.runs_on(device):
        return f"it does not run on this device ({device.device_kind})"
    return backend.refusal(spec, *avals[:3]) or _dry_run(spec, tuple(avals))


@_compat.cache_traces
def _dry_run(spec: Spec, avals: tuple[Any, ...]) -> str | None:
    """A kernel checks its own limits, and its library's version, when it is traced."""

    def both_passes(q: Any, k: Any, v: Any, mask: Any, bias: Any) -> Any:
        q, k, v, even = padded(q, k, v, spec)
        out, leaves, tree, _ = linearized((q, k, v, mask, bias), even)
        return tree.unflatten(leaves)(out)

    try:
        with _compat.without_mesh_axes(jax.sharding.get_abstract_mesh()):
            jax.eval_shape(both_passes, *avals)
    except (ImportError, RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def linearized(operands: Sequence[Any], spec: Spec) -> tuple[Any, list[Any], Any, list[int]]:
    """The kernel's result, its pullback's leaves and tree, and the leaves that the kernel made."""
    fun, primals = of_moving(BACKENDS[spec.kernel].run, operands, spec)
    out, pull_back = jax.vjp(fun, *primals)
    leaves, tree = jax.tree.flatten(pull_back)
    if not (count := BACKENDS[spec.kernel].statistics):
        return out, leaves, tree, []
    batch, rows, heads, _ = out.shape
    made = [i for i, x in enumerate(leaves) if not any(x is operand for operand in operands)]
    results = [i for i in made if (leaves[i].shape, leaves[i].dtype) == (out.shape, out.dtype)]
    statistics = [i for i in made if leaves[i].shape == (batch, heads, rows)]
    statistics = [i for i in statistics if leaves[i].dtype == jnp.float32]
    if (len(results), len(statistics)) != (1, count):
        raise NotImplementedError("this version saves unknown values for its backward pass")
    return out, leaves, tree, results + statistics


def padded(q: Any, k: Any, v: Any, spec: Spec) -> tuple[Any, Any, Any, Spec]:
    """JAX trains through cuDNN only at even lengths, and a ViT has 197 tokens."""
    if spec.kernel != "cudnn" or not (q.shape[1] % 2 or k.shape[1] % 2):
        return q, k, v, spec
    pad = lambda x: jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)))
    sees_padding = k.shape[1] % 2 and not spec.causal
    return pad(q), pad(k), pad(v), spec._replace(columns=k.shape[1] if sees_padding else None)


def _options(q: Any, k: Any, mask: Any, bias: Any, spec: Spec) -> dict[str, Any]:
    whole = lambda x: jnp.broadcast_to(x, (*x.shape[:2], q.shape[1], k.shape[1]))
    return dict(
        mask=whole(mask) if spec.masked else None,
        bias=whole(bias) if spec.biased else None,
        key_value_seq_lengths=spec.columns and jnp.full(len(k), spec.columns, jnp.int32),
        scale=spec.scale,
        is_causal=spec.causal,
        local_window_size=None if spec.window is None else (spec.window, 0),
    )


def _cudnn(q: Any, k: Any, v: Any, mask: Any, bias: Any, spec: Spec) -> Any:
    options = _options(q, k, mask, bias, spec)
    return jax.nn.dot_product_attention(q, k, v, **options, implementation="cudnn")


def _xla(q: Any, k: Any, v: Any, mask: Any, bias: Any, spec: Spec) -> Any:
    # Widened, because a CPU lacks the float16 algorithm that JAX would ask for.
    wide = [x.astype(jnp.float32) for x in (q, k, v)]
    options = _options(q, k, mask, bias, spec)
    return jax.nn.dot_product_attention(*wide, **options, implementation="xla").astype(q.dtype)


def _tokamax(q: Any, k: Any, v: Any, mask: Any, bias: Any, spec: Spec) -> Any:
    import tokamax

    options = _options(q, k, mask, jnp.maximum(bias, _LOWEST_BIAS), spec)
    return tokamax.dot_product_attention(
        q, k, v, **options, logits_soft_cap=spec.cap, implementation="mosaic"
    )


def _refused_by_jax(spec: Spec, q: Any, k: Any, v: Any) -> str | None:
    if spec.cap:
        return "it takes no soft cap"
    return None if v.shape[-1] == q.shape[-1] else "keys and values differ in their head size"


def _refused_by_cudnn(spec: Spec, q: Any, k: Any, v: Any) -> str | None:
    lengths = q.shape[1], k.shape[1]
    if spec.biased:  # A float32 one gives NaN gradients (jax#32242).
        return "it would round the bias to half. If that is a mask, pass booleans to jnp.where"
    if spec.masked and any(n % 2 or n % 128 == 64 for n in lengths):  # pytorch#196678
        return "with a mask, it fails at lengths that are odd or 64 mod 128. Pad the sequence"
    if max(math.prod(x.shape) for x in (q, k)) >= 2**31:
        return "its operands have 2**31 elements or more"
    return _refused_by_jax(spec, q, k, v)


def _refused_by_tokamax(spec: Spec, q: Any, k: Any, v: Any) -> str | None:
    if importlib.util.find_spec("tokamax") is None:
        return "it is not installed. Install jmp_rewrite with its tokamax extra"
    if q.shape[-1] % 64 or v.shape[-1] % 64 or max(q.shape[-1], v.shape[-1]) > 128:
        return "its head size must be 64 or 128"  # Larger tiles do not fit shared memory.
    return None


def _nvidia_version(device: Any) -> tuple[int, int]:
    return targets.nvidia_version(targets.capability_of(device) or "") or (0, 0)


BACKENDS = {
    "cudnn": Backend(_cudnn, lambda d: _nvidia_version(d) >= (8, 0), _refused_by_cudnn, 1),
    "tokamax": Backend(
        _tokamax,
        lambda d: d.platform == "tpu" or _nvidia_version(d) in ((8, 0), (9, 0), (10, 0)),
        _refused_by_tokamax,
        2,
    ),
    "xla": Backend(_xla, lambda device: True, _refused_by_jax, 0),
}
