"""A token of a Llama on this CPU, from weights in bfloat16, 8 bits and 4 bits.

    python -m benchmarks.decoding [--llama-cpp DIRECTORY]

Each time is the fastest of many short turns, which the variants take in one process.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jmp_rewrite as amp
from benchmarks.models import Llama
from benchmarks.models.layers import Tree, embed, linear, rms_norm
from benchmarks.models.llama import cached_attention, swiglu
from jmp_rewrite._kernels import cpu_extension

MODEL = Llama(batch_size=1, length=128)  # 401 MB in bfloat16.
FORMATS = {"bfloat16": "BF16", "8 bits": "Q8_0", "4 bits": "Q4_0"}  # And llama.cpp's nearest.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_TOKENS = 4  # In a turn.


def decode_list(params: Tree, caches: Tree, token: jax.Array, position: jax.Array) -> Tree:
    """`Llama.decode`, with a list of layers in place of the stacks."""
    x, updated = embed(params["tokens"], token, None), []
    for attention, mlp, cache in zip(params["attention"], params["mlp"], caches, strict=True):
        x, cache = cached_attention(attention, x, cache, position, None)
        x = swiglu(mlp, x, None)
        updated.append(cache)
    return linear(params["head"], rms_norm(params["norm"], x, None), None), updated


def unstacked(tree: Tree) -> list[Tree]:
    return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(MODEL.layers)]


def random_weights(shapes: Tree) -> Tree:
    """Time does not depend on the values, so codes are drawn at random and not made by rounding."""
    rng = np.random.default_rng(0)

    def floats(x: jax.ShapeDtypeStruct, size: float) -> np.ndarray:
        return np.resize((size * rng.uniform(-1, 1, 10_007)).astype(x.dtype), x.shape)

    def fill(x: jax.ShapeDtypeStruct | amp.Quantized) -> np.ndarray | amp.Quantized:
        if not isinstance(x, amp.Quantized):
            return floats(x, 0.05)
        codes = np.resize(rng.integers(256, size=10_007).astype(x.codes.dtype), x.codes.shape)
        return dataclasses.replace(x, codes=codes, scales=floats(x.scales, 1e-4))

    return jax.tree.map(fill, shapes, is_leaf=lambda x: isinstance(x, amp.Quantized))


def stepper(
    decode: Callable[..., Tree], params: Tree, cache: Tree, rows: int
) -> Callable[[], None]:
    """A function that decodes one token."""
    step = jax.jit(amp.autocast(decode, dtype="bfloat16", half_inputs=True), donate_argnums=1)
    params, cache, *rest = jax.device_put((params, cache, np.ones((rows, 1), np.int32), 64))

    def run() -> None:
        nonlocal cache
        _, cache = jax.block_until_ready(step(params, cache, *rest))

    return run


def steppers(name: str, rows: int) -> list[Callable[[], None]]:
    """With a list of layers, and under `scan`."""
    model = dataclasses.replace(MODEL, batch_size=rows)
    shapes = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), model.shapes()[0])
    if name != "bfloat16":
        decode = amp.autocast(model.decode, dtype="bfloat16", half_inputs=True)
        shapes = amp.quantize_inputs(decode, bits=int(name[0]))(shapes, *model.decoding_shapes())[0]
    params = random_weights(shapes)
    cache = tuple(np.zeros(x.shape, x.dtype) for x in model.decoding_shapes()[0])
    layers = params | {block: unstacked(params[block]) for block in ("attention", "mlp")}
    return [
        stepper(decode_list, layers, unstacked(cache), rows),
        stepper(model.decode, params, cache, rows),
    ]


def write_gguf(path: Path) -> None:
    """A model of the same shapes, for llama.cpp."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(MODEL.layers)
    writer.add_context_length(MODEL.length)
    writer.add_embedding_length(MODEL.width)
    writer.add_feed_forward_length(MODEL.hidden)
    writer.add_head_count(MODEL.heads)
    writer.add_head_count_kv(MODEL.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(MODEL.vocabulary)
    writer.add_tokenizer_model("none")
    params = random_weights(MODEL.shapes()[0])
    arrays = dict(token_embd=params["tokens"].T, output=params["head"], output_norm=params["norm"])
    for block, prefix in ("attention", "attn"), ("mlp", "ffn"):
        for name, stack in params[block].items():
            name = "output" if name == "out" else name
            arrays |= {f"blk.{i}.{prefix}_{name}": x for i, x in enumerate(stack)}
    for name, x in arrays.items():
        writer.add_tensor(f"{name}.weight", x.reshape(x.shape[::-1]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds(programs: Path, rounds: int) -> dict[str, float]:
    """Its output layer keeps 8 bits, as ours does."""
    run = lambda name, *args: subprocess.run(
        [programs / name, *map(str, args)], check=True, capture_output=True
    )
    found = {}
    with tempfile.TemporaryDirectory() as directory:
        wide, narrow = Path(directory, "wide.gguf"), Path(directory, "narrow.gguf")
        write_gguf(wide)
        for name, kind in FORMATS.items():
            head = "BF16" if kind == "BF16" else "Q8_0"
            run("llama-quantize", "--pure", "--output-tensor-type", head, wide, narrow, kind)
            options = "-p", 0, "-n", 1, "-d", 64, "-r", rounds * _TOKENS, "-t", _CORES
            (result,) = json.loads(run("llama-bench", "-m", narrow, "-o", "json", *options).stdout)
            found[name] = min(result["samples_ns"]) / 1e9
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--rows", type=int, default=1, help="sequences that are decoded together")
    parser.add_argument(
        "--llama-cpp", type=Path, help="where llama-bench is; it needs the package gguf too"
    )
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, under `taskset` with one core"
    )
    options = parser.parse_args(argv)
    if options.llama_cpp and (options.rows != 1 or options.cpu_time):
        parser.error("llama-bench times one sequence by the clock. Leave out --rows, --cpu-time.")
    jax.config.update("jax_platforms", "cpu")
    kernel = next(iter(cpu_extension.instruction_sets()), "no")
    print(f"Run on {_CORES} cores with the {kernel} kernel; JAX {jax.__version__}\n")

    variants = [steppers(name, options.rows) for name in FORMATS]
    clock = time.process_time if options.cpu_time else time.perf_counter
    seconds = lambda run: min(timeit.repeat(run, timer=clock, repeat=_TOKENS, number=1))
    turns = [[[seconds(run) for run in pair] for pair in variants] for _ in range(options.rounds)]
    ours = np.min(turns, 0)
    theirs = llama_cpp_seconds(options.llama_cpp, options.rounds) if options.llama_cpp else {}
    columns = ["a list of layers", "under `scan`", *(["llama.cpp"] if theirs else [])]
    print(f"| weights | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name, times in zip(FORMATS, ours, strict=True):
        times = [*times, *([theirs[name]] if theirs else [])]
        cells = (f"{t * 1e3:.1f} ms, {ours[0, 0] / t:.2f}x" for t in times)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
