"""Weights and caches that are held in half."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, TOLERANCE, as_planned, equations, error, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

W, X = normal(0, 16, 16, scale=0.25), normal(1, 8, 16)
PARAMS = {"table": W.T, "kernel": W, "bias": W[0], "scale": W[1], "frequencies": W[2]}


def dtypes(tree):
    return jax.tree.map(lambda x: x.dtype.name, tree)


def model(p, x):
    h = jnp.tanh(x + p["table"][jnp.arange(8)]) @ p["kernel"] + p["bias"]
    return jax.nn.standardize(h) * p["scale"] + jnp.sin(1000 * x[:, :1] * p["frequencies"])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("wrap", [lambda f, _: f, lambda f, d: jax.jit(amp.autocast(f, dtype=d))])
def test_only_what_is_rounded_anyway_is_cast(dtype, wrap):
    params, x = amp.cast_inputs(wrap(model, dtype), dtype=dtype)(PARAMS, X)
    assert dtypes(params) == dict.fromkeys(PARAMS, "float32") | {"kernel": dtype, "table": dtype}
    actual = as_planned(amp.autocast(model, dtype=dtype, half_inputs=True))(params, x)
    assert actual.dtype == jnp.float32 and error(actual, model(PARAMS, X)) < TOLERANCE[dtype]


def test_a_kept_products_weight_stays_and_so_does_everything_in_float32():
    kept = amp.Policy(dtype="bf16", keep_float32="*/dot_general:0")
    for options in (dict(policy=kept), dict(dtype="float32")):
        assert set(dtypes(amp.cast_inputs(model, **options)(PARAMS, X)[0]).values()) == {"float32"}


def test_shapes_are_enough_and_shardings_are_kept():
    sharding = NamedSharding(jax.make_mesh((4,), ("d",), (AxisType.Auto,)), P("d"))
    cast = amp.cast_inputs(lambda w, b: jnp.tanh(X) @ w + b[0], dtype="bf16")
    for w in (
        jax.device_put(W, sharding),
        jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=sharding),
    ):
        kernel, bias = cast(w, w if isinstance(w, jax.ShapeDtypeStruct) else w + 1)
        assert (kernel.dtype, kernel.sharding, bias.dtype) == ("bfloat16", sharding, "float32")


def lookup(table, w, factor=1.0):
    return (table[jnp.arange(8)] / factor) @ w


@pytest.mark.parametrize("factor", [1e5, 1e-8])
@pytest.mark.parametrize("array", [jnp.asarray, np.asarray])
def test_an_array_that_half_cannot_hold_stays_float32(factor, array):
    dtype = "float16"
    served = amp.autocast(lookup, dtype=dtype, half_inputs=True)
    cast = amp.cast_inputs(served)
    with pytest.warns(UserWarning, match=r"leaves args\[0\] in float32") as caught:
        args, _ = (cast(array(X * factor), W, factor) for _ in range(2))
    assert len(caught) == 1 and dtypes(args[:2]) == ("float32", dtype)
    assert error(served(*args), X @ W) < TOLERANCE[dtype]


@pytest.mark.filterwarnings("ignore:cast_inputs leaves")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_no_value_becomes_infinite_and_one_that_was_is_no_obstacle(dtype, wrap):
    lowest = X.at[0, 0].set(jnp.finfo("float32").min)
    table, w = wrap(amp.cast_inputs(lookup, dtype=dtype))(lowest, W.at[0, 0].set(-jnp.inf))
    assert jnp.isfinite(table).all() and w.dtype == dtype and w[0, 0] == -jnp.inf


def test_tied_arrays_stay_tied():
    f = lambda p, bias, *, head: jnp.tanh(jnp.tanh(X) @ p["a"] + bias[0]) @ p["b"] @ head
    params, _, head = amp.cast_inputs(f, dtype="bf16")({"a": W, "b": W}, X, head=W)
    assert params["a"] is params["b"] is head and head.dtype == "bfloat16"
    params, bias, head = amp.cast_inputs(f, dtype="bf16")({"a": W, "b": W}, W, head=W)
    assert params["a"] is params["b"] is bias is head is W


def test_a_shared_nnx_variable_stays_shared():
    from flax import nnx

    model = nnx.Sequential(*(nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    (half,) = amp.cast_inputs(lambda model: model(X), dtype="bf16")(model)
    assert half.layers[0].kernel is half.layers[1].kernel
    assert (half.layers[0].kernel.dtype, model.layers[0].kernel.dtype) == ("bfloat16", "float32")


def test_keyword_arguments_come_last_in_the_order_given():
    f = lambda x, *, w, b, train: jnp.tanh(x) @ w + (b if train else 0)
    x, w, train, b = amp.cast_inputs(f, dtype="bf16")(X, w=W, train=True, b=W[0])
    assert x is X and train is True and dtypes((w, b)) == ("bfloat16", "float32")


TOKENS = normal(2, 2, 6, 32)


def linen_decoder():
    layer = nn.MultiHeadDotProductAttention(2, decode=True)
    variables = layer.init(jax.random.key(0), TOKENS)

    def decode(params, cache, token):
        out, new = layer.apply({"params": params, "cache": cache}, token, mutable=["cache"])
        return out, new["cache"]

    return decode, variables["params"], variables["cache"]


def nnx_decoder():
    from flax import nnx

    layer = nnx.MultiHeadAttention(2, 32, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache(TOKENS.shape)
    structure, *state = nnx.split(layer, nnx.Param, nnx.Cache)

    def decode(params, cache, token):
        layer = nnx.merge(structure, params, cache, copy=True)
        return layer(token), nnx.state(layer, nnx.Cache)

    return decode, *state


@pytest.mark.parametrize("stored", HALVES)
@pytest.mark.parametrize("decoder", [linen_decoder, nnx_decoder])
def test_a_cache_stays_half_from_step_to_step(decoder, stored):
    def run(step, params, cache):
        outputs = []
        for i in range(6):
            out, new = step(params, cache, TOKENS[:, i : i + 1])
            assert dtypes(new) == dtypes(cache)
            cache = new
            outputs.append(out)
        return outputs

    decode, *state = decoder()
    params, cache, _ = amp.cast_inputs(decode, dtype=stored)(*state, TOKENS[:, :1])
    assert {x.dtype.name for x in jax.tree.leaves(cache) if x.ndim} == {stored}
    step = as_planned(amp.autocast(decode, dtype="bf16", half_inputs=True))
    assert error(run(step, params, cache), run(jax.jit(decode), *state)) < TOLERANCE["bfloat16"]


def test_an_nnx_module_keeps_its_half_cache():
    from flax import nnx

    layer = nnx.MultiHeadAttention(2, 32, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache(TOKENS.shape)
    call = lambda layer, x: layer(x)
    half, _ = amp.cast_inputs(call, dtype="f16")(layer, TOKENS[:, :1])
    step = amp.autocast(call, dtype="f16", half_inputs=True)
    for token in jnp.split(TOKENS[:, :2], 2, 1):
        assert error(step(half, token), layer(token)) < TOLERANCE["float16"]
    assert half.cached_key[...].dtype == "float16" and half.cache_index[...] == 2


def write(cache, x):
    cache = lax.dynamic_update_slice(cache, x[:1] @ W, (1, 0))
    return cache, cache @ W


def test_a_half_cache_is_never_widened():
    step = amp.autocast(write, dtype="bf16", half_inputs=True)
    found = equations(step, X.astype("bfloat16"), X[:2])
    (update,) = (e for e in found if e.primitive.name == "dynamic_update_slice")
    assert update.outvars[0].aval.dtype == "bfloat16"
    assert update.outvars[0] in [e.invars[0] for e in found if e.primitive.name == "dot_general"]


def test_half_inputs_hold_when_the_rewrite_is_off():
    step, cache = amp.autocast(write, dtype="bf16", half_inputs=True), X.astype("bfloat16")
    with amp.policy_scope("float32"):
        new, out = step(cache, X)
    assert (new.dtype, out.dtype) == ("bfloat16", "float32")
    assert error(out, write(cache.astype("float32"), X)[1]) < 1e-6
    assert 0 < amp.diagnose(step)(cache, X).error < TOLERANCE["bfloat16"]


def test_a_dtype_error_points_to_the_flag_only_if_it_would_help():
    with pytest.raises(TypeError, match="half_inputs=True"):
        amp.autocast(write, dtype="bf16")(X.astype("bfloat16"), X)
    with pytest.raises(TypeError) as raised:
        amp.autocast(lambda x: x @ x, dtype="bf16")(X.astype("bfloat16"))
    assert "half_inputs" not in str(getattr(raised.value, "__notes__", ""))


@pytest.mark.parametrize("stored", HALVES)
def test_an_adapter_trains_over_a_half_base_whose_gradient_is_half(stored):
    def loss(adapter, base):
        h = lax.conv(X[None], base["conv"], (1,), "SAME")[0] * base["scale"]
        return jnp.mean((h @ base["dense"] + h @ adapter) ** 2)

    base = {"conv": normal(3, 8, 8, 3), "dense": W, "scale": W[0]}
    base = jax.tree.map(lambda x: x.astype(stored), base)
    half = amp.autocast(loss, dtype="bf16", half_inputs=True)
    actual = as_planned(jax.grad(half, (0, 1)))(W, base)
    assert dtypes(actual) == dtypes((W, base))
    expected = jax.jit(jax.grad(loss, (0, 1)))(W, jax.tree.map(jnp.float32, base))
    assert error(actual, expected) < TOLERANCE["bfloat16"]


LOOPS = {
    "scan": lambda body, state: lax.scan(lambda s, i: (body(i, s), None), state, jnp.arange(8))[0],
    "fori_loop": lambda body, state: lax.fori_loop(0, 8, body, state),
    "while_loop": lambda body, state: lax.fori_loop(0, jnp.abs(8), body, state),
}


def generate(loop, weights, x):
    def layer(x, per_layer, position):
        w, cache = per_layer
        cache = cache.at[position].set(jnp.tanh(x @ w))
        return x + jax.nn.softmax(cache @ x) @ cache, cache

    def token(position, state):
        x, caches, total = state
        x, caches = lax.scan(lambda x, p: layer(x, p, position), x, (weights, caches))
        return jax.nn.standardize(x), caches, total + x

    return LOOPS[loop](token, (x, jnp.zeros((3, 8, 16)), x))[2]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_holds_its_weights_and_cache_in_half_and_its_sums_in_float32(loop):
    f, args = lambda *a: generate(loop, *a), (normal(3, 3, 16, 16, scale=0.1), X[0])
    half = amp.autocast(f, dtype="f16")
    outer = next(e for e in equations(half, *args) if e.primitive.name in ("scan", "while"))
    held = {(v.aval.shape, v.aval.dtype.name) for v in outer.invars if v.aval.dtype.kind == "f"}
    assert held == {((3, 16, 16), "float16"), ((3, 8, 16), "float16"), ((16,), "float32")}
    expected = jax.jit(lambda *a: jax.jvp(f, a, a))(*args)
    assert error(as_planned(half)(*args), expected[0]) < TOLERANCE["float16"]
    assert error(as_planned(lambda *a: jax.jvp(half, a, a))(*args), expected) < 2e-2


@pytest.mark.parametrize("inner", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.extended)])
def test_a_long_loop_still_sums_gradients_in_float32(inner):
    def f(w, cache):
        step = lambda s, x: ((s[0].at[0].set(x), s[1] + jnp.tanh(x @ w @ s[0].T).sum()), None)
        return lax.scan(step, (cache, 0.0), 0.1 + normal(4, 2000, 16) / 100)[0][1]

    actual = as_planned(jax.grad(inner(amp.autocast(f, dtype="bf16")), (0, 1)))(W, X)
    for a, e in zip(actual, jax.grad(f, (0, 1))(W, X), strict=True):
        assert error(a, e) < 2e-2


def test_a_carry_that_is_returned_is_not_rounded():
    f = lambda cache: lax.scan(lambda c, _: (c, c @ W), cache, length=2)
    np.testing.assert_array_equal(as_planned(amp.autocast(f, dtype="bf16"))(X)[0], X)


COLLECTIVES = {
    "all_gather": lambda w: lax.all_gather(w, "d", tiled=True),
    "all_to_all": lambda w: lax.all_to_all(jnp.concatenate([w] * 4), "d", 0, 0, tiled=True),
    "ppermute": lambda w: lax.ppermute(jnp.concatenate([w] * 4), "d", [(0, 1), (1, 0)]),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_carries_half_only_for_readers_that_round(name, dtype):
    def sharded(read):
        body = lambda w, x: read(x, COLLECTIVES[name](w))
        mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
        return lambda w: jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(
            w, X
        ).sum()

    def sent(f):
        found = equations(amp.autocast(f, dtype=dtype), W)
        return [e.outvars[0].aval.dtype for e in found if e.primitive.name == name]

    f = sharded(lambda x, w: jnp.tanh(x @ w))
    assert sent(sharded(lambda x, w: x + w[0])) == ["float32"]
    assert sent(f) == [dtype]
    actual = as_planned(jax.grad(amp.autocast(f, dtype=dtype)))(W)
    assert error(actual, jax.jit(jax.grad(f))(W)) < TOLERANCE[dtype]


def test_under_a_mesh_only_a_residual_branch_returns_half():
    def loss(x, target):
        x += jnp.tanh(x) @ W
        return jax.nn.logsumexp(x @ W) + jnp.mean((x @ W - target) ** 2)

    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Auto,))):
        ops = amp.explain(loss, dtype="bf16")(X, X).ops
    assert [op.result_dtype for op in ops if op.flops] == ["bfloat16", "float32", "float32"]


def test_a_table_is_cast_before_scanned_layers_but_not_before_plain_arithmetic():
    def f(embedding, factors, weights):
        rows = jnp.arange(8)
        x = lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), embedding[rows], weights)[0]
        return jax.nn.standardize(x) @ W, factors[rows].sum(-1)

    cast = amp.cast_inputs(f, dtype="bf16")(W + 1, W + 2, jnp.stack([W, W]))
    assert dtypes(cast) == ("bfloat16", "float32", "bfloat16")
