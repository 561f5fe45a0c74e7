"""float8: which products get it, and that every transformation still works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_planned, error, normal
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("ignore:This device", "ignore:No product is eligible")
W, X = normal(0, 32, 32, scale=0.2), normal(1, 64, 32)
FORCED = amp.Policy(dtype="fp8", force_float8="*")


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def formats(f, *args, policy=None):
    rows = amp.explain(f, dtype="float8", policy=policy)(*args).ops
    return [(op.dtype.name, op.reason) for op in rows if op.flops]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_only_large_dense_layers_are_eligible(wrap):
    def f(x, w):
        h = lax.scan(lambda h, _: (jax.nn.gelu(h @ w), None), x, length=2)[0]
        h = jax.nn.softmax(h @ h.T / 45) @ h
        h += jnp.tile(jnp.tanh(h[:1023] @ w)[:512], (4, 1))
        h = jnp.tanh(wrap(lambda h: jnp.tanh(w @ h[:1024].T))(h).T @ w[:, :2047])
        logits = wrap(jnp.matmul)(jnp.pad(h, ((0, 0), (0, 1))), w)
        return jnp.einsum("ij,ij", jax.nn.log_softmax(logits), x[:1024])

    found = formats(f, shaped(2048, 2048), shaped(2048, 2048))[:-1]
    words = [
        "large dense",
        "attention",
        "attention",
        "1,024 rows",
        "large dense",
        "2,048",
        "output",
    ]
    for (dtype, reason), word in zip(found, words, strict=True):
        assert word in reason and dtype == ("float8_e4m3fn" if "large" in word else "bfloat16")


@pytest.mark.parametrize("mask", [jnp.tril, lambda w: w * jnp.tril(jnp.ones_like(w))])
def test_a_causal_mix_of_tokens_is_not_eligible(mask):
    f = lambda w, x: jnp.tanh(jnp.tanh(mask(w) @ x) @ w) @ w
    found = formats(f, shaped(2048, 2048), shaped(2048, 2048))
    assert [dtype for dtype, _ in found[:2]] == ["bfloat16", "float8_e4m3fn"]


def mlp(w, x=X):
    return jnp.mean(jnp.tanh(jax.nn.gelu(x @ w) @ w) ** 2)


def test_a_policy_forces_and_keeps_by_path():
    policy = amp.Policy(dtype="fp8", force_float8="*", keep_bfloat16="*:1")
    assert [d for d, _ in formats(mlp, W, policy=policy)] == ["float8_e4m3fn", "bfloat16"]
    assert amp.Policy.from_json(policy.to_json()) == policy


def test_warnings():
    with pytest.warns(UserWarning, match="No product is eligible"):
        assert amp.autocast(mlp, dtype="fp8")(W) == amp.autocast(mlp, dtype="bf16")(W)
    with pytest.warns(UserWarning, match="no float8 units"):
        amp.autocast(mlp, policy=FORCED)(W)


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_gradients_need_no_loss_scale(size):
    f = lambda w: size * mlp(w)
    assert (
        0.01 < error(as_planned(jax.grad(amp.autocast(f, policy=FORCED)))(W), jax.grad(f)(W)) < 0.2
    )


def test_values_that_float8_holds_are_exact_at_any_scale():
    a, b = (np.random.default_rng(s).integers(-7, 8, (8, 8)).astype("f4") for s in (0, 1))
    product = as_planned(amp.autocast(jnp.matmul, policy=FORCED))
    for scale in (0.0, 2.0**-60, 1.0, 2.0**60):
        np.testing.assert_array_equal(product(a * scale, b), a @ b * scale)
    assert not np.isfinite(product(a * np.inf, b)).any()


@pytest.mark.parametrize("size", [1e6, np.inf])
def test_a_later_token_moves_no_earlier_output_or_gradient(size):
    layers = amp.autocast(lambda x: jnp.tanh(jax.nn.gelu(x @ W) @ W), policy=FORCED)
    run = as_planned(lambda x, ct: (layers(x), *jax.vjp(layers, x)[1](ct)))
    x = X.reshape(2, 32, 32)
    changed = x.at[:, -1].mul(size)
    for before, after in zip(run(x, x), run(changed, changed), strict=True):
        np.testing.assert_array_equal(before[:, :-1], after[:, :-1])


@pytest.mark.parametrize("spec", ["abk,kc->abc", "kab,ck->cab", "akj,jbkc->abc", "bik,kbj->bij"])
def test_each_row_and_column_has_its_own_scale(spec):
    rng, (inputs, output) = np.random.default_rng(0), spec.split("->")

    def operand(axes):
        scales = 2.0 ** rng.integers(-30, 30, [4 if axis in output else 1 for axis in axes])
        return jnp.float32(rng.integers(-3, 4, [4] * len(axes)) * scales)

    f, args = lambda a, b: jnp.einsum(spec, a, b), list(map(operand, inputs.split(",")))
    np.testing.assert_array_equal(as_planned(amp.autocast(f, policy=FORCED))(*args), f(*args))


def sharded(f):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    mapped = jax.shard_map(
        lambda w, x: f(w, x)[None], mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d")
    )
    return jax.grad(lambda w: mapped(w, X).sum())


TRANSFORMS = {
    "jvp": lambda f: lambda w: jax.jvp(f, (w,), (w,))[1],
    "vmap": lambda f: lambda w: jax.vmap(jax.grad(f), (None, 0))(w, X.reshape(2, 32, 32)),
    "grad_of_vmap": lambda f: jax.grad(
        lambda w: jax.vmap(f, (None, 0))(w, X.reshape(2, 32, 32)).sum()
    ),
    "second_order": lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f)(w) ** 2)),
    "scan_of_checkpoint": lambda f: jax.grad(
        lambda w: lax.map(lambda x: jax.checkpoint(f)(w, x), X.reshape(2, 32, 32)).sum()
    ),
    "shard_map": sharded,
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    step = jax.jit(TRANSFORMS[name](amp.autocast(mlp, policy=FORCED)))
    lines = [line for line in step.lower(W).as_text().splitlines() if "dot_general" in line]
    assert lines and all("f8E4M3FN" in line for line in lines)
    assert error(step(W), jax.jit(TRANSFORMS[name](mlp))(W)) < 0.2


def test_diagnose_shows_each_operands_error_and_underflow():
    x = X.at[:, 0].mul(1e6)
    rows = amp.diagnose(jax.grad(amp.autocast(mlp, policy=FORCED)))(W, x).values
    rows = [row for row in rows if row.dtype.itemsize == 1]
    assert {(row.dtype.name, row.backward) for row in rows} == {
        ("float8_e4m3fn", False),
        ("float8_e5m2", True),
    }
    assert rows[0].underflow > 0.5 and 0.01 < rows[1].rounding_error < 0.04


def test_calibrate_moves_the_worst_product_to_bfloat16_first():
    f = lambda w: (X @ w / 100, X @ w)
    policy = amp.calibrate(f, [(W,)], policy=FORCED)
    assert (policy.keep_bfloat16, policy.keep_float32) == (("/dot_general:1",), ())
