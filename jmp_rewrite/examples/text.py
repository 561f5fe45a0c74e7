"""A small float32 transformer that learns Python's manual, then writes from a half cache."""

import functools
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jmp_rewrite as amp

LAYERS, WIDTH, HEADS, LENGTH, CHARACTERS = 2, 64, 2, 64, 128
BATCH_SIZE, STEPS = 16, 400

Params = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values.


class Trained(NamedTuple):
    params: Params
    test_loss: float


def load_text() -> np.ndarray:
    """The language reference that `help()` shows, which ships with Python."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    return np.frombuffer(" ".join(words).encode("ascii", "ignore"), np.uint8).astype(np.int32)


def init_params() -> Params:
    rng = np.random.default_rng(0)
    matrix = lambda *shape: jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32)
    shapes = dict(qkv=(1, 3), out=(1, 1), up=(1, 4), down=(4, 1))
    layers = [
        {k: matrix(m * WIDTH, n * WIDTH) for k, (m, n) in shapes.items()} for _ in range(LAYERS)
    ]
    tables = dict(characters=matrix(CHARACTERS, WIDTH), positions=matrix(LENGTH, WIDTH))
    return {name: 8 * x for name, x in tables.items()} | dict(
        layers=layers, head=matrix(WIDTH, CHARACTERS)
    )


def predict(
    params: Params, tokens: jax.Array, cache: Cache | None = None, start: Any = 0
) -> tuple[jax.Array, Cache]:
    """The logits of each next character. With a cache, `tokens` go on from position `start`."""
    dense, norm = jax.named_call(jnp.matmul, name="dense"), jax.nn.standardize
    positions, new_cache = start + jnp.arange(tokens.shape[1]), []
    x = params["characters"][tokens] + params["positions"][positions]
    for i, layer in enumerate(params["layers"]):
        q, k, v = jnp.split(
            dense(norm(x), layer["qkv"]).reshape(*tokens.shape, 3 * HEADS, -1), 3, 2
        )
        if cache:
            k, v = cache[i][0].at[:, positions].set(k), cache[i][1].at[:, positions].set(v)
            new_cache.append((k, v))
        visible = jnp.arange(k.shape[1]) <= positions[:, None]
        x += dense(
            jax.nn.dot_product_attention(q, k, v, mask=visible).reshape(x.shape), layer["out"]
        )
        x += dense(jax.nn.relu(dense(norm(x), layer["up"])), layer["down"])
    return norm(x) @ params["head"], new_cache


def loss_fn(params: Params, text: jax.Array) -> jax.Array:
    logits, _ = predict(params, text[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def train(policy: amp.Policy, steps: int = STEPS) -> Trained:
    loss = amp.autocast(loss_fn, policy=policy)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def step(params: Params, opt_state: Any, batch: jax.Array) -> tuple[Params, Any]:
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    text = load_text()
    rows = text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rng = np.random.default_rng(0)
    test_set, train_set = np.split(rng.permutation(rows), [256])
    params = init_params()
    opt_state = optimizer.init(params)
    for _ in tqdm(range(steps), desc=f"text, {policy.dtype:<11}", unit="step"):
        params, opt_state = jax.block_until_ready(
            step(params, opt_state, rng.choice(train_set, BATCH_SIZE))
        )
    return Trained(params, float(jax.jit(loss)(params, test_set)))


def generate(params: Params, prompt: str) -> str:
    """Samples a line, from weights and a cache that are stored in bfloat16."""
    decode = amp.autocast(predict, dtype="bfloat16", half_inputs=True)
    empty = functools.partial(jnp.zeros, (1, LENGTH, HEADS, WIDTH // HEADS))
    cache = [(empty(), empty()) for _ in range(LAYERS)]
    params, _, cache, _ = amp.cast_inputs(decode)(params, jnp.zeros((1, 1), int), cache, 0)
    step, rng, line = (
        jax.jit(decode, donate_argnums=2),
        np.random.default_rng(0),
        list(prompt.encode()),
    )
    for position in range(LENGTH - 1):
        logits, cache = step(params, np.array([line[position : position + 1]]), cache, position)
        if position + 1 == len(line):
            line.append(int(np.argmax(2 * np.asarray(logits) + rng.gumbel(size=CHARACTERS))))
    return bytes(line).decode()
