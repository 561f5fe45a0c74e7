"""Programs that break when cast by hand. Each rule must also hold through a wrapper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, TOLERANCE, equations, error, normal, products
from jax import lax

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("ignore:autocast rewrote none")
W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)
LOWEST = float(jnp.finfo(jnp.float32).min)
WRAPPERS = ["inline", "jit", "custom_jvp", "checkpoint"]


def with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g


@pytest.fixture(params=HALVES)
def dtype(request):
    return request.param


@pytest.fixture
def half(dtype):
    return amp.autocast(dtype=dtype)


@pytest.fixture(params=[lambda f: f, jax.jit, with_jvp, jax.checkpoint], ids=WRAPPERS)
def wrap(request):
    return request.param


@pytest.mark.sweep
@pytest.mark.parametrize("fill", [-1e9, LOWEST])
@pytest.mark.parametrize("form", ["constant", "added_argument", "selected_argument"])
def test_a_fully_masked_row(half, dtype, wrap, fill, form):
    visible = np.arange(8)[:, None] > np.arange(8)
    mask = {
        "constant": lambda s, _: jnp.where(visible, s, fill),
        "added_argument": lambda s, fill: s + jnp.where(visible, 0, fill)[None],
        "selected_argument": lambda s, fill: jnp.where(visible, s, fill),
    }[form]

    def f(h, fill):
        scores = wrap(mask)(h @ h.mT / 4, fill)
        return jnp.sum(wrap(lambda s, h: jax.nn.softmax(s) @ h)(scores, h) ** 2)

    args = normal(2, 2, 8, 12), jnp.float32(fill)
    actual, expected = (jax.jit(jax.value_and_grad(g))(*args) for g in (half(f), f))
    assert error(actual[0], expected[0]) < TOLERANCE[dtype]
    assert error(actual[1], expected[1]) < TOLERANCE[dtype]


def test_an_infinite_mask_stays_infinite(half):
    f = lambda x, bias: jax.checkpoint(jnp.negative)(x @ W + bias)
    assert jnp.isposinf(half(f)(X, jnp.full(12, -jnp.inf))).all()


@pytest.mark.parametrize("as_argument", [False, True])
def test_an_epsilon_survives(half, wrap, as_argument):
    def f(x, epsilon):
        floored = wrap(lambda h: jnp.abs(h) + 1e-12)(x @ W)
        if as_argument:
            floored = wrap(lambda h, e: jnp.abs(h) + e)(x @ W, epsilon)
        return wrap(lambda v: jnp.log(v) + v @ W)(floored)

    out = half(f)(jnp.zeros((2, 12)), jnp.float32(1e-12))
    np.testing.assert_allclose(out, np.log(1e-12), rtol=1e-3)


def test_a_square_beyond_the_float16_range(half, wrap):
    def f(x):
        h = x @ jnp.eye(8)
        return wrap(lambda squares, h: h @ jnp.eye(8) * lax.rsqrt(squares))(h * h, h)

    np.testing.assert_allclose(half(f)(jnp.full((2, 8), 1024.0)), 1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "feature",
    [
        lambda a: jnp.cos(jnp.concatenate([a, a], -1)),
        lambda a: jnp.sin(2 * jnp.pi * a.T + 1),
        lambda a: jnp.exp(1j * a),
    ],
)
def test_angles(half, wrap, feature):
    f = lambda x: wrap(feature)(wrap(jnp.matmul)(x, 100 * W))
    assert products(half(f), X) == ["float32"]
    assert error(half(f)(X), f(X)) < 1e-4


def test_a_product_behind_an_activation_is_no_angle(half, dtype):
    assert products(half(lambda x: jnp.sin(jnp.tanh(x @ W) @ W)), X) == [dtype, "float32"]


def test_position_tables(half, dtype, wrap):
    def f(weights, labels):
        positions = wrap(lambda p: p / 2 + 1)(jnp.arange(12.0))
        expected_position = wrap(jnp.matmul)(weights, positions)
        return expected_position, jax.nn.one_hot(labels, 12) @ W @ W, jnp.tri(12) @ W @ W

    assert products(half(f), X, jnp.arange(3)) == ["float32", *[dtype] * 4]


def test_an_outer_product_stays(half):
    assert products(half(lambda v: jnp.einsum("i,j->ij", v, v)), X[0]) == ["float32"]


def test_long_sums(half, wrap):
    ones = jnp.ones((70_000, 8))
    assert half(lambda x: wrap(lambda h: h.sum())(x @ jnp.eye(8)))(ones) == 560_000
    assert half(lambda x: wrap(lambda h: h.cumsum())(x @ jnp.eye(8))[-1])(ones) == 560_000
    segments = wrap(lambda h: jax.ops.segment_sum(h, np.zeros(70_000, int), 1))
    assert half(lambda x: segments(x @ jnp.eye(8)))(ones)[0, 0] == 70_000


def test_an_accumulator_that_starts_from_a_half_value(half):
    def f(x):
        return lax.fori_loop(0, 5000, lambda _, total: total + jnp.abs(x @ x), x @ x)

    assert half(f)(jnp.eye(8))[0, 0] == 5001


@pytest.mark.sweep
@pytest.mark.parametrize("computed", [False, True], ids=["parameter", "product"])
@pytest.mark.parametrize(
    "repeat",
    [
        lambda t: t[np.zeros(3000, int)],
        lambda t: jnp.broadcast_to(t[:1], (3000, 8)),
        lambda t: jnp.maximum(t[:1], jnp.zeros((3000, 8)) @ jnp.eye(8)),
        lambda t: lax.map(lambda _: t[0] @ jnp.eye(8), jnp.arange(3000)),
    ],
    ids=["gather", "broadcast", "implicit_broadcast", "loop"],
)
def test_gradients_sum_in_float32(half, computed, repeat):
    f = lambda t: jnp.sum(jax.jit(repeat)(t @ jnp.eye(8) if computed else t.T) @ jnp.eye(8))
    gradient = jax.grad(half(f))(jnp.ones((8, 8)))
    assert gradient[0, 0] == pytest.approx(3000, rel=4e-3 if computed else 0)


def test_the_gradient_of_a_weight_that_many_calls_share(half):
    layer = jax.jit(lambda w: jnp.ones((1, 8)) @ w)

    def f(w):
        tied = w.T
        return sum(layer(tied) for _ in range(300)).sum()

    assert (jax.grad(half(f))(jnp.ones((8, 8))) == 300).all()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "branch",
    [
        lambda h: h,
        lambda h: (h + jnp.zeros(4)).reshape(2, 4) * 1.0,
        lambda h: jnp.where(np.ones((2, 4), bool), h / 1.0, 0),
    ],
    ids=["plain", "bias_and_scale", "dropout"],
)
def test_a_product_joins_the_residual_stream_in_float32(half, dtype, wrap, branch):
    def f(stream, h):
        return wrap(jnp.add)(stream, wrap(lambda h: branch(h @ jnp.full((512, 4), 16.0)))(h))

    args = jnp.full((2, 4), 6e4), jnp.full((2, 512), 16.0)
    assert (half(f)(*args) == 6e4 + 2**17).all()
    assert set(products(jax.grad(lambda *a: half(f)(*a).sum(), 1), *args)) == {dtype}


@pytest.mark.sweep
@pytest.mark.parametrize("normalize", [jax.nn.log_softmax, lambda z: z - jax.nn.logsumexp(z)])
def test_logits_far_from_zero(half, wrap, normalize):
    def f(h):
        logits = wrap(lambda h: h @ jnp.array([[64.0, 64.0]] + [[0.0, 1.0]] * 7) / 2)(h)
        return wrap(lambda z: normalize(z))(logits)

    h = jnp.array([[8.0, 0.125] + [0] * 6])
    np.testing.assert_allclose(half(f)(h), f(h), rtol=1e-4)


def test_without_guards_every_product_returns_half():
    big = jnp.full((1, 1), 1024.0)
    unguarded = amp.Policy(dtype="float16", guards=False)
    assert amp.autocast(jnp.matmul, policy=unguarded)(big, big) == jnp.inf
    assert amp.autocast(jnp.matmul, dtype="float16")(big, big) == 2**20
    outer = amp.autocast(lambda v: lax.dot_general(v, v, (((), ()), ((), ()))), policy=unguarded)
    assert outer(big[0]) == jnp.inf


@pytest.mark.parametrize(
    ("precision", "kept"),
    [
        ("highest", True),
        (("default", "highest"), True),
        (lax.DotAlgorithmPreset.F32_F32_F32, True),
        ("high", False),
        (lax.DotAlgorithmPreset.DEFAULT, False),
    ],
)
def test_precision(half, dtype, precision, kept):
    f = jax.grad(half(lambda x: jnp.dot(x, W, precision=precision).sum()))
    assert products(f, X) == ["float32" if kept else dtype] * 2


def test_products_with_other_dtypes(half, dtype):
    other = next(name for name in HALVES if name != dtype)
    with_float32 = lambda kind: products(half(jnp.matmul), X, W.astype(kind))
    assert with_float32(dtype) == with_float32(jnp.int8) == [dtype]
    for kind in (other, jnp.int32, jnp.complex64):
        assert with_float32(kind) == products(jnp.matmul, X, W.astype(kind))


def test_a_linear_solve_keeps_its_products(half):
    matrix = W @ W.T + jnp.eye(12)
    f = lambda b: jax.scipy.sparse.linalg.cg(lambda v: matrix @ v, b)[0]
    assert error(half(f)(X[0]), f(X[0])) < 1e-6


def test_exact_ops_add_no_rounding(half):
    def f(x):
        h = x @ W
        return jnp.concatenate([h, x]), jnp.maximum(h, 0.1), jnp.sort(h + x[0]), h

    joined, floored, ordered, h = half(f)(X)
    np.testing.assert_array_equal(joined, jnp.concatenate([h, X]))
    np.testing.assert_array_equal(floored, jnp.maximum(h, 0.1))
    np.testing.assert_array_equal(ordered, jnp.sort(h + X[0]))


def test_the_functions_own_casts_are_kept(half):
    f = lambda x: (x @ jnp.eye(8)).astype(jnp.float8_e4m3fn).astype(jnp.float32)
    np.testing.assert_array_equal(half(f)(jnp.full((1, 8), 1.1)), [[1.125] * 8])


def test_an_average_pool_sums_in_float32_and_joins_half_features(half, dtype):
    def f(x):
        total = lax.reduce_window(x @ jnp.eye(8), 0.0, lax.add, (4, 1), (4, 1), "VALID")
        features = jnp.concatenate([total / 4, x[:1] @ jnp.eye(8)])
        return jax.checkpoint(jnp.negative)(total), jnp.tanh(features) @ jnp.eye(8)

    x = jnp.full((4, 8), 2.0**15)
    assert (half(f)(x)[0] == -(2**17)).all()
    (joined,) = (
        e for e in equations(half(lambda x: f(x)[1]), x) if e.primitive.name == "concatenate"
    )
    assert joined.outvars[0].aval.dtype == dtype


@pytest.mark.parametrize("offset", [1.0, LOWEST])
def test_a_bfloat16_stream_that_starts_at_an_argument_stays_finite(offset):
    layer = jax.jit(lambda h: lax.conv(jnp.tanh(h), W[..., None], (1,), "SAME"))

    def f(x, offset):
        h = layer(x) + offset[:, None]
        h = h + layer(h)
        return layer(h + layer(h))

    args = normal(2, 4, 12, 6), jnp.ones(12).at[0].set(offset)
    half = amp.autocast(f, dtype="bf16")
    assert 0 < error(half(*args), f(*args)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("bias", [1.0, LOWEST])
def test_a_bias_in_a_convolutions_kernel_stays_finite_and_sums_in_float32(bias):
    def f(b):
        h = lax.conv(jnp.ones((3000, 1, 2)), jnp.ones((2, 1, 1)), (1,), "SAME") + b[:, None]
        return jnp.sum(lax.conv(h - lax.stop_gradient(h.max(0)), jnp.ones((1, 2, 1)), (1,), "SAME"))

    value, gradient = jax.value_and_grad(amp.autocast(f, dtype="bf16"))(jnp.array([bias, 1.0]))
    assert value == 0 and (gradient == 6000).all()
