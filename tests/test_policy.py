import copy
import dataclasses
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import equations, error, normal, products
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jmp_rewrite as amp

W, X = normal(0, 12, 12, scale=0.3), normal(1, 8, 12)

# As the first release wrote it. Every later release must open it.
VERSION_1 = """{
  "version": 1,
  "dtype": "float16",
  "ops": {"exp": "infer", "tanh": "deny"},
  "keep_float32": ["*/lm_head*", "/dot_general:3"]
}"""


def keeping(f, *globs):
    return amp.autocast(f, policy=amp.Policy(dtype="bf16", keep_float32=globs))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", ["BF16", "mixed_bfloat16", jnp.bfloat16, jnp.dtype("bfloat16")]),
        ("float16", ["fp16", "F16", "Half", "MIXED_FLOAT16", np.float16]),
        ("float32", [jnp.float32]),
        ("auto", ["Auto"]),
    ],
)
def test_dtype_spellings(name, spellings):
    assert {amp.Policy(dtype=spelling).dtype for spelling in spellings} == {name}


def test_it_is_a_value():
    policy = amp.Policy(dtype="f16", ops={"tanh": "deny", "exp": "infer"}, keep_float32="*/head*")
    assert policy.keep_float32 == ("*/head*",)
    for twin in (pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy)):
        assert twin == policy and hash(twin) == hash(policy)
    assert eval(repr(policy), {"Policy": amp.Policy}) == policy
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.dtype = "bfloat16"
    with pytest.raises(TypeError):
        policy.ops["log"] = "allow"


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    dtype=st.sampled_from(["auto", "bf16", "f16", "float32"]),
    ops=st.dictionaries(
        st.sampled_from(["exp", "scatter-add", "fft"]),
        st.sampled_from(["allow", "infer", "clear", "deny"]),
    ),
    keep_float32=st.lists(st.text()),
    device=st.sampled_from([None, "H100", "sm_86", "TPU v5e", jax.devices()[0]]),
    memory_budget=st.none() | st.floats(0, 1),
)
def test_json_round_trips(**fields):
    policy = amp.Policy(**fields)
    assert amp.Policy.from_json(policy.to_json()) == policy


@pytest.mark.parametrize(
    "text", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n"), VERSION_1.encode("utf-16")]
)
def test_version_1_opens(text):
    assert amp.Policy.from_json(text) == amp.Policy(
        dtype="float16",
        ops={"tanh": "deny", "exp": "infer"},
        keep_float32=["*/lm_head*", "/dot_general:3"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("policy.json", "not valid JSON"),
        ("[]", "version"),
        ('{"dtype": "bf16"}', "version"),
        ('{"version": 4}', "Upgrade"),
        ('{"version": true}', "format version True"),
        ('{"version": 2, "memory_budget": 0.5}', "'memory_budget'"),
        ('{"version": 1, "keep_float32": ["/tête"]}'.encode("cp1252"), "not UTF-8"),
        ('{"version": 1, "keep": []}', "'keep'"),
        ('{"version": 1, "guards": false}', "'guards'"),
        ('{"version": 1, "dtype": null}', "Unknown dtype"),
        ('{"version": 1, "ops": {}, "ops": {}}', "twice"),
    ],
)
def test_bad_json(text, message):
    with pytest.raises(ValueError, match=message):
        amp.Policy.from_json(text)


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"dtype": "bfloat"}, ValueError, "Unknown dtype"),
        ({"ops": {"dot_genral": "deny"}}, ValueError, "Did you mean 'dot_general'"),
        ({"ops": {"matmul": "deny"}}, ValueError, "Did you mean 'dot_general'"),
        ({"guards": "no"}, TypeError, "True or False"),
        ({"ops": {"exp": "half"}}, ValueError, "Unknown op class"),
        ({"ops": {"scan": "allow"}}, ValueError, "nested call"),
        ({"device": "H1000"}, ValueError, "Unknown device.*H100"),
        ({"device": 0}, TypeError, "jax.Device"),
        *(
            ({"memory_budget": budget}, ValueError, "share from 0 to 1")
            for budget in (-0.1, 2**30, "half", True, float("nan"))
        ),
        ({"ops": ["exp"]}, TypeError, "must map"),
        ({"keep_float32": [3]}, TypeError, "globs"),
    ],
)
def test_bad_fields(fields, kind, message):
    with pytest.raises(kind, match=message):
        amp.Policy(**fields)


@pytest.mark.parametrize(
    ("name", "op"), [("exp", jnp.exp), ("scatter-add", lambda h: h.at[np.array([0])].add(h[1:2]))]
)
@pytest.mark.parametrize("op_class", ["allow", "clear", "infer", "deny"])
def test_ops_override_the_defaults(name, op, op_class):
    f = lambda x: op(x @ W)
    half = amp.autocast(f, policy=amp.Policy(dtype="f16", ops={name: op_class}, guards=False))
    (eqn,) = (e for e in equations(half, X) if e.primitive.name == name)
    assert eqn.outvars[0].aval.dtype == ("float16" if op_class in ("allow", "clear") else "float32")
    assert error(half(X), f(X)) < 6e-3


def test_denying_a_call_keeps_its_body():
    f = lambda x: lax.map(lambda row: row @ W, x @ W)
    half = amp.autocast(f, policy=amp.Policy(dtype="bf16", ops={"scan": "deny"}))
    assert products(half, X) == ["bfloat16", "float32"]


def test_dtype_overrides_the_policys():
    policy = amp.Policy(dtype="bf16", keep_float32=["/dot_general:0"])
    half = amp.autocast(lambda x: x @ W @ W, dtype="f16", policy=policy)
    assert products(half, X) == ["float32", "float16"]


def test_a_layer_is_kept_by_name_in_both_passes():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.remat(nn.Dense)(4, name="head")(nn.Dense(4)(x)).sum()

    params = Net().init(jax.random.key(0), X)
    for step in (
        jax.grad(keeping(Net().apply, "*/head*")),
        keeping(jax.grad(Net().apply), "*/head*"),
    ):
        assert products(step, params, X).count("bfloat16") == 2


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("number", range(4))
def test_numbers_count_products_through_nested_calls(number, batch):
    shared = jax.jit(lambda x: jnp.tanh(x @ W))
    f = lambda x: shared(lax.cond(x[0, 0] > 0, shared, lambda x: x @ W, shared(x)))
    expected = ["float32" if i == number else "bfloat16" for i in range(4)]
    assert products(keeping(f, f"/dot_general:{number}"), X[:batch]) == expected


def test_a_kept_layer_is_kept_in_a_custom_rule():
    def two_layers(x):
        for name in ("first", "second"):
            with jax.named_scope(name):
                x = x @ W
        return x.sum()

    f = jax.custom_vjp(two_layers)
    f.defvjp(lambda x: jax.vjp(two_layers, x), lambda pullback, ct: pullback(ct))
    assert products(jax.grad(keeping(f, "/second/*")), X) == [
        "bfloat16", "float32", "float32", "bfloat16",
    ]  # fmt: skip


def test_a_glob_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match=r"'\*/haed\*' matches no op") as caught:
        keeping(lambda x: x @ W @ W, "*/haed*", "*:0")(X)
    assert [warning.filename for warning in caught] == [__file__]


def test_rewriting_no_product_warns():
    with pytest.warns(UserWarning, match="HIGHEST"), jax.default_matmul_precision("highest"):
        amp.autocast(lambda x: x @ W, dtype="bf16")(X)
