import concurrent.futures
import inspect
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error, normal

import jmp_rewrite as amp
from jmp_rewrite._loss_scaling import is_scaling

W, X = normal(0, 16, 16, scale=0.25), normal(1, 8, 16)
TINY = 2.0**-30  # Zero in float16.


def state_with(scale):
    return amp.with_loss_scaling(optax.sgd(1.0), scale).init(0.0)


STATE = state_with(2.0**20)


def through_half(x):
    return x.astype(jnp.float16).astype(jnp.float32)


def tiny(x):
    """Its gradient is TINY when scaled exactly once, and zero when not scaled."""
    return jnp.sum(through_half(x)) * TINY


def smooth(w, x=X):
    return jnp.sum(jnp.tanh(x @ w) ** 2)


def test_scaling_rescues_an_autocast_function():
    def loss(w):
        return smooth(w) * 1e-8

    half = amp.autocast(loss, dtype="float16")
    value, grad = jax.jit(lambda w, s: jax.value_and_grad(amp.scaled(half, s))(w))(W, STATE)
    assert error(jax.grad(half)(W), jax.grad(loss)(W)) > 0.5
    assert error(grad, jax.grad(loss)(W)) < 1e-2
    assert error(value, loss(W)) < 1e-2


def nnx_grad(f):
    from flax import nnx

    return nnx.grad(f)


GRADIENTS = {
    "grad": jax.grad,
    "grad_of_jit": lambda f: jax.grad(jax.jit(f)),
    "jit_of_grad": lambda f: jax.jit(jax.grad(f)),
    "jacrev": jax.jacrev,
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(lambda x: jax.lax.map(f, x).sum()),
    "cond": lambda f: jax.grad(lambda x: jax.lax.cond(x[0] > 0, f, jnp.sum, x)),
    "grad_of_vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
    "vmap_of_grad": lambda f: jax.vmap(jax.grad(f)),
    "equinox": eqx.filter_grad,
    "nnx": nnx_grad,
}


@pytest.mark.parametrize("grad", GRADIENTS.values(), ids=GRADIENTS)
def test_every_gradient_api_is_scaled(grad):
    assert not grad(tiny)(jnp.ones(2)).any()
    assert grad(amp.scaled(tiny, STATE))(jnp.ones(2)).tolist() == [TINY, TINY]


def test_the_scale_is_read_from_the_state_at_run_time():
    grad = jax.jit(lambda state: jax.grad(amp.scaled(tiny, state))(jnp.float32(1)))
    assert [grad(state_with(s)) for s in (1, 2.0**20, 2.0**50)] == [0, TINY, np.inf]


def test_closed_over_values_are_unscaled():
    assert jax.grad(lambda x: amp.scaled(lambda: tiny(x), STATE)())(1.0) == TINY


def test_paths_around_the_function_are_left_alone():
    def total(f):
        return lambda w: jnp.sin(f(w)) + f(2 * w) * jnp.sum(w)

    assert error(jax.grad(total(amp.scaled(smooth, STATE)))(W), jax.grad(total(smooth))(W)) < 1e-6


DERIVATIVES = {
    "hessian": jax.hessian,
    "reverse_over_reverse": lambda f: jax.jacrev(jax.jacrev(f)),
    "reverse_over_forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "third": lambda f: jax.jacrev(jax.jacrev(jax.jacrev(f))),
    "of_the_cotangent": lambda f: lambda w: jax.jacrev(jax.vjp(f, w)[1])(1.0),
}


@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_higher_derivatives_are_true(derivative):
    w = W[:, 0]
    actual = jax.jit(derivative(amp.scaled(smooth, state_with(1000))))(w)
    assert error(actual, jax.jit(derivative(smooth))(w)) < 1e-5


def test_a_gradient_penalty_is_true():
    def penalty_gradient(f):
        return jax.jit(jax.grad(lambda w: jnp.sum(jax.grad(f, 1)(w, X) ** 2)))(W)

    assert error(penalty_gradient(amp.scaled(smooth, STATE)), penalty_gradient(smooth)) < 1e-5


def test_tangents_are_not_scaled():
    assert jax.jvp(amp.scaled(through_half, state_with(2.0**40)), (1.0,), (3.0,)) == (1, 3)


def test_the_state_has_no_gradient():
    def gradient(scale):
        return jax.grad(amp.scaled(jnp.sin, STATE._replace(loss_scale=scale)))(1.0)

    assert jax.grad(gradient)(8.0) == 0


def test_aux_outputs_keywords_and_static_leaves():
    def loss(x, mode, *, key):
        assert mode == "train"
        return tiny(x), dict(mode=mode, double=2 * x, sign=x > 0, key=jax.random.fold_in(key, 1))

    fun = amp.scaled(loss, STATE)
    grad, aux = jax.grad(fun, has_aux=True)(jnp.float32(3), "train", key=jax.random.key(0))
    key = jax.random.fold_in(jax.random.key(0), 1)
    assert (grad, aux) == (TINY, dict(mode="train", double=6, sign=True, key=key))
    assert (fun.__name__, inspect.signature(fun)) == ("loss", inspect.signature(loss))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex128"])
def test_every_dtype_under_strict_promotion(dtype):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        x, cotangent = jnp.ones(2, dtype), jnp.full(2, 2.0**-10, dtype)
        # The scale is beyond float16, and its reciprocal is inexact.
        y, pullback = jax.vjp(amp.scaled(lambda x: 2 * x, state_with(3 * 2**16)), x)
        (grad,) = pullback(cotangent)
        assert y.dtype == grad.dtype == dtype
        assert error(grad, 2 * cotangent) <= float(jnp.finfo(dtype).eps)


def test_weak_types_are_kept():
    assert jax.eval_shape(amp.scaled(lambda x: 2 * x, STATE), 1.0).weak_type


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("closed_over", [False, True])
def test_gradients_through_refs_are_true(transform, closed_over):
    def body(ref, x):
        loss = tiny(ref[...])
        ref[...] += 4 * through_half(x)
        return loss

    def outer(start, x):
        ref = jax.new_ref(start)
        if closed_over:
            loss = amp.scaled(lambda x: body(ref, x), STATE)(x)
        else:
            loss = amp.scaled(body, STATE)(ref, x)
        return loss + ref[...] * TINY

    one = jnp.float32(1)
    assert transform(jax.grad(outer, (0, 1)))(one, one) == (2 * TINY, 4 * TINY)


def test_a_ref_of_statistics_is_updated_once():
    total = jax.new_ref(jnp.float32(0))

    def loss(x):
        total[...] += jax.lax.stop_gradient(x)
        return tiny(x)

    grad = jax.grad(amp.scaled(loss, STATE))
    assert grad(3.0) == jax.jit(grad)(3.0) == TINY
    assert total[...] == 6


def test_each_member_of_an_ensemble_has_its_own_scale():
    states = jax.vmap(lambda s: STATE._replace(loss_scale=s))(jnp.array([1, 2.0**20, 2.0**24]))

    def loss(x, state):
        return amp.scaled(tiny, state)(x)

    def batch_loss(xs, state):
        return jax.vmap(loss, (1, None))(xs, state).sum()

    xs = jnp.ones((3, 2, 4))
    for f in (loss, batch_loss):
        assert jax.vmap(jax.grad(f))(xs, states)[:, 0, 0].tolist() == [0, TINY, TINY]
        shared = jax.grad(lambda x, f=f: jax.vmap(f, (None, 0))(x, states).sum())
        assert (shared(xs[0]) == 2 * TINY).all()
        assert (jax.vmap(shared, 1)(xs.transpose(1, 0, 2)) == 2 * TINY).all()


def test_a_callable_pytree_stays_a_pytree():
    model = eqx.nn.Linear(16, "scalar", key=jax.random.key(0))
    grads = eqx.filter_jit(eqx.filter_grad(lambda f: f(X[0])))(amp.scaled(model, STATE))
    (weight,) = [g for g in jax.tree.leaves(grads) if g.shape == (1, 16)]
    np.testing.assert_array_equal(weight[0], X[0])


def test_it_exports_with_symbolic_shapes_for_every_platform():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    grad = jax.jit(jax.grad(amp.scaled(tiny, STATE)))
    exported = jax.export.export(grad, platforms=("cpu", "cuda", "rocm", "tpu"))(x)
    assert exported.call(jnp.ones(2)).tolist() == [TINY, TINY]


def test_nesting_is_refused_even_through_a_cached_jit():
    inner = amp.scaled(jnp.sin, STATE)
    for fun in (inner, jax.jit(inner), jax.checkpoint(inner)):
        fun(X)
        with pytest.raises(ValueError, match="already scaled"):
            amp.scaled(fun, STATE)(X)
    assert not is_scaling()


def test_is_scaling_is_true_only_inside_and_on_this_thread():
    seen = []

    def fun(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.extend([is_scaling(), pool.submit(is_scaling).result()])
        return x

    amp.scaled(fun, STATE)(X)
    assert (*seen, is_scaling()) == (True, False, False)


def test_a_non_callable_is_refused():
    with pytest.raises(TypeError, match="Expected a function"):
        amp.scaled(jnp.float32(1), STATE)


def test_an_error_shows_the_users_line():
    def broken(x):
        return x @ x

    with pytest.raises(TypeError) as caught:
        amp.scaled(broken, STATE)(X)
    assert "return x @ x" in "".join(traceback.format_exception(caught.value))
