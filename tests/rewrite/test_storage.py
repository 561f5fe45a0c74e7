"""Loops and `cast_inputs` store an input in half only where the plan would round as much."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_planned, error, normal
from jax import lax

import jmp_rewrite as amp

W, ROWS = normal(0, 16, 16) / 4, np.arange(32).reshape(4, 8)
TABLE = 2000 + normal(1, 32, 16)  # In bfloat16 nothing is left of it but the mean.
SHIFT = jnp.full(16, -2000.0)
layer = lambda x: jnp.tanh(x @ W) @ W
norm = jax.nn.standardize


def rms(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def stream(x, normalize=norm):
    for _ in range(2):
        x = x + layer(normalize(x) * W[0] + W[1]) + W[2]
    return normalize(x)


# Each takes the rows and the table, and removes the mean.
CANCELLING = {
    "a mean is subtracted": lambda x, t: (x - 2000) / 3,
    "a negative mean is added": lambda x, t: x + SHIFT,
    "a folded norm": lambda x, t: x / jnp.sqrt(W[0] ** 2 + 1) + SHIFT / jnp.sqrt(W[0] ** 2 + 1),
    "other rows are subtracted": lambda x, t: x - t[ROWS[0, ::-1]],
    "the negation of other rows is added": lambda x, t: -t[ROWS[1, ::-1]] + x,
    "a norm over the batch": lambda x, t: norm(x, 0, algorithm="stable"),
    "a norm of each row": lambda x, t: norm(x, algorithm="stable"),
    "after a learned correction": lambda x, t: x + layer(0 * x) - 2000,
    "before a stream": lambda x, t: stream(x + SHIFT),
    "a threshold": lambda x, t: jnp.where(x > 2000, W[0], W[1]),
    "a softmax": lambda x, t: jax.nn.softmax(x),
}
# These leave the rows as they are.
DETOURS = [
    lambda x: x[::-1][np.arange(8)[::-1]],
    lambda x: jnp.zeros_like(x).at[np.arange(8)].set(x),
    lambda x: jnp.zeros_like(x).at[np.arange(8)].add(x),
    lambda x: x * 2 / 2,
    lambda x: jnp.maximum(x, 0),
    lambda x: jax.checkpoint(jnp.negative)(-x),
    lambda x: lax.fori_loop(0, 2, lambda _, x: -x, x),
    lambda x: lax.cond(x[0, 0] > 0, lambda x: x, jnp.abs, x),
]


@pytest.mark.parametrize("name", CANCELLING)
def test_raw_features_are_not_rounded(name):
    detours = random.Random(name).sample(DETOURS, 2)

    def f(table, big, rows):
        x = detours[0](detours[1](table[rows]))
        return (layer(CANCELLING[name](x, table)) @ big)[:, :16]

    args = TABLE, normal(2, 16, 64)  # A loop casts a table if it casts a larger array too.
    assert amp.cast_inputs(f, dtype="bf16")(*args, ROWS[0])[0].dtype == "float32"
    looped = lambda *args: lax.map(lambda rows: f(*args, rows), ROWS)
    assert error(as_planned(amp.autocast(looped, dtype="bf16"))(*args), looped(*args)) < 0.03


EMBEDDINGS = {
    "a layer norm": lambda x, t: stream(x),
    "an RMS norm and a factor": lambda x, t: stream(x * 4, rms),
    "scanned layers": lambda x, t: lax.fori_loop(0, 2, lambda _, x: x + layer(norm(x)), x),
    "positions, and a norm before the stream": lambda x, t: stream(norm(x + W[:8]) + W[0]),
    "the position of one token": lambda x, t: stream(x[:1] + W[jnp.arange(1)]),
    "a bag of words": lambda x, t: x.mean(0),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_an_embedding_is_stored_in_half(name):
    f = lambda table: layer(EMBEDDINGS[name](table[ROWS[0]], table))
    assert amp.cast_inputs(f, dtype="bf16")(TABLE)[0].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("stored", "write"),
    [
        ("float32", lambda m, rows: m.at[ROWS[0]].set(0.999 * rows)),
        ("float32", lambda m, rows: m.at[ROWS[0]].set(rows + layer(rows) / 1000)),
        ("float32", lambda m, rows: lax.dynamic_update_slice(m, rows * W[0], (0, 0))),
        ("float32", lambda m, rows: m.at[ROWS[0]].add(1e-3)),
        ("bfloat16", lambda m, rows: m.at[ROWS[1]].set(rows)),
        ("bfloat16", lambda m, rows: m.at[ROWS[0]].set(layer(rows))),
    ],
)
def test_state_that_is_written_back_after_arithmetic_stays_float32(stored, write):
    step = lambda memory: (layer(2 * memory[ROWS[0]]), write(memory, memory[ROWS[0]]))
    assert amp.cast_inputs(step, dtype="bf16")(TABLE)[0].dtype == stored
