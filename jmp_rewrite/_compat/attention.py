"""The two passes of cuDNN's and Tokamax's attention, which their public functions join in one rule.

Private names are imported where they are used. If one goes, its kernel fails its trial.
"""

import inspect
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.backend import get_default_device


def reaches_cudnn() -> bool:
    """Whether this process has a GPU on which JAX would call cuDNN's attention."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return cudnn.check_compute_capability("8.0")


class Cudnn(NamedTuple):
    q: Array
    k: Array
    v: Array
    bias: Array | None  # It gets no gradient.
    lengths: Array | None  # Of the keys.
    scale: float
    causal: bool
    window: int | None

    def forward(self) -> list[Array]:
        """The result, and each row's logsumexp."""
        return self._bind("_dot_product_attention_fwd_p_wrapper", is_training=True)

    def backward(self, out: Array, cotangent: Array, logsumexp: Array) -> list[Array]:
        """The gradients of the queries, keys and values."""
        return self._bind("_dot_product_attention_bwd_p_wrapper", logsumexp, out, cotangent)

    def _bind(self, primitive: str, *more: Array, **params: Any) -> list[Array]:
        from jax._src.cudnn import fused_attention_stablehlo as cudnn

        unused, types = jnp.zeros(0, self.q.dtype), cudnn.MaskType
        bias = unused if self.bias is None else self.bias
        lengths, mask_type = [unused] * 2, types.CAUSAL if self.causal else types.NO_MASK
        if self.lengths is not None:
            lengths = [jnp.full_like(self.lengths, self.q.shape[1]), self.lengths]
            mask_type = types.PADDING_CAUSAL if self.causal else types.PADDING
        if "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters:
            params["score_mod"] = None  # From JAX 0.12.1.
        offsets_and_pages = [unused] * 4
        return getattr(cudnn, primitive).bind(
            *(self.q, self.k, self.v, bias, *lengths, *offsets_and_pages, *more),
            scale=self.scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(self.bias is not None, False),
            mask_type=mask_type,
            layout=cudnn.AttentionLayout.BTNH.value,
            sliding_window_length=None if self.window is None else self.window + 1,
            **params,
        )


class Tokamax(NamedTuple):
    q: Array
    k: Array
    v: Array
    bias: Array | None
    mask: Array | None
    scale: float
    cap: float | None
    causal: bool
    window: int | None

    def forward(self) -> list[Array]:
        """The result, each row's largest score, and each row's sum of powers."""
        op, options = self._op()
        out, residuals = op(self.q, self.k, self.v, return_residuals=True, **options)
        return [out, *residuals]

    def backward(self, out: Array, cotangent: Array, *residuals: Array) -> list[Array | None]:
        """The gradients of the queries, keys, values and bias."""
        op, options = self._op()
        bound = op.bind(self.q, self.k, self.v, **options)
        options = {name: x for name, x in bound.kwargs.items() if name != "return_residuals"}
        gradients = op.vjp(residuals, out, cotangent, *bound.args, **options)
        return [gradients.get(name) for name in ("q", "k", "v", "bias")]

    def _op(self) -> tuple[Any, dict[str, Any]]:
        from tokamax._src.ops.attention import api, base

        mask = base.Mask(self.mask, is_causal=self.causal)
        if self.window is not None:
            mask &= base.CausalMask(offset=0, window_size=self.window + 1)
        name = "mosaic_gpu" if "NVIDIA" in get_default_device().device_kind else "mosaic_tpu"
        options = dict(bias=self.bias, mask=mask, logits_scale=self.scale, logits_soft_cap=self.cap)
        return api.IMPLEMENTATIONS[name], options
