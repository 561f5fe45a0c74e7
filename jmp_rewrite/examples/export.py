"""Writes a tuned Llama as transformers publishes one, in float32 and with its adapters merged.

Rounding to bfloat16 would lose most of a small update.
"""

import functools
import json
import math
import shutil
from pathlib import Path

import huggingface_hub as hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save_file
from tqdm import tqdm

import jmp_rewrite as amp
from jmp_rewrite.examples.llama import Params
from jmp_rewrite.examples.published import COMPANIONS, CONFIG, INDEX, Published, read_json

SHARD_BYTES = 10**9  # The host holds one shard at a time, and the device one array.


def make_folder(folder: Path) -> None:
    """Call it before training, so that a bad path costs nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"--export {folder} is not empty. Delete it, or name another folder.")


def export(
    folder: Path, source: Published, params: Params, opt_state: optax.OptState | None = None
) -> None:
    """`opt_state` is that of `with_master_weights`, if it holds a part of these weights."""
    shapes = source.config.tensors
    places = {place.name: place for place in shapes}
    split = hub.split_state_dict_into_shards_factory(
        places,
        get_storage_size=lambda place: 4 * math.prod(shapes[place]),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    # save_file writes an array's memory as it lies, whatever its strides.
    merged = lambda name: np.ascontiguousarray(_merged(*places[name], params, opt_state))
    for shard, names in tqdm(split.filename_to_tensors.items(), desc="exporting", unit="shard"):
        save_file({name: merged(name) for name in names}, folder / shard, dict(format="pt"))
    if split.is_sharded:
        index = dict(metadata=split.metadata, weight_map=split.tensor_to_filename)
        (folder / INDEX).write_text(json.dumps(index, indent=2), "utf-8")
    for name in COMPANIONS:
        if (source.folder / name).exists():
            shutil.copyfile(source.folder / name, folder / name)
    # It comes last, so an export that was cut short does not load.
    config = read_json(source.folder / CONFIG) | dict(dtype="float32", torch_dtype="float32")
    (folder / CONFIG).write_text(json.dumps(config, indent=2), "utf-8")


@functools.partial(jax.jit, static_argnums=0)
def _merged(
    key: str, layer: int | None, params: Params, opt_state: optax.OptState | None
) -> jax.Array:
    """One published tensor. Under `jit`, no other is computed."""
    if opt_state is not None:
        params = amp.master_weights(params, opt_state)
    if layer is None:
        return amp.dequantize(params[key]).astype(jnp.float32)
    stacks = params["layers"][key], params.get("adapters", {}).get(key)
    weight, adapter = jax.tree.map(lambda stack: stack[layer], stacks)
    # An adapter was trained beside the quantized weight, and not beside the published one.
    weight = amp.dequantize(weight).astype(jnp.float32)
    if adapter:
        weight += jnp.matmul(adapter["a"], adapter["b"], precision="highest")
    return weight.T
