"""Compiles and runs the steps of a race that are written in JAX."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from benchmarks import checkpoints, steps, timing
from benchmarks.models import Model, named
from benchmarks.models.base import Batch
from benchmarks.models.layers import Tree
from benchmarks.report import Case, Figures

_TRACING = threading.Lock()  # Only compiling gains from threads.
_BACKGROUND = ThreadPoolExecutor()


def prepare(case: Case, tiny: bool, seconds: float) -> Callable[[], Figures]:
    """Compiles the case, and returns what measures it. Until then the device holds none of it."""
    model = named(case[0], tiny)
    with _TRACING:
        step = steps.build(model, *case[1:])
        run = jax.jit(step.run, donate_argnums=step.donate).lower(*step.shapes(model))
        init = jax.jit(step.init, donate_argnums=step.donate).lower(step.parameter_shapes(model))
        source = _source_of_parameters(model, step.bits)
    run, init, parameters = run.compile(), init.compile(), source.result()

    def measure() -> Figures:
        state, batch = init(parameters()), jax.device_put(model.batch())
        figures = timing.measure(runner(run, state, batch, bool(step.donate)), seconds)
        return figures | Figures(peak_bytes=_peak_bytes(run))

    return measure


def runner(step: Callable[..., Tree], state: Tree, batch: Batch, has_state: bool) -> timing.Run:
    """With `has_state`, the step returns its new state and a loss."""

    def run(count: int) -> float | None:
        nonlocal state
        previous = None
        for _ in range(count):
            result = step(state, batch)
            if has_state:
                state, result = result
            # One step stays queued. More would each hold their outputs in device memory.
            jax.block_until_ready(previous)
            previous = result
        jax.block_until_ready(previous)
        return float(previous) if has_state else None

    return run


@functools.cache
def _source_of_parameters(model: Model, bits: int) -> Future[Callable[[], Tree]]:
    """Float32 models are small, and come from NumPy so that PyTorch starts from the same values."""
    if bits < 32:
        return _BACKGROUND.submit(checkpoints.weights.lower(model, bits).compile)
    return _BACKGROUND.submit(lambda: functools.partial(jax.device_put, model.init()))


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    """All that XLA allocates for the step. The device's own counter cannot be reset in between."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes
