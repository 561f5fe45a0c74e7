"""What a published Llama's config.json says: the model, and each tensor's name and shape."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_rewrite.examples.llama import Llama, Params, Rope

_PUBLISHED_NAMES = {
    "table": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
# The first of each is what a config means by leaving it out.
_SUPPORTED: dict[str, list[object]] = dict(
    model_type=["llama"],
    hidden_act=["silu", "swish"],
    attention_bias=[False],
    mlp_bias=[False],
    rope_type=["default", "linear", "llama3"],
    partial_rotary_factor=[1],
)


class Place(NamedTuple):
    """Where a published tensor is in `Params`. One of a layer is stored transposed."""

    key: str
    layer: int | None = None

    @property
    def name(self) -> str:
        prefix = "" if self.layer is None else f"model.layers.{self.layer}."
        return f"{prefix}{_PUBLISHED_NAMES[self.key]}.weight"


class LlamaConfig(NamedTuple):
    model: Llama
    shapes: Params  # A float32 `jax.ShapeDtypeStruct` for each array.
    context_length: int
    end_tokens: list[int]

    @property
    def layer_count(self) -> int:
        return self.shapes["layers"]["q"].shape[0]

    @property
    def tensors(self) -> dict[Place, tuple[int, ...]]:
        """The shape that each is published in."""
        outer = {Place(key): x.shape for key, x in self.shapes.items() if key != "layers"}
        return outer | {
            Place(key, layer): stack.shape[1:][::-1]
            for layer in range(self.layer_count)
            for key, stack in self.shapes["layers"].items()
        }


def parse(config: dict[str, Any]) -> LlamaConfig:
    """Refuses what `Llama` does not compute. Defaults are those of transformers."""
    if config.get("quantization_config") or config.get("quantization"):
        raise ValueError(
            "config.json describes a quantized model. Use the one that it was made from, "
            "with --lora and --bits to quantize it here."
        )
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = config | dict(rope_type=rope.get("type")) | rope
    settings = {key: value for key, value in given.items() if value is not None}
    for key, values in _SUPPORTED.items():
        if settings.get(key, values[0]) not in values:
            raise ValueError(
                f"config.json has {key}={settings[key]!r}, and this example computes only "
                f"{' or '.join(map(repr, values))}. Choose another --model, or extend llama.py."
            )
    try:
        head_size = settings.get("head_dim") or (
            settings["hidden_size"] // settings["num_attention_heads"]
        )
        return LlamaConfig(
            Llama(head_size, _rope(settings), settings.get("rms_norm_eps", 1e-6)),
            _shapes(settings, head_size),
            settings.get("max_position_embeddings", 2048),
            jax.tree.leaves(settings.get("eos_token_id")),
        )
    except KeyError as error:
        raise ValueError(f"config.json has no {error}. Restore the published file.") from None


def _rope(settings: dict[str, Any]) -> Rope:
    theta, kind = float(settings.get("rope_theta", 1e4)), settings.get("rope_type", "default")
    if kind == "llama3":
        context = settings["original_max_position_embeddings"]
        wavelengths = context / settings["high_freq_factor"], context / settings["low_freq_factor"]
        return Rope(theta, settings["factor"], wavelengths)
    return Rope(theta, settings["factor"] if kind == "linear" else 1.0)


def _shapes(settings: dict[str, Any], head_size: int) -> Params:
    width, hidden = settings["hidden_size"], settings["intermediate_size"]
    heads = settings["num_attention_heads"]
    queries, keys = heads * head_size, settings.get("num_key_value_heads", heads) * head_size
    array = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    stack = lambda *shape: array(settings["num_hidden_layers"], *shape)
    layers = dict(
        attention_norm=stack(width),
        q=stack(width, queries),
        k=stack(width, keys),
        v=stack(width, keys),
        o=stack(queries, width),
        mlp_norm=stack(width),
        gate=stack(width, hidden),
        up=stack(width, hidden),
        down=stack(hidden, width),
    )
    shapes = dict(table=array(settings["vocab_size"], width), layers=layers, norm=array(width))
    if not settings.get("tie_word_embeddings"):
        shapes["head"] = array(settings["vocab_size"], width)
    return shapes
