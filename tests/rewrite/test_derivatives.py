"""The derivative is the user's: no shortcut changes it, and no rounding loses it."""

import contextlib
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, TOLERANCE, as_planned, equations, error, normal, products
from jax import lax
from jax.experimental.jet import jet

import jmp_rewrite as amp

W, X = normal(0, 16, 16, scale=0.25), normal(1, 64, 16)

damped = jax.custom_jvp(lambda x: x)
damped.defjvp(lambda primals, tangents: (primals[0], tangents[0] / 4))
leaky_relu = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
leaky_relu.defjvp(lambda p, t: (leaky_relu(p[0]), jnp.where(p[0] > 0, t[0], t[0] / 2)))
quantize = jax.custom_jvp(lambda x: jax.nn.relu(x).astype(jnp.int8).astype(jnp.float32))
quantize.defjvp(lambda p, t: (quantize(p[0]), jnp.where(p[0] > 0, t[0], 0)))

LOOKALIKES = {
    "complex_bias": lambda x: (((x + 1j * x[::-1]) + (x[0] - 1j * x[1])) ** 2).real,
    "softmax_with_a_damped_sum": lambda x: (e := jnp.exp(x)) / damped(e.sum(-1, keepdims=True)),
    "softmax_with_a_constant_sum": lambda x: (
        (e := jnp.exp(x)) / lax.stop_gradient(e.sum(-1, keepdims=True))
    ),
    "relu_with_its_own_rule": leaky_relu,
    "straight_through_quantizer": quantize,
    "relu_before_a_lossy_cast": lambda x: (
        (1e-4 * jax.nn.relu(x)).astype(jnp.float8_e5m2).astype(jnp.float32) + jax.nn.relu(x)
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_gradient(name, dtype):
    f = lambda x: jnp.sum(LOOKALIKES[name](x) @ W * X)
    actual = as_planned(jax.grad(amp.autocast(f, dtype=dtype)))(X)
    assert error(actual, jax.grad(f)(X)) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_tiny_relu_has_gradient_one(dtype):
    f = amp.autocast(lambda x: (jax.nn.relu(x) @ jnp.eye(8)).sum(), dtype=dtype)
    x = jnp.array([1e-9, -1e-9, 0, -0.0, 1, -1, 1e-30, 6e4])
    np.testing.assert_array_equal(as_planned(jax.grad(f))(x), x > 0)


@pytest.mark.parametrize("dtype", HALVES)
def test_indices_from_top_k_are_not_rounded(dtype):
    def f(x, w):
        indices = lax.top_k(x @ w, 2)[1].astype(jnp.float32)
        return jax.checkpoint(jnp.negative)(jnp.concatenate([indices, (x @ w)[:, :1]], 1))

    x, w = jnp.ones((1, 8)), jnp.zeros((8, 4100)).at[0, 4097].set(2).at[0, 4099].set(1)
    np.testing.assert_array_equal(as_planned(amp.autocast(f, dtype=dtype))(x, w), f(x, w))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_scatter_applies_its_function_in_float32(dtype):
    def f(x):
        return (x @ jnp.eye(8)).at[jnp.array([0])].apply(lambda v: v * v / 1024 - 1023) @ jnp.eye(8)

    assert as_planned(amp.autocast(f, dtype=dtype))(jnp.full((2, 8), 1024.0))[0, 0] == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("outside", [False, True])
def test_a_float16_weight_gradient_comes_from_the_accumulator(wrap, outside):
    loss = lambda w, x: wrap(lambda w: jnp.tanh(x @ w.T) @ jnp.eye(8))(w).sum()
    half = amp.autocast(dtype="float16")
    step = half(jax.grad(loss)) if outside else jax.grad(half(loss))
    assert (as_planned(step)(jnp.zeros((8, 8)), jnp.ones((2**17, 8))) == 2**17).all()


def test_jet_goes_inside():
    series = lambda x: jet(lambda x: jnp.tanh(x @ W) @ W, (x,), ((x, x),))
    assert 0 < error(amp.autocast(series, dtype="f16")(X), series(X)) < TOLERANCE["float16"]


@contextlib.contextmanager
def switched_on(flag):
    if not hasattr(jax.config, flag):
        pytest.skip("not in this JAX")
    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_high_level_calls_are_entered(flag):
    with switched_on(flag):
        layer = lambda x, w: jnp.tanh(x @ w)
        with_jvp, with_vjp = jax.custom_jvp(layer), jax.custom_vjp(layer)
        with_jvp.defjvp(lambda p, t: jax.jvp(layer, p, t))
        with_vjp.defvjp(lambda *a: (layer(*a), a), lambda a, g: jax.vjp(layer, *a)[1](g))
        f = lambda w: with_vjp(with_jvp(jax.checkpoint(layer)(X, w), w), w).sum()
        step = jax.jit(jax.grad(amp.autocast(f, dtype="bf16")))
        lines = step.trace(W).lower(lowering_platforms=("cuda",)).as_text().splitlines()
        operands = [s.rsplit(" : ", 1)[1].split("->")[0] for s in lines if ".dot_general" in s]
        assert operands and not any("f32" in types for types in operands)
        assert error(step(W), jax.grad(f)(W)) < TOLERANCE["bfloat16"]


def test_a_call_that_is_not_entered_is_counted_and_warned_of():
    f = lambda x: jax.custom_batching.sequential_vmap(lambda h: h @ W)(x @ W)
    with pytest.warns(UserWarning, match="does not enter custom_vmap"):
        assert amp.explain(f, dtype="bf16")(X).half_flop_fraction == 0.5


def test_the_librarys_frames_are_hidden():
    with pytest.raises(TypeError, match="contracting") as raised:
        amp.autocast(lambda x: x @ x, dtype="bf16")(X)
    files = [frame.filename for frame in traceback.extract_tb(raised.value.__traceback__)]
    assert __file__ in files and not any("jmp_rewrite/_" in file for file in files)


def test_a_positional_dtype_says_what_to_write():
    with pytest.raises(TypeError, match="dtype="):
        amp.autocast(jnp.bfloat16)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, n: sum(jax.nn.relu(x * (i + 1)) for i in range(n)) @ W,
        lambda x, n: sum([(x := jnp.tanh(x) * 1.5) @ W for _ in range(n)]),
    ],
    ids=["many_readers", "long_chain"],
)
def test_the_gradients_program_grows_linearly(program):
    def size(n):
        return len(
            equations(jax.grad(amp.autocast(lambda x: program(x, n).sum(), dtype="bf16")), X)
        )

    assert size(120) < 2.3 * size(60)


def test_second_derivatives_are_half_too():
    f = lambda w: jnp.sum(jnp.tanh(X @ w) @ w)
    curvature = lambda f: lambda w: jax.jvp(jax.grad(f), (w,), (w,))[1]
    half = curvature(amp.autocast(f, dtype="f16"))
    assert set(products(half, W)) == {"float16"}
    assert error(as_planned(half)(W), curvature(f)(W)) < TOLERANCE["float16"]


@pytest.mark.parametrize("unused", [lambda u: 0, lax.stop_gradient])
def test_forward_mode_passes_a_custom_vjp_whose_tangent_nothing_needs(unused):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * jnp.cos(x),))

    def step(x, _):
        y, u = jax.checkpoint(lambda x: (lambda u: (jnp.tanh(x @ W), 2 * u))(sine(x)))(x)
        return y + unused(u), None

    f = lambda x: lax.cond(x[0, 0] < 99, lambda x: lax.scan(step, x, length=2)[0], jnp.tanh, x)
    actual, expected = (jax.jvp(g, (X,), (X,)) for g in (amp.autocast(f, dtype="f16"), f))
    assert error(actual, expected) < TOLERANCE["float16"]
