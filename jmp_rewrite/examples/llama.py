"""A Llama in plain float32 JAX, and a reader for published ones. It knows nothing of precision."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Params = dict[str, Any]  # Each array of "layers" is stacked along its first axis.
Cache = tuple[jax.Array, jax.Array]  # Keys and values, stacked likewise.

# Each array of a layer, and its name in a published file.
LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    "mlp_norm": "post_attention_layernorm",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


class Llama(NamedTuple):
    head_size: int
    rope_theta: float = 1e4
    epsilon: float = 1e-5

    def loss(self, params: Params, tokens: jax.Array) -> jax.Array:
        """The mean cross entropy of each token given those before it."""
        x, _ = self.layers(params, params["table"][tokens[:, :-1]])
        return self.loss_of_stream(params, x, tokens[:, 1:])

    def loss_of_stream(self, params: Params, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = self.logits(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def decode(
        self, params: Params, cache: Cache, tokens: jax.Array, start: int
    ) -> tuple[jax.Array, Cache]:
        """The logits of what follows `tokens`, which go on from position `start`."""
        x, cache = self.layers(params, params["table"][tokens], cache, start)
        return self.logits(params, x[:, -1]), cache

    def cache_shape(self, params: Params, length: int) -> tuple[int, ...]:
        layers, _, width = params["layers"]["k"].shape
        return layers, 1, length, width // self.head_size, self.head_size

    def layers(
        self, params: Params, x: jax.Array, cache: Cache | None = None, start: int = 0
    ) -> tuple[jax.Array, Any]:
        positions = start + jnp.arange(x.shape[1])

        def layer(x: jax.Array, weights_and_cache: tuple[Params, Any]) -> tuple[jax.Array, Any]:
            w, cache = weights_and_cache
            h = self.norm(x) * w["attention_norm"]
            q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, self.head_size) for name in "qkv")
            q, k = self.rotate(q, positions), self.rotate(k, positions)
            if cache is None:
                h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            else:
                write = lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 1)
                k, v = cache = write(cache[0], k), write(cache[1], v)
                visible = jnp.arange(k.shape[1]) <= positions[:, None]
                h = jax.nn.dot_product_attention(q, k, v, mask=visible)
            x += h.reshape(*x.shape[:2], -1) @ w["o"]
            h = self.norm(x) * w["mlp_norm"]
            return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], cache

        return jax.lax.scan(layer, x, (params["layers"], cache))

    def logits(self, params: Params, x: jax.Array) -> jax.Array:
        head = params.get("head", params["table"])
        return jnp.einsum("...d,vd->...v", self.norm(x) * params["norm"], head)

    def norm(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + self.epsilon)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        half = self.head_size // 2
        angles = positions[:, None, None] * self.rope_theta ** (-jnp.arange(half) / half)
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def load(name_or_folder: str) -> tuple[Llama, Params, Any]:
    """Reads a Llama and its tokenizer from a folder, or by name from the Hugging Face hub.

    The weights are NumPy arrays, in the dtype that they were published in.
    """
    folder = Path(name_or_folder)
    if not folder.is_dir():
        files = ["config.json", "tokenizer.json", "model*.safetensors"]
        folder = Path(snapshot_download(name_or_folder, allow_patterns=files))
    for pattern in ("config.json", "tokenizer.json", "model*.safetensors"):
        if not any(folder.glob(pattern)):
            raise ValueError(f"{name_or_folder} has no {pattern}.")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    model = _model(config)
    stored = {}
    for path in folder.glob("model*.safetensors"):
        stored.update(load_file(path))

    def stack(name: str) -> np.ndarray:
        layers = range(config["num_hidden_layers"])
        return np.stack([stored.pop(f"model.layers.{i}.{name}.weight").T for i in layers])

    params = dict(
        table=stored["model.embed_tokens.weight"],
        layers={ours: stack(theirs) for ours, theirs in LAYER_NAMES.items()},
        norm=stored["model.norm.weight"],
    )
    if not config.get("tie_word_embeddings"):
        params["head"] = stored["lm_head.weight"]
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From tokenizers 1.0, only a compiled one encodes. transformers 4 holds it below that.
    return model, params, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _model(config: dict[str, Any]) -> Llama:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    settings = config | dict(rope_type=rope.get("rope_type", rope.get("type", "default")))
    supported = dict(
        model_type="llama",
        hidden_act="silu",
        rope_type="default",
        attention_bias=False,
        mlp_bias=False,
    )
    for key, value in supported.items():
        if settings.get(key, value) != value:
            raise ValueError(
                f"This example reads models with {key}={value!r}, and this one has "
                f"{settings[key]!r}."
            )
    return Llama(
        head_size=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        rope_theta=float(rope.get("rope_theta", config.get("rope_theta", 1e4))),
        epsilon=config["rms_norm_eps"],
    )
