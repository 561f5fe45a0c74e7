"""Runs of an optimizer on gradients that do not depend on the weights, so only it differs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import as_planned, normal

import jmp_rewrite as amp

BF16 = jnp.bfloat16
SHAPE = (16, 128)
HALF = {"w": normal(0, *SHAPE, scale=0.05).astype(BF16), "scale": jnp.ones(8)}
FULL = optax.tree.cast(HALF, jnp.float32)


def both(optimizer, bits=32):
    return amp.with_master_weights(amp.with_8bit_state(optimizer), bits=bits)


def drifting(steps, like=FULL):
    """A fixed direction plus as much noise, in values that bfloat16 holds."""
    draw = lambda p: normal(1, *p.shape) + normal(2, steps, *p.shape)
    return jax.tree.map(lambda p: np.asarray(draw(p)).astype(BF16).astype(np.float32), like)


def step(optimizer, params, state, grads, **extra_args):
    updates, state = optimizer.update(
        optax.tree.cast_like(grads, params), state, params, **extra_args
    )
    return optax.apply_updates(params, updates), state


def run(optimizer, params, gradients, state=None):
    """The parameters and the state after a step for each of the stacked `gradients`."""

    @as_planned
    def scan(params, state, gradients):
        start = params, optimizer.init(params) if state is None else state
        return jax.lax.scan(lambda c, g: (step(optimizer, *c, g), None), start, gradients)[0]

    return scan(params, state, gradients)


def moved(weights, start=FULL):
    return jax.tree.map(lambda w, s: np.asarray(w, np.float64) - np.asarray(s), weights, start)


def assert_same_bits(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(e).tobytes()
