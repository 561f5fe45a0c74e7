"""Every kind of nested call, under every transformation."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, TOLERANCE, equations, error, normal, products
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, check_jaxpr, primitives
from jax.interpreters import ad, mlir
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)


def layer(x, w):
    return jax.nn.silu(x @ w)


@jax.custom_vjp
def reversed_gradient(x, w):
    return jnp.tanh(x @ w)


reversed_gradient.defvjp(
    lambda x, w: jax.vjp(lambda x, w: jnp.tanh(x @ w), x, w), lambda pullback, g: pullback(-g)
)


@jax.custom_jvp
def straight_through(x, w):
    return jnp.tanh(x @ w)


straight_through.defjvp(lambda p, t: (straight_through(*p), t[0] @ p[1] + p[0] @ t[1]))


@jax.custom_vjp
def preconditioned(x, w):
    return x


preconditioned.defvjp(lambda x, w: (x, w), lambda w, g: (g @ w, None))


def mesh(shape=(4,), names=("d",), kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices("cpu"), shape), names, axis_types=(kind,) * len(names))


def tensor_parallel(x, w):
    def block(x, w):
        return lax.psum(x @ w, "d")

    specs = dict(in_specs=(P(None, "d"), P("d")), out_specs=P())
    return jax.shard_map(block, mesh=mesh((2, 2), ("d", "e")), **specs)(x, w)


def closed_call(x, w):
    jaxpr = jax.make_jaxpr(layer)(x, w)
    params = primitives.closed_call_p.get_bind_params({"call_jaxpr": jaxpr})
    return primitives.closed_call_p.bind(x, w, **params)[0]


def scanned(body):
    return lambda x, w: lax.scan(lambda c, _: (body(c, w), None), x, length=2)[0]


CALLS = {
    "jit": jax.jit(lambda x, w: jax.jit(layer)(jax.jit(layer)(x, w), w)),
    "jit_with_constants": jax.jit(lambda x, w: layer(x @ np.asarray(W), w)),
    "closed_call": closed_call,
    "custom_vjp": lambda x, w: reversed_gradient(x @ w, w),
    "custom_jvp": lambda x, w: x + straight_through(x @ w, w),
    "product_in_rule_alone": lambda x, w: preconditioned(x @ w, W),
    "checkpoint": lambda x, w: jax.checkpoint(layer)(x @ w, w),
    "scan_carry": scanned(layer),
    "scan_slices": lambda x, w: lax.map(lambda row: layer(row[None], w), x @ w),
    "fori_loop": lambda x, w: lax.fori_loop(0, 2, lambda _, c: c + layer(c, w), x @ w),
    "cond": lambda x, w: lax.cond(x[0, 0] < 9, layer, lambda x, w: jnp.zeros_like(x), x @ w, w),
    "switch": lambda x, w: lax.switch(jnp.int32(1), [lambda x, w: jnp.exp(x), layer], x, w),
    "shard_map": tensor_parallel,
    "pmap": lambda x, w: jax.pmap(layer, in_axes=(0, None))(x.reshape(4, 2, 12), w),
    "all_at_once": scanned(jax.checkpoint(jax.jit(lambda x, w: reversed_gradient(x, w) + x))),
    "convolution": lambda x, w: lax.conv(x[None], w.reshape(6, 8, 3), (1,), "SAME"),
    "ragged_dot": lambda x, w: lax.ragged_dot(x, jnp.stack([w, -w]), jnp.array([3, 5])),
}


@pytest.mark.sweep
@pytest.mark.parametrize("outside", [False, True], ids=["grad_of_autocast", "autocast_of_grad"])
@pytest.mark.parametrize("name", CALLS)
def test_products_are_half_and_gradients_are_the_users(name, outside):
    dtype = HALVES[outside]

    def loss(w, x):
        return jnp.mean(CALLS[name](x, w) ** 2)

    if outside:
        step = amp.autocast(jax.value_and_grad(loss), dtype=dtype)
    else:
        step = jax.value_and_grad(amp.autocast(loss, dtype=dtype))
    check_jaxpr(jax.make_jaxpr(step)(W, X).jaxpr)
    assert set(products(step, W, X)) == {dtype}
    actual, expected = jax.jit(step)(W, X), jax.jit(jax.value_and_grad(loss))(W, X)
    for a, e in zip(actual, expected, strict=True):
        assert a.dtype == jnp.float32
        assert 0 < error(a, e) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["custom_vjp", "custom_jvp", "checkpoint", "scan_carry", "cond"])
def test_per_example_and_second_order_gradients(name):
    def transform(f):
        loss = lambda w, x: jnp.sum(f(x, w) ** 2)
        penalty = lambda w, x: jnp.sum(jax.grad(loss, 1)(w, x) ** 2)
        return jax.jit(jax.vmap(jax.grad(penalty), (None, 0)))(W, jnp.stack([X, X / 2]))

    half = amp.autocast(CALLS[name], dtype="float16")
    assert 0 < error(transform(half), transform(CALLS[name])) < 1e-2


def test_while_loop_with_a_product_in_its_condition():
    def f(x, w):
        h = x @ w
        return lax.while_loop(lambda c: jnp.sum(c @ c.T) < 500, lambda c: 2 * c + layer(h, w), x)

    half = amp.autocast(f, dtype="float16")
    assert products(half, X, W) == ["float16"] * 3
    assert 0 < error(jax.jvp(half, (X, W), (X, W)), jax.jvp(f, (X, W), (X, W))) < 6e-3


@pytest.mark.parametrize("dtype", HALVES)
def test_checkpoint_takes_half_inputs(dtype):
    f = amp.autocast(lambda w: jax.checkpoint(layer)(jnp.tanh(X @ w), w).sum(), dtype=dtype)
    (call,) = (e for e in jax.make_jaxpr(f)(W).eqns if e.primitive.name == "remat2")
    assert [v.aval.dtype for v in call.invars] == [dtype, "float32"]


def test_checkpoint_keeps_its_policy_and_names():
    def count(policy):
        def block(w):
            return jnp.tanh(checkpoint_name(X @ w, "hidden")).sum()

        f = amp.autocast(jax.checkpoint(block, policy=policy), dtype="bf16")
        return len(products(jax.grad(f), W))

    assert count(None) == 3
    assert count(jax.checkpoint_policies.save_only_these_names("hidden")) == 2
    assert count(jax.checkpoint_policies.dots_saveable) == 2


def test_rules_see_only_the_perturbed_operands():
    @jax.custom_jvp
    def f(x, w):
        return x @ w, jnp.sum(w)

    def rule(primals, tangents):
        assert isinstance(tangents[1], SymbolicZero)
        return f(*primals), (tangents[0] @ primals[1], SymbolicZero(jax.typeof(primals[1][0, 0])))

    f.defjvp(rule, symbolic_zeros=True)

    @jax.custom_vjp
    def g(x, scale):
        return x * scale

    def forward(x, scale):
        assert x.perturbed and not scale.perturbed
        return x.value * scale.value, scale.value

    g.defvjp(forward, lambda scale, ct: (ct * scale, None), symbolic_zeros=True)
    loss = lambda x, w: g(*f(x, w)).sum()
    assert error(jax.grad(amp.autocast(loss, dtype="f16"))(X, W), jax.grad(loss)(X, W)) < 6e-3


def test_rules_with_integer_operands_and_unused_results():
    @jax.custom_vjp
    def f(x, rows):
        return (x @ W)[rows], rows + 1, x @ W

    f.defvjp(
        lambda x, rows: (f(x, rows), rows),
        lambda rows, g: ((g[2].at[rows].add(g[0])) @ W.T, None),
    )
    loss = lambda x: f(x, jnp.array([1, 1, 2]))[0].sum()
    assert error(jax.grad(amp.autocast(loss, dtype="f16"))(X), jax.grad(loss)(X)) < 6e-3


def test_a_primitive_that_we_have_never_seen_runs_as_traced():
    double_p, seen = Primitive("double"), set()
    double_p.def_abstract_eval(lambda x: seen.add(x.dtype.name) or x)
    mlir.register_lowering(double_p, mlir.lower_fun(lambda x: x + x, multiple_results=False))
    ad.deflinear(double_p, lambda ct: [double_p.bind(ct)])
    loss = lambda w: (double_p.bind(X @ w) @ w).sum()
    half = jax.jit(jax.grad(amp.autocast(loss, dtype="f16")))
    assert 0 < error(half(W), jax.jit(jax.grad(loss))(W)) < 6e-3
    assert seen == {"float32"}


def test_jit_keeps_its_shardings():
    rows = NamedSharding(mesh(), P("d"))
    f = amp.autocast(jax.jit(layer, out_shardings=rows), dtype="bf16")
    assert f(X, W).sharding.is_equivalent_to(rows, 2)


@pytest.mark.parametrize("dtype", HALVES)
def test_explicit_mesh(dtype):
    def loss(w, x):
        h = jax.checkpoint(layer)(jax.nn.relu(x @ w + w[0]), w)
        return jax.nn.log_softmax(x + h @ w).mean()

    expected = jax.grad(loss)(W, X)
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        w, x = jax.device_put(W, P()), jax.device_put(X, P("d"))
        assert jax.typeof(amp.autocast(layer, dtype=dtype)(x, w)).sharding.spec == P("d", None)
        actual = jax.jit(jax.grad(amp.autocast(loss, dtype=dtype)))(w, x)
    assert 0 < error(actual, expected) < TOLERANCE[dtype]


def test_inside_shard_map():
    def gradient(f):
        local = lambda w, x: jax.grad(lambda w: lax.pmean(f(x, w).sum(), "d"))(w)
        return jax.jit(jax.shard_map(local, mesh=mesh(), in_specs=(P(), P("d")), out_specs=P()))

    f = lambda x, w: x + jax.nn.relu(reversed_gradient(x, w)) @ w
    assert 0 < error(gradient(amp.autocast(f, dtype="f16"))(W, X), gradient(f)(W, X)) < 6e-3


@pytest.mark.parametrize("keep", [(), ["/dot_general:500"]])
def test_a_shared_body_is_lowered_once_for_each_treatment(keep):
    block = jax.jit(lambda x: jax.nn.relu(x @ W))

    def f(x):
        for _ in range(1000):
            x = block(x)
        return x

    half = amp.autocast(f, policy=amp.Policy(dtype="bf16", keep_float32=keep))
    assert jax.jit(half).lower(X).as_text().count("stablehlo.dot_general") <= 3 + 3 * len(keep)


def test_scopes_and_source_lines_survive():
    def f(w):
        with jax.named_scope("encoder"):
            return jax.jit(layer)(X, w).sum() + jnp.tanh(X @ w).sum()

    for step in (amp.autocast(f, dtype="bf16"), jax.grad(amp.autocast(f, dtype="bf16"))):
        dots = [e for e in equations(step, W) if e.primitive.name == "dot_general"]
        lines = [jax.extend.source_info_util.summarize(e.source_info) for e in dots]
        assert all(__file__ in line for line in lines)
        assert any("encoder" in str(e.source_info.name_stack) for e in dots)


def test_nested_shard_maps():
    def over(axis, fun, **kwargs):
        specs = dict(in_specs=(P(axis), P()), out_specs=P(axis))
        return jax.shard_map(fun, axis_names={axis}, **specs, **kwargs)

    f = over("a", over("b", layer), mesh=mesh((2, 2), ("a", "b")))
    half = jax.jit(amp.autocast(f, dtype="f16"))
    assert products(half, X, W) == ["float16"]
    assert error(half(X, W), layer(X, W)) < 6e-3


HIGH_LEVEL_CALLS = """
import jax, jax.numpy as jnp
for flag in ("jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3", "jax_scan3"):
    if flag in jax.config.values:
        jax.config.update(flag, True)
import jmp_rewrite as amp

@jax.custom_vjp
def flip(x):
    return x
flip.defvjp(lambda x: (x, None), lambda _, g: (-g,))

def loss(w, x):
    x = x + jax.checkpoint(lambda x: jax.nn.relu(flip(x @ w)))(x) @ w
    return jax.nn.softmax(x @ w)[:, 0].sum()

w, x = jax.random.normal(jax.random.key(0), (2, 8, 8)) / 3
loop = lambda w, x: jax.lax.scan(lambda c, _: (jnp.tanh(c @ w), None), x @ w, length=2)[0]
half, full = (  # JAX cannot differentiate its next scan yet.
    jax.jit(lambda w, x: jax.grad(wrap(loss))(w, x) + wrap(loop)(w, x))(w, x)
    for wrap in (amp.autocast(dtype="f16"), lambda f: f)
)
print(jnp.linalg.norm(half - full) / jnp.linalg.norm(full))
"""


def test_results_are_right_with_jaxs_next_calls_switched_on():
    done = subprocess.run([sys.executable, "-c", HIGH_LEVEL_CALLS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 < float(done.stdout) < 1e-2


@pytest.mark.parametrize("symbolic_zeros", [False, True])
@pytest.mark.parametrize("share", [jax.jit, jax.checkpoint, lambda f: jax.jit(scanned(f))])
def test_a_shared_rule_with_other_operands_perturbed_in_each_call(share, symbolic_zeros):
    def forward(*operands):
        x, w = (v.value if symbolic_zeros else v for v in operands)
        return x @ w, (x, w)

    f = jax.custom_vjp(lambda x, w: x @ w)
    f.defvjp(forward, lambda saved, g: (g @ saved[1].T, saved[0].T @ g), symbolic_zeros)
    shared = share(f)
    loss = lambda x, w: jnp.sum(jnp.tanh(shared(x, W)) * shared(X, w))
    actual = jax.grad(amp.autocast(loss, dtype="f16"), (0, 1))(X, W)
    assert error(actual, jax.grad(loss, (0, 1))(X, W)) < 6e-3


def reversed_by_vjp(strength):
    reverse = jax.custom_vjp(lambda h: h)
    reverse.defvjp(lambda h: (h, None), lambda _, ct: (-strength * ct,))
    return reverse


def reversed_by_jvp(strength):
    reverse = jax.custom_jvp(lambda h: h)
    reverse.defjvp(lambda primals, tangents: (primals[0], -strength * tangents[0]))
    return reverse


@pytest.mark.parametrize("reversal", [reversed_by_vjp, reversed_by_jvp])
def test_a_rule_that_closes_over_an_argument_says_what_to_do(reversal):
    loss = lambda w, strength: reversal(strength)(X @ w).sum()
    expected = jax.grad(loss)(W, 2.0)
    with pytest.raises(jax.errors.UnexpectedTracerError, match="closes over a traced value"):
        jax.jit(jax.grad(amp.autocast(loss, dtype="f16")))(W, 2.0)
    advised = jax.jit(amp.autocast(jax.grad(loss), dtype="f16"))
    assert error(advised(W, 2.0), expected) < 6e-3
    outside = lambda w, s: jax.grad(amp.autocast(lambda w: loss(w, s), dtype="f16"))(w)
    assert error(jax.jit(outside)(W, 2.0), expected) < 6e-3
