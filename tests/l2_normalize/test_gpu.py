"""The Pallas kernels: interpreted, lowered, compiled for an H100, and run where there is a GPU."""

import importlib.util
import re
import subprocess
from functools import cache, partial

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
from jmp_rewrite._compat.mosaic import IS_USABLE as HAS_MOSAIC
from jmp_rewrite._kernels.l2_normalize import mosaic, triton

TOLERANCE = {"float32": 1e-6, "bfloat16": 4e-3, "float16": 5e-4}
HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
needs_h100 = pytest.mark.skipif(not h100.available(), reason="needs the h100 extra")
needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="needs JAX 0.12.1")
USUAL_WIDTHS = [64, 96, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 3072, 4096]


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


@pytest.mark.sweep
@pytest.mark.skipif(not HAS_TRITON, reason="JAX 0.12.2 dropped Pallas for Triton")
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("rows", "width"), [(37, 3), (19, 128), (5, 768), (3, 4097)])
def test_triton_kernel_in_the_interpreter(rows, width, dtype):
    check(interpreted(triton.kernel, True), rows, width, dtype)


@needs_mosaic
@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (33, 64, "bfloat16"),
        (8, 768, "float32"),
        (11, 300, "float16"),
        (5, 1001, "float32"),
        (3, 4096, "bfloat16"),
    ],
)
def test_mosaic_kernel_in_the_interpreter(rows, width, dtype):
    check(interpreted(mosaic.kernel, mosaic_gpu.InterpretGPUParams()), rows, width, dtype)


@needs_mosaic
def test_mosaic_kernel_reads_half_and_writes_float32():
    x, g = normal(0, 9, 384).astype(jnp.bfloat16), normal(1, 9, 384)
    run = partial(mosaic.kernel, epsilon=1e-12, interpret=mosaic_gpu.InterpretGPUParams())
    y, dx = l2_reference(x, g, -1)
    assert error(run(x, out_dtype=g.dtype), y) < TOLERANCE["float32"]
    assert error(run(x, g, out_dtype=x.dtype), dx) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_width_from_32_to_8192_has_a_block_with_aligned_loads(dtype):
    dtypes = [jnp.dtype(dtype)]
    for width in range(32, 8193):
        block = mosaic.block_for(64, width, dtypes)
        assert width % block.vector == 0 and block.chunk <= width
        assert block.rows * block.threads_per_row % 128 == 0
    for width in USUAL_WIDTHS:  # Nothing is loaded twice, and every load has 128 bits.
        block = mosaic.block_for(64, width, dtypes)
        assert width % block.chunk == 0 and block.vector * dtypes[0].itemsize == 16
    assert not any(mosaic.block_for(*shape, dtypes) for shape in [(64, 31), (64, 8200), (3, 768)])


@pytest.mark.slow
@needs_mosaic
def test_every_kind_of_block_lowers():
    half, widths = np.dtype(jnp.bfloat16), {}
    for width in range(32, 8193):
        block = mosaic.block_for(64, width, [half])
        whole = width % block.chunk == 0
        widths.setdefault((block.threads_per_row, block.vector, block.rows == 1, whole), width)
    backward = jax.jit(partial(mosaic.kernel, epsilon=1e-12, out_dtype=half))
    for width in widths.values():
        x = jax.ShapeDtypeStruct((67, width), half)
        text = backward.trace(x, x).lower(lowering_platforms=("cuda",)).as_text()
        assert kernels_in(text) == ["mosaic"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("width", [3, 64, 128, 300, 768, 1001, 1024, 2048, 4096, 8192, 20000])
def test_on_a_gpu(width, dtype):
    check(jax.jit(both_passes), 1003, width, dtype)


H100 = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("platform", "device", "shape", "dtype", "kernel"),
    [
        ("cuda", H100, (64, 1024), "bfloat16", "mosaic"),
        ("cuda", H100, (64, 64), "float32", "mosaic"),
        ("cuda", H100, (5, 3, 768), "bfloat16", "mosaic"),
        ("cuda", H100, (64, 1001), "float16", "mosaic"),
        ("cuda", H100, (64, 16), "float16", "triton"),
        ("cuda", H100, (3, 768), "float16", "triton"),  # Less than a block of rows.
        ("cuda", H100, (64, 32768), "float32", None),
        ("cuda", H100, (2**21, 1024), "bfloat16", None),
        ("cuda", H100, (64, 1024), "complex64", None),
        # Given only the name of a GPU, Mosaic would assume an H100.
        ("cuda", "NVIDIA A100-SXM4-80GB", (64, 1024), "float32", "triton"),
        ("cuda", "NVIDIA B200", (64, 1024), "float32", "triton"),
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
    kernel = "triton" if kernel == "mosaic" and not HAS_MOSAIC else kernel
    left_to_xla = kernel is None or (kernel == "triton" and not HAS_TRITON)
    assert kernels_in(text) == ([] if left_to_xla else [kernel] * 2)


@pytest.mark.parametrize("width", [1024, 16], ids=["fits mosaic", "fits triton"])
def test_an_export_on_an_h100_is_plain_xla(width):
    x = jax.ShapeDtypeStruct((64, width), jnp.bfloat16)
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(H100, None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        exported = jax.export.export(jax.jit(both_passes), platforms=["cuda"])(x, x)
    assert "custom_call" not in exported.mlir_module()


def compiled_kernels(x, architecture, folder, monkeypatch):
    """Checks that each pass is one kernel with no spills. Returns back ends and bits a load."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(folder))
    with h100.as_default_device():
        compiled = h100.compile(
            both_passes, x, x, xla_dump_to=str(folder), xla_dump_emitter_re=".*"
        )
    assert len(h100.cost(compiled).kernels) == 2
    listings = {p.read_text(): p for p in folder.glob("*.ptx") if "rsqrt" in p.read_text()}
    assert sum(text.count(".entry") for text in listings) == 2
    for text, path in listings.items():
        assert f".target {architecture}" in text
        command = [h100.ptxas(), "-v", f"-arch={architecture}", path, "-o", folder / "kernel.cubin"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    moves = re.findall(r"\b(?:ld|st)\.(?!param|shared)\S*", "".join(listings))
    shapes = (re.search(r"(?:v(\d)\.)?[bfu](\d+)$", move).groups(1) for move in moves)
    return kernels_in(compiled.as_text()), {int(count) * int(bits) for count, bits in shapes}


@pytest.mark.slow
@needs_h100
@pytest.mark.parametrize(
    ("width", "dtype", "kernel", "bits"),
    [
        *(
            (w, d, "mosaic", 128)
            for w in (64, 384, 768, 2048, 8192)
            for d in ("float32", "bfloat16")
        ),
        (300, "float32", "mosaic", 128),
        (300, "float16", "mosaic", 64),
        (8191, "float32", "mosaic", 32),
        (16, "bfloat16", "triton", 128),
    ],
)
def test_one_kernel_each_way_with_wide_loads_and_no_spills(
    width, dtype, kernel, bits, tmp_path, monkeypatch
):
    if not {"triton": HAS_TRITON, "mosaic": HAS_MOSAIC}[kernel]:
        pytest.skip(f"this JAX does not use {kernel}")
    x = jax.ShapeDtypeStruct((4099, width), dtype)
    assert compiled_kernels(x, "sm_90a", tmp_path, monkeypatch) == ([kernel] * 2, {bits})


@pytest.mark.slow
@needs_h100
@needs_mosaic
@pytest.mark.parametrize(("minor", "width"), [(0, 768), (6, 128), (9, 4096)])
def test_ampere_and_ada_get_the_mosaic_kernel(minor, width, tmp_path, monkeypatch):
    monkeypatch.setitem(h100._DEVICE, "cuda_compute_capability", f"{{ major: 8 minor: {minor} }}")
    monkeypatch.setattr(h100, "mesh", cache(h100.mesh.__wrapped__))
    x = jax.ShapeDtypeStruct((4100 + minor, width), jnp.bfloat16)
    assert compiled_kernels(x, f"sm_8{minor}", tmp_path, monkeypatch) == (["mosaic"] * 2, {128})


@pytest.mark.slow
@needs_h100
@pytest.mark.parametrize("width", [768, 2048])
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
