"""Random programs keep their types, type-check, and stay near float32."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, TOLERANCE, as_planned, normal, products
from hypothesis import given, reject, seed, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import check_jaxpr

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("ignore:autocast rewrote none")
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
    "pick": lambda a, b: b + jnp.take_along_axis(a, np.arange(N)[::-1, None], 1),
    "complex": lambda a, b: (jax.lax.complex(a, b) * (0.6 + 0.8j) + b[0] * 1j).real,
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
    "once": lambda f: lambda a, b: lax.scan(lambda c, x: (f(c, x), c), a, b[None])[0],
    "unused": lambda f: lambda a, b: jax.checkpoint(lambda a, b: (a * b, 2 * f(a, b)))(a, b)[0],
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


ARGS = normal(0, N, N), normal(1, N, N)


def gradient(f):
    return jax.grad(lambda a, b: jnp.sum(f(a, b) * normal(2, N, N)), (0, 1))


def tangent(f):
    return lambda a, b: jax.jvp(f, (a, b), (b, a))


def mapped(f):
    return lambda a, b: jax.vmap(f, (0, None))(jnp.stack([a, a.T]), b)


# Each takes `autocast` and a function.
TRANSFORMS = {
    "grad": lambda half, f: gradient(half(f)),
    "autocast_of_grad": lambda half, f: half(gradient(f)),
    "vmap_of_grad": lambda half, f: mapped(gradient(half(f))),
    "grad_of_vmap": lambda half, f: gradient(mapped(half(f))),
    "grad_of_grad": lambda half, f: gradient(lambda a, b: gradient(half(f))(a, b)[0]),
    "jvp": lambda half, f: tangent(half(f)),
    "vmap_of_jvp": lambda half, f: mapped(tangent(half(f))),
    "jvp_of_grad": lambda half, f: tangent(gradient(half(f))),
}


def seeded(examples):
    return lambda test: seed(0)(settings(max_examples=examples, deadline=None, database=None)(test))


def distance(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return max(np.linalg.norm(a - e) / max(1, np.linalg.norm(e)) for a, e in pairs)


def check(name, program, dtype, half):
    f = lambda a, b: build(program)(a @ b / 2, b)
    step = jax.jit(TRANSFORMS[name](half, f))
    reference = jax.jit(TRANSFORMS[name](lambda f: f, f))
    try:
        expected = reference(*ARGS)
    except (TypeError, NotImplementedError):  # As for the jvp of a custom_vjp.
        reject()
    jaxpr = step.trace(*ARGS).jaxpr
    check_jaxpr(jaxpr.jaxpr)
    assert jaxpr.out_avals == reference.trace(*ARGS).jaxpr.out_avals
    # A linear recurrence, a matrix's power and a difference of like terms stay float32.
    reasons = [op.reason for op in amp.explain(f, dtype=dtype)(*ARGS).ops]
    if not any(re.search("recurrence|power of|like terms", reason) for reason in reasons):
        assert set(products(step, *ARGS)) == {dtype}, "not rewritten"
    assert distance(as_planned(step)(*ARGS), expected) <= TOLERANCE[dtype], "wrong"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("_of_" in n)) for n in TRANSFORMS]
)
@seeded(6)
@given(program=programs, dtype=st.sampled_from(HALVES))
def test_random_programs(name, program, dtype):
    check(name, program, dtype, amp.autocast(dtype=dtype))


def with_a_larger_gradient(f):
    half = amp.autocast(f, dtype="float16")
    return lambda *args: 1.02 * half(*args) - 0.02 * lax.stop_gradient(half(*args))


@pytest.mark.parametrize(
    ("fault", "half"), [("not rewritten", lambda f: f), ("wrong", with_a_larger_gradient)]
)
def test_the_check_notices_a_fault(fault, half):
    with pytest.raises(AssertionError, match=fault):
        check("grad", [("gelu", 0), (("scan", [("residual", 1)]), 0)], "float16", half)


@seeded(12)
@given(
    st.lists(st.tuples(st.sampled_from(list(OPS)), st.just(0)), min_size=2, max_size=6),
    st.sets(st.integers(0, 5), min_size=1),
    st.sampled_from([jax.jit, jax.checkpoint, CALLS["cond"]]),
    st.sampled_from(HALVES),
)
def test_a_nested_call_costs_at_most_a_rounding(program, wrapped, call, dtype):
    def f(a, b, wrapped):
        a = a @ b / 2
        for i, (name, _) in enumerate(program):
            op = lambda a, b, name=name: OPS[name](a, b)
            a = (call(op) if i in wrapped else op)(a, b)
        return a

    expected = f(*ARGS, ())
    plain, nested = (
        distance(as_planned(amp.autocast(partial(f, wrapped=w), dtype=dtype))(*ARGS), expected)
        for w in ((), wrapped)
    )
    assert nested <= plain + jnp.finfo(dtype).eps
