"""`full_precision`, `enable`, `disable` and `policy_scope`, and their precedence."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import as_planned, normal, products
from jax import lax

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)
layer = jax.jit(lambda x, w=W: jnp.tanh(x @ w))


@pytest.fixture(autouse=True)
def restore_the_default():
    yield
    amp.enable()


def dtypes(f):
    return products(lambda x: f(x), X)


def test_switches_reach_a_compiled_function():
    big = jnp.zeros((1, 8)).at[0, 0].set(2**17 + 64)
    f = as_planned(amp.autocast(lambda x: x @ jnp.ones(8)))
    amp.enable(dtype="float16")
    assert f(big) == jnp.inf
    with amp.policy_scope("float32"):
        assert f(big) == 2**17 + 64
    amp.disable()
    assert f(big) == 2**17 + 64
    amp.enable(dtype="bfloat16")
    assert f(big) == 2**17


def test_disable_beats_arguments_in_every_thread_and_leaves_loss_scaling_on():
    optimizer = amp.enable(optax.sgd(1.0), 8.0, dtype="float16")
    amp.disable()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(dtypes, amp.autocast(layer, dtype="bf16")).result() == ["float32"]
    _, state = optimizer.update(X * jnp.inf, optimizer.init(X))
    assert (amp.loss_scale_state(state).loss_scale, amp.loss_scale_state(state).skipped) == (8, 1)


def test_arguments_beat_the_scope_which_beats_enable():
    two = lambda x: layer(layer(x))
    amp.enable(policy=amp.Policy(keep_float32=["*:0"]))
    with amp.policy_scope("bf16"):
        assert dtypes(amp.autocast(two)) == ["float32", "bfloat16"]
        assert dtypes(amp.autocast(two, dtype="f16")) == ["float32", "float16"]
        assert dtypes(amp.autocast(two, policy=amp.Policy(dtype="f16"))) == ["float16"] * 2
        with amp.policy_scope(amp.Policy(dtype="f16")):
            assert dtypes(amp.autocast(two)) == ["float16"] * 2


def test_a_scope_belongs_to_its_thread():
    amp.enable(dtype="bf16")
    with amp.policy_scope("float32"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(dtypes, amp.autocast(layer)).result() == ["bfloat16"]


@pytest.mark.parametrize("scope", ["bf16", amp.Policy(dtype="bf16")])
def test_a_second_half_dtype_is_refused(scope):
    amp.enable(dtype="float16")
    with pytest.raises(ValueError, match="already been enabled"), amp.policy_scope(scope):
        pass
    with amp.policy_scope("half"):
        assert dtypes(amp.autocast(layer)) == ["float16"]


def test_a_refused_enable_changes_nothing():
    amp.enable(dtype="bf16")
    with pytest.raises(ValueError):
        amp.enable(optax.sgd(1.0), -1.0, dtype="f16")
    assert dtypes(amp.autocast(layer)) == ["bfloat16"]


@pytest.mark.parametrize("off", [amp.full_precision, lambda: amp.policy_scope("float64")])
def test_full_precision_beats_arguments_inside_and_outside(off):
    inner = amp.autocast(layer, dtype="f16")

    def f(x):
        with off():
            x = inner(layer(x))
        return layer(x)

    assert dtypes(amp.autocast(f, dtype="bf16")) == ["float32", "float32", "bfloat16"]
    with off():
        assert dtypes(inner) == ["float32"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "bfloat16"),
        ({"dtype": "f16"}, "float16"),
        ({"dtype": "float32"}, "float32"),
        ({"policy": amp.Policy(dtype="f16", keep_float32=["*"])}, "float32"),
    ],
)
@pytest.mark.filterwarnings("ignore:autocast rewrote none")
def test_the_innermost_arguments_win(arguments, expected):
    inner = jax.jit(amp.autocast(lambda x: jax.nn.relu(layer(x)), **arguments))
    f = lambda x: inner(layer(x)).sum()
    order = ["bfloat16", expected, expected, "bfloat16"]
    assert dtypes(jax.grad(amp.autocast(f, dtype="bf16"))) == order
    assert dtypes(amp.autocast(jax.grad(f), dtype="bf16")) == order


def test_half_inside_a_float32_autocast():
    off = amp.autocast(lambda x: amp.autocast(layer, dtype="f16")(layer(x)), dtype="float32")
    f = amp.autocast(lambda x: off(layer(x)), dtype="bf16")
    assert dtypes(f) == ["bfloat16", "float32", "float16"]


def test_full_precision_survives_being_hoisted_from_a_loop():
    square = amp.full_precision()(lambda w: w @ w)

    def loss(w):
        return lax.scan(lambda c, _: (layer(c, square(w)), None), X, length=2)[0].sum()

    for step in (
        jax.grad(amp.autocast(loss, dtype="bf16")),
        amp.autocast(jax.grad(loss), dtype="bf16"),
    ):
        assert sorted(products(step, W)) == ["bfloat16"] * 3 + ["float32"] * 3
        assert "frontend_attributes" not in jax.jit(step).lower(W).as_text()


def test_full_precision_inside_a_custom_rule():
    f = jax.custom_vjp(lambda x: x @ W)
    f.defvjp(lambda x: (x @ W, None), amp.full_precision(lambda _, ct: (ct @ W.T,)))
    assert dtypes(jax.grad(amp.autocast(lambda x: f(x).sum(), dtype="bf16"))) == [
        "bfloat16", "float32",
    ]  # fmt: skip


def test_full_precision_alone_changes_nothing():
    def lowered(wrap):
        return jax.jit(lambda x: wrap(lambda x: x @ W)(x)).lower(X).as_text()

    assert lowered(amp.full_precision()) == lowered(lambda f: f)


def test_auto_on_a_cpu_runs_as_written_and_warns_once():
    f = amp.autocast(layer)
    with pytest.warns(UserWarning, match="dtype='bfloat16'") as caught:
        assert dtypes(f) == dtypes(f) == ["float32"]
    assert len(caught) == 1


def test_auto_float16_warns_unless_scaled(monkeypatch):
    monkeypatch.setattr("jmp_rewrite._autocast.preferred_dtype", lambda _: jnp.dtype("float16"))
    f, state = amp.autocast(layer), amp.with_loss_scaling(optax.sgd(1.0)).init(W)
    with warnings.catch_warnings(action="error"):
        assert dtypes(amp.scaled(f, state)) == ["float16"]
    with pytest.warns(UserWarning, match="with_loss_scaling"):
        f(X)
