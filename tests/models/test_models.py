"""The benchmarks' models, at their tiny sizes."""

import dataclasses
import functools

import jax
import pytest
from helpers import TOLERANCE, error, products

import jmp_rewrite as amp
from benchmarks import steps
from benchmarks.models import TINY

# A router is float32, and a rounding can change its choices. The other GPTs differ only in size.
ALL_HALF = [name for name in TINY if name != "experts" and not name.startswith("gpt-")]


def parameters(model):
    # Rounding flips the ReLUs whose input is near zero, by hand too, and in so small a model the
    # flips would drown every other error. Shifting the norms leaves few inputs there.
    def shift(path, x):
        return x + 2 if jax.tree_util.keystr(path).endswith("['norm']['bias']") else x

    return jax.tree.map_with_path(shift, model.init())


def run(fun, *args):
    return jax.jit(fun, compiler_options={"xla_backend_optimization_level": 0})(*args)


@functools.cache
def loss_and_gradients(model, dtype="float32"):
    loss = lambda params, batch: model.loss(params, batch)[0]
    if dtype != "float32":
        loss = amp.autocast(loss, dtype=dtype)
    return run(jax.value_and_grad(loss), parameters(model), model.batch())


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in ALL_HALF),
        ("revnet56", "float16"),
        ("gpt", "float16"),
    ],
)
def test_autocast_stays_near_float32(name, dtype):
    loss, grads = loss_and_gradients(TINY[name], dtype)
    exact_loss, exact_grads = loss_and_gradients(TINY[name])
    assert error(loss, exact_loss) < TOLERANCE[dtype] / 10
    assert 0 < error(grads, exact_grads) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("name", "change"),
    [("revnet56", dict(reversible=False)), ("gpt", dict(jit_blocks=False, checkpoint=True))],
)
def test_recomputing_activations_keeps_the_gradients(name, change):
    other = dataclasses.replace(TINY[name], **change)
    assert error(loss_and_gradients(TINY[name])[1], loss_and_gradients(other)[1]) < 1e-4


@pytest.mark.parametrize("name", ALL_HALF)
def test_a_train_step_has_only_half_products_and_lowers_for_tpu(name):
    step = steps.build(TINY[name], "train", "autocast-bf16")
    jitted, shapes = jax.jit(step.run), step.shapes(TINY[name])
    assert set(products(jitted, *shapes)) == {"bfloat16"}
    assert "bf16" in jitted.trace(*shapes).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("variant", ["by-hand", "jmp"])
@pytest.mark.parametrize("name", ALL_HALF)
def test_the_baselines_have_only_half_products(name, variant):
    step = steps.build(TINY[name], "apply", variant)
    assert set(products(step.run, *step.shapes(TINY[name]))) == {"bfloat16"}


def test_a_batch_s_moments_serve_as_running_ones():
    model = TINY["revnet56"]

    def logits(params, images):
        training, moments = model.apply(params, images)
        return training[:1], model.apply(params, images[:1], moments)[0]

    training, inference = run(logits, model.init(), model.batch()[0])
    assert error(inference, training) < 1e-5
