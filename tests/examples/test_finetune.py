"""The fine-tuning example, offline, on a tiny Llama that these tests write."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import error
from safetensors.numpy import save_file

from benchmarks import half_weights
from jmp_rewrite.examples import finetune, llama

WORDS = ["?", "one", "two", "three", "four", "five", "six", "seven"]
LAYERS, WIDTH, HEADS, KEY_HEADS, HIDDEN = 2, 32, 4, 2, 48
SIZE = WIDTH // HEADS


def write_model(folder, dtype=jnp.bfloat16, **settings):
    """Writes a model as the hub has them, and returns its arrays."""
    config = dict(model_type="llama", hidden_size=WIDTH, num_hidden_layers=LAYERS, rope_theta=100)
    config |= (
        dict(num_attention_heads=HEADS, rms_norm_eps=1e-5, tie_word_embeddings=True) | settings
    )
    layer = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    layer |= {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (KEY_HEADS * SIZE, WIDTH) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")}
    layer["mlp.down_proj"] = WIDTH, HIDDEN
    shapes = {f"model.layers.{i}.{name}": s for i in range(LAYERS) for name, s in layer.items()}
    shapes |= {"model.embed_tokens": (len(WORDS), WIDTH), "model.norm": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = len(WORDS), WIDTH
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(len(s) == 1, 0.2, s).astype(dtype) for name, s in shapes.items()}
    tokenizer = dict(version="1.0", added_tokens=[], pre_tokenizer=dict(type="Whitespace"))
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer["model"] = dict(type="WordLevel", vocab=vocabulary, unk_token="?")
    folder.mkdir(exist_ok=True)
    save_file({f"{name}.weight": x for name, x in arrays.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return arrays


def reference_logits(arrays, tokens):
    """The published architecture, a head at a time, with rotations as complex products."""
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
    return norm(x, "model.norm") @ arrays["lm_head"].T


def test_the_model_is_the_published_architecture_with_and_without_a_cache(tmp_path):
    arrays = write_model(tmp_path, np.float32, tie_word_embeddings=False)
    model, params, _ = llama.load(str(tmp_path))
    tokens = np.array([[1, 5, 2, 2, 7, 3]])
    expected = reference_logits(arrays, tokens[0])

    @jax.jit
    def both_ways(params):
        cache = 2 * (jnp.zeros(model.cache_shape(params, 8)),)
        _, cache = model.decode(params, cache, tokens[:, :5], 0)
        whole = model.logits(params, model.layers(params, params["table"][tokens])[0])
        return whole[0], model.decode(params, cache, tokens[:, 5:], 5)[0][0]

    assert error(both_ways(params), (expected, expected[-1])) < 1e-5


@pytest.fixture
def flags(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(WORDS[1:] * 40))
    options = dict(model=tmp_path / "model", text=tmp_path / "text", checkpoints=tmp_path / "run")
    options |= {"length": 8, "learning-rate": 1e-2, "prompt": "two three", "new-tokens": 6}
    return [f"--{name}={value}" for name, value in options.items()]


@pytest.mark.slow
def test_it_learns_saves_and_generates(flags, tmp_path, capsys):
    finetune.main([*flags, "--steps=30"])
    output = capsys.readouterr()
    before, after = map(float, re.findall(r"Test loss at step \d+: (.*)", output.out))
    assert before > 2 and after < 0.1
    assert output.out.endswith("two three four five six seven one two\n")
    assert "30/30" in output.err
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["30"]


@pytest.mark.slow
def test_a_resumed_run_is_the_same_as_one_long_run(flags, tmp_path, monkeypatch, capsys):
    trained = []
    monkeypatch.setattr(finetune, "generate", lambda _, params, *a: trained.append(params) or [])
    for more in (["--steps=3"], ["--steps=6"], ["--steps=6", f"--checkpoints={tmp_path / 'b'}"]):
        finetune.main(flags + more)
    assert capsys.readouterr().out.count("Resuming from step 3") == 1
    assert error(trained[0], trained[2]) > 0 and error(trained[1], trained[2]) == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--steps=0", "--steps: must be more than 0"),
        ("--learning-rate=nan", "--learning-rate: must be more than 0"),
        ("--memory-budget=2", "share from 0 to 1"),
        ("--length=100", "shorter --length"),
        ("--text=no/such/file", "No such file"),
        ("--prompt=", "--prompt needs"),
        ("--model=.", "has no config.json"),
    ],
)
def test_bad_flags_are_refused_before_training(flags, flag, message, capsys):
    with pytest.raises(SystemExit):
        finetune.main([*flags, flag])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting", [dict(model_type="gpt2"), dict(rope_scaling=dict(rope_type="llama3"))]
)
def test_another_architecture_is_refused(tmp_path, setting):
    write_model(tmp_path, **setting)
    with pytest.raises(ValueError, match=r"this one has '(gpt2|llama3)'"):
        llama.load(str(tmp_path))


@pytest.mark.slow
def test_the_benchmark_reports_every_variant(tmp_path, monkeypatch, capsys):
    write_model(tmp_path)
    monkeypatch.setattr(half_weights, "SEEDS", 1)
    flags = ["--layers=1", "--steps=10", "--scratch-steps=0", f"--plot={tmp_path / 'a.png'}"]
    half_weights.main([f"--model={tmp_path}", *flags])
    losses = [float(row.split("|")[-2]) for row in capsys.readouterr().out.splitlines()[2:]]
    assert len(losses) == len(half_weights.COLORS) and np.ptp(losses) < 0.5
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
