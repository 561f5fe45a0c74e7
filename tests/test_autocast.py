"""The decorator: what goes in and out, and how it composes with the rest of JAX."""

import gc
import inspect
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, error, normal, products
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Jaxpr

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)
half = amp.autocast(dtype="float16")


def model(x, w=W):
    """A residual block."""
    return x + jax.nn.softmax(jax.nn.relu(x @ w + w[0]) @ w) @ w


def test_it_looks_like_the_function():
    wrapped = half(model)
    assert (wrapped.__name__, wrapped.__doc__) == ("model", "A residual block.")
    assert list(inspect.signature(wrapped).parameters) == ["x", "w"]
    assert not hasattr(half(jax.jit(model)), "lower")


def test_it_decorates_methods():
    class Layer:
        @half
        def __call__(self, x):
            return x @ W

    assert products(Layer(), X) == ["float16"]


def test_outputs_keep_their_types():
    def f(x, scale):
        h = x @ W
        return h, h.T, h.astype(jnp.bfloat16), h > 0, h.argmax(), scale * 2, jnp.asarray(1.0), x

    args = X, jnp.asarray(2.0)
    assert list(map(jax.typeof, half(f)(*args))) == list(map(jax.typeof, f(*args)))
    assert all(isinstance(out, jax.Array) for out in half(f)(*args))


def test_other_leaves_pass_through_untraced():
    token, counts = object(), np.arange(3)

    def f(x, rate, counts, *, token):
        assert (type(rate), type(counts)) == (float, np.ndarray)
        return {"y": x @ np.asarray(W), "rate": rate, "counts": counts, "token": token, "no": None}

    out = half(f)(np.asarray(X), 0.5, counts, token=token)
    assert (out["rate"], out["no"]) == (0.5, None)
    assert out["counts"] is counts and out["token"] is token
    assert 0 < error(out["y"], X @ W) < 2e-3


def test_a_callable_pytree_stays_a_pytree():
    mlp = eqx.nn.MLP(12, 1, 8, 1, key=jax.random.key(0))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda net: jax.vmap(net)(X).sum()))
    assert 0 < error(gradient(half(mlp)), gradient(mlp)) < 6e-3
    assert jax.tree.structure(half(mlp)) == jax.tree.structure(half(mlp))


def test_closed_over_tracers_are_differentiated():
    gradient = jax.grad(lambda w: half(lambda: model(X, w).sum())())(W)
    assert 0 < error(gradient, jax.grad(lambda w: model(X, w).sum())(W)) < 6e-3


TRANSFORMS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "grad": lambda f: jax.grad(lambda x: jnp.sum(f(x) ** 2)),
    "hessian": lambda f: jax.hessian(lambda x: jnp.sum(f(x) ** 2)),
    "checkpoint": lambda f: jax.grad(lambda x: jnp.sum(jax.checkpoint(f)(x) ** 2)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_composes_in_either_order(name):
    transform = TRANSFORMS[name]
    expected = jax.jit(transform(model))(X[:2])
    for f in (transform(half(model)), half(transform(model))):
        assert set(products(f, X[:2])) == {"float16"}
        assert 0 < error(jax.jit(f)(X[:2]), expected) < 6e-3


def test_a_linear_function_can_be_transposed():
    f = lambda x: (x @ W * 2) @ W
    assert 0 < error(jax.linear_transpose(half(f), X)(X), jax.linear_transpose(f, X)(X)) < 6e-3


@pytest.mark.parametrize("dtype", HALVES)
def test_export_with_symbolic_shapes(dtype):
    def loss(x):
        attended = jax.nn.softmax(x @ x.T) @ model(x)
        return jnp.take_along_axis(attended, x.argmax(1)[:, None], 1).mean()

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 12"), jnp.float32)
    exported = jax.export.export(jax.jit(jax.grad(amp.autocast(loss, dtype=dtype))))(spec)
    assert 0 < error(exported.call(X / 2), jax.grad(loss)(X / 2)) < 4e-2


def test_an_exported_function_inside_runs_as_exported():
    exported = jax.export.export(jax.jit(model))(X)
    assert error(half(lambda x: exported.call(x @ W))(X), model(X @ W)) < 6e-3


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_it_lowers_for_accelerators(platform):
    step = jax.grad(amp.autocast(lambda w: jax.jit(model)(X, w).sum(), dtype="bf16"))
    text = jax.jit(step).trace(W).lower(lowering_platforms=(platform,)).as_text()
    types = [line.rsplit(" : ", 1)[1] for line in text.splitlines() if "hlo.dot_general" in line]
    assert len(types) == 7 and not any("f32" in t.split("->")[0] for t in types)


def test_refs_keep_their_dtype_and_their_writes():
    def f(total, x):
        def step(_, row):
            total[...] += row @ W
            return None, None

        lax.scan(step, None, x)
        scratch = jax.new_ref(x @ W)
        jax.jit(lambda ref: ref.__setitem__(0, total[...] @ W))(scratch)
        return scratch[...]

    ours, theirs = jax.new_ref(jnp.zeros(12)), jax.new_ref(jnp.zeros(12))
    assert 0 < error(half(f)(ours, X), f(theirs, X)) < 6e-3
    assert 0 < error(ours[...], theirs[...]) < 6e-3


def test_effects_run_once_in_order_on_float32():
    seen = []

    def f(x):
        h = jnp.tanh(x @ W)
        jax.debug.callback(lambda h: seen.append(("first", h.dtype)), h, ordered=True)
        jax.debug.callback(lambda h: seen.append(("second", h.dtype)), X @ W, ordered=True)
        return jnp.sum(h @ W)

    jax.jit(jax.grad(half(f)))(X)
    jax.effects_barrier()
    assert seen == [("first", np.float32), ("second", np.float32)]


def test_checkify_in_either_order():
    def f(x):
        h = model(x)
        checkify.check(h.max() < 0, "too large: {}", h.max())
        return h

    for checked in (checkify.checkify(half(f)), half(checkify.checkify(f))):
        assert "too large" in checked(X)[0].get()


def test_x64_mode_rewrites_float32_alone():
    with jax.enable_x64():
        f = half(lambda a, b: (jnp.sum(model(a)), b @ b.T, a @ b.T))
        wide = X.astype(jnp.float64)
        assert products(f, X, wide)[:4] == ["float16"] * 3 + ["float64"]
        assert error(f(X, wide)[1], wide @ wide.T) == 0
        assert jax.grad(lambda a: f(a, wide)[0])(X).dtype == jnp.float32


@pytest.mark.parametrize("dtype", HALVES)
def test_strict_promotion(dtype):
    loss = lambda x: jax.checkpoint(model)(x @ W + W[:1], W[:, :]).sum()
    expected = jax.grad(loss)(X)
    with jax.numpy_dtype_promotion("strict"):
        assert error(jax.jit(jax.grad(amp.autocast(loss, dtype=dtype)))(X), expected) < 4e-2


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_zero_size_arrays(shape):
    f = lambda x: jnp.tanh(x @ x.T + 1).sum()
    value, gradient = jax.value_and_grad(half(f))(jnp.ones(shape))
    assert value == pytest.approx(f(jnp.ones(shape))) and gradient.shape == shape


def test_threads_with_different_dtypes():
    shared = jax.jit(model)
    run = lambda dtype: set(products(amp.autocast(shared, dtype=dtype), X))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, HALVES * 8)) == [{dtype} for dtype in HALVES * 8]


def test_eager_calls_neither_recompile_nor_grow(caplog, request):
    gc.freeze()  # Each collection would search all that earlier tests left.
    request.addfinalizer(gc.unfreeze)
    block = jax.jit(model)
    body = lambda carry, _: (block(carry), None)
    looped = half(lambda x: lax.scan(body, x, length=2)[0])  # JAX recompiles its eager gradient.
    f = half(lambda x: jax.nn.gelu(block(jax.checkpoint(model)(x))).sum())

    def live_after_calls():
        for _ in range(3):
            looped(X), f(X), jax.grad(f)(X)
        gc.collect()
        gc.collect()  # Cache entries that the first pass released.
        return sum(type(x) is Jaxpr for x in gc.get_objects()), len(jax.live_arrays())

    before = live_after_calls()
    with jax.log_compiles():
        after = live_after_calls()
    assert "Compiling" not in caplog.text
    assert after[0] <= before[0] and after[1] <= before[1]


def test_eager_calls_see_current_python_state():
    weights = [W]
    f = half(lambda x: x @ weights[0])
    first, weights[0] = f(X), 2 * W
    np.testing.assert_array_equal(f(X), 2 * first)


def test_a_long_program_needs_no_recursion():
    def f(x):
        h = x @ W
        for _ in range(5000):
            h = lax.neg(h)
        return h @ W

    assert products(half(f), X) == ["float16"] * 2


def test_an_error_shows_the_users_line():
    def f(x):
        return x @ x

    with pytest.raises(TypeError) as raised:
        half(f)(X)
    assert "return x @ x" in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("args", "kwargs", "kind", "message"),
    [
        (["bfloat16"], {}, TypeError, "keyword"),
        ([X], {}, TypeError, "function itself"),
        ([], {"dtype": "float4"}, ValueError, "'bfloat16'"),
        ([model], {"dtype": jnp.int8}, ValueError, "Unknown dtype"),
        ([model], {"policy": "bf16"}, TypeError, "dtype="),
    ],
)
def test_bad_arguments_raise_at_once(args, kwargs, kind, message):
    with pytest.raises(kind, match=message):
        amp.autocast(*args, **kwargs)


def test_importing_starts_no_backend():
    code = "import jmp_rewrite, jax; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], check=True)
