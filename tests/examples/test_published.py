"""Checkpoints are read as they are published, or refused before their weights are downloaded."""

import json
import re
import shutil
import types

import huggingface_hub as hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from huggingface_hub.errors import EntryNotFoundError
from safetensors.numpy import save_file
from tiny_llama import INDEX, VOCABULARY, WIDTH, WORDS, edit_json, split_into_shards, write_model

import jmp_rewrite as amp
from jmp_rewrite.examples import finetune, loading
from jmp_rewrite.examples.llama_config import Place
from jmp_rewrite.examples.published import open_model

QUERY, TABLE, HEAD = Place("q", 1).name, Place("table").name, Place("head").name
REPO = "someone/tiny"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def cache(folder, tmp_path, monkeypatch):
    """Stands in for the hub, which serves `folder` by any name. Downloads arrive here."""
    cache = tmp_path / "commit"
    cache.mkdir()

    def snapshot_download(repo, allow_patterns, revision="commit"):
        assert revision == "commit"
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, cache)
        return str(cache)

    def header(repo, shard, revision):
        if not (folder / shard).exists():
            raise EntryNotFoundError(shard)
        entries = safetensors.deserialize((folder / shard).read_bytes())
        return types.SimpleNamespace(tensors={k: types.SimpleNamespace(**x) for k, x in entries})

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "parse_safetensors_file_metadata", header)
    return cache


def with_tensors(changes):
    def edit(folder, tensors):
        kept = {name: x for name, x in (tensors | changes).items() if x is not None}
        save_file(kept, folder / "model.safetensors")

    return edit


def with_config(**settings):
    return lambda folder, _: edit_json(folder / "config.json", **settings)


def without(name):
    return lambda folder, _: (folder / name).unlink()


def with_text(name, text):
    return lambda folder, _: (folder / name).write_text(text)


def without_a_shard(folder, _):
    split_into_shards(folder)
    (folder / "model-2-of-2.safetensors").unlink()


def with_a_wrong_index(folder, _):
    split_into_shards(folder)
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map=index | {TABLE: "model-2-of-2.safetensors"})


def cut_short(folder, _):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


square = lambda dtype: np.ones((WIDTH, WIDTH), dtype)
FAULTS = {
    "model_type='gpt2'": with_config(model_type="gpt2"),
    "hidden_act='gelu'": with_config(hidden_act="gelu"),
    "attention_bias=True": with_config(attention_bias=True),
    "rope_type='yarn'": with_config(rope_scaling=dict(type="yarn", factor=2)),
    "rope_type='dynamic'": with_config(rope_parameters=dict(rope_type="dynamic", factor=2)),
    "partial_rotary_factor=0.5": with_config(rope_parameters=dict(partial_rotary_factor=0.5)),
    "has no 'factor'": with_config(rope_scaling=dict(rope_type="linear")),
    "has no 'vocab_size'": with_config(vocab_size=None),
    "a quantized model.*--bits": with_config(quantization_config=dict(quant_method="gptq")),
    "stored as I8.*--bits": with_tensors({QUERY: square(np.int8)}),
    "stored as F8_E4M3": with_tensors({QUERY: square(jnp.float8_e4m3fn)}),
    f"has no {QUERY}": with_tensors({QUERY: None}),
    f"has no {TABLE}": with_a_wrong_index,
    "has no model.layers.2.* .and 8 more": with_config(num_hidden_layers=3),
    "has no lm_head.*tie_word_embeddings to true": with_config(tie_word_embeddings=False),
    "has model.layers.1.* leave out": with_config(num_hidden_layers=1),
    "has .*q_proj.bias": with_tensors({QUERY.replace("weight", "bias"): np.ones(WIDTH, "f4")}),
    r"shape \(32, 64\).*implies \(64, 64\)": with_config(num_key_value_heads=None),
    "has no model-2-of-2.safetensors.*incomplete": without_a_shard,
    "has no model.safetensors.*Only safetensors": without("model.safetensors"),
    "has no tokenizer.json": without("tokenizer.json"),
    "has no config.json": without("config.json"),
    "config.json is not JSON": with_text("config.json", "{"),
    "tokenizer.json cannot be read": with_text("tokenizer.json", "{}"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_before_the_download(folder, cache, message):
    FAULTS[message](folder, write_model(folder))
    for name in (str(folder), REPO):
        with pytest.raises(ValueError, match=message):
            open_model(name)
    assert not any(cache.glob("*.safetensors"))


@pytest.mark.parametrize("damage", [cut_short, with_text("model.safetensors", "version https:")])
def test_a_damaged_shard_is_refused(folder, damage):
    damage(folder, write_model(folder))
    with pytest.raises(ValueError, match=r"is damaged.*git lfs pull"):
        open_model(str(folder))


def test_a_name_that_is_nowhere_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is not a folder"):
        open_model(str(tmp_path / "missing"))  # The hub's client refuses it without a request.


@pytest.mark.parametrize("flag", ["--length=4000", "--prompt=", "--model=someone/else", "--lora=2"])
def test_flags_are_checked_before_the_download(folder, cache, tmp_path, flag):
    write_model(folder)
    checkpoints = finetune.Checkpoints(tmp_path / "run")
    checkpoints.require({"--model": REPO, "--lora": None})
    checkpoints.save(1, dict(x=np.ones(1)))
    (tmp_path / "text").write_text("one " * 2000)
    flags = [f"--model={REPO}", f"--text={tmp_path / 'text'}", f"--checkpoints={tmp_path / 'run'}"]
    with pytest.raises(ValueError, match=flag.partition("=")[0]):
        finetune.prepare(finetune.make_parser().parse_args([*flags, flag]))
    assert not any(cache.glob("*.safetensors"))
    finetune.prepare(finetune.make_parser().parse_args(flags))
    assert any(cache.glob("*.safetensors"))


def assert_reads(name, tensors):
    source = open_model(name)
    source.download()
    np.testing.assert_equal({p.name: source.read(p) for p in source.config.tensors}, tensors)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_stray_files_are_neither_read_nor_downloaded(folder, cache, is_sharded):
    tensors = write_model(folder)
    strays = ["model-old.safetensors", "model_z.safetensors", "consolidated.safetensors"]
    if is_sharded:
        split_into_shards(folder)
        strays.append("model.safetensors")
    for stray in strays:
        save_file({QUERY: square(np.float32)}, folder / stray)
    assert_reads(str(folder), tensors)
    assert_reads(REPO, tensors)
    assert not any((cache / stray).exists() for stray in strays)


@pytest.mark.parametrize("form", ["both names", "the head's name", "with frequencies"])
def test_other_forms_of_the_same_model(folder, form):
    tensors = write_model(folder)
    changes = {
        "both names": {HEAD: tensors[TABLE]},
        "the head's name": {HEAD: tensors[TABLE], TABLE: None},
        "with frequencies": {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")},
    }
    with_tensors(changes[form])(folder, tensors)
    assert_reads(str(folder), tensors)


def test_a_tied_head_that_differs_is_refused(folder):
    write_model(folder, tie_word_embeddings=False)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(ValueError, match="but they differ"):
        open_model(str(folder)).download()


def test_the_fingerprint_follows_the_model_and_not_its_files(folder):
    fingerprint = lambda: open_model(str(folder)).fingerprint()
    tensors = write_model(folder)
    original = fingerprint()
    with_tensors({QUERY: -tensors[QUERY]})(folder, tensors)
    assert fingerprint() != original
    write_model(folder, rope_theta=50)
    assert fingerprint() != original
    write_model(folder)
    split_into_shards(folder)
    assert fingerprint() == original


def test_a_tokenizer_neither_truncates_nor_pads(folder):
    write_model(folder)
    truncation = dict(direction="Right", max_length=16, strategy="LongestFirst", stride=0)
    padding = dict(strategy=dict(Fixed=16), direction="Right", pad_to_multiple_of=None)
    padding |= dict(pad_id=0, pad_type_id=0, pad_token="?")
    edit_json(folder / "tokenizer.json", truncation=truncation, padding=padding)
    tokenizer = open_model(str(folder)).tokenizer
    assert tokenizer.encode("one two " * 50) == [1, 2] * 50
    assert (tokenizer.encode("three"), tokenizer.start) == ([3], [])


def test_a_tokenizer_does_not_drop_merges_at_random(folder):
    write_model(folder)
    model = dict(type="BPE", dropout=0.9, vocab=dict(a=0, b=1, ab=2), merges=["a b"])
    edit_json(folder / "tokenizer.json", model=model)
    assert open_model(str(folder)).tokenizer.encode("ab " * 20) == [2] * 20


def test_start_tokens_are_kept_apart_and_end_tokens_left_out(folder):
    write_model(folder)
    ends = dict(type="BertProcessing", cls=["seven", 7], sep=["six", 6])
    edit_json(folder / "tokenizer.json", post_processor=ends)
    tokenizer = open_model(str(folder)).tokenizer
    assert (tokenizer.start, tokenizer.encode("one two")) == ([7], [1, 2])


def test_a_token_beyond_the_table_is_refused(folder):
    write_model(folder)
    vocabulary = {word: i for i, word in enumerate([*WORDS, *(f"w{i}" for i in range(VOCABULARY))])}
    edit_json(
        folder / "tokenizer.json", model=dict(type="WordLevel", vocab=vocabulary, unk_token="?")
    )
    with pytest.raises(ValueError, match="'w64' the id 72"):
        open_model(str(folder)).tokenizer.encode("one w64")


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_quantizing_a_layer_at_a_time_is_the_same_as_all_at_once(folder, bits, monkeypatch, capsys):
    write_model(folder)
    source = open_model(str(folder))
    shapes, quantize_inputs, layers_given = source.config.shapes, amp.quantize_inputs, set()
    quantize = quantize_inputs(source.config.model.loss, bits=bits, keep=["layers/k", "layers/v"])
    expected, _ = quantize(loading.load(source, shapes), np.zeros((2, 9), np.int32))

    def watched(*args, **kwargs):
        def quantize(params, tokens):
            layers_given.update(x.shape[0] for x in params["layers"].values())
            return quantize_inputs(*args, **kwargs)(params, tokens)

        return quantize

    monkeypatch.setattr(amp, "quantize_inputs", watched)
    capsys.readouterr()
    actual = loading.load(source, shapes, bits)
    assert not re.search(r"quantizing[^\r\x1b]*\n", capsys.readouterr().err)  # No bar is left.
    assert (actual["layers"]["down"].bits, actual["table"].bits, layers_given) == (bits, 8, {1})
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
