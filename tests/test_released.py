"""Programs and files from earlier releases keep working.

Each folder in `released/` was written by the release that introduced that version of the policy's
JSON. The files stand for what users have stored, so they are never written again.
"""

import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error, normal

import jmp_rewrite as amp

STORED = Path(__file__).parent / "released"
EXPECTED = {
    version: json.loads((STORED / version / "expected.json").read_text("utf-8"))
    for version in ("v1", "v2", "v3")
}
W, X = normal(0, 16, 16, scale=0.25), normal(1, 2, 8, 16)
OPTIMIZER = amp.with_loss_scaling(
    optax.adam(0.1), amp.DynamicLossScale(growth_interval=3, hysteresis=2)
)


@pytest.mark.parametrize(
    ("version", "name"), [(v, name) for v in EXPECTED for name in EXPECTED[v]["signatures"]]
)
def test_signatures_only_grow(version, name):
    assert name in amp.__all__
    released = EXPECTED[version]["signatures"][name]
    parameters = inspect.signature(getattr(amp, name)).parameters.values()
    now = [[p.name, p.kind.name] for p in parameters]
    assert [p for p in now if p in released] == released
    # A new parameter may neither shift a positional one nor be required.
    positional = [p for p in released if p[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert all(p.default is not p.empty for p in parameters if p.name not in dict(released))


def advance(state, factors):
    """The state after these multiples of one gradient, and the scale's fields at each step."""
    fields = "loss_scale", "good_steps", "finite", "skipped", "consecutive_skips", "stalled"
    history = []
    for factor in factors:
        _, state = OPTIMIZER.update(factor * W, state)
        history.append([getattr(amp.loss_scale_state(state), name).item() for name in fields])
    return state, history


def test_stored_optimizer_state_resumes():
    serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)
    data = (STORED / "v1" / "opt_state.msgpack").read_bytes()
    stored = serialization.from_bytes(OPTIMIZER.init(W), data)
    fresh, _ = advance(OPTIMIZER.init(W), [1, 1, 1, 1, jnp.inf])
    for old, new in zip(jax.tree.leaves(stored), jax.tree.leaves(fresh), strict=True):
        np.testing.assert_allclose(old, np.asarray(new), rtol=1e-5, strict=True)
    assert advance(stored, [jnp.inf, 1, 1, 1, 1])[1] == EXPECTED["v1"]["resumed"]


@pytest.mark.parametrize("bits", [24, 32])
def test_a_stored_run_with_all_three_wrappers_resumes(bits):
    serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    optimizer = amp.with_master_weights(amp.with_8bit_state(adamw), bits=bits)
    optimizer = amp.with_loss_scaling(optimizer)
    stored = np.load(STORED / "v3" / f"weights_{bits}.npz")
    params = {name: stored[name].astype(jnp.bfloat16) for name in ("kernel", "stack")}
    params["bias"] = stored["bias"]
    target = jax.eval_shape(lambda params: (params, optimizer.init(params)), params)
    data = (STORED / "v3" / f"run_{bits}.msgpack").read_bytes()
    params, state = serialization.from_bytes(target, data)
    assert jax.eval_shape(lambda: (params, state)) == target

    @jax.jit
    def step(params, state):
        grads = jax.tree.map(lambda p: normal(20, *p.shape).astype(p.dtype), params)
        updates, state = optimizer.update(grads, state, params)
        return amp.master_weights(optax.apply_updates(params, updates), state)

    after = step(params, state)
    for name, weights in amp.master_weights(params, state).items():
        np.testing.assert_array_equal(weights, stored[name])
        assert error(after[name] - weights, stored[f"{name}_next"] - weights) < 0.1


def stored_policy(version):
    return amp.Policy.from_json((STORED / version / "policy.json").read_text("utf-8"))


def test_stored_policy_loads():
    kept = ["/Block/Dense_0/dot_general:7", "*/dot_general:3", "*/head*"]
    assert stored_policy("v1") == amp.Policy(
        dtype="float16", ops={"tanh": "deny"}, keep_float32=kept
    )
    assert stored_policy("v2") == amp.Policy(
        dtype="float8",
        ops={"tanh": "deny"},
        keep_float32="*/head*",
        guards=False,
        attention="xla",
        tile_bytes=2**20,
        force_float8="*/Dense_*",
        keep_bfloat16="/Block/Dense_1/dot_general:6",
    )
    assert stored_policy("v3") == amp.Policy(
        dtype="bfloat16",
        keep_float32="*/head*",
        attention="blocks",
        device="H100",
        memory_budget=0.5,
    )


@pytest.mark.filterwarnings("ignore:This device")
@pytest.mark.parametrize("version", EXPECTED)
def test_stored_policy_names_the_same_products(version):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x + nn.MultiHeadDotProductAttention(2)(x)
            return nn.Dense(4, name="head")(nn.Dense(16)(jnp.tanh(nn.Dense(16)(x))))

    params = jax.eval_shape(Block().init, jax.random.key(0), X)
    rows = amp.explain(Block().apply, policy=stored_policy(version))(params, X).ops
    dtypes = {r.path: jnp.dtype(r.dtype).name for r in rows if r.primitive == "dot_general"}
    assert dtypes == EXPECTED[version]["products"]


def test_a_training_program():
    def loss(w):
        h = amp.l2_normalize(jnp.tanh(X @ w), -1, 1e-12, do_fusion=True)
        with amp.full_precision():
            return jnp.mean((h @ w - X) ** 2)

    try:
        optimizer = amp.enable(optax.sgd(0.1), "dynamic", dtype="fp16")
        state = optimizer.init(W)
        grads = jax.grad(amp.scaled(amp.autocast(loss), state))(W)
        assert 0 < error(grads, jax.grad(loss)(W)) < 1e-2
        updates, state = optimizer.update(grads, state, W)
        assert amp.keep_if_finite(state, 1, 0) == 1
        assert error(updates, -0.1 * grads) < 1e-6
        with amp.policy_scope("float32"):
            assert amp.autocast(loss)(W) == loss(W)
        amp.disable()
        assert amp.autocast(loss)(W) == loss(W)
    finally:
        amp.enable()


def overflowing(x):
    return jnp.tanh(300 * x @ (300 * W) / 1e5) @ W


def test_the_fields_of_a_report():
    report = amp.explain(overflowing, dtype="fp16")(X)
    assert report.half_flop_fraction > 0 and report.casts > 0
    assert report.policy.dtype == "float16"
    fields = {"primitive", "path", "source", "dtype", "result_dtype", "reason", "flops"}
    assert fields <= set(report.to_records()[0])
    assert all(hasattr(report.ops[0], name) for name in fields)


def test_the_fields_of_a_diagnosis():
    found = amp.diagnose(jax.grad(lambda x: overflowing(x).sum()), dtype="fp16")(X)
    for name in ("overflows", "keep_float32", "loss_scale", "advice", "error", "policy", "plot"):
        assert hasattr(found, name), name
    fields = {"primitive", "path", "source", "reason", "dtype", "role", "backward"}
    fields |= {"max_abs", "rms", "headroom", "underflow", "rounding_error"}
    assert fields <= set(found.to_records()[0])
    assert all(hasattr(found.values[0], name) for name in fields)


def test_a_calibrated_policy_mends_an_overflow():
    policy = amp.calibrate(overflowing, [(X,)], dtype="fp16", rtol=1e-2)
    assert error(amp.autocast(overflowing, policy=policy)(X), overflowing(X)) < 1e-2
