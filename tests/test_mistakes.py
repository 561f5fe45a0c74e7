"""A costly mistake gets one warning that names the fix, and correct code gets none."""

import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import normal
from jax import lax
from jax.sharding import AxisType

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

W, X = normal(0, 16, 16, scale=0.25), normal(1, 8, 16)
STATE = amp.with_loss_scaling(optax.sgd(0.1)).init(W)


def loss(w, x=X):
    return jnp.mean(jnp.tanh(x @ w) @ w)


float16, bfloat16 = (amp.autocast(loss, dtype=dtype) for dtype in ("float16", "bfloat16"))


def trace_step(gradient, loss_scale="dynamic", around=lambda step: step):
    optimizer = amp.with_loss_scaling(optax.sgd(0.1), loss_scale)
    step = around(lambda w, state: optimizer.update(gradient(w, state), state))
    jax.jit(step).trace(W, STATE)


def accumulated(f):
    add = lambda w: lambda total, x: (total + jax.grad(f)(w, x), None)
    return lambda w: lax.scan(add(w), 0 * w, X.reshape(2, 4, 16))[0] / 2


def data_parallel(f):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    local = lambda w, x: lax.pmean(jax.grad(f)(w, x), "d")
    specs = dict(in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
    return lambda w: jax.shard_map(local, mesh=mesh, **specs)(w, X)


GRADIENTS = {
    "grad": jax.grad,
    "a mean of 2**15 tokens": lambda f: jax.grad(lambda w: f(w) / 2**15),
    "vjp": lambda f: lambda w: jax.vjp(f, w)[1](1.0)[0],
    "jit inside": lambda f: jax.grad(jax.jit(f)),
    "jit outside": lambda f: jax.jit(jax.grad(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "clipped": lambda f: lambda w: optax.projections.projection_l2_ball(jax.grad(f)(w)),
    "per example": lambda f: lambda w: jax.vmap(jax.grad(f), (None, 0))(w, X).mean(0),
    "accumulated": accumulated,
    "data parallel": data_parallel,
    "penalty": lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f, 1)(w, X) ** 2)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_float16_gradient_needs_scaled(name):
    take = GRADIENTS[name]
    with pytest.warns(UserWarning, match=r"jax.grad\(scaled\(loss_fn, opt_state\)\)"):
        trace_step(lambda w, _: take(float16)(w))
    trace_step(lambda w, state: take(amp.scaled(float16, state))(w))
    trace_step(lambda w, _: take(bfloat16)(w))


def test_it_warns_once_at_the_users_line_through_a_train_state():
    def step(state, x):
        return state.apply_gradients(grads={"w": jax.grad(float16)(state.params["w"], x)})

    tx = amp.with_loss_scaling(optax.adam(0.1))
    state = TrainState.create(apply_fn=None, params={"w": W}, tx=tx)
    with pytest.warns(UserWarning, match="scaled") as caught:
        jax.eval_shape(step, state, X), jax.eval_shape(step, state, X[:5])
    assert [(w.filename, w.lineno) for w in caught] == [
        (__file__, step.__code__.co_firstlineno + 1)
    ]


def test_it_sees_through_an_ensemble():
    ensemble = lambda step: lambda w, state: jax.vmap(step, (0, None))(w[None], state)
    with pytest.warns(UserWarning, match="scaled"):
        trace_step(lambda w, _: jax.grad(float16)(w), around=ensemble)
    trace_step(lambda w, state: jax.grad(amp.scaled(float16, state))(w), around=ensemble)


def test_it_sees_a_whole_step_that_is_rewritten_afterwards():
    unscaled = lambda w, _: jax.grad(loss)(w)
    with pytest.warns(UserWarning, match="scaled"):
        trace_step(unscaled, around=amp.autocast(dtype="f16"))
    trace_step(unscaled, around=amp.autocast(dtype="bf16"))
    trace_step(lambda w, s: jax.grad(amp.scaled(loss, s))(w), around=amp.autocast(dtype="f16"))


def after_another_models_step(w, state):
    return jax.grad(bfloat16)(w, X @ (w - jax.grad(float16)(w)))


def on_adversarial_inputs(w, state):
    return jax.grad(amp.scaled(float16, state))(w, X + jnp.sign(jax.grad(float16, 1)(w, X)))


def by_hand(w, scale):
    return jax.grad(lambda w: scale * float16(w))(w) / scale


CORRECT = {
    "float32": lambda w, _: jax.grad(loss)(w),
    "a frozen float16 teacher": lambda w, _: jax.grad(bfloat16)(w, X * float16(w)),
    "after another model's step": after_another_models_step,
    "on adversarial inputs": on_adversarial_inputs,
    "scaled by hand": lambda w, state: by_hand(w, state.loss_scale),
    "scaled by a constant": lambda w, _: by_hand(w, 2.0**15),
    "forward mode": lambda w, _: jax.jvp(float16, (w,), (w,))[1] * w,
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_steps_get_no_warning(name):
    trace_step(CORRECT[name])


def test_a_fixed_scale_of_one_or_a_disabled_rewrite_needs_no_scaled():
    trace_step(lambda w, _: jax.grad(float16)(w), loss_scale=1)
    with amp.policy_scope("float32"):
        trace_step(lambda w, _: jax.grad(float16)(w))


def test_cached_and_separate_jits_get_no_warning():
    gradient = jax.jit(lambda w, state: jax.grad(amp.scaled(float16, state))(w))
    optimizer = amp.with_loss_scaling(optax.sgd(0.1))
    jax.eval_shape(jax.grad(float16), W)  # Some other experiment.
    for _ in range(2):
        trace_step(gradient)
        jax.eval_shape(optimizer.update, jax.eval_shape(gradient, W, STATE), STATE)
    optimizer.update(W, STATE)


def attend(x, softmax=jax.nn.softmax):
    return softmax(x @ x.mT / 8) @ x


def flax_attention(x):
    x = x.reshape(*x.shape[:2], 2, -1)
    return nn.dot_product_attention(x, x, x, mask=jnp.tri(x.shape[1], dtype=bool))


def by_powers(scores):
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


ATTENTIONS = {
    "plain": attend,
    "by hand": functools.partial(attend, softmax=by_powers),
    "flax": flax_attention,
    "jax.nn": lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
    "across calls": lambda x: jax.jit(jnp.matmul)(jax.nn.softmax(jax.jit(jnp.matmul)(x, x.mT)), x),
    "checkpoint": jax.checkpoint(attend),
    "scan": lambda x: lax.scan(lambda x, _: (attend(x), None), x[:1], length=16)[0],
}
LONG = jax.ShapeDtypeStruct((8, 4096, 64), "float32")


def gradient_inside(f, x=LONG, **policy):
    step = amp.autocast(jax.grad(lambda x: f(x).std()), policy=amp.Policy(dtype="bf16", **policy))
    jax.eval_shape(step, x)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_gradient_inside_blocks_large_attention(name):
    with pytest.warns(UserWarning, match=r"GiB.*jax.grad\(autocast\(f\)\)"):
        gradient_inside(ATTENTIONS[name])
    half = amp.autocast(lambda x: ATTENTIONS[name](x).std(), dtype="bf16")
    jax.eval_shape(jax.grad(half), LONG)


def test_it_says_the_size_once():
    step = amp.autocast(jax.grad(lambda x: attend(x).std()), dtype="bf16")
    with pytest.warns(UserWarning, match="0.50 GiB") as caught:
        jax.eval_shape(step, LONG), jax.eval_shape(step, LONG.update(shape=(16, 4096, 64)))
    assert len(caught) == 1


def test_a_gradient_inside_is_fine_where_no_fusion_is_lost():
    wide = lambda x: x[0].T
    gradient_inside(attend, LONG.update(shape=(8, 256, 64)))
    gradient_inside(attend, attention="off")
    gradient_inside(lambda x: x @ wide(x)[:, :8] + attend(lax.stop_gradient(x))[..., :8])
    gradient_inside(lambda x: amp.full_precision(attend)(x) @ wide(x)[:, :8])
    gradient_inside(lambda x: jax.nn.gelu(x @ wide(x), approximate=False) @ x[0])
    gradient_inside(lambda x: jax.nn.log_softmax(x @ wide(x))[..., 0])
    gradient_inside(lambda x: amp.autocast(attend, dtype="bf16")(x) @ wide(x)[:, :8])


@pytest.mark.parametrize("field", ["force_float8", "keep_bfloat16"])
def test_float8_globs_need_float8(field):
    policy = amp.Policy(**{field: "*:0"})
    for dtype in ("bfloat16", "float16"):
        f = amp.autocast(loss, policy=policy, dtype=dtype)
        with pytest.warns(UserWarning, match=f"{field} has no effect.*dtype='float8'") as caught:
            jax.eval_shape(f, W), jax.eval_shape(f, W, X)
        assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This device|No product is eligible")
        for dtype in ("float8", "float32"):
            jax.eval_shape(amp.autocast(loss, policy=policy, dtype=dtype), W)
