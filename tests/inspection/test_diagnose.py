import json

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from helpers import HALVES, as_planned, error, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)


def hot(x):
    return jax.nn.standardize((x * 1e3) @ (W * 1e3)) @ W


HOT_LINE = f"{__file__}:{hot.__code__.co_firstlineno + 1}"


def with_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: jax.vjp(f, x), lambda pullback, ct: pullback(ct))
    return g


def sharded(f):
    mesh = Mesh(np.array(jax.devices("cpu")), ("d",))
    return jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"))


CALLS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_vjp": with_vjp,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "while": lambda f: lambda x: lax.fori_loop(0, jnp.int32(2), lambda _, c: f(c), x),
    "cond": lambda f: lambda x: lax.cond(x[0, 0] < 99, f, jnp.negative, x),
    "shard_map": sharded,
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("call", CALLS)
def test_it_names_the_overflow_alone_and_its_entry_mends_it(call):
    f = lambda x: CALLS[call](hot)(jnp.tanh(x @ W)) @ W
    diagnosis = amp.diagnose(f, dtype="f16")(X)
    (first,) = diagnosis.overflows
    assert (first.path, first.role, first.source) == ("/dot_general:1", "result", HOT_LINE)
    assert diagnosis.error == np.inf and "keep_float32=['/dot_general:1']" in str(diagnosis)
    policy = amp.Policy(dtype="f16", keep_float32=diagnosis.keep_float32)
    assert error(as_planned(amp.autocast(f, policy=policy))(X), jax.jit(f)(X)) < 6e-3


def test_the_entries_cover_products_that_read_the_overflow():
    f = lambda x: ((x * 1e3) @ (W * 1e3)).T @ (x * 1e-6)
    diagnosis = amp.diagnose(f, dtype="f16")(X)
    assert [value.path for value in diagnosis.overflows] == ["/dot_general:0"]
    assert diagnosis.keep_float32 == ("/dot_general:0", "/dot_general:1")


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(HALVES), st.integers(-8, 3))
def test_statistics_match_numpy_over_a_loop(dtype, exponent):
    xs = np.asarray(normal(2, 3, 8, 12, scale=10.0**exponent)) * (np.arange(12) > 1)
    values = amp.diagnose(lambda xs: lax.map(lambda x: x @ W, xs), dtype=dtype)(xs).values
    (operand,) = [v for v in values if (v.primitive, v.role) == ("dot_general", "operand 0")]
    stored = xs.astype(jnp.dtype(dtype)).astype(float)
    assert operand.max_abs == np.abs(xs).max()
    assert operand.headroom == pytest.approx(float(jnp.finfo(dtype).max) / float(np.abs(xs).max()))
    assert operand.underflow == pytest.approx(np.mean(stored[xs != 0] == 0))
    assert operand.rounding_error == pytest.approx(error(stored, xs), rel=1e-3)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("fill", [-1e9, float(jnp.finfo(jnp.float32).min), -jnp.inf])
def test_a_mask_is_no_overflow(dtype, fill):
    def f(h, mask):
        return jax.checkpoint(lambda s: jax.nn.softmax(s) @ h)(h @ h.mT + mask)

    mask = jnp.where(np.tri(8, dtype=bool), 0, fill)
    assert not amp.diagnose(f, dtype=dtype)(normal(2, 2, 8, 12), mask).overflows


@pytest.mark.parametrize("weight", [1e-9, 1e6])
def test_the_advised_loss_scale_helps(weight):
    layer = jax.jit(lambda x, w: jnp.tanh(x @ w))
    loss = lambda w: weight * layer(layer(X, w), w).sum()
    scale = amp.diagnose(jax.grad(loss), dtype="f16")(W).loss_scale
    half, expected = amp.autocast(loss, dtype="f16"), jax.grad(loss)(W)
    state = amp.with_loss_scaling(optax.sgd(1.0), scale).init(W)
    assert not error(jax.grad(half)(W), expected) < 0.5
    assert error(jax.grad(amp.scaled(half, state))(W), expected) < 6e-3


def test_no_loss_scale_helps_the_forward_pass_or_is_needed_in_range():
    forward = amp.diagnose(jax.grad(amp.autocast(lambda x: hot(x)[0, 0], dtype="f16")))(X)
    assert forward.loss_scale is None and "No loss scale can help" in forward.advice
    fine = amp.diagnose(jax.grad(lambda x: jnp.tanh(x @ W).sum()), dtype="f16")(X)
    assert fine.loss_scale is None and "no loss scale is needed" in fine.advice


def test_a_fault_in_float32_is_named_as_such():
    assert "float32 either" in amp.diagnose(lambda x: jnp.log(x @ W), dtype="f16")(X).advice


def test_plot_and_records():
    matplotlib.use("agg")
    diagnosis = amp.diagnose(jax.named_call(hot, name="$layer"), dtype="f16")(X)
    ax = diagnosis.plot()
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["/$layer"]
    assert {65504, diagnosis.overflows[0].max_abs} <= {max(line.get_xdata()) for line in ax.lines}
    assert json.loads(json.dumps(diagnosis.to_records()))[2]["role"] == "result"


def test_misuse():
    with pytest.raises(ValueError, match="Pass dtype="):
        amp.diagnose(hot, dtype="float32")(X)
    with pytest.raises(TypeError, match="real data"):
        jax.jit(amp.diagnose(hot, dtype="f16"))(X)


def test_the_functions_own_casts_round_what_is_measured():
    f = lambda x: x.astype(jnp.bfloat16).astype(jnp.float32) * 3 @ W
    operand, *_ = amp.diagnose(f, dtype="f16")(jnp.full((8, 12), 1.003)).values
    assert (operand.role, operand.max_abs) == ("operand 0", 3)
