"""Whatever a function does to its NNX arguments, it does under the wrappers too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import TOLERANCE, error, normal, products

import jmp_rewrite as amp

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

X = normal(0, 8, 6)
OPT_STATE = amp.with_loss_scaling(optax.sgd(0.1), 16).init(X)
half = amp.autocast(dtype="float16")


def both(fun):
    return amp.scaled(half(fun), OPT_STATE)


class Block(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.linear = nnx.Linear(
            6, 6, kernel_init=lambda *_: normal(seed, 6, 6, scale=0.5), rngs=rngs
        )
        self.norm = nnx.BatchNorm(6, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


class Box(nnx.Module, pytree=False):
    def __init__(self, value):
        self.value = nnx.Cache(value)


def stack():
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), Block(0), Block(1))


def call(model, x):
    return model(x)


def numbers(tree):
    is_key = lambda x: jnp.issubdtype(jnp.asarray(x).dtype, jax.dtypes.prng_key)
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def assert_same_effect(actual_fun, expected_fun, make=Block):
    """Two calls each, so that the second sees what the first one left."""
    actual, expected = make(), make()
    for _ in range(2):
        assert error(actual_fun(actual, X), expected_fun(expected, X)) < TOLERANCE["float16"]
    assert nnx.graphdef(actual) == nnx.graphdef(expected)
    for a, e in zip(numbers(nnx.state(actual)), numbers(nnx.state(expected)), strict=True):
        assert not isinstance(a, jax.core.Tracer)
        assert np.allclose(a, e, atol=1e-2)
    return actual


def sow(model, x):
    model.sow(nnx.Intermediate, "seen", model(x))
    return model.seen.get_value()[-1]


def switch_mode(model, x):
    y = model(x)
    model.eval()
    return y


def add_array(model, x):
    model.cache = model(x)
    return model.cache


def add_data(model, x):
    model.cache = nnx.data({"y": model(x)})
    model.empty = nnx.data(None)
    return model.cache["y"]


def add_module(model, x):
    model.extra = nnx.BatchNorm(6, rngs=nnx.Rngs(1))
    model.extra.scale = model.norm.scale
    return model.extra(model(x))


def add_shared_variable(model, x):
    model.first = model.linear.second = nnx.Cache(model(x))
    return model.first[...]


def add_plain_object(model, x):
    model.box = Box(model(x))
    model.box.owner = model.norm
    return model.box.value[...]


def delete(model, x):
    if hasattr(model, "dropout"):
        del model.dropout
    return model.norm(model.linear(x))


def tie(model, x):
    model.norm.bias = model.linear.bias
    return model(x)


def set_metadata(model, x):
    model.linear.kernel.set_metadata(tag="seen")
    return model(x)


def append(model, x):
    if not hasattr(model, "history"):
        model.history = nnx.List()
    model.history.append(nnx.Cache(model(x)))
    return model.history[0][...]


CHANGES = [call, sow, switch_mode, add_array, add_data, add_module, add_shared_variable]
CHANGES += [add_plain_object, delete, tie, set_metadata, append]


@pytest.mark.parametrize("fun", CHANGES)
def test_changes_reach_the_original(fun):
    assert_same_effect(both(fun), fun)


TRANSFORMS = {
    "jit": (nnx.jit, Block),
    "remat": (nnx.remat, Block),
    "grad": (lambda f: nnx.grad(lambda m, x: jnp.sum(f(m, x) * X)), Block),
    "vmap": (functools.partial(nnx.vmap, in_axes=(0, None)), stack),
    "scan": (functools.partial(nnx.scan, in_axes=(0, nnx.Carry), out_axes=nnx.Carry), stack),
}


@pytest.mark.sweep
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_nnx_transforms(name, inside):
    transform, make = TRANSFORMS[name]
    mixed = both(transform(call)) if inside else transform(both(call))
    assert_same_effect(mixed, transform(call), make)
    assert set(products(lambda x: mixed(make(), x), X)) == {"float16"}


class Decorated(Block):
    @half
    def __call__(self, x):
        return super().__call__(x)


WAYS = {
    "model": lambda m, x: both(m)(x),
    "model under jit": lambda m, x: nnx.jit(call)(half(m), x),
    "bound method": lambda m, x: both(m.__call__)(x),
    "partial": lambda m, x: both(functools.partial(call, m))(x),
    "keyword": lambda m, x: both(call)(x=x, model=m),
    "container": lambda m, x: both(lambda d: d["m"][0](x))({"m": [m]}),
}


@pytest.mark.parametrize("way", WAYS)
def test_ways_to_pass_a_model(way):
    assert_same_effect(WAYS[way], call)
    assert products(lambda x: WAYS[way](Block(), x), X) == ["float16"]


def test_a_decorated_call_method():
    assert_same_effect(call, Block.__call__, Decorated)
    assert products(lambda x: Decorated()(x), X) == ["float16"]


def test_one_object_under_two_names_is_updated_through_both():
    fun = lambda a, b, mean, x: b(a(x)) + mean[...]
    assert_same_effect(
        lambda m, x: both(fun)(m, m, m.norm.mean, x), lambda m, x: fun(m, m, m.norm.mean, x)
    )


def test_a_returned_argument_is_the_original():
    model = Block()
    _, returned, mean = both(lambda m: (m(X), m, m.norm.mean))(model)
    assert returned is model and mean is model.norm.mean


def test_a_model_created_inside_is_returned_whole():
    def create(x):
        model = Block()
        tie(model, x)
        return model

    model = both(create)(X)
    assert model.norm.bias is model.linear.bias
    assert error(model(X), create(X)(X)) < TOLERANCE["float16"]


def test_rngs_as_an_argument_advance():
    draw = lambda rngs, x: x @ rngs.normal((6, 6))
    assert_same_effect(both(draw), draw, lambda: nnx.Rngs(0))


def test_a_model_that_is_only_read_may_belong_to_an_outer_trace():
    model = Block()
    model.eval()
    grad = lambda fun: jax.jit(jax.grad(lambda x: jnp.sum(fun(model, x) ** 2)))(X)
    assert 0 < error(grad(both(call)), grad(call)) < TOLERANCE["float16"]


@pytest.mark.parametrize("how", ["closure", "outer trace"])
def test_an_update_that_cannot_be_kept_raises(how):
    model = Block()
    fun = half(lambda x: model(x)) if how == "closure" else jax.jit(lambda x: half(call)(model, x))
    with pytest.raises(Exception, match="trace level"):
        fun(X)
    assert error(numbers(nnx.state(model)), numbers(nnx.state(Block()))) == 0


def test_variables_that_hold_refs():
    def make():
        model = Block()
        model.norm.mean = nnx.BatchStat(jnp.zeros(6), ref=True)
        return model

    actual, expected = make(), make()
    both(call)(actual, X), call(expected, X)
    assert error(actual.norm.mean[...], expected.norm.mean[...]) < TOLERANCE["float16"]
