"""An adapter's sum is rounded once, so that a young adapter keeps its effect."""

import jax
import jax.numpy as jnp
import pytest
from helpers import HALVES, as_planned, equations, error, normal
from jax import lax

import jmp_rewrite as amp

each = pytest.mark.parametrize
N, RANK = 128, 8
BIAS = normal(5, N).astype(jnp.bfloat16).astype(jnp.float32)
dense = jax.jit(lambda x, w: x @ w)
SPELLINGS = {
    "plain": lambda x, w, a, b: x @ w + x @ a @ b,
    "first": lambda x, w, a, b: x @ a @ b + x @ w,
    "scaled": lambda x, w, a, b: x @ w + x @ a @ b * 16 / RANK,
    "subtracted": lambda x, w, a, b: x @ w - x @ a @ b,
    "after a bias": lambda x, w, a, b: x @ w + BIAS.astype(x.dtype) + x @ a @ b,
    "transposed": lambda x, w, a, b: (w.T @ x.T + b.T @ (a.T @ x.T)).T,
    "heads": lambda x, w, a, b: (
        jnp.einsum("ti,ihd->thd", x, w.reshape(N, 4, -1)) + (x @ a @ b).reshape(len(x), 4, -1)
    ).reshape(x.shape),
    "two adapters": lambda x, w, a, b: x @ w + x @ a @ b / 2 + x @ a[::-1] @ b / 2,
    "a bottleneck": lambda x, w, a, b: (h := x @ w) + jnp.tanh(h @ a) @ b,
    "under jit": lambda x, w, a, b: dense(x, w) + dense(dense(x, a), b),
}


def arguments(rows, dtype):
    exact = lambda x: x.astype(dtype).astype(jnp.float32)
    w, out = (exact(normal(i, N, N, scale=N**-0.5)) for i in range(2))
    young = float(jnp.finfo(dtype).eps) / 16
    return (
        exact(normal(4, rows, N)),
        w,
        normal(2, N, RANK) / 11,
        normal(3, RANK, N) * young / 3,
        out,
    )


def share_kept(run, exact, x, w, a, b, out):
    change = lambda f: f(x, w, a, b, out).astype("float32") - f(x, w, a, 0 * b, out)
    actual, expected = change(as_planned(run)), change(jax.jit(exact))
    return jnp.vdot(actual, expected) / jnp.vdot(expected, expected)


def model(name):
    return lambda x, w, a, b, out: SPELLINGS[name](x, w, a, b) @ out


@each("name", SPELLINGS)
def test_a_young_adapter_reaches_the_next_layer(name):
    f, args = model(name), arguments(2048, "bfloat16")
    assert share_kept(amp.autocast(f, dtype="bfloat16"), f, *args) == pytest.approx(1, abs=0.05)


@each("dtype", HALVES)
@each("name", ["plain", "scaled", "after a bias"])
def test_in_half_code(name, dtype):
    def half_code(*args):
        x, w, a, b, out = (x.astype(dtype) for x in args)
        y = SPELLINGS[name](x, w, a, b)
        assert y.dtype == dtype
        return jnp.matmul(y, out, preferred_element_type=jnp.float32)

    args = arguments(2048, dtype)
    ours = share_kept(amp.autocast(half_code, dtype=dtype), model(name), *args)
    assert ours == pytest.approx(1, abs=0.05)
    assert share_kept(half_code, model(name), *args) < 0.7


def wide_results(fun, *args):
    found = (eqn.outvars[0].aval for eqn in equations(fun, *args) if "dot" in eqn.primitive.name)
    return [aval.dtype.name for aval in found if aval.shape[-1] == N]


@each(("rows", "results"), [(2048, ["bfloat16"]), (16, ["float32", "bfloat16"])])
def test_the_products_are_joined_where_copying_the_weight_is_cheaper(rows, results):
    half = amp.autocast(model("scaled"), dtype="bfloat16")
    assert wide_results(half, *arguments(rows, "bfloat16"))[:-1] == results


@each("factor", [64, 1 / 64])
def test_a_factor_keeps_a_joined_float16_product_in_range(factor):
    f = lambda x, w, a, b, out: (x @ w + factor * (x @ a @ b)) @ out
    x, w, a, b, out = arguments(2048, "float16")
    args = x, w, 2000 * a, b / factor / 2000**0.5, out
    half = amp.autocast(f, dtype="float16")
    assert error(as_planned(half)(*args), f(*args)) < 0.02


def test_gradients_are_right_and_none_is_made_for_the_frozen_weight():
    args = arguments(2048, "bfloat16")
    gradient = lambda f: jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (2, 3))
    ours = gradient(amp.autocast(model("scaled"), dtype="bfloat16"))
    for actual, expected in zip(
        as_planned(ours)(*args), gradient(model("scaled"))(*args), strict=True
    ):
        assert error(actual, expected) < 0.02
    results = (eqn.outvars[0].aval for eqn in equations(ours, *args) if "dot" in eqn.primitive.name)
    assert all(2048 in aval.shape or RANK in aval.shape for aval in results)


def test_each_layer_of_a_stack_is_found_and_nothing_else():
    def f(x, up, down, a, b, adapted):
        for _ in range(3):
            h = jax.nn.standardize(x)
            x += jax.nn.gelu(h @ up + (h @ a @ b if adapted else 0)) @ down
        return x

    args = normal(0, 8, 32), normal(1, 32, N), normal(2, N, 32), normal(3, 32, 4), normal(4, 4, N)
    paths = lambda adapted: [r.path for r in amp.explain(f, dtype="bf16")(*args, adapted).remarks]
    assert paths(True) == [f"/dot_general:{n}" for n in (0, 4, 8)] and not paths(False)


def test_explain_says_that_a_convolution_rounds_first():
    conv = lambda x, w: lax.conv(x, w, (1,), "SAME")
    f = lambda x, w, a, b: conv(x, w) + conv(conv(x, a), b)
    args = normal(0, 2, 32, 8), normal(1, 32, 32, 3), normal(2, 8, 32, 3), normal(3, 32, 8, 1)
    assert "rounded before its adapter is added" in str(amp.explain(f, dtype="bfloat16")(*args))
