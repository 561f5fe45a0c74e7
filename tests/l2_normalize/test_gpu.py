"""The Pallas kernels: interpreted, lowered, compiled for an H100, and run where there is a GPU."""

import importlib.util
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import error, l2_reference, normal
from jax.experimental.pallas import mosaic_gpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp
from benchmarks import h100
from jmp_rewrite._kernels.l2_normalize import gpu

TOLERANCE = {"float32": 1e-6, "bfloat16": 4e-3, "float16": 5e-4}
HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
needs_h100 = pytest.mark.skipif(not h100.available(), reason="needs the h100 extra")


def both_passes(x, g, axis=-1):
    y, pullback = jax.vjp(lambda x: amp.l2_normalize(x, axis), x)
    return y, pullback(g)[0]


def check(run, rows, width, dtype):
    x = normal(0, rows, width).at[0].set(0).at[1, 0].set(jnp.nan).astype(dtype)
    g = normal(1, rows, width).at[0].multiply(1e-3).astype(dtype)
    for actual, expected in zip(run(x, g), l2_reference(x, g, -1), strict=True):
        assert actual.dtype == dtype and jnp.isnan(actual[1]).all()
        np.testing.assert_allclose(actual[0].astype(float), expected[0], rtol=TOLERANCE[dtype])
        assert error(actual[2:], expected[2:]) < TOLERANCE[dtype]


def interpreted(kernel, interpret):
    def run(x, g):
        params = dict(epsilon=1e-12, out_dtype=x.dtype, interpret=interpret)
        return kernel(x, **params), kernel(x, g, **params)

    return jax.jit(run)


def kernels_in(text):
    targets = re.findall(r'custom_call(?:_target="| @)([^("]+)', text)
    return [name for target in targets for name in ("mosaic", "triton") if name in target]


@pytest.mark.skipif(not HAS_TRITON, reason="JAX 0.12.2 dropped Pallas for Triton")
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("rows", "width"), [(37, 3), (19, 128), (5, 768), (3, 4097)])
def test_triton_kernel_in_the_interpreter(rows, width, dtype):
    check(interpreted(gpu.triton, True), rows, width, dtype)


@pytest.mark.skipif(not hasattr(mosaic_gpu, "InterpretGPUParams"), reason="needs JAX 0.11.2")
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_mosaic_kernel_in_the_interpreter(dtype):
    check(interpreted(gpu.mosaic, mosaic_gpu.InterpretGPUParams()), 3, 1024, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("width", [3, 128, 768, 1001, 1024, 4096, 8192, 20000])
def test_on_a_gpu(width, dtype):
    check(jax.jit(both_passes), 1003, width, dtype)


H100 = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("platform", "device", "shape", "dtype", "kernel"),
    [
        ("cuda", H100, (64, 1024), "bfloat16", "mosaic"),
        ("cuda", H100, (64, 1001), "float16", "triton"),
        ("cuda", H100, (64, 32768), "float32", None),
        ("cuda", H100, (2**21, 1024), "bfloat16", None),
        ("cuda", H100, (64, 1024), "complex64", None),
        ("cuda", "NVIDIA A100-SXM4-80GB", (64, 1024), "float32", "triton"),
        ("cuda", "NVIDIA B200", (64, 1024), "float32", "triton"),  # Mosaic would assume an H100.
        ("cuda", "Tesla T4", (64, 1024), "float16", None),
        ("cuda", "a future GPU", (64, 1024), "float16", None),
        ("rocm", "gfx942", (64, 1024), "bfloat16", "triton"),
        ("rocm", "gfx906", (64, 1024), "float16", None),
        ("tpu", H100, (64, 1024), "bfloat16", None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_choice_of_kernel(platform, device, shape, dtype, kernel):
    x = jax.ShapeDtypeStruct(shape, dtype)
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(device, None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(both_passes).trace(x, x).lower(lowering_platforms=(platform,)).as_text()
    left_to_xla = kernel is None or (kernel == "triton" and not HAS_TRITON)
    assert kernels_in(text) == ([] if left_to_xla else [kernel] * 2)


@pytest.mark.parametrize("width", [1024, 768], ids=["fits mosaic", "fits triton"])
def test_an_export_on_an_h100_is_plain_xla(width):
    x = jax.ShapeDtypeStruct((64, width), jnp.bfloat16)
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(H100, None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        exported = jax.export.export(jax.jit(both_passes), platforms=["cuda"])(x, x)
    assert "custom_call" not in exported.mlir_module()


@needs_h100
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [128, 768, 1024, 4096])
def test_one_kernel_each_way_with_wide_loads_and_no_spills(width, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    x = jax.ShapeDtypeStruct((4099, width), dtype)
    compiled = h100.compile(both_passes, x, x, xla_dump_to=str(tmp_path), xla_dump_emitter_re=".*")
    assert len(h100.cost(compiled).kernels) == 2
    listings = {p.read_text(): p for p in tmp_path.glob("*.ptx") if "ld.global" in p.read_text()}
    assert sum(text.count(".entry") for text in listings) == 2
    for text, path in listings.items():
        loads = re.findall(r"ld\.global\S*", text)
        assert all(re.search(r"v4\.[bfu]32|v2\.[bu]64|v8\.b16", load) for load in loads), loads
        command = [h100.ptxas(), "-v", "-arch=sm_90a", path, "-o", tmp_path / "kernel.cubin"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


@needs_h100
@pytest.mark.parametrize("width", [768, 1024])
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_four_h100s_gather_nothing(kind, width):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = Mesh(h100.mesh(4).devices, ("d",), axis_types=(axis_type,))
    x = jax.ShapeDtypeStruct((8, 64, width), jnp.bfloat16, sharding=NamedSharding(mesh, P("d")))
    step = jax.vmap(both_passes)
    if kind == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(step).trace(x, x).lower(lowering_platforms=("cuda",)).compile()
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())
    kernels = h100.cost(compiled).kernels
    assert len(kernels) == 2 and all(k.operands[0] == f"bf16[128,{width}]" for k in kernels)
