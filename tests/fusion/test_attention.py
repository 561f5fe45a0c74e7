"""Attention is found however it is spelled, and fusing never changes what it means."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from attention_cases import FUSED, KEY, UNFUSED, T, X, behind, fusions, heads, hiding, largest_error
from helpers import PRODUCTS, TOLERANCE, error, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

XLA = amp.Policy(dtype="float16", attention="xla")
CAUSAL, PADDED = FUSED["constant_causal"][0], FUSED["left_padded"][0]


@pytest.mark.parametrize("name", FUSED)
def test_spellings(name):
    f, told = FUSED[name]
    assert [(row.kernel, row.reason) for row in fusions(f, XLA, X)] == [("xla", told)]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_keeps_its_meaning(name):
    assert 0 < largest_error(FUSED[name][0], XLA, X) < TOLERANCE["float16"]


@pytest.mark.parametrize("name", UNFUSED)
def test_what_no_kernel_takes_is_left_with_a_reason(name):
    f, word = UNFUSED[name]
    with pytest.warns(UserWarning, match=word):
        (row,) = fusions(f, XLA, X)
        assert largest_error(f, XLA, X) < TOLERANCE["float16"]
    assert row.kernel is None and word in row.reason and "attention_cases.py" in row.source


def linen():
    import flax.linen as nn

    layer = nn.MultiHeadDotProductAttention(2)
    params = layer.init(KEY, X)
    return lambda x: layer.apply(params, x, mask=nn.make_causal_mask(x[..., 0]))


def nnx():
    from flax import nnx

    parts = nnx.split(nnx.MultiHeadAttention(2, 128, decode=False, rngs=nnx.Rngs(0)))
    return lambda x: nnx.merge(*parts)(x)


def equinox():
    import equinox as eqx

    layer = eqx.nn.MultiheadAttention(2, 128, key=KEY)
    return jax.vmap(lambda x: layer(x, x, x, mask=behind() >= 0))


def haiku():
    import haiku as hk

    init = hk.initializers.VarianceScaling()
    model = hk.transform(lambda x: hk.MultiHeadAttention(2, 64, w_init=init)(x, x, x))
    params = model.init(KEY, X)
    return lambda x: model.apply(params, None, x)


def keras():
    import keras

    layer = keras.layers.MultiHeadAttention(2, 64)
    layer.build(X.shape, X.shape)
    return lambda x: layer(x, x, use_causal_mask=True)


@pytest.mark.parametrize("library", [linen, nnx, equinox, haiku, keras])
def test_libraries(library):
    f, policy = library(), amp.Policy(dtype="bfloat16", attention="xla")
    (row,) = fusions(f, policy, X)
    assert row.kernel == "xla" and ("causal" in row.reason) == (library not in (nnx, haiku))
    assert largest_error(f, policy, X) < TOLERANCE["bfloat16"]


def test_a_row_hidden_by_infinity_is_nan_as_written():
    f = hiding(lambda: behind() > 0, -jnp.inf)
    np.testing.assert_array_equal(np.isnan(amp.autocast(f, policy=XLA)(X)), np.isnan(f(X)))


def scaled_gradient(f):
    return jax.grad(amp.scaled(f, amp.with_loss_scaling(optax.sgd(1), 4.0).init(X)))


TRANSFORMS = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "second_order": lambda f: jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2)),
    "vmap_of_grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, x[::-1]])),
    "grad_of_vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, x[::-1]])).sum()),
    "many_cotangents": lambda f: jax.jacrev(lambda x: f(x) * jnp.arange(2.0)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "loss_scaling": scaled_gradient,
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    f = lambda x: jnp.sum((PADDED(x) + FUSED["learned_bias"][0](x)) ** 2) / 8
    actual, expected = (jax.jit(TRANSFORMS[name](g))(X) for g in (amp.autocast(f, policy=XLA), f))
    assert error(actual, expected) < 1e-2


def test_an_export_has_plain_ops_and_any_batch():
    half = jax.jit(amp.autocast(CAUSAL, policy=XLA))
    assert error(jax.export.export(half)(X).call(X), CAUSAL(X)) < TOLERANCE["float16"]
    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), T, 128), jnp.float32)
    assert error(jax.export.export(half)(batch).call(X), CAUSAL(X)) < TOLERANCE["float16"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch_and_heads_add_no_collective(kind):
    def f(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / 8
        return jnp.einsum(
            "bhts,bshd->bthd", jax.nn.softmax(jnp.where(behind() > 0, scores, -1e9)), v
        )

    axis_type = AxisType.Auto if kind is AxisType.Manual else kind
    mesh, spec = jax.make_mesh((2, 2), ("b", "h"), (axis_type,) * 2), P("b", None, "h")
    g = jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec) if kind is AxisType.Manual else f
    gradient = lambda f: jax.jit(jax.grad(lambda *x: jnp.sum(f(*x) ** 2), (0, 1, 2)))
    expected, args = gradient(f)(*heads(X)), jax.device_put(heads(X), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        assert fusions(g, XLA, *args)[0].kernel == "xla"
        step = gradient(amp.autocast(g, policy=XLA)).lower(*args).compile()
        assert error(step(*args), expected) < TOLERANCE["float16"]
    assert not re.search(r" (all-[\w-]+|collective-permute|reduce-scatter)\(", step.as_text())


def test_a_bias_that_an_explicit_mesh_shares_gets_the_sum_of_its_gradients():
    f = lambda x, bias: jnp.sum((jax.nn.softmax(x @ x.mT / 8 + bias) @ x) ** 2)
    x, bias = normal(0, 2, 16, 8), np.asarray(normal(1, 16, 16))
    expected = jax.jit(jax.grad(f, 1))(x, bias)
    with jax.set_mesh(jax.make_mesh((2,), ("b",), (AxisType.Explicit,))):
        x = jax.device_put(x, P("b"))
        assert fusions(f, XLA, x, bias)[0].kernel == "xla"
        actual = jax.jit(jax.grad(amp.autocast(f, policy=XLA), 1))(x, bias)
    assert error(actual, expected) < TOLERANCE["float16"]


def test_reports_list_the_products_at_their_paths():
    def rows(f, **fields):
        half = amp.autocast(f, policy=amp.Policy(dtype="bf16", **fields))
        report = amp.explain(jax.grad(lambda x: half(x).sum()))(X)
        return {
            (op.path, op.backward, str(op.dtype)) for op in report.ops if op.primitive in PRODUCTS
        }

    for f in (linen(), FUSED["split_over_calls"][0], FUSED["scanned"][0]):
        assert rows(f, attention="xla") == rows(f, attention="off")


def test_diagnose_sees_into_a_kernel_and_its_entry_unfuses_it():
    found = amp.diagnose(CAUSAL, policy=XLA)(1e5 * X)
    assert found.keep_float32 and all("dot_general" in path for path in found.keep_float32)
    policy = amp.Policy(dtype="float16", keep_float32=found.keep_float32)
    assert "keep_float32" in fusions(CAUSAL, policy, X)[0].reason
    assert np.isfinite(amp.autocast(CAUSAL, policy=policy)(1e5 * X)).all()


def test_auto_leaves_a_cpu_silently_and_a_named_kernel_warns(recwarn):
    (row,) = fusions(CAUSAL, amp.Policy(dtype="bf16"), X)
    assert row.kernel is None and "device" in row.reason and not recwarn
    with pytest.warns(UserWarning, match="cudnn: it does not run on this device"):
        amp.autocast(CAUSAL, policy=amp.Policy(dtype="bf16", attention="cudnn"))(X)


def test_a_long_causal_mask_is_never_built():
    def f(x):
        return jax.nn.dot_product_attention(x, x, x, is_causal=True)

    assert fusions(f, XLA, jax.ShapeDtypeStruct((1, 2**20, 1, 64), "float32"))[0].reason == "causal"


def test_a_softmax_over_queries_is_no_attention():
    f = lambda x: jax.nn.softmax(x @ x.mT / 99, 1) @ normal(1, 2, T, 8)
    assert [(row.kind, row.kernel) for row in fusions(f, XLA, X)] == [("softmax", None)]
    assert largest_error(f, XLA, X) < TOLERANCE["float16"]


@pytest.mark.parametrize("prevent_cse", [True, (True,)])
def test_a_jit_with_a_constant_is_crossed_inside_a_checkpoint(prevent_cse):
    seen = np.random.default_rng(0).random((T, T)) < 0.7
    weights = jax.jit(lambda x: jax.nn.softmax(jnp.where(seen, x @ x.mT / 8, -1e9)))
    f = jax.checkpoint(lambda x: weights(x) @ x, prevent_cse=prevent_cse)
    x = normal(0, 2, T, 16)
    assert [row.kernel for row in fusions(f, XLA, x)] == ["xla"]
    assert 0 < largest_error(f, XLA, x) < TOLERANCE["float16"]
