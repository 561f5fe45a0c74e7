"""A cache that goes through `scan` as an input and an output is carried, and updated in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_planned, equations, error, normal
from jax import lax

import jmp_rewrite as amp

each = pytest.mark.parametrize
WEIGHTS, CACHE, X = normal(0, 3, 16, 16, scale=0.3), normal(1, 3, 2, 12, 16), normal(2, 2, 1, 16)
UPDATES = {
    "slice": lambda old, new, at: lax.dynamic_update_slice_in_dim(old, new, at, 1),
    "set": lambda old, new, at: old.at[:, at].set(new[:, 0]),
    "add": lambda old, new, at: old.at[:, at + jnp.arange(2)].add(new),
    "each row": lambda old, new, at: jax.vmap(lambda o, n, i: o.at[i].set(n[0]))(
        old, new, at + jnp.arange(2)
    ),
    "twice": lambda old, new, at: old.at[:, at].set(new[:, 0]).at[:, 0].set(-new[:, 0]),
}


def decoder(update=UPDATES["slice"], wrap=lambda f: f, extra=lambda old: 0, **options):
    def decode(weights, cache, x, at):
        def layer(x, inputs):
            w, old = inputs
            new = update(old, x @ w, at)
            return x + jax.nn.softmax(x @ new.mT / 4) @ new + extra(old), (x.sum(), new)

        x, (sums, cache) = lax.scan(wrap(layer), x, (weights, cache), **options)
        return x, cache, sums

    return decode


def is_carried(f, *args):
    """Whether a loop's body returns the whole cache."""
    scans = (eqn for eqn in equations(f, *args) if eqn.primitive.name == "scan")
    return any(a.shape == CACHE.shape for eqn in scans for a in eqn.params["jaxpr"].out_avals)


def check(f, at=5, cache=CACHE, carried=True):
    args = WEIGHTS, cache, X, jnp.int32(at)
    half = amp.autocast(f, dtype="bfloat16", half_inputs=True)
    actual, expected = as_planned(half)(*args), f(WEIGHTS, cache.astype("float32"), X, args[3])
    assert is_carried(half, *args) == carried
    assert error(actual, expected) < 0.01 and actual[1].dtype == cache.dtype
    untouched = np.asarray(expected[1] == cache)
    assert untouched.mean() > 0.7
    np.testing.assert_array_equal(np.asarray(actual[1])[untouched], np.asarray(cache)[untouched])
    return [row.reason for row in amp.explain(half)(*args).remarks]


@pytest.mark.sweep
@each("at", [5, -1, 40])
@each("name", UPDATES)
def test_each_kind_of_update(name, at):
    (reason,) = check(decoder(UPDATES[name]), at)
    assert "in place" in reason


@each("options", [dict(wrap=jax.jit), dict(wrap=jax.checkpoint), dict(reverse=True, unroll=2)])
def test_each_kind_of_loop(options):
    check(decoder(**options))


def test_a_half_cache_is_never_widened():
    cache = CACHE.astype(jnp.bfloat16)
    check(decoder(), cache=cache)
    half = amp.autocast(decoder(), dtype="bfloat16", half_inputs=True)
    results = [v.aval for eqn in equations(half, WEIGHTS, cache, X, 5) for v in eqn.outvars]
    assert {a.dtype.itemsize for a in results if a.shape == CACHE.shape} == {2}


def test_a_loop_over_tokens_around_it():
    def generate(weights, cache, x, at):
        step = lambda i, state: decoder()(weights, state[1], jnp.tanh(state[0]), i)[:2]
        return lax.fori_loop(at, at + 2, step, (x, cache))

    check(generate)


def test_a_loop_that_reads_the_old_value_is_left_alone():
    (reason,) = check(decoder(extra=lambda old: old[:, 5:6]), carried=False)
    assert "old value" in reason


def test_a_select_is_left_alone():
    update = lambda old, new, at: jnp.where(jnp.arange(12)[:, None] == at, new, old)
    (reason,) = check(decoder(update), carried=False)
    assert "more than an update" in reason


def test_a_derivative_goes_through_the_loop_as_written():
    loss = lambda f: lambda w, cache: sum(jnp.sin(y).sum() for y in f(w, cache, X, 5))
    gradient = jax.grad(loss(amp.autocast(decoder(), dtype="bfloat16")), (0, 1))
    assert not is_carried(gradient, WEIGHTS, CACHE)
    expected = jax.grad(loss(decoder()), (0, 1))(WEIGHTS, CACHE)
    assert error(as_planned(gradient)(WEIGHTS, CACHE), expected) < 0.04


def test_vmap_over_positions():
    mapped = lambda f: jax.vmap(f, (None, None, None, 0))
    args = WEIGHTS, CACHE, X, jnp.array([1, 7])
    actual = as_planned(mapped(amp.autocast(decoder(), dtype="bfloat16")))(*args)
    assert error(actual, mapped(decoder())(*args)) < 0.01


def test_a_sharded_cache_is_not_gathered():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    put = lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
    args = put(WEIGHTS), put(CACHE, None, "d"), put(X, "d"), jnp.int32(5)
    compiled = jax.jit(amp.autocast(decoder(), dtype="bfloat16")).lower(*args).compile()
    assert "all-gather" not in compiled.as_text()
    assert error(compiled(*args), jax.jit(decoder())(*args)) < 0.01


def test_it_exports():
    args = WEIGHTS, CACHE, X, jnp.int32(5)
    exported = jax.export.export(jax.jit(amp.autocast(decoder(), dtype="bfloat16")))(*args)
    assert error(exported.call(*args), jax.jit(decoder())(*args)) < 0.01
