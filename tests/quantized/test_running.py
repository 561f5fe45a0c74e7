"""A function takes a `Quantized` in its array's place, in every framework and on any mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_planned, equations, error, normal
from jax import lax
from jax.sharding import AxisType
from quantized.model import PARAMS, TOKENS, formats, model

import jmp_rewrite as amp

each = pytest.mark.parametrize
X = normal(9, 8, 64)


@functools.cache
def small():
    return amp.quantize_inputs(model, bits=4)(PARAMS, TOKENS)[0]


@each(("dtype", "tolerance"), [("bfloat16", 0.02), ("float16", 0.003), ("float32", 1e-6)])
@each("half_inputs", [False, True])
def test_the_function_sees_the_dequantized_weights(dtype, tolerance, half_inputs):
    f = amp.autocast(model, dtype=dtype, half_inputs=half_inputs)
    actual = as_planned(f)(small(), TOKENS)
    assert actual.dtype == jnp.float32
    assert error(actual, model(amp.dequantize(small()), TOKENS)) < tolerance
    floats = (
        v.aval for e in equations(f, small(), TOKENS) for v in e.outvars if v.aval.dtype == "f4"
    )
    assert not {aval.shape for aval in floats} & {(2, 64, 128), (100, 64)}


@each("fields", [{}, {"memory_budget": 0}, {"tile_bytes": 2**13}], ids=str)
def test_gradients_reach_what_is_trained_and_no_weight_is_saved(fields):
    loss = lambda shift, p: jax.nn.logsumexp(model(p, TOKENS, shift), -1).sum()
    gradient = jax.grad(amp.autocast(loss, policy=amp.Policy(dtype="bfloat16", **fields)))
    expected = jax.grad(loss)(X[0], amp.dequantize(small()))
    assert error(as_planned(gradient)(X[0], small()), expected) < 0.03
    largest = max(row.bytes for row in amp.explain(gradient)(X[0], small()).saved)
    # All tiles, which the budget takes too, read one half copy of the head.
    assert largest < 64 * 600 * 2 + bool(fields)


def test_with_a_loss_scale():
    import optax

    loss = lambda shift, p: 1e-7 * jnp.sin(model(p, TOKENS, shift)).sum()
    state = amp.with_loss_scaling(optax.sgd(1.0), 2.0**20).init(X[0])
    actual = as_planned(jax.grad(amp.scaled(amp.autocast(loss, dtype="f16"), state)))(X[0], small())
    assert error(actual, jax.grad(loss)(X[0], amp.dequantize(small()))) < 0.01


def test_scan_and_vmap_outside_autocast_slice_a_stack():
    up, layer = small()["layers"]["up"], amp.autocast(lambda w: X @ w, dtype="bfloat16")
    for actual in lax.map(layer, up), jax.vmap(layer)(up):
        assert error(actual, X @ amp.dequantize(up)) < 0.01


def test_the_inspection_tools_take_one():
    assert amp.diagnose(model, dtype="float16")(small(), TOKENS).error < 0.003
    assert amp.calibrate(model, [(small(), TOKENS)], dtype="float16") == amp.Policy(dtype="float16")
    assert amp.compare(model, dtype="bfloat16")(small(), TOKENS).error < 0.02
    sizes = sum(x.nbytes for x in jax.tree.leaves((small(), TOKENS)))
    assert amp.explain(model, dtype="bfloat16")(small(), TOKENS).memory.arguments == sizes


def linen(**options):
    import flax.linen as nn

    net = nn.Sequential([nn.Dense(64, **options), nn.LayerNorm(), nn.Dense(64, **options)])
    return net.apply, net.init(jax.random.key(0), X)


def nnx():
    from flax import nnx

    net = nnx.Sequential(*(nnx.Linear(64, 64, rngs=nnx.Rngs(i)) for i in range(2)))
    return lambda net, x: net(x), net


def equinox():
    import equinox as eqx

    net = eqx.nn.MLP(64, 64, 64, 1, key=jax.random.key(0))
    return lambda net, x: jax.vmap(net)(x), net


def haiku():
    import haiku as hk

    net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([64, 64])(x)))
    return net.apply, net.init(jax.random.key(0), X)


def keras():
    import keras

    net = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64), keras.layers.Dense(64)])
    weights = [v.value for v in net.trainable_variables]
    return lambda weights, x: net.stateless_call(weights, [], x)[0], weights


def linen_in_half():
    return linen(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)


@pytest.mark.sweep(every=2)
@each("build", [linen, linen_in_half, nnx, equinox, haiku, keras])
def test_frameworks(build):
    apply, params = build()
    half = amp.autocast(apply, dtype="bfloat16")
    quantized, _ = amp.quantize_inputs(half, bits=4)(params, X)
    assert sorted(formats(quantized).values()) == [4, 8] and not formats(params)
    assert error(half(quantized, X), apply(amp.dequantize(quantized), X)) < 0.02
    assert error(half(quantized, X), apply(params, X)) < 0.15
    assert len(formats(quantized)) == 2


def test_an_nnx_model_is_called_and_kept_by_its_own_names():
    apply, net = nnx()
    quantized, _ = amp.quantize_inputs(apply, keep="layers/0/kernel")(net, X)
    assert len(formats(quantized)) == 1
    for dtype in "bfloat16", "float32":
        assert error(amp.autocast(quantized.__call__, dtype=dtype)(X), net(X)) < 0.02


@pytest.mark.sweep
@each("bits", [8, 4])
@each("kind", [AxisType.Auto, AxisType.Explicit])
@each("hidden", [256, 144], ids=["groups in shards", "groups across shards"])
def test_shardings_are_kept_and_no_weight_is_gathered(hidden, kind, bits):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    put = lambda w, *spec: jax.device_put(w, jax.NamedSharding(mesh, jax.P(*spec)))
    whole = dict(out_sharding=jax.P()) if kind is AxisType.Explicit else {}
    f = lambda p, x: jnp.tanh(jnp.dot(jax.nn.gelu(x @ p[0]), p[1], **whole)) @ p[2]
    half = amp.autocast(f, dtype="bfloat16")
    p = put(normal(0, 64, hidden) / 8, None, "x"), put(normal(1, hidden, 64) / 12, "x"), put(X.T)
    with jax.set_mesh(mesh):
        q, x = amp.quantize_inputs(half, bits=bits)(p, put(X))
        shapes = jax.tree.map(
            lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding), p
        )
        target, _ = amp.quantize_inputs(half, bits=bits)(shapes, x)
        compiled = jax.jit(half).lower(q, x).compile()
        assert error(compiled(q, x), f(amp.dequantize(q), x)) < 0.02
    assert [w.codes.sharding for w in q[:2]] == [w.sharding for w in p[:2]]
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.sharding == b.sharding, q, target)))
    assert "all-gather" not in compiled.as_text()
    assert error(np.asarray(amp.dequantize(q[1])), p[1]) < 0.09
