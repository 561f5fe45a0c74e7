"""Optax's wrappers in pairs around and inside ours: each trains as float32 does, or is refused."""

import itertools
import random

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import error, normal
from optimizers.runs import BF16, drifting, moved, run, step

import jmp_rewrite as amp

master = amp.with_master_weights
HALF = {"w": normal(0, 4, 8, scale=0.05).astype(BF16), "v": normal(1, 8, scale=0.05).astype(BF16)}
FULL = optax.tree.cast(HALF, jnp.float32)
ADAM = optax.adam(1e-5)


def named(name):
    """A mask of the parameter with this name, or of the one array that `flatten` makes."""
    is_named = lambda path, _: path[0].key == name if path else name == "w"
    return lambda tree: jax.tree.map_with_path(is_named, tree)


def inject(inner, **options):
    make = lambda decay: optax.chain(optax.scale(1 - decay), inner)
    return optax.inject_hyperparams(make, **options)(decay=0.999)


HARMLESS = {
    "clip first": lambda o: optax.chain(optax.clip(1.0), o),
    "named chain": lambda o: optax.named_chain(("a", optax.zero_nans()), ("b", o)),
    "identity after": lambda o: optax.chain(o, optax.identity()),
    "masks": lambda o: optax.chain(
        optax.masked(o, named("w")), optax.masked(optax.set_to_zero(), named("v"))
    ),
    "partition": lambda o: optax.partition({True: o, False: optax.set_to_zero()}, named("w")),
    "MultiSteps": lambda o: optax.MultiSteps(o, 2).gradient_transformation(),
    "jit": lambda o: optax.GradientTransformation(o.init, jax.jit(o.update)),
    "inject float32": lambda o: inject(o, hyperparam_dtype=jnp.float32),
}
HARMFUL = {
    "scale after": lambda o: optax.chain(o, optax.scale(0.5)),
    "named scale after": lambda o: optax.named_chain(("a", o), ("b", optax.scale(0.5))),
    "masked scale after": lambda o: optax.chain(o, optax.masked(optax.scale(0.5), named("w"))),
    "moments first": lambda o: optax.chain(optax.scale_by_rms(0.999), o),
    "inject": inject,
    "flatten": optax.flatten,
    "apply_if_finite": lambda o: optax.apply_if_finite(o, 3),
    "conditionally_mask": lambda o: optax.conditionally_mask(o, lambda i: i % 2 == 0),
    "conditionally_transform": lambda o: optax.conditionally_transform(o, lambda i: i >= 0),
    "schedule_free": lambda o: optax.contrib.schedule_free(o, 1e-5),
    "split complex": optax.contrib.split_real_and_imaginary,
}
WRAPPERS = HARMLESS | HARMFUL
BETWEEN = HARMLESS | {"loss scaling": amp.with_loss_scaling}


def sample(pairs, count):
    """A seeded few, of which the first two are quick tests. Each compiles two runs."""
    chosen = random.Random(0).sample(list(pairs), count)
    return chosen[:2] + [pytest.param(*pair, marks=pytest.mark.slow) for pair in chosen[2:]]


def trace(optimizer):
    jax.eval_shape(lambda p: step(optimizer, p, optimizer.init(p), p), HALF)


def assert_trains_as_float32(build, names="w"):
    expected, _ = run(build(lambda optimizer: optimizer), FULL, drifting(12, FULL))
    weights = amp.master_weights(*run(build(master), HALF, drifting(12, FULL)))
    for name in names:
        assert error(moved(weights, FULL)[name], moved(expected, FULL)[name]) < 0.02


@pytest.mark.parametrize("harmful", HARMFUL)
def test_a_harmful_wrapper_is_refused_behind_any_other(harmful):
    for between in BETWEEN.values():
        with pytest.raises(ValueError, match=r"Reorder them: with_master_weights\("):
            trace(HARMFUL[harmful](between(master(optax.sgd(1.0)))))


@pytest.mark.parametrize("outer", BETWEEN)
def test_harmless_wrappers_are_accepted_in_any_order(outer):
    for inner in HARMLESS.values():
        trace(BETWEEN[outer](inner(master(optax.sgd(1.0)))))


@pytest.mark.parametrize(("outer", "inner"), sample(itertools.product(BETWEEN, HARMLESS), 8))
def test_a_pair_around(outer, inner):
    assert_trains_as_float32(lambda ours: BETWEEN[outer](HARMLESS[inner](ours(ADAM))))


@pytest.mark.parametrize(("outer", "inner"), sample(itertools.product(WRAPPERS, WRAPPERS), 8))
def test_a_pair_inside(outer, inner):
    assert_trains_as_float32(lambda ours: ours(WRAPPERS[outer](WRAPPERS[inner](ADAM))))


def test_each_link_of_a_chain_may_have_master_weights_of_its_own():
    link = lambda ours, name: optax.masked(ours(ADAM), named(name))
    assert_trains_as_float32(lambda ours: optax.chain(link(ours, "w"), link(ours, "v")), "wv")
    with pytest.raises(ValueError, match="would change its updates"):
        trace(optax.chain(link(master, "w"), link(master, "w")))
