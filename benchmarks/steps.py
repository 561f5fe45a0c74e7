"""The step that is measured for each model, mode and variant.

Modes:
    apply: Float32 logits from float32 parameters. Batch norms use running moments.
    grad: `jax.value_and_grad` of the loss alone.
    train: Loss, gradients, running moments and the update, with the state donated. Image models
        use SGD with momentum, and decoders AdamW.
    decode: The GPT generates 64 tokens in one loop, from weights that are stored in half.
    tune: A large Llama's whole AdamW step, with half weights and 8-bit moments.
    lora: An AdamW step of rank-16 adapters on every matrix of its layers. Here and in `tune`,
        `autocast` has a memory budget, and code by hand recomputes every layer.
    token: It decodes one token for each row, with a donated bfloat16 cache under `scan`.

Variants:
    float32: The model as written, at JAX's default precision: TF32 products on an H100.
    by-hand: What Flax's `dtype=bfloat16` does. Parameters, norm statistics and the loss are
        float32. Activations, the residual stream and the attention softmax are bfloat16.
    by-hand-kernel: The same, calling the attention kernel by hand.
    jmp: A JMP policy casts parameters and inputs. Norm statistics and the loss stay float32.
    autocast-*: `autocast` on the float32 model, under one of `POLICIES`. In float16, `train` adds
        dynamic loss scaling. The 8-bit and 4-bit variants start from quantized weights.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jmp_rewrite as amp
from benchmarks import checkpoints
from benchmarks.models import GPT, Llama
from benchmarks.models.base import Batch, ImageModel, Model, cross_entropy
from benchmarks.models.layers import Tree

MODES = ("apply", "decode", "grad", "train")  # From float32 parameters.
CHECKPOINT_MODES = ("tune", "lora", "token")  # From a Llama in bfloat16, 8 bits or 4.
BUDGETS = {"tune": 0.15, "lora": 0.1}
DECODED_TOKENS = 64
POLICIES: dict[str, dict[str, Any]] = {
    "autocast-bf16": dict(dtype="bfloat16"),
    "autocast-f16": dict(dtype="float16"),
    "autocast-fp8": dict(dtype="float8"),
    "autocast-unfused": dict(dtype="bfloat16", attention="off"),
    "autocast-tiled": dict(dtype="bfloat16", tile_bytes=2**27),
    "autocast-8bit": dict(dtype="bfloat16"),
    "autocast-4bit": dict(dtype="bfloat16"),
}
_BITS = {"autocast-8bit": 8, "autocast-4bit": 4}
VARIANTS = ("float32", "by-hand", "by-hand-kernel", "jmp", *POLICIES)
_NEED_ATTENTION = ("by-hand-kernel", "autocast-unfused", "autocast-tiled")
MOMENTUM = 0.9

Mixed = Callable[[Callable[..., Any]], Callable[..., Any]]  # Runs a model's method in half.


@dataclasses.dataclass(frozen=True)
class Step:
    init: Callable[[Tree], Tree]  # From parameters to the state.
    run: Callable[[Tree, Batch], Any]  # Takes the state and a batch.
    donate: tuple[int, ...] = ()  # If the state is donated, `run` returns (new state, loss).
    bits: int = 32  # Of the parameters. With fewer, they come from `checkpoints.weights`.

    def parameter_shapes(self, model: Model) -> Tree:
        return model.shapes()[0] if self.bits == 32 else checkpoints.shapes(model, self.bits)

    def shapes(self, model: Model) -> tuple[Tree, Batch]:
        return jax.eval_shape(self.init, self.parameter_shapes(model)), model.shapes()[1]


def applies(model: Model, mode: str, variant: str) -> bool:
    if mode in CHECKPOINT_MODES:
        others = {"tune": ["by-hand-kernel"], "lora": ["by-hand-kernel", *_BITS], "token": [*_BITS]}
        return isinstance(model, Llama) and variant in ("by-hand", "autocast-bf16", *others[mode])
    if variant in _BITS:
        return False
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
    if mode in CHECKPOINT_MODES:
        return _from_checkpoint(model, mode, variant, kernel)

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


def _from_checkpoint(model: Llama, mode: str, variant: str, kernel: str) -> Step:
    """To save memory, code by hand recomputes every layer, and `autocast` has a budget."""
    by_hand = variant not in POLICIES
    model = dataclasses.replace(model, checkpoint=by_hand)

    def mixed(fun: Callable[..., Any]) -> Callable[..., Any]:
        if by_hand:
            return functools.partial(fun, dtype=jnp.bfloat16)
        attention = "auto" if mode == "token" else kernel
        policy = amp.Policy(
            attention=attention, memory_budget=BUDGETS.get(mode), **POLICIES[variant]
        )
        return amp.autocast(fun, policy=policy, half_inputs=True)

    step = {"tune": _tune, "lora": _lora, "token": _token}[mode](model, mixed)
    return dataclasses.replace(step, donate=(0,), bits=_BITS.get(variant, 16))


def _tune(model: Llama, mixed: Mixed) -> Step:
    optimizer = amp.with_master_weights(amp.with_8bit_state(optax.adamw(1e-5)), bits=24)

    def run(state: Tree, batch: Batch) -> tuple[Tree, jax.Array]:
        params, opt_state = state
        (value, _), grads = jax.value_and_grad(mixed(model.loss), has_aux=True)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    return Step(lambda params: (params, optimizer.init(params)), run)


def _lora(model: Llama, mixed: Mixed) -> Step:
    optimizer = optax.adamw(1e-4)

    def init(base: Tree) -> Tree:
        adapters = model.adapters(checkpoints.DeviceInitializer(jax.random.key(1)))
        return base, adapters, optimizer.init(adapters)

    def run(state: Tree, batch: Batch) -> tuple[Tree, jax.Array]:
        base, adapters, opt_state = state
        value, grads = jax.value_and_grad(mixed(model.adapted_loss))(adapters, base, batch)
        updates, opt_state = optimizer.update(grads, opt_state, adapters)
        return (base, optax.apply_updates(adapters, updates), opt_state), value

    return Step(init, run)


def _token(model: Llama, mixed: Mixed) -> Step:
    """Each step reads the batch's next token, so that variants see the same text."""

    def init(params: Tree) -> Tree:
        cache, _, position = jax.tree.map(jnp.zeros_like, model.decoding_shapes())
        return params, cache, position

    def run(state: Tree, batch: Batch) -> tuple[Tree, jax.Array]:
        params, cache, position = state
        token, label = (jax.lax.dynamic_slice_in_dim(x, position, 1, 1) for x in batch)
        logits, cache = mixed(model.decode)(params, cache, token, position)
        return (params, cache, (position + 1) % model.length), cross_entropy(logits, label)

    return Step(init, run)


def _running(model: Model) -> Tree:
    """Running moments for the batch norms. Their values do not change what a step costs."""
    return jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), _moment_shapes(model))


@functools.cache
def _moment_shapes(model: Model) -> Tree:
    return jax.eval_shape(model.loss, *model.shapes())[1] if isinstance(model, ImageModel) else []
