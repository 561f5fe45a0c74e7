"""Random programs keep their types, type-check, and stay near float32."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import HALVES, TOLERANCE, normal, products
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import check_jaxpr

import jmp_rewrite as amp

N = 6
MASK = np.tril(np.ones((N, N), bool))

# Each takes two N by N values. All are smooth, so that a rounding cannot flip a gradient.
OPS = {
    "matmul": lambda a, b: a @ b / N,
    "residual": lambda a, b: a + jnp.tanh(a) @ b / N,
    "conv": lambda a, b: lax.conv(a[None], b[:, :, None], (1,), "SAME")[0] / N,
    "add": lambda a, b: (a + b) / 2,
    "bias": lambda a, b: a + b[0],
    "gate": lambda a, b: jax.nn.sigmoid(a) * b,
    "gelu": lambda a, b: jax.nn.gelu(a),
    "softplus": lambda a, b: jax.nn.softplus(a) - b / 2,
    "softmax": lambda a, b: jax.nn.softmax(jnp.where(MASK, a, -1e9)),
    "logsumexp": lambda a, b: b - jax.nn.logsumexp(a, 1, keepdims=True) / 2,
    "norm": lambda a, b: a * lax.rsqrt(1 + jnp.mean(a * a, 1, keepdims=True)),
    "cumsum": lambda a, b: jnp.cumsum(a, 0) / N,
    "transpose": lambda a, b: a.T,
    "concatenate": lambda a, b: jnp.concatenate([a[:2], b[2:]]),
    "gather": lambda a, b: a[np.array([0, 0, 1, 5, 3, 3])],
    "where": lambda a, b: jnp.where(MASK, a, 0),
    "update": lambda a, b: a.at[1].set(b[0]),
}


def with_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda a, b: jax.vjp(f, a, b), lambda pullback, ct: pullback(ct / 2))
    return g


def with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, (tangents[0] / 2, tangents[1])))
    return g


CALLS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda a, b: lax.scan(lambda c, _: (f(c, b), None), a, length=2)[0],
    "map": lambda f: lambda a, b: lax.map(lambda c: f(c, b), jnp.stack([a, b])).mean(0),
    "cond": lambda f: lambda a, b: lax.cond(a[0, 0] < 1e3, f, lambda a, b: a, a, b),
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
}


def blocks(op):
    return st.lists(st.tuples(op, st.integers(0, 3)), min_size=1, max_size=4)


programs = st.recursive(
    blocks(st.sampled_from(list(OPS))),
    lambda inner: blocks(
        st.sampled_from(list(OPS)) | st.tuples(st.sampled_from(list(CALLS)), inner)
    ),
    max_leaves=3,
)


def build(program):
    """Each op reads the latest value and an earlier one."""

    def run(a, b):
        values = [b, a]
        for op, back in program:
            f = OPS[op] if isinstance(op, str) else CALLS[op[0]](build(op[1]))
            values.append(f(values[-1], values[max(0, len(values) - 2 - back)]))
        return values[-1]

    return run


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(programs, st.sampled_from(HALVES), st.booleans())
def test_random_programs(program, dtype, outside):
    def f(a, b):
        out = build(program)(a @ b / 2, b)
        return jnp.sum(out * normal(2, N, N)), out

    def with_gradients(f):
        return jax.grad(f, (0, 1), has_aux=True)

    if outside:
        step = amp.autocast(with_gradients(f), dtype=dtype)
    else:
        step = with_gradients(amp.autocast(f, dtype=dtype))
    args = normal(0, N, N), normal(1, N, N)
    jaxpr = jax.make_jaxpr(step)(*args)
    check_jaxpr(jaxpr.jaxpr)
    assert jaxpr.out_avals == jax.make_jaxpr(with_gradients(f))(*args).out_avals
    assert set(products(step, *args)) == {dtype}
    actual, expected = jax.jit(step)(*args), jax.jit(with_gradients(f))(*args)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - e) <= TOLERANCE[dtype] * max(1, np.linalg.norm(e))
