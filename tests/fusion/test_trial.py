"""A kernel is used only within its known limits, and after it has been right on the device."""

import warnings

import cudnn_on_cpu
import jax
import jax.numpy as jnp
import pytest
from helpers import error, normal

import jmp_rewrite as amp

X = normal(0, 2, 32, 2, 16)


def causal(x):
    return jax.nn.dot_product_attention(x, x[:, ::-1], x, is_causal=True)


def loss(x):
    return jnp.sum(causal(x) ** 2) + jnp.sum(jax.nn.dot_product_attention(x, x, x))


def row(f, *shape, **fields):
    report = amp.explain(f, policy=amp.Policy(dtype="bf16", **fields))
    return report(jax.ShapeDtypeStruct(shape, "float32")).fusions[0]


def scaled_by(factor, rule):
    return lambda *args, **params: [factor * x for x in rule(*args, **params)]


FAULTS = {
    "a limit that no table lists": ("_refusal", lambda *_: "a limit that no table lists"),
    "result is off": ("_forward", scaled_by(1.1, cudnn_on_cpu._forward)),
    "gradient is off by nan": ("_backward", scaled_by(jnp.nan, cudnn_on_cpu._backward)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_fails_gives_one_warning_and_right_results(monkeypatch, fault):
    monkeypatch.setattr(cudnn_on_cpu, *FAULTS[fault])
    with cudnn_on_cpu.installed(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradient = jax.jit(jax.grad(amp.autocast(loss, dtype="bf16")))(X)
        assert fault in row(causal, *X.shape).reason
    assert [fault in str(w.message) for w in caught] == [True]
    assert error(gradient, jax.jit(jax.grad(loss))(X)) < 2e-2


def test_a_trial_stands_for_its_kind_until_caches_are_cleared():
    with cudnn_on_cpu.installed() as calls:
        mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])
        with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"):
            assert row(causal, 4, 1024, 8, 16).kernel == "cudnn"
        assert [call.backward for call in calls] == [False, True]
        assert row(causal, 1, 256, 3, 16).kernel == "cudnn" and len(calls) == 2
        jax.clear_caches()
        assert row(causal, 1, 256, 3, 16).kernel == "cudnn" and len(calls) == 4


@pytest.mark.parametrize(
    ("device", "width", "kernel"),
    [
        ("H100", 256, "cudnn"),
        ("H100", 20, "blocks"),
        ("A100", 128, "cudnn"),
        ("A100", 256, "blocks"),
        ("B200", 256, "blocks"),
        ("T4", 64, "blocks"),
        ("MI300X", 64, "blocks"),
    ],
)
def test_the_list_decides_for_a_device_that_is_not_at_hand(device, width, kernel):
    assert row(causal, 2, 1024, 4, width, device=device).kernel == kernel


def test_a_program_for_a_named_device_is_lowered_for_it_and_runs_anywhere():
    step = jax.jit(jax.grad(amp.autocast(loss, policy=amp.Policy(device="H100"))))
    assert step.trace(X).lower(lowering_platforms=("cuda",)).as_text().count("@__cudnn$fmha") == 4
    assert 0 < error(step(X), jax.jit(jax.grad(loss))(X)) < 2e-2


@pytest.mark.parametrize("kernel", ["auto", "cudnn"])
@pytest.mark.filterwarnings("ignore:attention=")
def test_few_queries_are_left_as_written(kernel):
    def decode(rows):
        mask = lambda x: (x[:, :, 0, 0] > 0)[:, None, None]
        return lambda x: jax.nn.dot_product_attention(x[:, :rows], x, x, mask=mask(x))

    found = [row(decode(n), 2, 512, 4, 128, device="H100", attention=kernel) for n in (1, 32, 64)]
    assert [fusion.kernel for fusion in found] == [None, None, "cudnn"]
