"""A weight's gradient is a float32 sum over a loop's iterations, at any order.

The iterations are alike, so a sum in bfloat16 stops growing after a few hundred of them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import equations, error
from jax import lax
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

RANDOM = np.random.default_rng(0)
W = jnp.asarray(RANDOM.normal(size=(8, 8)) / 4, jnp.bfloat16).astype(jnp.float32)
X = jnp.tile(jnp.asarray(RANDOM.normal(size=(1, 8, 8)), jnp.float32), (1024, 1, 1))


def layer(w, x):
    return jnp.tanh(x @ w).sum()


@jax.custom_vjp
def with_a_rule(x):
    return jnp.sin(x)


with_a_rule.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (ct * jnp.cos(x),))


def looped(step):
    return lambda w, xs: lax.scan(lambda total, x: (total + step(w, x), None), 0.0, xs)[0]


def on_two_devices(w, xs):
    mesh = jax.make_mesh((2,), ["rows"], (jax.sharding.AxisType.Auto,))
    local = lambda w, xs: lax.psum(lax.map(lambda x: layer(w, x), xs).sum(), "rows")
    return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P())(w, xs)


LOOPS = {
    "scan": looped(layer),
    "a computed weight": looped(lambda w, x: layer(jnp.tril(w.T), x)),
    "a call": looped(jax.jit(layer)),
    "a checkpoint": jax.checkpoint(looped(jax.checkpoint(layer))),
    "nested": lambda w, xs: looped(looped(layer))(w, xs.reshape(2, -1, 8, 8)),
    "a custom rule": looped(lambda w, x: with_a_rule(x @ w).sum()),
    "shard_map": on_two_devices,
}


def penalty(f):
    return lambda w, x: jnp.sum(jax.grad(f, 1)(w, x) ** 2)


def batched(f):
    return lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x / 2])).sum()


# In each, only the derivative that the test takes is in the weight, or it is not the first.
OUTER = {
    "a penalty": penalty,
    "the value": lambda f: lambda w, x: jax.value_and_grad(f, 1)(w, x)[0],
    "a jitted penalty": lambda f: jax.jit(penalty(f)),
    "a batch of penalties": lambda f: batched(penalty(f)),
    "a penalty on a batch": lambda f: penalty(batched(f)),
    "a tangent": lambda f: lambda w, x: jax.jvp(lambda x: f(w, x), [x], [x])[1],
    "the weight's own gradient": lambda f: lambda w, x: jnp.sum(jax.grad(f)(w, x) * W.T),
    "a second derivative": lambda f: penalty(penalty(f)),
}


def check(loop, outer, stored):
    mixed = amp.autocast(loop, dtype="bfloat16", half_inputs=True)
    actual = jax.jit(jax.grad(outer(mixed)))(W.astype(stored), X)
    assert error(actual, jax.jit(jax.grad(outer(loop)))(W, X)) < 0.03


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_penalty_trains_a_weight_of_any_loop(name, stored):
    check(LOOPS[name], penalty, stored)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", OUTER)
def test_any_outer_derivative_trains_a_weight(name, stored):
    check(LOOPS["scan"], OUTER[name], stored)


def test_a_penalty_trains_a_half_head_in_tiles():
    loss = lambda w, x: jax.nn.logsumexp(x.reshape(-1, 8) @ w, -1).sum()
    policy = amp.Policy(dtype="bfloat16", tile_bytes=8 * 8 * 4)
    tiled = amp.autocast(loss, policy=policy, half_inputs=True)
    assert [row.kernel for row in amp.explain(tiled)(W, X).fusions] == ["tiles"]
    actual = jax.jit(jax.grad(penalty(tiled)))(W.astype(jnp.bfloat16), X)
    assert error(actual, jax.grad(penalty(loss))(W, X)) < 0.03


def test_a_result_that_is_not_mapped_stays_so():
    def timed(w, xs):
        step = lambda time, x: (time + 0.5, layer(w, x))
        time, ys = lax.scan(step, 0.0, xs)
        return ys.sum(), time

    gradient = jax.grad(amp.autocast(timed, dtype="bfloat16"), has_aux=True)
    _, time = jax.vmap(gradient, (None, 0), (0, None))(W, jnp.stack([X[:4], X[:4]]))
    assert time == 2


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_a_trained_weight_is_not_saved_for_each_iteration(stored):
    w, x = W.astype(stored), X[:, :6]
    gradient = jax.grad(amp.autocast(LOOPS["scan"], dtype="bfloat16", half_inputs=True), (0, 1))
    results = (v.aval for eqn in equations(gradient, w, x) for v in eqn.outvars)
    assert (len(x), *w.shape) not in {aval.shape for aval in results}
    assert error(jax.jit(gradient)(w, x), jax.grad(LOOPS["scan"], (0, 1))(W, x)) < 0.02


def test_a_loop_of_symbolic_length_is_exported():
    gradient = jax.jit(jax.grad(amp.autocast(LOOPS["scan"], dtype="bfloat16")))
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8"), "float32")
    exported = jax.export.export(gradient)(W, xs)
    assert error(exported.call(W, X), jax.grad(LOOPS["scan"])(W, X)) < 0.02


def test_reports_see_only_what_runs():
    gradient = jax.grad(amp.autocast(LOOPS["scan"], dtype="bfloat16"))
    assert amp.diagnose(gradient)(W, X[:4]).error < 0.02
    report = amp.explain(gradient)(W, X)
    assert not any("zeros" in op.primitive for op in report.ops)
    assert not any(row.dtype == "float32" and row.bytes == W.nbytes for row in report.saved)


def test_a_weight_that_is_rounded_before_a_loop_is_blamed_on_its_product():
    def centred(w, x):
        return layer(w, x - x.mean(-1, keepdims=True)) + layer(W, x)

    gradient = jax.grad(amp.autocast(looped(centred), dtype="bfloat16"))
    assert amp.diagnose(gradient)(W + 30, X[:4]).keep_float32 == ("/dot_general:0",)


def hessian_times_the_weight(f):
    return lambda w, x: jax.jvp(lambda w: jax.grad(lambda w: f(w, x) ** 2)(w), [w], [w])[1]


@pytest.mark.parametrize("outer", [lambda f: jax.grad(batched(f)), hessian_times_the_weight])
def test_a_custom_vjp_in_a_loop_keeps_its_transformations(outer):
    loop = LOOPS["a custom rule"]
    actual = jax.jit(outer(amp.autocast(loop, dtype="bfloat16")))(W, X[:4])
    assert error(actual, jax.jit(outer(loop))(W, X[:4])) < 0.03
