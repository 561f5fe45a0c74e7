"""A Llama with optional LoRA adapters, in plain float32 JAX. It knows nothing of precision."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

# "table", "layers" and "norm", a "head" unless it is tied to the table, and any "adapters".
# Each array of "layers" and of "adapters" is stacked along its first axis.
Params = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]  # Keys and values, stacked likewise.


class Rope(NamedTuple):
    """Rotary position embeddings, whose frequencies may be scaled down for a longer context."""

    theta: float = 1e4
    factor: float = 1.0
    # As in Llama 3.1: wavelengths below the first are kept, and those above the second are scaled
    # in full. Without them, all are.
    wavelengths: tuple[float, float] | None = None

    def frequencies(self, head_size: int) -> np.ndarray:
        plain = self.theta ** -(np.arange(0, head_size, 2) / head_size)
        scaled = plain / self.factor
        if self.wavelengths:
            high, low = 2 * np.pi / np.array(self.wavelengths)
            scaled += (plain - scaled) * np.interp(plain, [low, high], [0, 1])
        return scaled.astype(np.float32)


class Llama(NamedTuple):
    head_size: int
    rope: Rope = Rope()
    epsilon: float = 1e-5

    def loss(self, params: Params, tokens: jax.Array) -> jax.Array:
        """The mean cross entropy of each token given those before it."""
        x, _ = self.layers(params, tokens[:, :-1])
        logits = self.logits(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def decode(
        self, params: Params, cache: Cache, tokens: jax.Array, start: int
    ) -> tuple[jax.Array, Cache | None]:
        """The logits of what follows `tokens`, which go on from position `start`."""
        x, updated = self.layers(params, tokens, cache, start)
        return self.logits(params, x[:, -1]), updated

    def cache_shape(self, params: Params, length: int) -> tuple[int, ...]:
        layers, _, width = params["layers"]["k"].shape
        return layers, 1, length, width // self.head_size, self.head_size

    def layers(
        self, params: Params, tokens: jax.Array, cache: Cache | None = None, start: int = 0
    ) -> tuple[jax.Array, Cache | None]:
        positions = start + jnp.arange(tokens.shape[1])

        def layer(
            x: jax.Array, slices: tuple[Params, Params, Cache | None]
        ) -> tuple[jax.Array, Cache | None]:
            weights, adapters, cache = slices

            @jax.named_scope("dense")  # For a policy's globs.
            def dense(x: jax.Array, name: str) -> jax.Array:
                y = x @ weights[name]
                return y + x @ adapters[name]["a"] @ adapters[name]["b"] if adapters else y

            h = self.norm(x) * weights["attention_norm"]
            q, k, v = (dense(h, name).reshape(*tokens.shape, -1, self.head_size) for name in "qkv")
            q, k = self.rotate(q, positions), self.rotate(k, positions)
            if cache is None:
                h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            else:
                write = lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 1)
                k, v = cache = write(cache[0], k), write(cache[1], v)
                visible = jnp.arange(k.shape[1]) <= positions[:, None]
                h = jax.nn.dot_product_attention(q, k, v, mask=visible)
            x += dense(h.reshape(*tokens.shape, -1), "o")
            h = self.norm(x) * weights["mlp_norm"]
            return x + dense(jax.nn.silu(dense(h, "gate")) * dense(h, "up"), "down"), cache

        stacks = params["layers"], params.get("adapters", {}), cache
        return jax.lax.scan(layer, params["table"][tokens], stacks)

    def logits(self, params: Params, x: jax.Array) -> jax.Array:
        head = params.get("head", params["table"])
        return jnp.einsum("...d,vd->...v", self.norm(x) * params["norm"], head)

    def norm(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + self.epsilon)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        angles = positions[:, None, None] * self.rope.frequencies(self.head_size)
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def new_adapters(params: Params, rank: int) -> Params:
    """One for each matrix of each layer. `b` is zero, so the model starts unchanged."""
    rng = np.random.default_rng(0)

    def adapter(layers: int, inputs: int, outputs: int) -> dict[str, np.ndarray]:
        a = rng.uniform(-1, 1, (layers, inputs, rank)) / np.sqrt(inputs)
        return dict(a=a.astype(np.float32), b=np.zeros((layers, rank, outputs), np.float32))

    return {name: adapter(*w.shape) for name, w in sorted(params["layers"].items()) if w.ndim == 3}
