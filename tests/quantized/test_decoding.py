"""A product of few rows reads codes, and never writes out the matrix that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TOLERANCE, as_planned, error, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp
from benchmarks import h100
from jmp_rewrite import _quantized
from jmp_rewrite._kernels import cpu_extension, product_forms
from jmp_rewrite._quantized.codes import Layout

needs_kernel = pytest.mark.skipif(not cpu_extension.available(), reason="it is not built")
both_widths = pytest.mark.parametrize("bits", [8, 4])


def half(fun):
    return amp.autocast(fun, dtype="bfloat16", half_inputs=True)


def quantized(shape, bits, summed, mixed=False):
    """Rows and columns differ in size, so a wrong scale shows."""
    sizes = np.exp(
        sum(
            normal(a, *(n if a == i else 1 for i, n in enumerate(shape))) / 2
            for a in range(len(shape))
        )
    )
    w = np.asarray(normal(9, *shape) * sizes / 32)
    return _quantized.quantize(w, Layout.of(shape, bits, summed, mixed), "w", lambda count: None)


def rows(*shape):
    return jnp.float32(jnp.bfloat16(normal(1, *shape)))


def einsum(spec):
    return lambda w, x: jnp.einsum(spec, x, w)


def check(fun, w, x, dtype="bfloat16"):
    """Compares with float32, and returns the compiled program."""
    program = as_planned(half(fun)).lower(w, x).compile()
    assert error(program(w, x), jax.jit(fun)(amp.dequantize(w), x)) < TOLERANCE[dtype] / 4
    return program


def scanned(w, x):
    layer = jax.jit(lambda x, w: (x + jnp.tanh(x @ w), None))
    return lax.scan(layer, x, w)[0]


def adapted(w, x):
    return x @ w + x @ jnp.ones((256, 4)) / 100 @ jnp.ones((4, 320))


# The function, the shape of its weights, their summed axes, and the shape of its input.
IN_PLACE = {
    "x @ w": (lambda w, x: x @ w, (256, 320), [0], (1, 256)),
    "w @ x": (lambda w, x: w @ x.T, (320, 256), [1], (3, 256)),
    "a tied table": (lambda w, x: (x + w[jnp.arange(2)]) @ w.T, (320, 256), [1], (2, 256)),
    "groups of 50": (lambda w, x: x @ w, (250, 333), [0], (2, 3, 250)),
    "heads apart": (einsum("bk,khd->bhd"), (256, 5, 64), [0], (2, 256)),
    "heads summed": (einsum("bhd,hdn->bn"), (4, 64, 320), [0, 1], (2, 4, 64)),
    "reshaped": (lambda w, x: x @ w.reshape(256, 320), (4, 64, 320), [0, 1], (1, 256)),
    "experts": (einsum("bek,ekn->ben"), (3, 128, 192), [1], (2, 3, 128)),
    "a stack": (scanned, (3, 256, 256), [1], (2, 256)),
    "one of a stack": (lambda w, x: x @ w[1].T, (3, 320, 256), [2], (1, 256)),
    "an adapter": (adapted, (256, 320), [0], (1, 256)),
    "half code": (lambda w, x: jnp.bfloat16(x) @ jnp.bfloat16(w), (256, 320), [0], (1, 256)),
}
OTHERS = {
    "groups across the outputs": (lambda w, x: x @ w.T, (256, 320), [0], (1, 320)),
    "square, across the outputs": (lambda w, x: x @ w, (256, 256), [1], (1, 256)),
    "padded": (lambda w, x: x @ w, (263, 320), [0], (2, 263)),
    "interleaved": (einsum("bk,hkd->bhd"), (5, 256, 64), [1], (2, 256)),
    "groups before a summed axis": (einsum("bkd,kdn->bn"), (64, 4, 320), [0, 1], (1, 64, 4)),
    "reshaped across groups": (lambda w, x: x @ w.reshape(320, 256), (256, 320), [0], (1, 320)),
    "scaled": (lambda w, x: x @ (3 * w), (256, 320), [0], (1, 256)),
}


@pytest.mark.sweep
@needs_kernel
@both_widths
@pytest.mark.filterwarnings("ignore:autocast rewrote none")
@pytest.mark.parametrize("name", IN_PLACE)
def test_the_cpu_reads_codes_where_they_lie(name, bits):
    fun, shape, summed, x = IN_PLACE[name]
    program = check(fun, quantized(shape, bits, summed), rows(*x))
    assert program.memory_analysis().temp_size_in_bytes < 256 * 256 // 2


@needs_kernel
def test_groups_of_bytes_and_many_rows_are_read_in_place():
    program = check(lambda w, x: x @ w, quantized((256, 2048), 8, [0], True), rows(20, 256))
    assert program.memory_analysis().temp_size_in_bytes < 256 * 2048


@pytest.mark.sweep
@both_widths
@pytest.mark.parametrize("name", OTHERS)
def test_other_layouts_are_right(name, bits):
    fun, shape, summed, x = OTHERS[name]
    check(fun, quantized(shape, bits, summed), rows(*x))


@needs_kernel
def test_vmap_outside_makes_more_rows():
    w, x = quantized((3, 256, 256), 4, [1]), rows(3, 1, 256)
    program = jax.jit(jax.vmap(half(scanned), (None, 0))).lower(w, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 256 * 256 // 2
    assert error(program(w, x), scanned(amp.dequantize(w), x)) < TOLERANCE["bfloat16"]


def test_gradients_reach_the_input():
    w, x, loss = quantized((3, 256, 256), 4, [1]), rows(2, 256), lambda w, x: scanned(w, x).sum()
    actual = jax.jit(jax.grad(half(loss), 1))(w, x)
    assert error(actual, jax.grad(loss, 1)(amp.dequantize(w), x)) < TOLERANCE["bfloat16"]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(product_forms, "_GPUS", ("cpu",))


@pytest.mark.parametrize(
    "name", ["w @ x", "a tied table", "heads summed", "experts", "a stack", "interleaved"]
)
def test_a_gpus_form_is_right(name, as_on_a_gpu):
    fun, shape, summed, x = (IN_PLACE | OTHERS)[name]
    assert " dot(" not in check(fun, quantized(shape, 4, summed), rows(*x)).as_text()


def own_codes(w, x):
    return x @ (w[0] * w[1]).reshape(1024, 128)


OWN_CODES = jnp.int8(normal(0, 16, 64, 128, scale=30)), normal(1, 16, 1, 128)


def test_a_gpus_form_is_right_for_the_users_own_codes(as_on_a_gpu):
    assert " dot(" not in check(own_codes, OWN_CODES, rows(4, 1024)).as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("devices", "spec"), [(3, P("d")), (4, P("d")), (4, P(None, "d"))])
def test_a_gpus_form_gathers_no_shards(devices, spec, axis_type, as_on_a_gpu):
    mesh = jax.make_mesh((devices,), ("d",), (axis_type,), devices=jax.devices()[:devices])
    w, x = quantized((1152, 128), 4, [0]), rows(2, 1152)
    out = dict(out_sharding=P(None, *spec[1:])) if axis_type == AxisType.Explicit else {}
    args = jax.device_put(
        (w, x), (NamedSharding(mesh, spec), NamedSharding(mesh, P(None, spec[0])))
    )
    with jax.set_mesh(mesh):
        program = jax.jit(half(lambda w, x: jnp.dot(x, w, **out))).lower(*args).compile()
        assert error(program(*args), x @ amp.dequantize(w)) < TOLERANCE["bfloat16"]
    assert not any(op in program.as_text() for op in (" dot(", "all-gather", "all-to-all"))


@pytest.mark.parametrize(
    ("platform", "count", "is_a_sum"), [("cuda", 4, True), ("cuda", 5, False), ("tpu", 1, False)]
)
def test_only_few_rows_on_a_gpu_are_summed(platform, count, is_a_sum):
    traced = jax.jit(half(own_codes)).trace(OWN_CODES, rows(count, 1024))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.reduce" in text) == is_a_sum


@pytest.mark.slow
@pytest.mark.skipif(not h100.available(), reason="needs the h100 extra")
@both_widths
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("columns", [1024, 14336])
def test_an_h100_writes_no_matrix(bits, count, columns):
    fun = half(lambda w, x: jnp.tanh(jax.nn.standardize(x) @ w[0]) @ w[1].T @ w[2])
    w, x = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((4096, columns), (count, 4096)))
    with h100.as_default_device():
        args = amp.quantize_inputs(fun, bits=bits)([w.update() for _ in range(3)], x)
        assert h100.cost_of(fun, *args).temp_bytes < w.size
