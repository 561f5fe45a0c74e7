import inspect
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PRODUCTS, normal, products
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)


def product_rows(report):
    return [op for op in report.ops if op.primitive in PRODUCTS]


def mixed(x):
    h = jax.jit(lambda x: jax.nn.relu(x @ W))(x)
    with amp.full_precision():
        h = h @ W
    h = lax.scan(lambda c, _: (c + jnp.tanh(c) @ W, None), h, length=3)[0]
    return jnp.sum(jnp.sin(h @ W) + jnp.dot(h, W, precision="highest"))


@pytest.mark.parametrize("f", [mixed, jax.grad(mixed)], ids=["forward", "gradient"])
def test_the_report_agrees_with_the_program(f):
    report = amp.explain(f, dtype="f16")(jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert [op.dtype for op in product_rows(report)] == products(amp.autocast(f, dtype="f16"), X)


def test_reasons_paths_and_flops():
    report = amp.explain(mixed, dtype="bf16")(X)
    rows = product_rows(report)
    assert [op.path for op in rows] == [f"/dot_general:{n}" for n in range(5)]
    for op, word in zip(rows, ["product", "full_prec", "stream", "angle", "HIGHEST"], strict=True):
        assert word in op.reason
    assert [op.result_dtype for op in rows] == ["float32"] * 5
    assert [op.flops // (2 * 8 * 12 * 12) for op in rows] == [1, 1, 3, 1, 1]
    assert report.half_flop_fraction == 4 / 7


def test_flops_of_other_products():
    def f(x):
        mesh = Mesh(np.array(jax.devices("cpu")), ("d",))
        sharded = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
        conv = lax.conv(x[None], jnp.ones((5, 8, 3)), (1,), "SAME")
        return sharded(x, W), conv, lax.ragged_dot(x, jnp.stack([W, W]), jnp.array([3, 5]))

    flops = sorted(op.flops for op in product_rows(amp.explain(f, dtype="bf16")(X)))
    assert flops == [2 * 8 * 12 * 12] * 2 + [2 * 5 * 12 * 8 * 3]


def test_casts_are_counted():
    assert amp.explain(lambda x, w: jnp.tanh(x @ w) @ w, dtype="bf16")(X, W).casts == 5


def test_products_in_a_linear_solve_are_listed():
    f = lambda b: jax.scipy.sparse.linalg.cg(lambda v: W @ v, b @ W)[0]
    rows = product_rows(amp.explain(f, dtype="bf16")(X[0]))
    assert any("custom_linear_solve" in op.reason and op.dtype == "float32" for op in rows)


def test_the_source_is_the_users_line_and_the_path_can_be_kept():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(4, name="head[0]")(nn.Dense(4)(x))

    params = jax.eval_shape(Net().init, jax.random.key(0), X)
    _, head = product_rows(amp.explain(Net().apply, dtype="bf16")(params, X))
    assert head.source == f"{__file__}:{inspect.getsourcelines(Net)[1] + 3}"
    policy = amp.Policy(dtype="bf16", keep_float32=[head.path])
    rows = product_rows(amp.explain(Net().apply, policy=policy)(params, X))
    assert [op.dtype for op in rows] == ["bfloat16", "float32"]


def test_an_outer_autocast_is_unwrapped():
    f = amp.autocast(lambda x: x @ W @ W, policy=amp.Policy(dtype="f16", keep_float32=["*:0"]))
    assert [op.dtype for op in product_rows(amp.explain(f)(X))] == ["float32", "float16"]
    assert product_rows(amp.explain(f, dtype="bf16")(X))[1].dtype == "bfloat16"
    with amp.policy_scope("float32"):
        assert amp.explain(f)(X).half_flop_fraction == 0


def test_nnx_state_is_left_alone():
    from flax import nnx

    norm = nnx.BatchNorm(12, rngs=nnx.Rngs(0))
    amp.explain(lambda norm, x: norm(x @ W + 1), dtype="bf16")(norm, X)
    assert not norm.mean[...].any()


def test_a_7b_model_fits_one_screen():
    def model(layers, x):
        for i, (up, down) in enumerate(layers):
            with jax.named_scope(f"block_{i}"):
                x = x + jnp.dot(jax.nn.silu(x @ up), down, precision="highest")
        return x

    shaped = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    layers = [(shaped(4096, 14336), shaped(14336, 4096))] * 60
    text = str(amp.explain(model, dtype="bf16")(layers, shaped(4096, 4096)))
    assert len(text.splitlines()) <= 32 and max(map(len, text.splitlines())) <= 100
    assert "50.0%" in text and "/block_*" in text and "54 more" in text


def test_records_are_plain_and_html_is_escaped():
    def f(x):
        with jax.named_scope("<script>"):
            return jnp.dot(x @ W, W, precision="highest"), jax.random.key(0)

    report = amp.explain(f, dtype="bf16")(X)
    assert json.loads(json.dumps(report.to_records()))[0]["dtype"] == "bfloat16"
    assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()


def test_half_inputs_are_widened_where_the_rewrite_is_off():
    step = jax.grad(amp.autocast(lambda w: lax.mul(w, W).sum(), dtype="bf16", half_inputs=True))
    with amp.policy_scope("float32"):
        assert amp.explain(step)(W.astype(jnp.bfloat16)).half_flop_fraction == 0
