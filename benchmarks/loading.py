"""The time and the memory that quantizing a memory-mapped checkpoint takes, at two sizes.

    python -m benchmarks.loading

Each size runs in a process of its own. Memory is anonymous resident pages, which Linux reports: the
mapped file's are the kernel's to drop.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jmp_rewrite as amp

WIDTH = 4096
MIB = 2**20


def anonymous_bytes() -> int:
    (kibibytes,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def quantize(path: Path, layers: int, bits: int) -> tuple[float, int, int]:
    """Seconds, the result's bytes, and the most that the process grew by."""
    stack = np.memmap(path, jnp.bfloat16, "r", shape=(layers, WIDTH, WIDTH))
    x = jnp.ones((8, WIDTH))
    model = lambda stack, x: jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]
    samples, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    result, _ = jax.block_until_ready(amp.quantize_inputs(model, bits=bits)(stack, x))
    done.set()
    return time.perf_counter() - start, result.nbytes, max(samples) - samples[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4, help="of the smaller checkpoint")
    smaller = parser.parse_args().layers
    layer = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), "f4").astype(jnp.bfloat16)
    print("| bfloat16 file, MiB | bits | seconds | result, MiB | peak beyond the result, MiB |")
    print("| ---: " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "weights")).open("wb") as file:
            for _ in range(10 * smaller):
                layer.tofile(file)
        for bits, layers in ((b, n * smaller) for b in (8, 4) for n in (1, 10)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, size, peak = pool.submit(quantize, path, layers, bits).result()
            cells = layers * layer.nbytes / MIB, bits, seconds, size / MIB, (peak - size) / MIB
            print("| {:.0f} | {} | {:.1f} | {:.0f} | {:.0f} |".format(*cells), flush=True)


if __name__ == "__main__":
    main()
