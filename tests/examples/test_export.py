"""An export, read back, is the tuned model."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error
from tiny_llama import CONFIG, INDEX, read_tensors, reference_logits, write_model

import jmp_rewrite as amp
from jmp_rewrite.examples import export, llama, loading
from jmp_rewrite.examples.published import open_model


@pytest.mark.parametrize("bits", [None, 4])
def test_merged_adapters_give_the_same_logits(tmp_path, bits):
    write_model(tmp_path / "model")
    source = open_model(str(tmp_path / "model"))
    params = loading.load(source, source.config.shapes, bits)
    rng, tokens, model = np.random.default_rng(0), np.array([1, 5, 2, 7]), source.config.model
    noise = lambda x: rng.normal(0, 0.05, x.shape).astype(np.float32)
    params["adapters"] = jax.tree.map(noise, llama.new_adapters(params, 4))
    export.make_folder(folder := tmp_path / "export")
    export.export(folder, source, params)

    logits = jax.jit(lambda p: model.logits(p, model.layers(p, tokens[None])[0])[0])
    assert (
        error(reference_logits(read_tensors(folder), tokens), logits(amp.dequantize(params))) < 1e-5
    )
    config = json.loads((folder / "config.json").read_text())
    assert config == CONFIG | dict(dtype="float32", torch_dtype="float32")
    assert open_model(str(folder)).tokenizer.encode("two") == [2]


def test_shards_hold_the_bits_that_only_the_optimizer_has(tmp_path, monkeypatch):
    write_model(tmp_path / "model", np.float32, tie_word_embeddings=False)
    source = open_model(str(tmp_path / "model"))

    @jax.jit
    def split(weights):
        params = optax.tree.cast(weights, jnp.bfloat16)
        return amp.set_master_weights(
            params, amp.with_master_weights(optax.sgd(1)).init(params), weights
        )

    monkeypatch.setattr(export, "SHARD_BYTES", 50_000)
    export.make_folder(folder := tmp_path / "export")
    export.export(folder, source, *split(loading.load(source, source.config.shapes)))
    np.testing.assert_equal(read_tensors(folder), read_tensors(source.folder))
    assert (folder / INDEX).exists() and open_model(
        str(folder)
    ).fingerprint() == source.fingerprint()
    assert max(path.stat().st_size for path in folder.iterdir()) < 51_000
