"""A tiny Llama as the hub has them, and what it should compute, in NumPy."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

WORDS = ["?", "one", "two", "three", "four", "five", "six", "seven"]
# The keys' and the values' matrices are too small to be quantized, and the others are not.
LAYERS, WIDTH, HEADS, KEY_HEADS, HIDDEN, VOCABULARY = 2, 64, 4, 2, 96, 72
SIZE = WIDTH // HEADS
CONFIG = dict(
    model_type="llama",
    hidden_size=WIDTH,
    intermediate_size=HIDDEN,
    num_hidden_layers=LAYERS,
    num_attention_heads=HEADS,
    num_key_value_heads=KEY_HEADS,
    vocab_size=VOCABULARY,
    rope_theta=100,
    rope_scaling=None,
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
    torch_dtype="bfloat16",
)
INDEX = "model.safetensors.index.json"


def write_model(folder, dtype=jnp.bfloat16, seed=0, **settings):
    """Returns its tensors."""
    config = CONFIG | settings
    layer = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    layer |= {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (KEY_HEADS * SIZE, WIDTH) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")}
    layer["mlp.down_proj"] = WIDTH, HIDDEN
    shapes = {f"model.layers.{i}.{name}": s for i in range(LAYERS) for name, s in layer.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = VOCABULARY, WIDTH
    normal = np.random.default_rng(seed).normal
    tensors = {f"{n}.weight": normal(len(s) == 1, 0.12, s).astype(dtype) for n, s in shapes.items()}
    tokenizer = dict(version="1.0", added_tokens=[], pre_tokenizer=dict(type="Whitespace"))
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer["model"] = dict(type="WordLevel", vocab=vocabulary, unk_token="?")
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tensors


def edit_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def read_tensors(folder):
    return {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}


def split_into_shards(folder):
    """Two shards and an index, in place of the one file."""
    tensors = read_tensors(folder)
    (folder / "model.safetensors").unlink()
    index = {name: f"model-{i % 2 + 1}-of-2.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps(dict(weight_map=index)))


def reference_logits(tensors, tokens):
    """The published architecture, a head at a time, with rotations as complex products."""
    arrays = {name.removesuffix(".weight"): x.astype(float) for name, x in tensors.items()}
    norm = lambda x, name: x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * arrays[name]
    turns = np.exp(1j * np.outer(range(len(tokens)), 100 ** -np.arange(0, 1, 2 / SIZE)))
    rotate = lambda x: (x[:, : SIZE // 2] + 1j * x[:, SIZE // 2 :]) * turns
    x = arrays["model.embed_tokens"][tokens]
    for i in range(LAYERS):
        dense = lambda x, name, i=i: x @ arrays[f"model.layers.{i}.{name}_proj"].T
        h = norm(x, f"model.layers.{i}.input_layernorm")
        q, k, v = (dense(h, f"self_attn.{name}").reshape(len(x), -1, SIZE) for name in "qkv")
        heads = []
        for head in range(HEADS):
            group = head * KEY_HEADS // HEADS
            scores = (rotate(q[:, head]) @ rotate(k[:, group]).conj().T).real / SIZE**0.5
            weights = np.tril(np.exp(scores))
            heads.append(weights / weights.sum(1, keepdims=True) @ v[:, group])
        x = x + dense(np.hstack(heads), "self_attn.o")
        h = norm(x, f"model.layers.{i}.post_attention_layernorm")
        gate = dense(h, "mlp.gate")
        x = x + dense(gate / (1 + np.exp(-gate)) * dense(h, "mlp.up"), "mlp.down")
    return norm(x, "model.norm") @ arrays.get("lm_head", arrays["model.embed_tokens"]).T
