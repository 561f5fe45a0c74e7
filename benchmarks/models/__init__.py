"""The benchmarks' models: float32 code whose blocks are nested `jit` calls.

Each is a frozen dataclass of sizes. The defaults fit an H100 in float32.
"""

import dataclasses

from benchmarks.models.base import Model
from benchmarks.models.densenet import DenseNet
from benchmarks.models.gpt import GPT
from benchmarks.models.llama import LLAMA_7B, LLAMA_70B, Llama
from benchmarks.models.resnet import ResNet
from benchmarks.models.revnet import RevNet
from benchmarks.models.unet import UNet
from benchmarks.models.variations import MLP, Experts, LoRA

__all__ = ["GPT", "MLP", "MODELS", "TINY", "DenseNet", "Llama", "Model", "ResNet", "RevNet", "UNet"]

MODELS: dict[str, Model] = {
    "resnet50": ResNet(),
    "densenet121": DenseNet(),
    "revnet56": RevNet(),
    "unet": UNet(),
    "gpt": GPT(),
    "gpt-4k": GPT(batch_size=2, length=4096),
    "gpt-wide": GPT(layers=2, width=4096, heads=32, vocabulary=8192),
    "llama": Llama(),
    "experts": Experts(),
    "lora": LoRA(),
}

# These start from bfloat16 or quantized weights.
LARGE: dict[str, Llama] = {
    "llama-7b": LLAMA_7B,
    "llama-7b-x32": dataclasses.replace(LLAMA_7B, batch_size=32, length=2048),
    "llama-70b": LLAMA_70B,
}

_IMAGES = dict(batch_size=8, image_size=32, classes=10)
_LAYERS = dict(batch_size=2, length=16, vocabulary=64, layers=2, width=32)
_TEXT = _LAYERS | dict(heads=4)
TINY: dict[str, Model] = {
    "resnet50": ResNet(**_IMAGES, depths=(1, 1), width=8),
    "densenet121": DenseNet(**_IMAGES, depths=(2, 1), growth=4),
    "revnet56": RevNet(**_IMAGES, depths=(3,), widths=(8,)),
    "unet": UNet(**_IMAGES, blocks=1, width=8, groups=2),
    "gpt": GPT(**_TEXT),
    "gpt-4k": GPT(**_TEXT | dict(length=64, layers=1)),
    "gpt-wide": GPT(**_TEXT | dict(width=64, layers=1)),
    "llama": Llama(**_TEXT, kv_heads=2, hidden=88),
    "experts": Experts(**_LAYERS),
    "lora": LoRA(**_LAYERS),
}
# Each matrix of a layer is large enough to be quantized.
TINY_LARGE = Llama(**_TEXT | dict(width=128), kv_heads=2, hidden=128)


def named(name: str, tiny: bool = False) -> Model:
    if name in LARGE:
        return TINY_LARGE if tiny else LARGE[name]
    return (TINY if tiny else MODELS)[name]
