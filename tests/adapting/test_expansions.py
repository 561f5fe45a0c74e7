"""Weights that the function dequantizes are expanded where they are read, and never saved."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_planned, equations, error, normal
from jax import lax

import jmp_rewrite as amp

each = pytest.mark.parametrize
LAYERS, N = 3, 64
X, RNG = normal(0, 8, N), np.random.default_rng(0)
LEVELS = jnp.linspace(-1, 1, 16) ** 3


def codes(low, high, dtype, *shape):
    return jnp.asarray(RNG.integers(low, high, shape), dtype)


def nibbles(packed, scales):
    both = jnp.stack([packed & 15, packed >> 4], -1).reshape(LAYERS, N, N)
    return (both.astype(jnp.float32) - 8) * scales


SCALES = 0.02 + jnp.abs(normal(1, LAYERS, 1, N)) / 100
FORMATS = {
    "channels": (
        lambda c, s: c.astype(jnp.float32) * s,
        codes(-8, 8, "int8", LAYERS, N, N),
        SCALES,
    ),
    "groups": (
        lambda c, s: (c.astype(jnp.float32) * s[:, None]).reshape(LAYERS, N, N),
        codes(-8, 8, jnp.int4, LAYERS, 2, N // 2, N),
        SCALES,
    ),
    "nibbles": (nibbles, codes(0, 256, "uint8", LAYERS, N, N // 2), SCALES),
    "codebook": (lambda c, s: 8 * LEVELS[c] * s, codes(0, 16, "uint8", LAYERS, N, N), SCALES),
    "float8": (
        lambda c, s: (c.astype(jnp.float32) * s).mT,
        codes(-8, 8, jnp.float8_e4m3fn, LAYERS, N, N),
        SCALES,
    ),
}


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(stack, x, step=layer, **options):
    return lax.scan(lambda x, w: (step(x, w), None), x, stack, **options)[0]


def listed(stack, x, step=layer):
    for w in stack:
        x = step(x, w)
    return x


READERS = {
    "scan": scanned,
    "reversed scan": lambda stack, x: scanned(stack, x, reverse=True, unroll=2),
    "iteration": listed,
    "split": lambda stack, x: listed([w[0] for w in jnp.split(stack, LAYERS)], x),
    "checkpoints in a scan": lambda stack, x: scanned(stack, x, jax.checkpoint(layer)),
    "jit": lambda stack, x: jax.jit(listed)(stack, x),
    "cond": lambda stack, x: lax.cond(x[0, 0] < 9, scanned, lambda _, x: x, stack, x),
    "closure": lambda stack, x: lax.map(lambda x: listed(stack, x), x.reshape(2, 4, N)),
    "scan in a scan": lambda stack, x: lax.map(lambda x: scanned(stack, x), x.reshape(2, 4, N)),
    "index": lambda stack, x: lax.fori_loop(0, LAYERS, lambda i, x: layer(x, stack[i]), x),
    "experts": lambda stack, x: jnp.einsum("ti,eio->eto", x, stack[jnp.array([2])]),
}
CASES = [("channels", reader) for reader in READERS]
CASES += itertools.product(list(FORMATS)[1:], ["scan", "iteration"])


def build(format, reader):
    expand, *stored = FORMATS[format]
    return (lambda x, *stored: READERS[reader](expand(*stored), x)), (X, *stored)


def largest_float(fun, *args):
    results = (v.aval for eqn in equations(fun, *args) for v in eqn.outvars)
    is_wide = lambda a: jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize > 1
    return max(aval.size for aval in results if is_wide(aval))


def gradient(f):
    return jax.grad(lambda *args: jnp.sin(f(*args)).sum())


@pytest.mark.sweep(every=2)
@each(("format", "reader"), CASES)
def test_values_stay_and_no_stack_is_expanded(format, reader):
    f, args = build(format, reader)
    moved = amp.autocast(f, dtype="float32", half_inputs=True)
    assert error(jax.jit(moved)(*args), jax.jit(f)(*args)) < 1e-6
    half = gradient(amp.autocast(f, dtype="bfloat16"))
    assert error(as_planned(half)(*args), jax.jit(gradient(f))(*args)) < 0.03
    assert largest_float(half, *args) == N * N < largest_float(f, *args)
    assert amp.explain(half)(*args).memory.saved < 1.1 * (LAYERS + 1) * X.nbytes


def test_a_while_loop_expands_in_its_body():
    expand, *stored = FORMATS["channels"]

    def f(x, *stored):
        stack = expand(*stored)
        step = lambda state: (state[0] + 1, scanned(stack, state[1]))
        return lax.while_loop(lambda state: state[0] < 2 + stack[0, 0, 0], step, (0, x))[1]

    half = amp.autocast(f, dtype="bfloat16")
    assert error(as_planned(half)(X, *stored), f(X, *stored)) < 0.03
    assert largest_float(half, X, *stored) == N * N


def test_scales_get_their_gradient():
    f, args = build("channels", "scan")
    of_scales = lambda f: jax.grad(lambda *args: jnp.sin(f(*args)).sum(), 2)
    actual = as_planned(of_scales(amp.autocast(f, dtype="bfloat16")))(*args)
    assert error(actual, of_scales(f)(*args)) < 0.03


TOKENS = jnp.array([[0, 5, -1], [299, 300, -400]])
LOOKUPS = {
    "index": lambda table, at: table[at],
    "fill": lambda table, at: jnp.take(table, at, 0, fill_value=7),
    "clip": lambda table, at: jnp.take(table, at, 0, mode="clip"),
    "columns": lambda table, at: jnp.take(table.T, at, 1, fill_value=7),
    "mapped": lambda table, at: jax.vmap(lambda i: table[i])(at.ravel()),
    "bytes": lambda table, at: table[at.astype(jnp.uint8)],
    "window": lambda table, at: lax.dynamic_slice(table, (at[1, 0], at[0, 1]), (4, 8)),
    "strided": lambda table, at: table[3:50:7, 1::2],
}


@each("name", LOOKUPS)
def test_only_the_rows_that_are_read_are_expanded(name):
    f = lambda c, s, at: LOOKUPS[name](c.astype(jnp.float32) * s, at)
    args = codes(-127, 128, "int8", 300, N), normal(2, 300, 1), TOKENS
    half = amp.autocast(f, dtype="bfloat16")
    np.testing.assert_array_equal(jax.jit(half)(*args), jax.jit(f)(*args))
    assert largest_float(half, *args) <= 7 * N


def test_an_expansion_is_not_hoisted_out_of_a_differentiated_loop():
    f, args = build("channels", "closure")
    outside = jax.make_jaxpr(gradient(amp.autocast(f, dtype="bfloat16")))(*args).eqns
    assert max(v.aval.size for eqn in outside for v in eqn.outvars) < N * N


def test_two_calls_do_not_share_their_expansions():
    f, args = build("channels", "iteration")
    barriers = lambda x: [
        eqn
        for eqn in equations(amp.autocast(f, dtype="bfloat16"), x, *args[1:])
        if eqn.primitive.name == "optimization_barrier"
    ]
    assert len(barriers(X)) == LAYERS and not barriers(
        X[:1]
    )  # One row is never expanded in memory.


def test_explain_says_what_was_done():
    f, args = build("channels", "scan")
    (row,) = amp.explain(f, dtype="bfloat16")(*args).remarks
    assert "never saved" in row.reason and row.path == "/dot_general:0"

    adapted = lambda x, c, s: x @ (c[0].astype(jnp.float32) * s[0]) + x @ X.T @ X
    expanded, added = amp.explain(adapted, dtype="bfloat16")(*args).remarks
    assert "never saved" in expanded.reason and "adapter" in added.reason

    own = jax.custom_vjp(layer)
    own.defvjp(lambda x, w: jax.vjp(layer, x, w), lambda pull_back, ct: pull_back(ct))
    g = lambda x, c, s: own(x, c[0].astype(jnp.float32) * s[0])
    assert "expanded before this call" in str(amp.explain(g, dtype="bfloat16")(*args))


def test_under_shard_map():
    f, (x, *stored) = build("channels", "scan")
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    specs = dict(mesh=mesh, in_specs=(jax.P("d"), jax.P(), jax.P()), out_specs=jax.P("d"))
    half = amp.autocast(dtype="bfloat16")
    for g in jax.shard_map(half(f), **specs), half(jax.shard_map(f, **specs)):
        assert error(as_planned(gradient(g))(x, *stored), gradient(f)(x, *stored)) < 0.03


def test_a_custom_rule_that_expands_can_be_transposed():
    expand, *stored = FORMATS["channels"]
    dense = jax.custom_jvp(lambda x, c, s: x @ expand(c[0], s[0]))
    dense.defjvp(lambda p, t: (dense(*p), t[0] @ expand(p[1][0], p[2][0])))
    actual = as_planned(gradient(amp.autocast(dense, dtype="bfloat16")))(X, *stored)
    assert error(actual, gradient(dense)(X, *stored)) < 0.03


def test_a_lookup_exports_for_any_number_of_tokens():
    f = amp.autocast(lambda c, at: (c.astype(jnp.float32) / 9)[at] @ X.T, dtype="bfloat16")
    table, tokens = codes(-9, 9, "int8", 300, N), jnp.arange(5)
    any_count = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.int32)
    exported = jax.export.export(jax.jit(f))(table, any_count)
    assert error(exported.call(table, tokens), f(table, tokens)) < 0.01
