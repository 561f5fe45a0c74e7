"""Forms of a matmul on this CPU, cast by hand and under `autocast`, against float32.

    python -m benchmarks.product_forms

It prints each one's speed as a multiple of float32's, from the fastest of many short turns.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jmp_rewrite as amp
from benchmarks import steps
from benchmarks.models import GPT
from jmp_rewrite._devices import cpu_has_bfloat16_units

Run = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Form:
    fun: Callable[..., jax.Array]
    shapes: tuple[tuple[int, ...], ...]
    stored: str = "bfloat16"  # The dtype in which the half variants get the operands.


FORMS = {
    "`a @ b`": Form(jnp.matmul, ((1024, 1024), (1024, 1024))),
    "`a.T @ b`": Form(lambda a, b: a.T @ b, ((1024, 1024), (1024, 1024))),
    "`a @ b.T`": Form(lambda a, b: a @ b.T, ((1024, 1024), (1024, 1024))),
    "one row, `x @ w`": Form(jnp.matmul, ((1, 1, 2048), (2048, 8192))),
    "one row, `x @ w.T`": Form(lambda x, w: x @ w.T, ((1, 1, 2048), (8192, 2048))),
    "one row, float32 `w`": Form(jnp.matmul, ((1, 1, 2048), (2048, 8192)), "float32"),
    "4 rows": Form(jnp.matmul, ((4, 1, 2048), (2048, 8192))),
    "4 rows, float32 `w`": Form(jnp.matmul, ((4, 1, 2048), (2048, 8192)), "float32"),
}
DECODER = GPT(batch_size=1, length=16, layers=2, vocabulary=8192)


def form_runs(form: Form) -> list[Run]:
    rng = np.random.default_rng(0)
    wide = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in form.shapes]
    stored = [x.astype(form.stored) for x in wide]
    by_hand = lambda *operands: form.fun(*(x.astype(jnp.bfloat16) for x in operands))
    ours = amp.autocast(form.fun, dtype="bfloat16", half_inputs=True)
    return [_run(form.fun, wide), _run(by_hand, stored), _run(ours, stored)]


def decoder_runs() -> list[Run]:
    built = (steps.build(DECODER, "decode", v) for v in ("float32", "by-hand", "autocast-bf16"))
    params = DECODER.init()
    return [_run(step.run, (step.init(params), DECODER.batch())) for step in built]


def _run(fun: Callable[..., Any], args: Any) -> Run:
    compiled, args = jax.jit(fun), jax.device_put(args)
    return lambda: jax.block_until_ready(compiled(*args))


def print_row(name: str, runs: list[Run], options: argparse.Namespace) -> None:
    clock = time.process_time if options.cpu_time else time.perf_counter

    def seconds(run: Run) -> float:
        run()  # XLA frees a program's temporaries late, which would count against the next one.
        start = clock()
        run()
        return clock() - start

    turns = [list(map(seconds, runs)) for _ in range(options.rounds)]
    plain, by_hand, ours = np.min(turns, 0)
    print(
        f"| {name} | {plain * 1e3:.3g} | {plain / by_hand:.2f} | {plain / ours:.2f} |", flush=True
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, under `taskset` with one core"
    )
    options = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")
    units = "with" if cpu_has_bfloat16_units() else "without"
    print(f"Run on a CPU {units} bfloat16 instructions; JAX {jax.__version__}\n")
    print("| form | float32, ms | by hand | `autocast` |\n| --- | ---: | ---: | ---: |")
    for name, form in FORMS.items():
        print_row(name, form_runs(form), options)
    print_row(f"a GPT decoding {DECODER.length} tokens", decoder_runs(), options)


if __name__ == "__main__":
    main()
