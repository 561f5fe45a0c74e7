"""What the backward pass saves and recomputes, and that it is still the derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HALVES, TOLERANCE, as_planned, equations, error, normal, products
from jax import lax

import jmp_rewrite as amp

W, X = normal(0, 16, 16, scale=0.25), normal(1, 64, 16)


def saved(f, *args, size):
    """The dtypes of the residuals with at least `size` elements, arguments aside."""
    pullback = jax.vjp(f, *args)[1]
    leaves = [x for x in jax.tree.leaves(pullback) if not any(x is arg for arg in args)]
    return sorted(str(x.dtype) for x in leaves if jnp.size(x) >= size)


def plain_softmax(z):
    e = jnp.exp(z - lax.stop_gradient(z.max(-1, keepdims=True)))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("softmax", [jax.nn.softmax, plain_softmax])
def test_attention_saves_one_half_matrix(softmax, dtype):
    def f(x):
        return softmax(jnp.where(np.tri(64, dtype=bool), x @ x.T / 4, -1e9)) @ x

    half = amp.autocast(f, dtype=dtype)
    assert [d for d in saved(half, X, size=64 * 64) if d != "bool"] == [dtype]
    assert error(jax.vjp(half, X)[1](X), jax.vjp(f, X)[1](X)) < TOLERANCE[dtype]
    assert error(jax.jvp(half, (X,), (X,)), jax.jvp(f, (X,), (X,))) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("activation", "most"), [(jax.nn.relu, 1), (jax.nn.gelu, 2), (jax.nn.silu, 2), (jnp.tanh, 2)]
)
def test_an_activation_saves_only_half_values(activation, most):
    up = normal(2, 16, 32)
    f = amp.autocast(lambda x, up: activation(x @ up + up[0]) @ up.T, dtype="bf16")
    residuals = saved(f, X, up, size=64 * 32)
    assert set(residuals) == {"bfloat16"} and len(residuals) <= most


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("otherwise", [lambda h: 0, lambda h: 0.1 * h, lambda h: 3.0])
def test_a_selection_between_products_keeps_both_derivatives(otherwise, dtype):
    def f(x, w):
        h = jax.nn.standardize(x @ w, 0)
        return jnp.where(X > 0, h, otherwise(h)) @ w

    half = amp.autocast(f, dtype=dtype)
    assert error(jax.vjp(half, X, W)[1](X), jax.vjp(f, X, W)[1](X)) < TOLERANCE[dtype]
    assert error(jax.jvp(half, (X, W), (X, W)), jax.jvp(f, (X, W), (X, W))) < TOLERANCE[dtype]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", [jax.nn.silu, jax.nn.gelu, jax.nn.softplus])
@pytest.mark.parametrize("norm_first", [False, True])
def test_residual_blocks_with_norms(norm_first, activation, dtype):
    def f(w, scale, bias):
        x, norm = X @ w, lambda h: jax.nn.standardize(h, 0) * scale + bias
        for _ in range(2):
            x = x + activation(norm(x)) @ w if norm_first else activation(x + norm(x @ w))
        return norm(x) @ w

    args, half = (W, 1 + W[0], W[1]), amp.autocast(f, dtype=dtype)
    for actual, expected in zip(jax.vjp(half, *args)[1](X), jax.vjp(f, *args)[1](X), strict=True):
        assert error(actual, expected) < TOLERANCE[dtype]
    assert error(jax.jvp(half, args, args), jax.jvp(f, args, args)) < TOLERANCE[dtype]


def test_a_loop_stacks_only_half_activations():
    def f(x, ws):
        return lax.scan(lambda c, w: (c + jax.nn.gelu(c @ w) @ w.T, None), x, ws)[0]

    ws = normal(2, 3, 16, 32, scale=0.1)
    assert set(saved(amp.autocast(f, dtype="bf16"), X, ws, size=3 * 64 * 32)) == {"bfloat16"}


def block(x, w, key):
    h = jax.nn.standardize(x) @ w
    h = jnp.where(jax.random.bernoulli(key, 0.9, h.shape), jax.nn.gelu(h), 0)
    return x + jax.nn.softmax(h @ h.T) @ h @ w


def test_products_and_random_bits_are_not_recomputed():
    loss = lambda w: block(X, w, jax.random.key(0)).sum()
    half = amp.autocast(loss, dtype="bf16")
    assert len(products(jax.grad(half), W)) == len(products(jax.grad(loss), W))
    assert sum(e.primitive.name == "random_bits" for e in equations(jax.grad(half), W)) == 1


@pytest.mark.parametrize("scoped", [False, True])
def test_repeated_layers_keep_their_own_constants_and_scopes(scoped):
    def loss(ws):
        x = X
        for i, w in enumerate(ws):
            with jax.named_scope(f"layer{i}" if scoped else "layer"):
                x = block(x, w * (0.5 if i == 4 else 1), jax.random.key(i))
        return jnp.mean(x**2)

    ws = [normal(i, 16, 16, scale=0.05) for i in range(6)]
    step = jax.jit(jax.grad(amp.autocast(loss, dtype="f16")))
    for actual, expected in zip(step(ws), jax.jit(jax.grad(loss))(ws), strict=True):
        assert error(actual, expected) < TOLERANCE["float16"]
    text = step.lower(ws).as_text(debug_info=True)
    assert not scoped or all(f"layer{i}" in text for i in range(6))


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_picking_labels_needs_no_scatter(axis, mode):
    labels = jnp.array([0, 3, 3, 99] * 4).reshape(4, 4)

    def f(x):
        picked = jnp.take_along_axis(x @ W[:, :4], jnp.expand_dims(labels, axis), axis, mode=mode)
        return jnp.nansum(picked * X[:4, :4].reshape(picked.shape))

    x, step = normal(2, 4, 4, 16), jax.grad(amp.autocast(f, dtype="f16"))
    assert error(step(x), jax.grad(f)(x)) < TOLERANCE["float16"]
    assert not any("scatter" in e.primitive.name for e in equations(step, x))


def test_a_maximum_is_found_again():
    loss = lambda w: (jnp.tanh(X @ w * 0.3 + 0.1) * 3).max(1).sum()
    half = jax.jit(jax.grad(amp.autocast(loss, dtype="f16")))
    assert error(half(W), jax.grad(loss)(W)) < 2e-2


def test_a_small_probability_keeps_its_gradient():
    def loss(z):
        p = jax.nn.softmax(z @ jnp.eye(8))
        return -jnp.log(p[0, 0]) + (p @ jnp.eye(8)).sum()

    z, eye = 30 * jnp.eye(8)[1:2], np.eye(8)
    gradient = jax.grad(amp.autocast(loss, dtype="f16"))(z)
    np.testing.assert_allclose(gradient[0], eye[1] - eye[0], atol=1e-3)


def test_the_last_bias_has_an_unrounded_gradient():
    def loss(w, b):
        return 1e-9 * optax.l2_loss(X @ w + b, X).mean()

    half = jax.grad(amp.autocast(loss, dtype="f16"), (0, 1))(W, W[0])[1]
    assert error(half, jax.grad(loss, 1)(W, W[0])) < 1e-3


def test_an_unperturbed_result_stays_unperturbed():
    def loss(w):
        h, noise = amp.autocast(lambda w: (X @ w, jnp.exp(X)), dtype="bf16")(w)
        return jnp.sum(h * jax.pure_callback(np.sin, jax.typeof(noise), noise))

    assert error(jax.grad(loss)(W), X.T @ jnp.sin(jnp.exp(X))) < TOLERANCE["bfloat16"]


def test_a_rule_with_a_loop():
    cube = lambda x: lax.fori_loop(0, 2, lambda _, y: y * x, x)
    f = jax.custom_jvp(lambda x: x**3)
    f.defjvp(lambda primals, tangents: jax.jvp(cube, primals, tangents))
    loss = lambda w: f(X @ w).sum()
    assert error(jax.grad(amp.autocast(loss, dtype="f16"))(W), jax.grad(loss)(W)) < 6e-3


def test_full_precision_gets_unrounded_residuals():
    values = jnp.array([[101.0], [100], [100], [102]] * 2)
    loss = lambda z: (amp.full_precision(jax.nn.softmax)(z) @ values).sum()
    z = normal(2, 8, 8)
    assert error(jax.grad(amp.autocast(loss, dtype="bf16"))(z), jax.grad(loss)(z)) < 1e-4


def test_differentiating_leaves_the_value_alone():
    f = lambda a: jnp.where(a > 0, a + 1, 0).sum() + (jax.nn.relu(a) @ W).sum()
    value, _ = jax.value_and_grad(amp.autocast(f, dtype="f16"))(jnp.full((1, 16), 1e-9))
    assert value == 16


@pytest.mark.parametrize("logged", ["before", "after"])
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
def test_the_function_s_own_float16_cast_rounds_no_other_gradient(activation, logged):
    def loss(scale, bias):
        h = activation(X * scale + bias)
        total = 1e-12 * (h @ W).sum()  # Its cotangents are zero in float16.
        return total, (h if logged == "after" else X * scale).astype(jnp.float16)

    def gradient(f):
        return jax.grad(f, (0, 1), has_aux=True)(W[0], W[1])[0]

    actual = gradient(amp.autocast(loss, dtype="bf16"))
    assert error(actual, gradient(loss)) < TOLERANCE["bfloat16"]


def test_a_bias_on_the_function_s_own_float16_value_keeps_its_gradient():
    def loss(x, bias):
        return 1e-12 * ((x.astype(jnp.float32) + bias) @ W).sum()

    def gradient(f):
        return jax.grad(f, (0, 1))(X.astype(jnp.float16), W[0])[1]

    actual = gradient(amp.autocast(loss, dtype="bf16"))
    assert error(actual, gradient(loss)) < TOLERANCE["bfloat16"]


def test_both_passes_see_one_rounding_when_xla_may_skip_some():
    def loss(x):
        return jax.nn.logsumexp(jax.nn.standardize(x @ W) * 30, -1) @ normal(2, 64, 8) @ W[0, :8]

    step = jax.grad(amp.autocast(lambda x: jnp.sum(jax.nn.gelu(x @ W) @ W) + loss(x), dtype="bf16"))
    assert any(e.primitive.name == "reduce_precision" for e in equations(step, X))
    assert error(jax.jit(step)(X), as_planned(step)(X)) < TOLERANCE["bfloat16"]


def test_a_products_operand_is_recomputed_only_once_its_cotangent_exists():
    def loss(ws):
        x = normal(2, 4096, 16)
        for w in ws:
            x = jax.nn.relu(jax.nn.standardize(x, 0) * w[0]) @ w
        return x.sum()

    step = jax.grad(amp.autocast(loss, dtype="bf16"))
    barriers = [e for e in equations(step, [W] * 12) if e.primitive.name == "optimization_barrier"]
    assert any(len(e.invars) > 1 for e in barriers)
