import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_planned, error, normal, products

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)


def stack(layers, x):
    for layer in layers:
        x = jax.nn.standardize(layer(x))
    return x


def nnx_model():
    from flax import nnx

    layers = nnx.List([nnx.Linear(12, 12, rngs=nnx.Rngs(i)) for i in range(3)])
    layers[1].kernel[...] *= 1e5
    return stack, layers


def equinox_model():
    layers = [eqx.nn.Linear(12, 12, key=jax.random.key(i)) for i in range(3)]
    layers = eqx.tree_at(lambda ls: ls[1].weight, layers, replace_fn=lambda w: w * 1e5)
    return lambda layers, x: jax.vmap(lambda row: stack(layers, row))(x), layers


@pytest.mark.parametrize("build", [nnx_model, equinox_model])
def test_one_of_identical_layers_is_kept_at_any_batch_size(build, capsys):
    f, model = build()
    policy = amp.calibrate(f, iter([(model, X)]), dtype="f16")
    assert "66.7% of product FLOPs in half" in capsys.readouterr().err
    half = amp.autocast(f, policy=amp.Policy.from_json(policy.to_json()))
    for x in (normal(2, 1, 12), normal(3, 33, 12)):
        assert products(lambda x: half(model, x), x) == ["float16", "float32", "float16"]
        assert error(half(model, x), f(model, x)) < 1e-2


@pytest.mark.slow
def test_the_policy_works_in_another_process():
    f = "lambda x: (x @ x) @ (x * 1024)"
    policy = amp.calibrate(eval(f), [(8 * jnp.eye(5),)], dtype="f16")
    code = (
        "import sys, jax.numpy as jnp, jmp_rewrite as amp;"
        f"print(amp.autocast({f}, policy=amp.Policy.from_json(sys.argv[1]))(8 * jnp.eye(6))[0, 0])"
    )
    done = subprocess.run([sys.executable, "-c", code, policy.to_json()], capture_output=True)
    assert float(done.stdout) == 2**19


def test_it_leaves_headroom_and_reads_every_batch():
    f = lambda x, y: (x @ x, y @ y)
    batches = [(jnp.eye(5), jnp.eye(5)), (jnp.eye(6), 2e4 * jnp.eye(6))]
    assert amp.calibrate(f, batches, dtype="f16").keep_float32 == ("/dot_general:1",)


def test_a_function_in_tolerance_keeps_the_given_policy():
    policy = amp.Policy(dtype="f16", ops={"tanh": "deny"}, keep_float32=["*:0"])
    f = amp.autocast(lambda x: jnp.tanh(x @ W) @ W, policy=policy)
    assert amp.calibrate(f, [(X,)]) == policy


def test_it_finds_a_cancellation_in_a_few_compilations(caplog):
    table, ones = normal(2, 50, 12), jnp.ones((12, 12))

    def f(tokens):
        h = table[tokens]
        for i in range(20):
            if i == 13:
                h = jax.lax.map(lambda row: (row + 100) @ W - 100 * W.sum(0), h)
            else:
                h = h + 0.01 * jnp.tanh(h @ ones)
        return h

    batches = [(np.arange(i, i + 8),) for i in range(4)]
    with jax.log_compiles():
        policy = amp.calibrate(f, batches, dtype="bf16")
    assert caplog.text.count("Compiling") <= 6
    assert policy.keep_float32 == ("/dot_general:13",)
    unseen = jnp.arange(30, 50)
    assert error(as_planned(amp.autocast(f, policy=policy))(unseen), jax.jit(f)(unseen)) < 1e-2


def test_weights_that_underflow_are_kept():
    f = lambda x: jnp.tanh((x @ W) @ (W * 1e-8) * 1e8)
    assert amp.calibrate(f, [(X,)], dtype="f16").keep_float32 == ("/dot_general:1",)


def test_where_only_float32_will_do_it_names_the_products_to_blame():
    def f(x):
        h = jnp.tanh(x @ W)
        return (h + 100) @ W - 100 * W.sum(0)

    with pytest.raises(ValueError, match="Cannot meet the tolerance") as raised:
        amp.calibrate(f, [(X,)], dtype="bf16", rtol=1e-5)
    rows = [line.split() for line in str(raised.value).splitlines()[1:]]
    assert [(path, source) for _, path, _, source in rows] == [
        ("/dot_general:1", f"{__file__}:{f.__code__.co_firstlineno + 2}"),
        ("/dot_general:0", f"{__file__}:{f.__code__.co_firstlineno + 1}"),
    ]
    assert float(rows[0][0]) > 10 * float(rows[1][0]) > 1e-4


@pytest.mark.parametrize(
    ("batches", "options", "kind", "message"),
    [
        ([(X,)], {"rtol": 1e-7}, ValueError, "Cannot meet the tolerance"),
        ([(X,), (X * jnp.inf,)], {}, ValueError, "batch 1 are not finite in float32"),
        ([(X,)], {"rtol": 0}, ValueError, "positive"),
        ([], {}, ValueError, "empty"),
        ([X], {}, TypeError, "tuple"),
    ],
)
def test_clear_errors(batches, options, kind, message):
    with pytest.raises(kind, match=message):
        amp.calibrate(lambda x: x @ W @ W, batches, dtype="f16", **options)
