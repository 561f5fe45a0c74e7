"""Moves a published Llama to the device a layer at a time, so that the host never holds it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jmp_rewrite as amp
from jmp_rewrite.examples.llama import Params
from jmp_rewrite.examples.llama_config import Place
from jmp_rewrite.examples.published import Published


def load(published: Published, shapes: Params, bits: int | None = None) -> Params:
    """The weights, in the dtypes of `shapes`. With `bits`, the matrices are quantized instead."""
    config = published.config
    of_one_layer = {key: x.update(shape=(1, *x.shape[1:])) for key, x in shapes["layers"].items()}
    small_model = shapes | dict(layers=of_one_layer)
    tokens = np.zeros((1, 33), np.int32)  # Only for tracing, so any length will do.

    def convert(key: str, values: np.ndarray | Params) -> Params:
        if bits:  # The model's other arrays are given as shapes, and only these are quantized.
            quantize = amp.quantize_inputs(config.model.loss, bits=bits)
            values = quantize(small_model | {key: values}, tokens)[0][key]
        cast = lambda like, x: x if isinstance(x, amp.Quantized) else jnp.asarray(x, like.dtype)
        return jax.tree.map(cast, shapes[key], values)

    stacks = None
    with tqdm(desc="loading", total=config.layer_count, unit="layer") as bar:
        outer = {key: convert(key, published.read(Place(key))) for key in shapes if key != "layers"}
        for i in range(config.layer_count):
            read = lambda key, i=i: published.read(Place(key, i)).T[None]
            layer = convert("layers", {key: read(key) for key in shapes["layers"]})
            if stacks is None:
                empty = lambda x: jnp.zeros((config.layer_count, *x.shape[1:]), x.dtype)
                stacks = jax.tree.map(empty, layer)
            # Without the wait, layers would queue up in memory.
            stacks = jax.block_until_ready(_with_layer(stacks, layer, i))
            bar.update()
    return outer | dict(layers=stacks)


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stacks: Params, layer: Params, index: int) -> Params:
    write = lambda stack, x: jax.lax.dynamic_update_slice_in_dim(stack, x, index, 0)
    return jax.tree.map(write, stacks, layer)
