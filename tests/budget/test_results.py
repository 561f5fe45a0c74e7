"""A budget changes what is kept and what is computed again, and never a result."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from budget_cases import (
    WIDTH,
    block,
    classifier,
    classifier_weights,
    scanned,
    unrolled,
    weights,
    within,
)
from helpers import as_planned, error, normal
from jax import lax
from jax.experimental import io_callback, pallas
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("ignore:memory_budget=.* cannot be met")
PARAMS, X = weights(3), normal(2, 256, WIDTH)


def check(loss, args=(PARAMS, X), budget=0, transform=jax.value_and_grad, bound=1e-6, **fields):
    """Also that the budget did something: its gradient has more products."""
    fitted, plain = (as_planned(transform(within(b, loss, **fields))) for b in (budget, None))
    found = [Counter(primitives(f.trace(*args).jaxpr)) for f in (fitted, plain)]
    assert (found[0] - found[1]).keys() & {"dot_general", "half_product"}
    assert error(fitted(*args), plain(*args)) <= bound
    return found[0]


def primitives(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        yield from (name for body in jaxprs_in_params(eqn.params) for name in primitives(body))


def with_dropout(params, x):
    for i, w in enumerate(zip(*params, strict=True)):
        x = block(x * jax.random.bernoulli(jax.random.key(i), 0.8, x.shape), w)
    return jnp.mean(x**2)


def with_skips(params, x):
    skips = [x]
    for w in zip(*params, strict=True):
        skips.append(block(skips[-1], w))
    x = skips.pop()
    for w in zip(*params, strict=True):
        x = block(x * jnp.tanh(skips.pop()), w)
    return jnp.mean(x**2)


def with_own_rule(x, w):
    halved = jax.custom_vjp(block)
    halved.defvjp(lambda *args: jax.vjp(block, *args), lambda pull_back, ct: pull_back(ct / 2))
    return halved(x, w)


def with_own_kernel(x, w):
    def kernel(x, out):
        out[...] = x[...] / 2

    halved = jax.custom_vjp(lambda x: pallas.pallas_call(kernel, x, interpret=True)(x))
    halved.defvjp(lambda x: (halved(x), None), lambda _, ct: (ct / 2,))
    return x + halved(jnp.tanh(x @ w[0])) @ w[1]


def test_a_layer_with_a_users_kernel_is_recomputed_whole():
    assert check(unrolled(with_own_kernel))["pallas_call"] > 3


@pytest.mark.parametrize(
    "loss",
    [with_dropout, with_skips, jax.jit(unrolled(jax.jit(block))), unrolled(with_own_rule)],
    ids=["dropout", "skips", "jit", "custom_vjp"],
)
def test_the_gradient_is_the_same(loss):
    check(loss)


@pytest.mark.parametrize(
    ("length", "budget", "reverse"),
    [(6, 0.3, True), (9, 0, True), pytest.param(23, 0, False, marks=pytest.mark.extended)],
)
def test_a_split_or_nested_scan_keeps_its_order(length, budget, reverse):
    def loss(args, x):
        params, shared = args

        def step(state, inputs):
            x, count = state
            x = block(x * shared + 0.01 * count, inputs)
            return (x, count + 1), x[0]

        (x, _), firsts = lax.scan(step, (x, 0), params, reverse=reverse, unroll=2)
        return jnp.mean(x**2) + jnp.mean(firsts * jnp.arange(length)[:, None])

    args = (weights(length), jnp.full(WIDTH, 0.9)), normal(2, 2048, WIDTH)
    assert check(loss, args, budget, bound=1e-5)["scan"] > 2


def test_a_loop_with_no_stacked_operand_is_nested_too():
    def loss(params, x):
        w = jax.tree.map(lambda w: w[0], params)
        return jnp.mean(lax.fori_loop(0, 9, lambda _, x: block(x, w), x) ** 2)

    check(loss, bound=1e-5)


def random_model(rng, depth=0):
    """Layers that read earlier results, inside calls that are nested at random."""
    calls = [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda w, x: lax.fori_loop(0, 5, lambda _, x: f(w, x), x),
        lambda f: lambda w, x: lax.scan(lambda x, s: (f(w, x * s), x), x, jnp.ones(3))[1].mean(0),
        lambda f: lambda w, x: lax.cond(x[0, 0] < 1e3, f, lambda w, x: x, w, x),
    ]
    layers = [
        calls[rng.integers(len(calls))](random_model(rng, depth + 1))
        if depth < 2 and rng.random() < 0.3
        else lambda w, x: block(x, w)
        for _ in range(rng.integers(2, 5 - depth))
    ]
    skips = [rng.integers(i + 1) for i in range(len(layers))]

    def model(w, x):
        results = [x]
        for layer, skip in zip(layers, skips, strict=True):
            results.append((layer(w, results[-1]) + results[skip]) / 2)
        return results[-1]

    return model


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 0)) for seed in range(8)]
)
def test_random_models(seed):
    rng = np.random.default_rng(seed)
    model, w = random_model(rng), jax.tree.map(lambda w: w[0], PARAMS)
    fitted, plain = (
        as_planned(jax.value_and_grad(within(budget, lambda *a: jnp.mean(model(*a) ** 2))))(w, X)
        for budget in (rng.choice([0, 0.4, 0.7]), None)
    )
    assert error(fitted[0], plain[0]) <= 1e-6 and error(fitted[1], plain[1]) <= 5e-3


def test_tiles_change_only_the_order_of_a_sum():
    check(classifier, (classifier_weights(512), X), bound=5e-3)


def test_with_float16_and_a_loss_scale():
    state = amp.with_loss_scaling(optax.sgd(1.0)).init(PARAMS)
    check(unrolled(block), transform=lambda f: jax.grad(amp.scaled(f, state)), dtype="float16")


@pytest.mark.filterwarnings("ignore:This device")
def test_with_float8():
    check(unrolled(block), (weights(2), X), dtype="float8", force_float8="*")


def test_with_half_inputs():
    params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights(9))
    check(scanned(block), (params, X), half_inputs=True)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(jax.grad(f), (None, 0)),
        lambda f: jax.grad(lambda *a: jax.vmap(f, (None, 0))(*a).sum()),
        lambda f: jax.grad(lambda p, x: jnp.sum(jax.grad(f, 1)(p, x[0]) ** 2)),
    ],
    ids=["vmap_of_grad", "grad_of_vmap", "grad_of_grad"],
)
def test_under_other_transformations(transform):
    check(scanned(block), (PARAMS, X.reshape(2, -1, WIDTH)), transform=transform, bound=5e-3)


def test_forward_mode():
    def tangent(budget):
        return as_planned(lambda *a: jax.jvp(within(budget, scanned(block)), a, a))(PARAMS, X)

    assert error(tangent(0), tangent(None)) <= 1e-6


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(2, 2048, WIDTH), NamedSharding(mesh, P("x")))
        check(scanned(block), (weights(9), x), bound=1e-5)


def test_inside_a_shard_map():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    gathered = lambda x, w: block(x, [lax.all_gather(part, "x", tiled=True) for part in w])
    body = lambda params, x: lax.pmean(scanned(gathered)(params, x), "x")
    check(jax.shard_map(body, mesh=mesh, in_specs=(P(None, "x"), P("x")), out_specs=P()))


def debug_callback(note, x):
    jax.debug.callback(note, x.sum())
    return x


def ordered_callback(note, x):
    io_callback(note, None, lax.stop_gradient(x.sum()), ordered=True)
    return x


def pure_callback(note, x):
    one = lambda total: note(total) or np.float32(1)
    return x * jax.pure_callback(one, jnp.float32(0), lax.stop_gradient(x.sum()))


@pytest.mark.parametrize(
    ("effect", "spelling"),
    [
        (debug_callback, unrolled),
        (debug_callback, scanned),
        (ordered_callback, unrolled),
        (pure_callback, scanned),
    ],
)
def test_an_effect_runs_once_and_the_rest_is_recomputed(effect, spelling):
    calls = []
    loss = spelling(lambda x, w: block(effect(lambda _: calls.append(1), x), w))
    check(loss)
    jax.effects_barrier()
    assert len(calls) == 2 * 3  # With the budget and without.


def test_an_effect_in_a_forward_rule_runs_once():
    calls, noted = [], jax.custom_vjp(lambda x: x)
    noted.defvjp(lambda x: (debug_callback(calls.append, x), None), lambda _, ct: (ct,))
    jax.jit(jax.grad(within(0, unrolled(lambda x, w: block(noted(x), w))), 1))(PARAMS, X)
    jax.effects_barrier()
    assert len(calls) == 3


def test_a_ref_is_written_once():
    count = jax.new_ref(0)

    def counted(x, w):
        count[...] += 1
        return block(x, w)

    check(unrolled(counted))
    assert count[...] == 2 * 3


def test_a_part_that_has_no_gradient():
    def loss(params, x):
        norm = lax.while_loop(lambda n: n > 1, lambda n: n / 2, jnp.abs(params[0]).sum())
        return unrolled(block)(params, x), norm

    check(loss, transform=lambda f: jax.grad(f, has_aux=True))
