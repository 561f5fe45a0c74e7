"""The step that is measured for each model, mode and variant."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jmp_rewrite as amp
from benchmarks.models import GPT, Llama
from benchmarks.models.base import Batch, ImageModel, Model, cross_entropy
from benchmarks.models.layers import Tree

MODES = ("apply", "decode", "grad", "train")
DECODED_TOKENS = 64
POLICIES: dict[str, dict[str, Any]] = {
    "autocast-bf16": dict(dtype="bfloat16"),
    "autocast-f16": dict(dtype="float16"),
    "autocast-fp8": dict(dtype="float8"),
    "autocast-unfused": dict(dtype="bfloat16", attention="off"),
    "autocast-tiled": dict(dtype="bfloat16", tile_bytes=2**27),
}
VARIANTS = ("float32", "by-hand", "by-hand-kernel", "jmp", *POLICIES)
_NEED_ATTENTION = ("by-hand-kernel", "autocast-unfused", "autocast-tiled")
MOMENTUM = 0.9


@dataclasses.dataclass(frozen=True)
class Step:
    init: Callable[[Tree], Tree]  # From parameters to the state.
    run: Callable[[Tree, Batch], Any]  # Takes the state and a batch.
    donate: tuple[int, ...] = ()  # If the state is donated, `run` returns (new state, loss).

    def shapes(self, model: Model) -> tuple[Tree, Batch]:
        params, batch = model.shapes()
        return jax.eval_shape(self.init, params), batch


def applies(model: Model, mode: str, variant: str) -> bool:
    if variant == "autocast-fp8":
        return mode != "decode" and isinstance(model, GPT) and model.width >= 2048
    if mode == "decode":
        return isinstance(model, GPT) and variant not in (*_NEED_ATTENTION, "jmp")
    if variant == "autocast-tiled" and mode == "apply":
        return False
    return isinstance(model, GPT | Llama) or variant not in _NEED_ATTENTION


def build(model: Model, mode: str, variant: str, kernel: str = "auto") -> Step:
    """`kernel` is the attention kernel, both for `autocast` and for calling by hand."""
    if mode == "decode":
        return _decode(model, variant)
    if variant == "by-hand-kernel":
        usual = "cudnn" if jax.default_backend() == "gpu" else "xla"
        model = dataclasses.replace(model, kernel=usual if kernel == "auto" else kernel)

    def logits(params: Tree, inputs: jax.Array, running: Tree = None) -> tuple[jax.Array, Tree]:
        if variant == "jmp":
            import jmp

            policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
            params, inputs = policy.cast_to_compute((params, inputs))
        dtype = jnp.bfloat16 if variant.startswith("by-hand") else None
        result, moments = model.apply(params, inputs, running, dtype)
        return result.astype(jnp.float32), moments

    def predict(state: Tree, batch: Batch) -> jax.Array:
        return logits(state[0], batch[0], state[1])[0]

    def loss(params: Tree, batch: Batch) -> tuple[jax.Array, Tree]:
        result, moments = logits(params, batch[0])
        return cross_entropy(result, batch[1]), moments

    if variant in POLICIES:
        half = amp.autocast(policy=amp.Policy(**dict(attention=kernel) | POLICIES[variant]))
        predict, loss = half(predict), half(loss)
    if mode == "apply":
        return Step(lambda params: (params, _running(model)), predict)
    if mode == "grad":
        return Step(lambda params: params, jax.value_and_grad(loss, has_aux=True))
    return _train(model, loss, scale=variant == "autocast-f16")


def _decode(model: GPT, variant: str) -> Step:
    """The weights are stored in half beforehand: all of them by hand, or by `cast_inputs`."""
    dtype = jnp.bfloat16 if variant == "by-hand" else None

    def generate(params: Tree, batch: Batch) -> jax.Array:
        return model.generate(params, batch[0][:, :1], min(DECODED_TOKENS, model.length), dtype)

    if variant not in POLICIES:
        return Step(
            lambda params: jax.tree.map(lambda x: x.astype(dtype or x.dtype), params), generate
        )
    half = amp.autocast(generate, half_inputs=True, **POLICIES[variant])
    return Step(lambda params: amp.cast_inputs(half)(params, model.shapes()[1])[0], half)


def _train(model: Model, loss: Callable[..., Any], scale: bool) -> Step:
    optimizer = optax.sgd(1e-2, MOMENTUM) if isinstance(model, ImageModel) else optax.adamw(1e-4)
    if scale:
        optimizer = amp.with_loss_scaling(optimizer)

    def run(state: Tree, batch: Batch) -> tuple[Tree, jax.Array]:
        params, running, opt_state = state
        objective = amp.scaled(loss, opt_state) if scale else loss
        (value, moments), grads = jax.value_and_grad(objective, has_aux=True)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        averaged = optax.incremental_update(moments, running, 1 - MOMENTUM)
        if scale:
            averaged = amp.keep_if_finite(opt_state, averaged, running)
        return (optax.apply_updates(params, updates), averaged, opt_state), value

    return Step(lambda params: (params, _running(model), optimizer.init(params)), run, (0,))


def _running(model: Model) -> Tree:
    """Running moments for the batch norms. Their values do not change what a step costs."""
    return jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), _moment_shapes(model))


@functools.cache
def _moment_shapes(model: Model) -> Tree:
    return jax.eval_shape(model.loss, *model.shapes())[1] if isinstance(model, ImageModel) else []
