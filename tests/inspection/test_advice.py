"""What `diagnose` advises works when the user does it, and nothing cheaper would have."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import as_planned, error, normal
from jax import lax
from jax.sharding import AxisType

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)
LAYERS = normal(2, 4, 12, 12, scale=0.3)


def at_scale(f, scale):
    return amp.scaled(f, amp.with_loss_scaling(optax.sgd(1.0), scale).init(W))


def promised_error(diagnosis):
    return float(re.findall(r"(?:to|is then) (\d\.\de-\d+)", diagnosis.advice)[-1])


def test_the_default_scale_comes_before_keeping_the_head(capsys):
    """What underflows of the logits' cotangent is nothing beside its norm, but it adds up."""

    def loss(w, head):
        return -jax.nn.log_softmax(jnp.tanh(X @ w) @ head)[:, 0].mean() / 64

    head = normal(3, 12, 8192, scale=0.1) + 3 * normal(4, 12, 1)
    half, args = amp.autocast(loss, dtype="f16"), (W, head)
    found = amp.diagnose(jax.grad(half, (0, 1)))(*args)
    assert (found.loss_scale, found.keep_float32) == (2**15, ())
    assert max(value.rounding_error for value in found.values) < jnp.finfo(jnp.float16).eps
    actual = as_planned(jax.grad(at_scale(half, 2**15), (0, 1)))(*args)
    actual = error(actual, jax.jit(jax.grad(loss, (0, 1)))(*args))
    assert actual < found.error / 2 and actual == pytest.approx(promised_error(found), rel=0.3)
    assert "diagnose: trying a loss scale of 2**15" in capsys.readouterr().err


def convolved(w):
    kernel = 8 * jnp.stack([w] * 3, -1)
    return lax.conv(jax.nn.gelu(lax.conv(X.T[None], kernel, (1,), "SAME")), kernel, (1,), "SAME")


def scanned(w):
    block = jax.checkpoint(lambda x, _: (x + jax.nn.softmax(x @ w @ x.T) @ x, None))
    return lax.scan(block, X / 2, length=2)[0]


@pytest.mark.slow
@pytest.mark.parametrize("model", [convolved, scanned])
def test_saved_values_do_not_limit_the_scale(model):
    half = amp.autocast(lambda w: 1e-11 * jnp.sin(model(w) / 16).sum(), dtype="f16")
    assert amp.diagnose(jax.grad(half))(W).loss_scale == 2**32


def test_a_step_that_is_already_scaled_gets_the_whole_scale():
    loss = lambda w: 1e-10 * jnp.tanh(X @ w).sum()
    half = amp.autocast(loss, dtype="f16")
    found = amp.diagnose(jax.grad(at_scale(half, 2**10)))(W)
    assert found.loss_scale == 2**32 and "it is 1024 now" in found.advice
    assert "suffices" in amp.diagnose(jax.grad(at_scale(half, 2**32)))(W).advice


def penalized(critic, inner, outer):
    slope = jax.grad(lambda w, x: inner * critic(w, x), 1)
    return lambda w: outer * jnp.sum((slope(w, X) / inner) ** 2)


def critic(w, x):
    return jnp.sum(jnp.tanh(x @ w))


PENALTIES = {
    "around autocast": lambda policy, *by: penalized(amp.autocast(critic, policy=policy), *by),
    "inside autocast": lambda policy, *by: amp.autocast(penalized(critic, *by), policy=policy),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PENALTIES)
def test_a_scale_is_advised_only_for_the_gradient_that_it_reaches(name):
    build, policy = PENALTIES[name], amp.Policy(dtype="f16")
    expected = jax.jit(jax.grad(penalized(critic, 1, 1)))(W)

    inner = amp.diagnose(jax.grad(build(policy, 2e-7, 2e-7)))(W)
    assert inner.error > 0.03 and "no loss scale reaches" in inner.advice
    assert "bfloat16" in inner.advice and inner.keep_float32

    outer = amp.diagnose(jax.grad(build(policy, 1, 1e-7)))(W)
    assert outer.error > 0.03 and not outer.keep_float32
    mended = as_planned(jax.grad(at_scale(build(policy, 1, 1e-7), outer.loss_scale)))(W)
    assert error(mended, 1e-7 * expected) < 6e-3


def test_a_scale_that_changes_nothing_is_not_advised():
    f = amp.autocast(lambda w, v: jnp.tanh(X @ w).sum() + 1e-9 * (X @ v).sum(), dtype="f16")
    found = amp.diagnose(jax.grad(f, (0, 1)))(W, W)
    assert found.loss_scale is None and "does not lower the error" in found.advice


def test_remedies_add_up():
    loss = lambda w: 1e-8 * jnp.tanh((1e5 * X) @ W / 1e5 @ w).sum()
    found = amp.diagnose(jax.grad(amp.autocast(loss, dtype="f16")))(W)
    half = amp.autocast(loss, policy=amp.Policy(dtype="f16", keep_float32=found.keep_float32))
    mended = as_planned(jax.grad(at_scale(half, found.loss_scale)))(W)
    assert found.keep_float32 == ("/dot_general:0",) and error(mended, jax.grad(loss)(W)) < 6e-3


def layer(x, w):
    return jax.nn.standardize(jnp.tanh(x @ W) @ w)


def sharded(x, w):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    return jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))(
        x, w
    )


def stack(layer, weights, **options):
    return lax.scan(lambda x, w: (layer(x, w), None), X, weights, **options)[0]


STACKS = {
    "scan": (lambda ws: stack(layer, ws), (1,)),
    "reversed": (lambda ws: stack(layer, ws, reverse=True), (3,)),
    "cond": (lambda ws: stack(lambda x, w: lax.cond(x[0, 0] < 99, layer, layer, x, w), ws), (1,)),
    "shard_map": (lambda ws: stack(sharded, ws), (1,)),
    "nested": (lambda ws: lax.map(lambda ws: stack(layer, ws), ws.reshape(2, 2, 12, 12)), (0, 1)),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", STACKS)
def test_it_names_the_first_layer_of_a_scan_that_overflows(name):
    f, iteration = STACKS[name]
    found = amp.diagnose(f, dtype="f16")(LAYERS * np.float32([1, 1e6, 1, 1e7])[:, None, None])
    assert found.overflows[0].iteration == iteration
    assert re.search(rf"at ind\w+ \[?{str(list(iteration))[1:-1]}\]? of its scan", str(found))
    assert list(iteration) in [row["iteration"] for row in found.to_records()]


def test_an_earlier_layer_overflows_before_an_earlier_op():
    f = lambda ws: stack(lambda x, w: layer(jax.nn.standardize(x @ w[0]), w[1]), ws)
    weights = jnp.stack([LAYERS.at[2].mul(1e6), LAYERS.at[1].mul(1e6)], 1)
    first = amp.diagnose(f, dtype="f16")(weights).overflows[0]
    assert (first.path, first.iteration) == ("/dot_general:2", (1,))


def test_it_names_the_layer_whose_rounding_does_the_harm():
    def f(offsets):
        step = lambda x, offset: x + jnp.tanh(jnp.tanh(x @ W) @ W + shifted(x, offset)) / 4
        return stack(step, offsets)

    shifted = lambda x, offset: (x + offset) @ W - offset * W.sum(0)
    found = amp.diagnose(f, dtype="bf16")(jnp.array([0.0, 0, 1000, 0]))
    assert found.keep_float32 == ("/dot_general:2",)
    assert "dot_general:2, at index 2 of its scan" in found.advice
    assert "66.7% of product FLOPs in half" in found.advice


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_step_gets_the_same_advice(axis_type):
    def loss(weights, x):
        return 1e-7 * lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].sum()

    with jax.set_mesh(jax.make_mesh((4,), ("d",), (axis_type,))):
        x = jax.device_put(normal(4, 64, 12), jax.P("d"))
        found = amp.diagnose(jax.grad(amp.autocast(loss, dtype="f16")))(LAYERS, x)
    assert found.loss_scale == 2**15 and promised_error(found) < 4e-3 < found.error
    assert max(value.max_abs for value in found.values) >= np.abs(np.asarray(x)).max()
