"""A small float32 Llama that learns Python's manual, then writes from a half cache."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from tqdm import tqdm

import jmp_rewrite as amp
from jmp_rewrite.examples import corpus, generation, llama_config
from jmp_rewrite.examples.llama import Params

LENGTH, BATCH_SIZE, STEPS = 64, 16, 400
_SIZES = dict(vocab_size=128, hidden_size=64, intermediate_size=128)
CONFIG = llama_config.parse(_SIZES | dict(num_hidden_layers=2, num_attention_heads=2))


class Trained(NamedTuple):
    params: Params
    test_loss: float


def init_params() -> Params:
    rng = np.random.default_rng(0)

    def init(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if "norm" in jax.tree_util.keystr(path):
            return np.ones(like.shape, np.float32)
        return rng.normal(0, like.shape[-2] ** -0.5, like.shape).astype(np.float32)

    return jax.device_put(jax.tree.map_with_path(init, CONFIG.shapes))


def train(policy: amp.Policy, steps: int = STEPS) -> Trained:
    loss = amp.autocast(CONFIG.model.loss, policy=policy)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def step(
        params: Params, opt_state: optax.OptState, batch: jax.Array
    ) -> tuple[Params, optax.OptState]:
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    text = " ".join(corpus.python_manual().split()).encode("ascii", "ignore")
    rows = corpus.split_rows(list(text), LENGTH, test_rows=256)
    params = init_params()
    opt_state = optimizer.init(params)
    for i in tqdm(range(1, steps + 1), desc=f"text, {policy.dtype:<11}", unit="step"):
        batch = rows.batch(i, BATCH_SIZE)
        params, opt_state = jax.block_until_ready(step(params, opt_state, batch))
    return Trained(params, float(jax.jit(loss)(params, rows.test)))


def generate(params: Params, prompt: str) -> str:
    """Samples a line, from weights and a cache that are stored in bfloat16."""
    start, rng = list(prompt.encode()), np.random.default_rng(0)
    params, _ = amp.cast_inputs(CONFIG.model.loss, dtype="bfloat16")(params, np.array([start]))
    sample = lambda logits: (2 * logits + rng.gumbel(size=logits.shape)).argmax()
    line = generation.generate(CONFIG, params, start, LENGTH - len(start), "bfloat16", sample)
    return bytes(line).decode()
