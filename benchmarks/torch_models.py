"""The models in PyTorch under `torch.autocast`, from the same parameters and data as in JAX."""

import functools
import gc
from collections.abc import Callable

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import timing
from benchmarks.models import GPT, MLP, Llama, Model, ResNet, named
from benchmarks.models.layers import EPSILON, Tree
from benchmarks.report import Case, Figures


def dense(params: Tree, x: Tensor) -> Tensor:
    return functional.linear(x, params["kernel"].T, params["bias"])


def layer_norm(params: Tree, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], params["scale"], params["bias"], EPSILON)


def rms_norm(scale: Tensor, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], scale, EPSILON)


def feed_forward(params: Tree, x: Tensor) -> Tensor:
    return dense(params["down"], functional.gelu(dense(params["up"], x), approximate="tanh"))


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From `[batch, length, heads, size]` to `[batch, length, width]`."""
    operands = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape != k.shape
    y = functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=grouped)
    return y.transpose(1, 2).flatten(2)


def mlp(model: MLP, params: Tree, tokens: Tensor) -> Tensor:
    x = functional.embedding(tokens, params["tokens"])
    for layer in params["layers"]:
        x = x + feed_forward(layer, layer_norm(layer["norm"], x))
    return layer_norm(params["norm"], x) @ params["head"]


def gpt(model: GPT, params: Tree, tokens: Tensor) -> Tensor:
    x = functional.embedding(tokens, params["tokens"]) + params["positions"]
    for layer in params["layers"]:
        y = layer_norm(layer["attention_norm"], x)
        q, k, v = (dense(layer[name], y).unflatten(-1, (model.heads, -1)) for name in "qkv")
        x = x + dense(layer["out"], causal_attention(q, k, v))
        x = x + feed_forward(layer, layer_norm(layer["mlp_norm"], x))
    return layer_norm(params["norm"], x) @ params["head"]


def llama(model: Llama, params: Tree, tokens: Tensor) -> Tensor:
    size, arange = model.width // model.heads, functools.partial(torch.arange, device=tokens.device)
    angles = arange(model.length)[:, None, None] * 10_000.0 ** (-arange(0, size, 2) / size)
    waves = angles.cos(), angles.sin()

    def rotate(x: Tensor) -> Tensor:
        (a, b), (cos, sin) = x.chunk(2, -1), (wave.to(x.dtype) for wave in waves)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    x = functional.embedding(tokens, params["tokens"])
    for attention, swiglu in params["layers"]:
        y = rms_norm(attention["norm"], x)
        q, k, v = ((y @ attention[name]).unflatten(-1, (-1, size)) for name in "qkv")
        x = x + causal_attention(rotate(q), rotate(k), v) @ attention["out"]
        y = rms_norm(swiglu["norm"], x)
        x = x + (functional.silu(y @ swiglu["gate"]) * (y @ swiglu["up"])) @ swiglu["down"]
    return rms_norm(params["norm"], x) @ params["head"]


def resnet(model: ResNet, params: Tree, images: Tensor) -> Tensor:
    def layer(params: Tree, x: Tensor, stride: int = 1) -> Tensor:
        x = functional.conv2d(x, params["conv"], None, stride, params["conv"].shape[-1] // 2)
        norm, training = params["norm"], torch.is_grad_enabled()
        moments = norm["running_mean"], norm["running_variance"]
        return functional.batch_norm(x, *moments, norm["scale"], norm["bias"], training)

    x = functional.max_pool2d(layer(params["stem"], images, 2).relu_(), 3, 2, 1)
    for stage, blocks in enumerate(params["stages"]):
        for index, block in enumerate(blocks):
            stride = 2 if stage and not index else 1
            y = layer(block["spatial"], layer(block["reduce"], x).relu_(), stride).relu_()
            if "shortcut" in block:  # Images are mirrored, so JAX's even pixels are the odd ones.
                x = layer(block["shortcut"], x if stride == 1 else x[:, :, 1::2, 1::2])
            x = layer(block["expand"], y).add_(x).relu_()
    return dense(params["head"], x.mean((2, 3)))


FORWARD = {GPT: gpt, Llama: llama, MLP: mlp, ResNet: resnet}


@functools.cache
def _parameters(model: Model) -> Tree:
    """JAX's, as NumPy arrays in the structure that the functions above take."""
    params = model.init()
    if isinstance(model, Llama):
        stacks = params.pop("attention"), params.pop("mlp")
        params["layers"] = [jax.tree.map(lambda x, i=i: x[i], stacks) for i in range(model.layers)]
    if isinstance(model, ResNet):
        blocks = (block for stage in params["stages"] for block in stage)
        for layer in params["stem"], *(layer for block in blocks for layer in block.values()):
            layer["conv"] = layer["conv"].transpose(3, 0, 1, 2)
            norm = layer["norm"]
            norm |= {"running_mean": norm["bias"], "running_variance": norm["scale"]}
    return params


def _tensor(x: np.ndarray, device: str) -> Tensor:
    tensor = torch.tensor(x, device=device)
    if x.ndim < 4:
        return tensor
    # At a stride, JAX pads an image's end and PyTorch its start. Mirroring all makes them agree.
    return tensor.flip(1, 2).permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)


def _loss(model: Model, params: Tree, inputs: Tensor, labels: Tensor) -> Tensor:
    logits = FORWARD[type(model)](model, params, inputs)
    if not torch.is_grad_enabled():
        return logits.float()
    return functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def runner(model: Model, mode: str, device: str, backend: str | None = None) -> timing.Run:
    """`backend` is that of `torch.compile`. Without one, the model runs eagerly."""
    on_gpu = device == "cuda"
    torch.backends.cudnn.benchmark = True
    params, (inputs, labels) = jax.tree.map(
        lambda x: _tensor(x, device), (_parameters(model), model.batch())
    )
    labels = labels.long()
    trained = [
        x.requires_grad_()
        for path, x in jax.tree.leaves_with_path(params)
        if "running" not in jax.tree_util.keystr(path)
    ]
    if isinstance(model, ResNet):
        optimizer = torch.optim.SGD(trained, 1e-2, 0.9, fused=on_gpu)
    else:
        optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=1e-4, fused=on_gpu)
    forward = torch.compile(_loss, backend=backend, dynamic=False) if backend else _loss

    def step() -> Tensor:
        with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(mode != "apply"):
            result = forward(model, params, inputs, labels)
        if mode != "apply":
            result.backward()
        if mode == "train":
            optimizer.step()
        optimizer.zero_grad()
        return result.detach()

    def run(steps: int) -> float | None:
        for _ in range(steps):
            result = step()
        if on_gpu:
            torch.cuda.synchronize()
        return float(result) if mode == "train" else None

    return run


def prepare(case: Case, tiny: bool, seconds: float, device: str) -> Callable[[], Figures]:
    """Compiles the case, and returns what measures it. Until then the device holds none of it."""
    name, mode, variant = case
    # A tiny model is traced, but its kernels would take minutes to build for a CPU.
    backend = {"torch-compiled": "aot_eager" if tiny else "inductor"}.get(variant)
    start = functools.partial(runner, named(name, tiny), mode, device, backend)

    def measure() -> Figures:
        _release_memory()
        run = start()
        found = timing.measure(run, seconds)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()  # Forgets cuDNN's trial workspaces.
            run(1)
            found["peak_bytes"] = torch.cuda.max_memory_allocated()
        return found

    try:
        start()(1)
    finally:
        _release_memory()
    return measure


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
