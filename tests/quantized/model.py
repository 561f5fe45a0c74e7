"""A small scanned model with a table, a head, norms and biases."""

import jax
import jax.numpy as jnp
from helpers import normal
from jax import lax

import jmp_rewrite as amp

LAYERS = dict(up=normal(0, 2, 64, 128) / 8, down=normal(1, 2, 128, 64) / 11, bias=normal(2, 2, 128))
PARAMS = dict(table=normal(3, 100, 64), head=normal(4, 64, 600) / 8, layers=LAYERS)
TOKENS = jnp.arange(16) * 6


def model(p, tokens, shift=0):
    def layer(x, w):
        hidden = jax.nn.gelu((jax.nn.standardize(x) + shift) @ w["up"] + w["bias"])
        return x + hidden @ w["down"], None

    return lax.scan(layer, p["table"][tokens], p["layers"])[0] @ p["head"]


def with_up(up):
    return PARAMS | dict(layers=LAYERS | dict(up=up))


def formats(tree):
    leaves = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, amp.Quantized))
    name = lambda path: jax.tree_util.keystr(path, simple=True, separator="/")
    return {name(path): x.bits for path, x in leaves if isinstance(x, amp.Quantized)}
