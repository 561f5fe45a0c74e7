"""Generates from a Llama, a token at a time, with a cache in the dtype of the matmuls."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jmp_rewrite as amp
from jmp_rewrite.examples.llama import Params
from jmp_rewrite.examples.llama_config import LlamaConfig


def generate(
    config: LlamaConfig,
    params: Params,
    prompt: Sequence[int],
    count: int,
    dtype: str,
    choose: Callable[[jax.Array], jax.Array] = jnp.argmax,
) -> list[int]:
    """The prompt, and then up to `count` tokens, which `choose` picks from their logits."""
    model = config.model
    decode = jax.jit(amp.autocast(model.decode, dtype=dtype, half_inputs=True), donate_argnums=1)
    shape = model.cache_shape(params, len(prompt) + count)
    cache = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
    tokens, start = list(prompt), 0
    for _ in tqdm(range(count), unit="token", leave=False):
        logits, cache = decode(params, cache, np.array([tokens[start:]]), start)
        if (token := int(choose(logits))) in config.end_tokens:
            break
        start = len(tokens)
        tokens.append(token)
    return tokens
