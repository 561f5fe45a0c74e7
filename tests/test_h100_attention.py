"""The attention kernels, lowered or compiled for an H100. Nothing here runs on one."""

import re

import jax
import jax.numpy as jnp
import pytest
from attention_cases import FUSED, UNFUSED, X, fusions, heads, hiding
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp
from benchmarks import h100

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not h100.available(), reason="needs the h100 extra"),
]
AUTO, TOKAMAX = amp.Policy(dtype="bf16"), amp.Policy(dtype="bf16", attention="tokamax")
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


@pytest.fixture
def with_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda c: c == "9.0")
    jax.clear_caches()
    with h100.as_default_device():
        yield
    jax.clear_caches()


def gradient(f, policy):
    return jax.grad(lambda *x: jnp.sum(amp.autocast(f, policy=policy)(*x) ** 2))


def cudnn_calls(f, *args):
    text = h100.lower(f, *args).as_text()
    return re.findall(r"custom_call @\"?__cudnn\$fmha(\w+)", text)


@pytest.mark.parametrize("name", ["grouped", "window", "cross_and_odd", "additive_hidden_rows"])
def test_auto_lowers_to_one_cudnn_call_each_way(with_cudnn, name):
    f = FUSED[name][0]
    assert fusions(f, AUTO, SHAPE)[0].kernel == "cudnn"
    forward, backward = cudnn_calls(gradient(f, AUTO), SHAPE)
    assert backward == forward + "Backward"


def test_vmap_of_grad_reaches_cudnn_as_a_larger_batch(with_cudnn):
    step = jax.vmap(gradient(FUSED["left_padded"][0], AUTO))
    assert len(cudnn_calls(step, jax.ShapeDtypeStruct((3, *X.shape), X.dtype))) == 2


def test_auto_stays_clear_of_reported_faults(with_cudnn):
    assert fusions(FUSED["learned_bias"][0], AUTO, SHAPE)[0].kernel is None
    padded = lambda x: hiding(jnp.tri(x.shape[1], dtype=bool) & (x[:, None, None, :, 0] > 0))(x)
    for length, given in ((63, 128), (192, 256)):
        x = jax.ShapeDtypeStruct((2, length, 128), X.dtype)
        lines = h100.lower(gradient(padded, AUTO), x).as_text().splitlines()
        calls = [line for line in lines if "__cudnn$fmha" in line]
        assert len(calls) == 2 and all(f"x{given}x{given}xbf16" in call for call in calls)


def test_a_named_device_compiles_ahead_of_time_without_its_scores():
    """No default device is set, and cuDNN cannot be reached, so something stands in for it."""
    f = lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True)
    x, policy = jax.ShapeDtypeStruct((1, 2048, 8, 64), "float32"), amp.Policy(device="H100")
    assert fusions(f, policy, x)[0].kernel == "cudnn"
    with pytest.warns(UserWarning, match="stands in for it"):
        cost = h100.cost_of(gradient(f, policy), x)
    assert cost.temp_bytes < 2 * (8 * 2048 * 2048)


def test_an_export_holds_no_kernel(with_cudnn):
    step = jax.jit(gradient(FUSED["grouped"][0], AUTO))
    assert "custom_call" not in jax.export.export(step, platforms=["cuda"])(SHAPE).mlir_module()


@pytest.mark.parametrize(
    "f", [FUSED["left_padded"][0], FUSED["learned_bias"][0], UNFUSED["soft_cap"][0]]
)
def test_tokamax_compiles_with_no_other_product(f):
    pytest.importorskip("tokamax")
    with h100.as_default_device():
        assert fusions(f, TOKAMAX, SHAPE)[0].kernel == "tokamax"
        text = h100.compile(gradient(f, TOKAMAX), SHAPE, **h100.COST_ONLY).as_text()
    targets = re.findall(r'custom_call_target="([^"]*)"', text)  # Also those in a conditional.
    assert sum("mosaic" in target for target in targets) in (2, 3)
    # A bias may lower a whole row, and plain ops then take over when the program runs.
    assert any("cublas" in target for target in targets) == (f is FUSED["learned_bias"][0])


def test_tokamax_adds_no_collective():
    pytest.importorskip("tokamax")
    f = lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)
    mesh = h100.mesh(2)
    for spec in (P("gpu"), P(None, None, "gpu")):
        sharding = NamedSharding(mesh, spec)
        args = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in heads(X)]
        with h100.as_default_device(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            text = jax.jit(gradient(f, TOKAMAX)).lower(*args).compile().as_text()
        assert "mosaic" in text and not re.search("all-(gather|reduce|to-all)", text)
