"""Inside a stateful method, a wrapper works or says what to wrap instead. It never leaks."""

import jax
import jax.numpy as jnp
import pytest
from helpers import TOLERANCE, error, normal, products

import jmp_rewrite as amp

X, W = normal(0, 8, 6), normal(1, 6, 6)
KEY = jax.random.key(0)
half = amp.autocast(dtype="float16")


def library(name):
    return pytest.fixture(lambda: pytest.importorskip(name, exc_type=ImportError))


nn, hk, keras = library("flax.linen"), library("haiku"), library("keras")


def assert_rewritten(build, params):
    """`build(cast)` is a function of `params` whose values and gradients are right in half."""
    run = lambda cast: jax.value_and_grad(lambda p: jnp.sum(build(cast)(p) ** 2))
    assert error(run(half)(params), run(lambda f: f)(params)) < TOLERANCE["float16"]
    assert set(products(run(half), params)) == {"float16"}


def linen_model(nn, body):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(self, x)

    return Model()


def test_linen_reads_variables_and_keys(nn):
    def model(cast):
        body = lambda x: nn.Dropout(0.5, deterministic=False)(nn.Dense(6)(x))
        return linen_model(nn, lambda self, x: cast(body)(x))

    variables = model(lambda f: f).init(KEY, X)
    assert_rewritten(lambda cast: lambda v: model(cast).apply(v, X, rngs=KEY), variables)


def test_linen_pure_function_in_a_method(nn):
    model = linen_model(nn, lambda self, x: half(jnp.dot)(x, self.param("w", lambda key: W)))
    assert products(model.apply, model.init(KEY, X), X) == ["float16"]


@pytest.mark.parametrize("write", ["param", "batch_stats", "sow", "lifted"])
def test_linen_refuses_writes(nn, write):
    body = {
        "param": lambda self, x: nn.Dense(6)(x),
        "batch_stats": lambda self, x: nn.BatchNorm(use_running_average=False)(x),
        "sow": lambda self, x: self.sow("intermediates", "x", x),
        "lifted": lambda self, x: nn.remat(nn.BatchNorm)(use_running_average=False)(x),
    }[write]
    variables = {} if write == "param" else linen_model(nn, body).init(KEY, X)
    model = linen_model(nn, lambda self, x: half(lambda x: body(self, x))(x))
    with pytest.raises(RuntimeError, match=r"autocast\(model.apply\)"):
        model.apply(variables, X, rngs=KEY, mutable=True)


REACHED = {
    "directly": lambda bound: bound,
    "in a closure": lambda bound: lambda x: bound(x),
    "in a loop": lambda bound: lambda x: jax.lax.map(lambda x: bound(x), x[None]),
}


@pytest.mark.parametrize("reach", REACHED.values(), ids=REACHED)
@pytest.mark.parametrize("lifted", [False, True])
def test_linen_refuses_writes_to_a_bound_module(nn, reach, lifted):
    model = (nn.remat(nn.BatchNorm) if lifted else nn.BatchNorm)(use_running_average=False)
    bound = model.bind(model.init(KEY, X), mutable=["batch_stats"])
    with pytest.raises(RuntimeError, match=r"autocast\(model.apply\)"):
        half(reach(bound))(X)
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(bound.variables))


def test_linen_refuses_writes_to_a_bound_module_that_is_held_out_of_sight(nn):
    model = nn.BatchNorm(use_running_average=False)
    layers = {"norm": model.bind(model.init(KEY, X), mutable=["batch_stats"])}
    with pytest.raises(RuntimeError, match=r"autocast\(model.apply\)"):
        half(lambda x: layers["norm"](x))(X)


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint])
def test_linen_module_that_is_bound_inside_returns_its_statistics(nn, around):
    model = linen_model(nn, lambda self, x: nn.remat(nn.BatchNorm)(use_running_average=False)(x))

    def statistics(variables, x):
        bound = model.bind(variables, mutable=["batch_stats"])
        bound(x @ W)
        return bound.variables["batch_stats"]

    args = model.init(KEY, X), X
    assert error(half(around(statistics))(*args), statistics(*args)) < TOLERANCE["float16"]


def test_haiku_reads_parameters(hk):
    model = lambda cast: hk.transform(lambda x: cast(hk.Linear(6))(x))
    params = model(lambda f: f).init(KEY, X)
    assert_rewritten(lambda cast: lambda p: model(cast).apply(p, None, X), params)


def test_haiku_pure_function_in_a_transform(hk):
    model = hk.transform(lambda x: half(jnp.dot)(x, hk.get_parameter("w", (6, 6), init=jnp.ones)))
    assert products(model.apply, model.init(KEY, X), None, X) == ["float16"]


@pytest.mark.parametrize("write", ["param", "state", "key", "lifted"])
def test_haiku_refuses_writes(hk, write):
    body = {
        "param": lambda x: hk.Linear(6)(x),
        "state": lambda x: hk.set_state("x", x),
        "key": lambda x: hk.dropout(hk.next_rng_key(), 0.5, x),
        "lifted": lambda x: hk.remat(lambda x: hk.set_state("x", x))(x),
    }[write]
    with pytest.raises(RuntimeError, match=r"hk.transform\(f\).apply"):
        hk.transform_with_state(half(body)).init(KEY, X)


@pytest.mark.parametrize("built", [True, False])
def test_keras_reads_weights(keras, built):
    layer = keras.layers.Dense(6)
    if built:
        layer.build(X.shape)
    y = half(lambda x: layer(x))(X)
    assert not isinstance(layer.kernel.value, jax.core.Tracer)
    assert 0 < error(y, layer(X)) < TOLERANCE["float16"]


def keras_model(keras, inner, cast):
    class Model(keras.Layer):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x):
            return cast(lambda x: self.inner(x, training=True))(x)

    model = Model()
    model.build(X.shape)
    return model


def test_keras_reads_the_values_of_an_outer_stateless_call(keras):
    def build(cast):
        model = keras_model(keras, keras.layers.Dense(6, use_bias=False), cast)
        return lambda w: model.stateless_call([w], [], X)[0]

    assert_rewritten(build, W)


@pytest.mark.parametrize("stateless", [True, False])
@pytest.mark.parametrize("write", ["statistics", "seed", "loss"])
def test_keras_refuses_writes(keras, write, stateless):
    inner = {
        "statistics": keras.layers.BatchNormalization,
        "seed": lambda: keras.layers.Dropout(0.5),
        "loss": lambda: keras.layers.ActivityRegularization(l2=1.0),
    }[write]()
    model = keras_model(keras, inner, half)
    before = [v.value for v in model.variables]
    with pytest.raises(RuntimeError, match=r"autocast\(model.stateless_call\)"):
        if stateless:
            variables = model.trainable_variables, model.non_trainable_variables
            model.stateless_call(*variables, X, return_losses=True)
        else:
            model(X)
    assert all(v.value is old for v, old in zip(model.variables, before, strict=True))
    assert not model.losses
