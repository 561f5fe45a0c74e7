"""Code that is not a plain layer stays near float32, however it is spelled or wrapped."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, as_planned, error, normal, products
from jax import lax

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("ignore:autocast rewrote none")
CASES = {}


def case(bound, measure=error):
    """Registers a builder. It takes `via`, which each sensitive value passes through."""
    return lambda build: CASES.setdefault(build.__name__, (build, measure, bound))


def largest_error(actual, expected):
    return np.max(np.abs(np.asarray(actual) - np.asarray(expected)))


def differing(actual, expected):
    return np.mean(np.asarray(actual) != np.asarray(expected))


def uniform(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).random(shape), jnp.float32)


def slow_gates(via, x, w):
    return via(jax.nn.sigmoid(x @ w / 25 + 7)), x @ w / 5


@case(0.01)
def gate_in_a_scan(via):
    def f(x, w):
        step = lambda h, g: (g[0] * h + (1 - g[0]) * g[1],) * 2
        return lax.scan(step, jnp.zeros(16), slow_gates(via, x, w))[1] @ w

    return f, normal(0, 512, 16), normal(1, 16, 16)


@case(0.01)
def gate_in_an_associative_scan(via):
    def f(x, w):
        a, b = slow_gates(via, x, w)
        combine = lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1])
        return lax.associative_scan(combine, (a, (1 - a) * b))[1] @ w

    return f, normal(0, 16, 16), normal(1, 16, 16)


@case(0.01)
def clipped_probability(via):
    probability = lambda z: via(jnp.clip(jax.nn.sigmoid(z), 1e-4, 1 - 1e-4))
    return lambda x, w: jnp.log1p(-probability(x @ w)), normal(0, 64, 16), 2 * normal(1, 16, 8)


@case(0, largest_error)
def returned_logits(via):
    w = jnp.zeros((8, 2)).at[0].set(-100).at[1, 1].set(2.0**-6)
    return lambda h, w: via(h @ w), jnp.ones((1, 8)), w


@case(0.002, differing)
def router(via):
    f = lambda x, w: jnp.argsort(via(jax.nn.sigmoid(x @ w)))[:, -2:]
    return f, normal(0, 512, 64), normal(1, 64, 16) / 8


@case(0.02)
def cholesky_of_a_gram_matrix(via):
    f = lambda a: jnp.linalg.cholesky(via(a @ a.T) / 16 + 1e-2 * jnp.eye(32))
    return f, normal(0, 32, 16)


@case(1e-3)
def distances_with_norms_last(via):
    def f(a, b):
        cross = via(jnp.einsum("id,jd->ij", a, b))
        return -2 * cross + jnp.linalg.norm(a, axis=1)[:, None] ** 2 + jnp.square(b).sum(1)

    return f, 30 + normal(0, 32, 16), 30 + normal(1, 24, 16)


@case(1e-2)
def covariance(via):
    f = lambda a: via(a.T @ a / len(a)) - jnp.outer(a.mean(0), a.mean(0))
    return f, 30 + normal(0, 256, 8)


@case(1e-2)
def local_variance(via):
    blur = lambda x: via(lax.conv(x, jnp.full((1, 1, 9), 1 / 9), (1,), "VALID"))
    return lambda a: blur(a**2) - jnp.square(blur(a)), 10 + normal(0, 1, 1, 64)


@case(0, differing)
def index(via):
    f = lambda digits: jnp.round(via(digits @ 8.0 ** np.arange(6))).astype(int)
    return f, jnp.floor(8 * uniform(0, 64, 6))


@case(0.01, largest_error)
def camera(via):
    def f(points, matrix):
        p = via((points + jnp.array([0, 0, 45.0])) @ matrix.T)
        return p[:, :2] / p[:, 2:]

    matrix = jnp.array([[1201.0, 0, 960], [0, 1201, 540], [0, 0, 1]])
    return f, 24 * (uniform(0, 64, 3) - 0.5), matrix


@case(0.01, largest_error)
def filter_bank(via):
    f = lambda power, bank: jnp.log(jnp.maximum(via(power @ bank), 1e-20))
    return f, 1e-12 * uniform(0, 8, 64), uniform(1, 64, 8)


@case(1e-3)
def linear_recurrence(via):
    f = lambda a, s: lax.fori_loop(0, 500, lambda _, s: via(a @ s) + 0.01, s)
    turn = normal(0, 8, 8)
    return f, jax.scipy.linalg.expm(1e-3 * (turn - turn.T)), normal(1, 8)


@case(1e-3, largest_error)
def angle(via):
    return lambda x, w: jnp.cos(via(x @ w).mean(0)), 100 * normal(0, 4, 16), normal(1, 16, 8)


@case(0.01)
def scores_that_overflow_before_their_scale(via):
    f = lambda q, v: jax.nn.softmax(via(q @ q.T) / 8) @ v
    return f, jnp.full((8, 64), 40.0), normal(0, 8, 64)


@case(0.01, largest_error)
def reference_energies(via):
    f = lambda species, energies: via(jax.nn.one_hot(species, 5) @ energies).sum()
    return f, jnp.arange(21) % 5, jnp.array([-13.664, -1029.863, -1484.119, -2042.033, -2715.214])


@case(0.01)
def running_covariance_of_small_gradients(via):
    f = lambda gs: lax.scan(
        lambda s, g: (0.95 * s + via(0.05 * g @ g.T), None), jnp.zeros((8, 8)), gs
    )[0]
    return f, normal(0, 4, 8, 16, scale=2e-8)


@case(0.02)
def series_minus_its_moving_average(via):
    trend = lambda x: via(lax.conv(x[:, None], jnp.full((1, 1, 9), 1 / 9), (1,), "VALID"))[:, 0]
    return lambda x, w: (x[:, 4:-4] - trend(x)) @ w, 1013 + normal(0, 4, 24), normal(1, 16, 8)


@case(1e-2)
def covariance_of_two_arrays(via):
    f = lambda a, b: via(a.T @ b / len(a)) - a.mean(0)[:, None] * b.mean(0)
    return f, 30 + normal(0, 256, 8), 20 + normal(1, 256, 8)


@case(1e-2)
def covariance_that_is_summed_in_a_loop(via):
    def f(a, b):
        add = lambda total, ab: (total + via(ab[0].T @ ab[1]), None)
        total = lax.scan(add, jnp.zeros((8, 8)), (a, b))[0]
        return total / 256 - jnp.outer(a.mean((0, 1)), b.mean((0, 1)))

    return f, 30 + normal(0, 4, 64, 8), 20 + normal(1, 4, 64, 8)


def confident(size):
    """Hidden states that point at their labels' rows of the table."""
    table, labels = unit(normal(0, 256, 32)), jnp.arange(64) * 3
    return size * table[labels] + normal(2, 64, 32, scale=0.3), table, labels


@case(0.01)
def label_logit_apart(via):
    def f(h, table, labels):
        picked = jnp.einsum("td,td->t", h, table[labels])
        return jax.nn.logsumexp(via(h @ table.T), -1).mean() - picked.mean()

    return f, *confident(16)


@case(0.01)
def label_logit_apart_from_chunks_of_the_vocabulary(via):
    def f(h, table, labels):
        add = lambda z, rows: (jnp.logaddexp(z, jax.nn.logsumexp(via(h @ rows.T), -1)), None)
        total = lax.scan(add, jnp.full(64, -1e9), table.reshape(4, 64, 32))[0]
        return (total - (h * table[labels]).sum(-1)).mean()

    return f, *confident(16)


@case(0.03)
def entropy_by_vecdot(via):
    def f(h, table):
        z = via(h @ table.T / 0.7)
        return jax.nn.logsumexp(z, -1) - jnp.vecdot(jax.nn.softmax(z), z)

    return f, *confident(9)[:2]


def decayed(divide):
    def f(q, k, gate):
        return jnp.tril((q * jnp.cumprod(a := jax.nn.sigmoid(gate + 1), 0)) @ divide(k, a).T)

    return f, *(normal(i, 64, 32) for i in range(3))


@case(0.01)
def keys_times_an_exponential(via):
    return decayed(lambda k, a: via(k * jnp.exp(-jnp.cumsum(jnp.log(a), 0))))


@case(0.01)
def keys_over_a_cumulative_product(via):
    return decayed(lambda k, a: via(k / jnp.cumprod(a, 0)))


def scaled_late(multiply, dtype):
    w = normal(0, 2048, 16, scale=1 / 45)
    scales = jnp.abs(w).max(0) / 127
    f = lambda codes, x: jax.nn.silu(multiply(x, codes.astype("float32")) * scales) @ w[:16]
    return f, jnp.round(w / scales).astype(dtype), normal(2, 8, 2048, scale=30)


@case(0.01)
def integer_codes_that_are_scaled_late(via):
    return scaled_late(lambda x, w: via(x @ w), "int8")


@case(0.01)
def codes_in_floats_that_are_scaled_late(via):
    return scaled_late(jnp.matmul, "float32")


@case(0.01)
def integer_codes_in_a_convolution(via):
    conv = lambda x, w: via(lax.conv(x[..., None], w.T[..., None], (1,), "SAME"))[..., 0]
    return scaled_late(conv, "int8")


def correlated():
    """Rows whose covariance has a condition number of 10,000."""
    return normal(0, 256, 16) * jnp.logspace(0, -2, 16) @ jnp.linalg.qr(normal(1, 16, 16))[0]


@case(0.01)
def whitening_by_eigh(via):
    def f(x):
        values, vectors = jnp.linalg.eigh(via(x.T @ x) / len(x))
        return x @ ((vectors * values**-0.5) @ vectors.T)

    return f, correlated()


@case(0.01)
def eigenvalues_of_a_correlation_matrix(via):
    def f(x):
        gram = via(x.T @ x)
        root = jnp.sqrt(jnp.diag(gram))
        return 1 / jnp.linalg.eigvalsh(gram / jnp.outer(root, root))

    return f, correlated()


@case(0.01)
def prediction_from_a_solve(via):
    def f(x, y):
        gram = x @ x.T
        return gram[:8] @ via(jnp.linalg.solve(gram + 1e-2 * jnp.eye(len(x)), y))

    return f, correlated()[:64], normal(2, 64)


def inverse_root(via, loop):
    def step(_, state):
        t = 1.5 * jnp.eye(16) - 0.5 * state[1] @ state[0]
        return state[0] @ t, t @ state[1]

    def f(x):
        gram = via(x.T @ x)
        return x @ loop(0, 16, step, (gram / jnp.trace(gram), jnp.eye(16)))[1]

    return f, correlated()


@case(0.01)
def whitening_by_an_iteration_in_a_loop(via):
    return inverse_root(via, lax.fori_loop)


@case(0.01)
def whitening_by_an_unrolled_iteration(via):
    unrolled = lambda a, b, f, s: functools.reduce(lambda s, i: f(i, s), range(a, b), s)
    return inverse_root(via, unrolled)


def skinning(move):
    weights = jax.nn.softmax(3 * normal(0, 64, 24))
    return move, weights, normal(1, 24, 3, 4), 10 + normal(2, 64, 4)


@case(1e-3, largest_error)
def transforms_that_are_blended(via):
    blend = lambda w, t: via(w @ t.reshape(24, 12)).reshape(-1, 3, 4)
    return skinning(lambda w, t, p: jnp.einsum("vab,vb->va", blend(w, t), p))


@case(1e-3, largest_error)
def blended_transforms_that_are_summed_by_hand(via):
    return skinning(lambda w, t, p: (via(jnp.tensordot(w, t, 1)) * p[:, None]).sum(-1))


@case(1e-3, largest_error)
def moved_points_that_are_blended(via):
    move = lambda t, p: via(jnp.einsum("jab,vb->vja", t, p))
    return skinning(lambda w, t, p: jnp.einsum("vj,vja->va", w, move(t, p)))


def all_at_once(x):
    carried = lax.fori_loop(0, 2, lambda _, c: c, jax.checkpoint(jnp.negative)(x))
    return jax.jit(lambda x: jnp.stack([x, x])[1])(-carried)


@pytest.mark.sweep
@pytest.mark.parametrize("via", [lambda x: x, all_at_once], ids=["direct", "through_calls"])
@pytest.mark.parametrize("name", CASES)
def test_close_to_float32(name, via):
    build, measure, bound = CASES[name]
    f, *args = build(via)
    expected = jax.jit(f)(*args)
    for dtype in HALVES:
        assert measure(as_planned(amp.autocast(f, dtype=dtype))(*args), expected) <= bound


def test_geometry_is_kept_without_a_warning(recwarn):
    assert products(amp.autocast(jnp.matmul, dtype="bf16"), normal(0, 9, 4), normal(1, 4, 4)) == [
        "float32"
    ]
    assert not recwarn


def test_an_rgb_stem_is_a_layer():
    stem = amp.autocast(lambda x, k: lax.conv(x, k, (1, 1), "SAME"), dtype="bf16")
    assert products(stem, normal(0, 1, 3, 8, 8), normal(1, 8, 3, 1, 1)) == ["bfloat16"]


@pytest.mark.parametrize("dtype", HALVES)
def test_ordinary_layers_are_all_half(dtype):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RNN(nn.GRUCell(32))(nn.RNN(nn.LSTMCell(32))(nn.Conv(32, 3)(x)))
            x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x = x + nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.RMSNorm()(nn.GroupNorm(4)(x)))))
            return lax.top_k(nn.Dense(1024)(nn.leaky_relu(x)), 40)

    x = normal(0, 2, 16, 8)
    params = jax.eval_shape(Model().init, jax.random.key(0), x)
    assert amp.explain(Model().apply, dtype=dtype)(params, x).half_flop_fraction == 1


def test_a_layers_own_dtype_does_not_opt_out():
    layer, x = nn.Dense(8, dtype=jnp.float32), normal(0, 2, 8)
    params = layer.init(jax.random.key(0), x)
    assert products(amp.autocast(layer.apply, dtype="bf16"), params, x) == ["bfloat16"]


def unit(x):
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True))


def delta_rule(w):
    k = unit((normal(0, 4, 1, 32) + 0.3 * normal(1, 4, 16, 32)) @ w)
    power = 0.9 * jnp.tril(k @ k.mT, -1)
    inverse = jnp.eye(16) - power
    for _ in range(3):
        power = power @ power
        inverse += inverse @ power
    return inverse @ k


def gaussian_process(w):
    features = jnp.tanh(normal(0, 64, 32) @ w[:, :16])
    root = jnp.linalg.cholesky(features @ features.T + 1e-2 * jnp.eye(64))
    z = jax.scipy.linalg.solve_triangular(root, normal(1, 64), lower=True)
    return jnp.sum(z**2) / 2 + jnp.log(jnp.diag(root)).sum()


def angular_margin(w):
    cos = unit(w + 0.01 * normal(0, 32, 32)) @ unit(w).T
    return jnp.diag(cos * np.cos(0.5) - jnp.sqrt(1 - cos**2) * np.sin(0.5))


@pytest.mark.parametrize(
    ("f", "inside"),
    [
        (delta_rule, False),
        (angular_margin, False),
        (gaussian_process, False),
        (gaussian_process, True),
    ],
)
def test_gradients_are_close_to_float32(f, inside):
    loss, half = lambda w: f(w).sum(), amp.autocast(dtype="bf16")
    step, w = half(jax.grad(loss)) if inside else jax.grad(half(loss)), normal(2, 32, 32) / 6
    assert error(as_planned(step)(w), jax.jit(jax.grad(loss))(w)) < 0.05
