"""Code that is already in half, and frozen half weights."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HALVES, as_planned, equations, error, normal
from jax import lax

import jmp_rewrite as amp

each = pytest.mark.parametrize
F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
T = 32
CAUSAL, KEY = np.tri(T, dtype=bool), jax.random.key(0)


def qkv(dtype):
    return [normal(seed, 2, T, 2, 64).astype(dtype) for seed in range(3)]


def scores(q, k, **options):
    return jnp.einsum("bthd,bshd->bhts", q / 8, k, **options)


def hidden(s):
    return jnp.where(CAUSAL, s, jnp.finfo(s.dtype).min)


def attention(edit=hidden, after=lambda weights: weights, **options):
    def attend(q, k, v):
        weights = after(jax.nn.softmax(edit(scores(q, k, **options))).astype(v.dtype))
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    return attend


def flax(q, k, v):
    import flax.linen as nn

    return nn.dot_product_attention(q, k, v, mask=CAUSAL)


def dropped(weights):
    return weights * (jax.random.bernoulli(KEY, 0.5, weights.shape).astype(weights.dtype) * 2)


def both_passes(f, *args):
    def run(*args):
        out, pull_back = jax.vjp(f, *args)
        return out, pull_back(normal(9, *out.shape).astype(BF16).astype(out.dtype))

    return as_planned(run)(*args)


def routes(f, args, **fields):
    return [row.kernel for row in amp.explain(f, policy=amp.Policy(**fields))(*args).fusions]


def assert_beats_the_written_code(f, args, **fields):
    exact, written = both_passes(f, *(x.astype(F32) for x in args)), both_passes(f, *args)
    actual = both_passes(amp.autocast(f, policy=amp.Policy(**fields)), *args)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, written)
    assert error(actual, exact) < 1.1 * error(written, exact)


SPELLINGS = {
    "all half": attention(),
    "widened": attention(lambda s: hidden(s).astype(F32)),
    "float32 scores": attention(preferred_element_type=F32),
    "highest": attention(precision="highest"),
    "added": attention(lambda s: s + jnp.where(CAUSAL, 0, -1e4).astype(s.dtype)),
    "flax": flax,
    "jax.nn": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
}


@pytest.mark.sweep
@each("dtype", HALVES)
@each("name", SPELLINGS)
def test_a_kernel_takes_it(name, dtype):
    f, args = SPELLINGS[name], qkv(dtype)
    assert routes(f, args, dtype=dtype, device="H100") == ["cudnn"]
    if dtype == "bfloat16" or name == "all half":
        assert_beats_the_written_code(f, args, dtype=dtype, attention="xla")


@each(
    ("f", "dtype"),
    [(attention(lambda s: hidden(4 * jnp.tanh(s / 4))), F16), (attention(after=dropped), BF16)],
    ids=["soft cap", "dropout"],
)
def test_blocks_take_it(f, dtype):
    assert routes(f, qkv(dtype), dtype=dtype, attention="blocks") == ["blocks"]
    assert_beats_the_written_code(f, qkv(dtype), dtype=dtype, attention="blocks")


def test_blocks_with_dropout_save_no_more_than_in_float32_code():
    f, policy = attention(after=dropped), amp.Policy(dtype=BF16, attention="blocks")

    def saved(**options):
        half = amp.autocast(f, policy=policy, **options)
        gradient = jax.grad(lambda *xs: half(*xs).astype(F32).sum(), (0, 1, 2))
        return amp.explain(gradient)(*qkv(BF16)).memory.saved

    assert saved() <= saved(half_inputs=True)


def test_blocks_with_a_fallback_may_return_half():
    bias = normal(3, 2, T, T)
    f = lambda q, k, v: attention(lambda s: hidden(s + bias))(q, k, v) @ normal(4, 64, 8)
    half = amp.autocast(f, policy=amp.Policy(dtype=BF16, attention="blocks"))
    assert error(as_planned(half)(*qkv(F32)), f(*qkv(F32))) < 0.02


MEANT = {
    "float8": lambda s: s.astype(jnp.float8_e4m3fn).astype(s.dtype),
    "integer": lambda s: s.astype(jnp.int8).astype(s.dtype),
    "reduce_precision": lambda s: lax.reduce_precision(s, 8, 1),
    "the other half": lambda s: (s * 2**-22).astype(F16).astype(s.dtype) * 2**22,
}


@pytest.mark.filterwarnings("ignore:attention=")
@each("name", MEANT)
def test_a_rounding_that_is_meant_stays(name):
    f, args = attention(lambda s: hidden(MEANT[name](s))), qkv(BF16)
    assert not any(routes(f, args, dtype=BF16, device="H100"))
    expected = as_planned(f)(*args)
    assert error(as_planned(attention())(*args), expected) > 0.012
    blocks = amp.autocast(f, policy=amp.Policy(dtype=BF16, attention="blocks"))
    assert error(as_planned(blocks)(*args), expected) < 0.006


@each("dtype", HALVES)
def test_outside_a_match_no_bit_changes_and_nothing_warns(dtype):
    f, args = attention(after=dropped), qkv(dtype)
    with warnings.catch_warnings(action="error"):
        actual = as_planned(amp.autocast(f, dtype=dtype))(*args)
    np.testing.assert_array_equal(actual, as_planned(f)(*args))
    assert_beats_the_written_code(f, args, dtype=dtype)


@each(("code", "dtype"), [HALVES, HALVES[::-1]])
def test_code_in_the_other_half_dtype_runs_as_written_and_says_so(code, dtype):
    f, args = SPELLINGS["widened"], qkv(code)
    policy = amp.Policy(dtype=dtype, device="H100", tile_bytes=256)
    with pytest.warns(UserWarning, match=f"Pass dtype='{code}'"):
        actual = as_planned(amp.autocast(f, policy=policy))(*args)
        (row,) = amp.explain(f, policy=policy)(*args).fusions
    np.testing.assert_array_equal(actual, as_planned(f)(*args))
    assert row.kernel is None and f"pass dtype='{code}'" in row.reason


ROWS, HEAD = 0.3 + normal(0, 1024, 16) / 30, normal(1, 16, 48) / 4


def loss(rows, head):
    logits = (rows @ head).astype(F32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.zeros(len(rows), int)).sum()


def in_chunks(rows, head):
    return lax.map(jax.checkpoint(lambda chunk: loss(chunk, head)), rows.reshape(-1, 2, 16)).sum()


TILES = amp.Policy(dtype=BF16, tile_bytes=2 * 48 * 4)
LOOPS = {
    "tiles of half code": amp.autocast(lambda x, w: loss(x.astype(BF16), w), policy=TILES),
    "tiles": amp.autocast(loss, policy=TILES, half_inputs=True),
    "map": amp.autocast(in_chunks, dtype=BF16, half_inputs=True),
    "map after a cast": amp.autocast(lambda x, w: in_chunks(x, w.astype(F32)), dtype=BF16),
}


def head_dtypes_in_loops(f, *args):
    loops = (eqn for eqn in equations(f, *args) if eqn.primitive.name == "scan")
    return {v.aval.dtype.name for eqn in loops for v in eqn.invars if v.aval.shape == HEAD.shape}


@each("name", LOOPS)
def test_a_frozen_half_weight_is_not_widened_for_a_loop(name):
    gradient, head = jax.grad(LOOPS[name]), HEAD.astype(BF16)
    assert head_dtypes_in_loops(gradient, ROWS, head) == {"bfloat16"}
    assert error(as_planned(gradient)(ROWS, head), jax.grad(loss)(ROWS, head.astype(F32))) < 0.01


@each("name", LOOPS)
def test_a_trained_half_weights_gradient_is_summed_in_float32(name):
    head = HEAD.astype(BF16)
    actual = as_planned(jax.grad(LOOPS[name], 1))(ROWS, head)
    assert actual.dtype == BF16 and error(actual, jax.grad(loss, 1)(ROWS, head.astype(F32))) < 0.01


def test_stop_gradient_freezes_a_weight():
    f = lambda x, w: in_chunks(x, lax.stop_gradient(w))
    gradient = jax.grad(amp.autocast(f, dtype=BF16, half_inputs=True), (0, 1))
    assert head_dtypes_in_loops(gradient, ROWS, HEAD.astype(BF16)) == {"bfloat16"}


def test_a_loop_with_an_effect_widens_a_weight_and_explain_says_why():
    def noisy(chunk, head):
        jax.debug.callback(lambda: None)
        return loss(chunk, head)

    f = lambda rows, head: lax.map(lambda chunk: noisy(chunk, head), rows.reshape(-1, 2, 16)).sum()
    gradient, head = jax.grad(amp.autocast(f, dtype=BF16, half_inputs=True), 1), HEAD.astype(BF16)
    assert error(as_planned(gradient)(ROWS, head), jax.grad(loss, 1)(ROWS, head.astype(F32))) < 0.01
    assert any("summed in float32" in op.reason for op in amp.explain(gradient)(ROWS, head).ops)


def test_explain_does_not_call_half_arithmetic_float32():
    ops = amp.explain(lambda x: jnp.exp(x + x), dtype=BF16)(ROWS.astype(BF16)).ops
    assert [op.reason for op in ops] == ["half as it was written"] * 2
