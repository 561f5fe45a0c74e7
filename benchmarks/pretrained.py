"""Published models as plain JAX loss functions, with their weights and a small real batch.

It needs the `accuracy` extra. Weights come from the Hugging Face hub.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax.traverse_util import flatten_dict, unflatten_dict
from huggingface_hub import snapshot_download
from jax.typing import DTypeLike
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image
from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax
from transformers.models.t5 import modeling_flax_t5

Params = dict[str, Any]
Batch = dict[str, Any]
LossAndOutputs = tuple[jax.Array, jax.Array]

# The lengths differ, so every text batch has padding. With fewer, one ReLU that a rounding flips
# can decide a gradient's error.
SENTENCES = (
    "The river rose overnight, and by morning the old stone bridge was closed to traffic.",
    "She opened the window to let in some air.",
    "Prices fell for a third month in a row, the central bank said on Tuesday.",
    "Add the flour slowly and stir until the sauce thickens.",
    "The train to the coast leaves from the second platform at noon.",
    "Most of the heat in a house escapes through its roof and windows.",
    "He missed the penalty, and the match went to extra time.",
    "Please send the signed form back before the end of the week.",
    "Owls hunt at night and can turn their heads a long way round.",
    "The new law gives tenants more time to find another home.",
    "Why does the sky turn red when the sun goes down?",
    "After the update, the phone would no longer connect to the car.",
    "My grandmother kept bees behind the shed for thirty years.",
    "The doctor told him to rest and to drink plenty of water.",
    "A prime number has no divisors other than one and itself.",
    "Nobody in the village could remember a colder winter.",
)
# scikit-learn's sample photos, with the nearest ImageNet classes: "palace" and "daisy".
_PHOTOS = {"china.jpg": 698, "flower.jpg": 985}
_VIEWS = 24


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model's float32 parameters, a batch, and its loss function in any compute dtype.

    `params` is a tree of plain dicts, and an argument of the loss, so it can be edited.
    """

    params: Params
    batch: Batch
    build: Callable[..., Any]
    loss: Callable[[Any, Params, Batch], LossAndOutputs]
    samples: Sequence[Batch]  # Those to measure errors on, one by one. Mostly just `batch`.

    def loss_fn(self, dtype: DTypeLike = "float32") -> Callable[[Params, Batch], LossAndOutputs]:
        """`(params, batch) -> (loss, outputs)`, both float32. A half `dtype` casts by hand."""
        return functools.partial(self.loss, self.build(dtype=jnp.dtype(dtype)))


def load(name: str, sentences: Sequence[str] = SENTENCES) -> Pretrained:
    """Loads one of `MODELS`. Image models ignore `sentences`."""
    repository, task = MODELS[name]
    folder = snapshot_download(repository, allow_patterns=["model.safetensors", "*.json", "*.txt"])
    config = transformers.AutoConfig.from_pretrained(folder)
    # `from_pretrained` would first draw random weights op by op, which is slow.
    build = functools.partial(getattr(transformers, task.flax_class), config, _do_init=False)
    params = _read_weights(Path(folder), build())
    batch = task.batch(folder, sentences)
    if "batch_stats" in params:  # Inputs, as they have no gradient.
        batch["batch_stats"] = params["batch_stats"]
        params = params["params"]
    samples = task.samples(folder) if task.samples else [batch]
    return Pretrained(params, batch, build, task.loss, samples)


def _read_weights(folder: Path, model: Any) -> Params:
    """Raises `KeyError` if the checkpoint lacks one of the model's parameters."""
    shapes = model.params_shape_tree
    target = types.SimpleNamespace(params=shapes, base_model_prefix=model.base_model_prefix)
    checkpoint = load_file(folder / "model.safetensors")  # JAX has taught NumPy bfloat16.
    if "model.embed_tokens.weight" in checkpoint:  # Flax's Llama cannot tie its output layer.
        checkpoint.setdefault("lm_head.weight", checkpoint["model.embed_tokens.weight"])
    weights = flatten_dict(convert_pytorch_state_dict_to_flax(checkpoint, target))
    return unflatten_dict({key: weights[key].astype(jnp.float32) for key in flatten_dict(shapes)})


def _tokenize(folder: str, texts: Sequence[str]) -> Batch:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(list(texts), padding=True, return_tensors="np")
    return {key: tokens[key].astype(np.int32) for key in ("input_ids", "attention_mask")}


def _tokenize_halves(folder: str, sentences: Sequence[str]) -> Batch:
    words = [sentence.split() for sentence in sentences]
    return {
        "first": _tokenize(folder, [" ".join(w[: len(w) // 2]) for w in words]),
        "second": _tokenize(folder, [" ".join(w[len(w) // 2 :]) for w in words]),
    }


def _photos(folder: str, sentences: Sequence[str]) -> Batch:
    processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    # A rounding that flips a ReLU changes an image's gradient a lot, so average over some views.
    photos = [load_sample_image(name) for name in _PHOTOS]
    crops = [crop for photo in photos for crop in (photo[:, :427], photo[:, -427:])]
    images = [view for crop in crops for view in (crop, crop[:, ::-1])]
    return {
        "pixels": processor(images, return_tensors="np")["pixel_values"],
        "labels": np.repeat(np.array(list(_PHOTOS.values()), np.int32), 4),
    }


def _single_views(folder: str) -> list[Batch]:
    """Random crops and flips, each a batch of its own."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    rng, samples = np.random.default_rng(0), []
    for name, label in [*_PHOTOS.items()] * (_VIEWS // len(_PHOTOS)):
        photo, size = load_sample_image(name), rng.integers(300, 428)
        top, left = (rng.integers(length - size + 1) for length in photo.shape[:2])
        view = photo[top : top + size, left : left + size][:, :: rng.choice([1, -1])]
        pixels = processor([view], return_tensors="np")["pixel_values"]
        samples.append({"pixels": pixels, "labels": np.array([label], np.int32)})
    return samples


def _vowels(folder: str, sentences: Sequence[str]) -> Batch:
    """Two seconds of synthetic voiced sound, because no recording ships with a dependency."""
    time = np.arange(32_000) / 16_000
    phase = 2 * np.pi * (120 * time + 6 * np.sin(3 * time))
    voice = sum(np.sin(n * phase) / (1 + (n - 5 - 3 * np.sin(9 * time)) ** 2) for n in range(1, 25))
    noise = np.random.default_rng(0).normal(0, 0.003, time.shape)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    sound = 0.1 * voice * np.sin(7 * time) ** 2 + noise
    features = extractor(sound, sampling_rate=16_000, return_tensors="np")
    # The logits of one token err together, so a few tokens would make a noisy sample.
    tokens = _tokenize(folder, [" ".join(sentences[:4])])["input_ids"]
    return {"sound": features[extractor.model_input_names[0]], "tokens": tokens}


def _token_loss(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> LossAndOutputs:
    logits = logits.astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.mean(losses, where=mask > 0), jnp.where(mask[..., None] > 0, logits, 0)


def _next_token_loss(model: Any, params: Params, batch: Batch) -> LossAndOutputs:
    logits = model(**batch, params=params).logits
    return _token_loss(logits[:, :-1], batch["input_ids"][:, 1:], batch["attention_mask"][:, 1:])


def _continuation_loss(model: Any, params: Params, batch: Batch) -> LossAndOutputs:
    labels, mask = batch["second"]["input_ids"], batch["second"]["attention_mask"]
    start = model.config.decoder_start_token_id
    shifted = jnp.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=start)
    logits = model(
        **batch["first"], decoder_input_ids=shifted, decoder_attention_mask=mask, params=params
    ).logits
    return _token_loss(logits, labels, mask)


def _similarity_loss(model: Any, params: Params, batch: Batch) -> LossAndOutputs:
    def embed(tokens: Batch) -> jax.Array:
        states = model(**tokens, params=params).last_hidden_state.astype(jnp.float32)
        pooled = jnp.mean(states, axis=1, where=tokens["attention_mask"][..., None] > 0)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

    first, second = embed(batch["first"]), embed(batch["second"])
    return 1 - jnp.mean(jnp.sum(first * second, axis=-1)), jnp.stack([first, second])


def _classification_loss(model: Any, params: Params, batch: Batch) -> LossAndOutputs:
    variables = {"params": params, "batch_stats": batch["batch_stats"]}
    logits = model(batch["pixels"], params=variables).logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean(), logits


def _vit_loss(model: Any, params: Params, batch: Batch) -> LossAndOutputs:
    logits = model(batch["pixels"], params=params).logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean(), logits


def _transcription_loss(model: Any, params: Params, batch: Batch) -> LossAndOutputs:
    tokens = batch["tokens"]
    logits = model(batch["sound"], tokens[:, :-1], params=params).logits
    return _token_loss(logits, tokens[:, 1:], jnp.ones_like(tokens[:, 1:]))


class _NumpyWithOldClip:
    """`jax.numpy` for the T5 module alone, which calls `clip` with a keyword that JAX removed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    @staticmethod
    def clip(x: jax.Array, a_max: int) -> jax.Array:
        return jnp.clip(x, max=a_max)


modeling_flax_t5.jnp = _NumpyWithOldClip()


@dataclasses.dataclass(frozen=True)
class _Task:
    flax_class: str
    batch: Callable[[str, Sequence[str]], Batch]
    loss: Callable[[Any, Params, Batch], LossAndOutputs]
    samples: Callable[[str], Sequence[Batch]] | None = None


_GPT2 = _Task("FlaxGPT2LMHeadModel", _tokenize, _next_token_loss)
_T5 = _Task("FlaxT5ForConditionalGeneration", _tokenize_halves, _continuation_loss)
_BERT = _Task("FlaxBertModel", _tokenize_halves, _similarity_loss)
_LLAMA = _Task("FlaxLlamaForCausalLM", _tokenize, _next_token_loss)
_DISTILBERT = _Task("FlaxDistilBertModel", _tokenize_halves, _similarity_loss)
# Its error has a heavy tail over images, so a batch's error is that of its one worst image.
_VIT = _Task("FlaxViTForImageClassification", _photos, _vit_loss, _single_views)
_WHISPER = _Task("FlaxWhisperForConditionalGeneration", _vowels, _transcription_loss)
_RESNET = _Task("FlaxResNetForImageClassification", _photos, _classification_loss)

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", _GPT2),
    "gpt2": ("openai-community/gpt2", _GPT2),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", _LLAMA),
    "t5-small": ("google-t5/t5-small", _T5),
    "flan-t5-small": ("google/flan-t5-small", _T5),
    "flan-t5-base": ("google/flan-t5-base", _T5),
    "all-MiniLM-L6-v2": ("sentence-transformers/all-MiniLM-L6-v2", _BERT),
    "e5-small-v2": ("intfloat/e5-small-v2", _BERT),
    "distilbert": ("distilbert/distilbert-base-uncased", _DISTILBERT),
    "vit-base": ("google/vit-base-patch16-224", _VIT),
    "whisper-tiny": ("openai/whisper-tiny", _WHISPER),
    "whisper-base": ("openai/whisper-base", _WHISPER),
    "resnet-50": ("microsoft/resnet-50", _RESNET),
}
