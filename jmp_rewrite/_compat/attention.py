"""The two passes of cuDNN's and Tokamax's attention, which their public functions join in one rule.

Private names are imported where they are used. If one goes, its kernel fails its trial.
"""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.backend import get_default_device

_STATIC = dict(static=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelArgs:
    """`jax.nn.dot_product_attention`'s arguments, and a soft cap."""

    q: Array
    k: Array
    v: Array
    mask: Array | None = None
    bias: Array | None = None
    lengths: Array | None = None  # Of the keys. Never with a mask or a window.
    scale: float = dataclasses.field(default=1, metadata=_STATIC)
    cap: float | None = dataclasses.field(default=None, metadata=_STATIC)
    causal: bool = dataclasses.field(default=False, metadata=_STATIC)
    window: int | None = dataclasses.field(default=None, metadata=_STATIC)

    def whole(self, x: Array | None) -> Array | None:
        """A mask or a bias, with all its rows and keys."""
        sizes = self.q.shape[1], self.k.shape[1]
        return None if x is None else jnp.broadcast_to(x, (*x.shape[:2], *sizes))


def reaches_cudnn() -> bool:
    """Whether this process has a GPU on which JAX would call cuDNN's attention."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return cudnn.check_compute_capability("8.0")


def cudnn_hides_by(dtype: np.dtype) -> float:
    """What a mask subtracts from a score, as in JAX. cuDNN goes wrong with more."""
    return 2.0**15 if dtype == jnp.float16 else 2.0**41


def cudnn_forward(args: KernelArgs) -> list[Array]:
    return _bind_cudnn("fwd", args, is_training=True)


def cudnn_backward(args: KernelArgs, out: Array, cotangent: Array, logsumexp: Array) -> list[Any]:
    return [*_bind_cudnn("bwd", args, logsumexp, out, cotangent), None]


def _bind_cudnn(direction: str, args: KernelArgs, *more: Array, **params: Any) -> list[Array]:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    dtype, types = args.q.dtype, cudnn.MaskType
    bias = unused = jnp.zeros(0, dtype)
    if (mask := args.whole(args.mask)) is not None:
        bias = jnp.where(mask, 0, jnp.asarray(-cudnn_hides_by(dtype), dtype))
    lengths, mask_type = [unused] * 2, types.CAUSAL if args.causal else types.NO_MASK
    if args.lengths is not None:
        lengths = [jnp.full_like(args.lengths, args.q.shape[1]), args.lengths]
        mask_type = types.PADDING_CAUSAL if args.causal else types.PADDING
    if "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters:
        params["score_mod"] = None  # From JAX 0.12.1.
    offsets_and_pages = [unused] * 4
    return getattr(cudnn, f"_dot_product_attention_{direction}_p_wrapper").bind(
        *(args.q, args.k, args.v, bias, *lengths, *offsets_and_pages, *more),
        scale=args.scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(mask is not None, False),  # It has a bias, which needs no gradient.
        mask_type=mask_type,
        layout=cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=None if args.window is None else args.window + 1,
        **params,
    )


def tokamax_forward(args: KernelArgs) -> list[Array]:
    op, options = _tokamax_op(args)
    out, residuals = op(args.q, args.k, args.v, return_residuals=True, **options)
    return [out, *residuals]


def tokamax_backward(
    args: KernelArgs, out: Array, cotangent: Array, row_max: Array, row_sum: Array
) -> list[Any]:
    op, options = _tokamax_op(args)
    bound = op.bind(args.q, args.k, args.v, **options)
    options = {name: x for name, x in bound.kwargs.items() if name != "return_residuals"}
    gradients = op.vjp((row_max, row_sum), out, cotangent, *bound.args, **options)
    return [gradients.get(name) for name in ("q", "k", "v", "bias")]


def _tokamax_op(args: KernelArgs) -> tuple[Any, dict[str, Any]]:
    from tokamax._src.ops.attention import api, base

    mask = base.Mask(args.whole(args.mask), is_causal=args.causal)
    if args.window is not None:
        mask &= base.CausalMask(offset=0, window_size=args.window + 1)
    name = "mosaic_gpu" if "NVIDIA" in get_default_device().device_kind else "mosaic_tpu"
    options = dict(bias=args.bias, mask=mask, logits_scale=args.scale, logits_soft_cap=args.cap)
    return api.IMPLEMENTATIONS[name], options
