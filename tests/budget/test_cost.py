"""The model of cost, against sums that can be done by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jmp_rewrite as amp
from jmp_rewrite._cost.roofline import block_rows, float8_pays
from jmp_rewrite._cost.timeline import timeline
from jmp_rewrite._devices import GPUS, Device
from jmp_rewrite._ir import build

N = 1024
MATRIX = 4 * N * N  # Bytes.


def shape(*sizes, dtype="float32"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def seconds(f, *args, gpu="H100"):
    return sum(timeline(build.build(jax.make_jaxpr(f)(*args).jaxpr), GPUS[gpu]).seconds)


def matrices(f, *args):
    """The peak besides the arguments, in float32 matrices."""
    memory = amp.explain(f, dtype="float32")(*args).memory
    return round((memory.peak - memory.arguments) / MATRIX, 2)


@pytest.mark.parametrize(("gpu", "bandwidth"), [("H100", 3.35e12), ("L4", 0.3e12)])
def test_elementwise_ops_take_one_read_and_one_write(gpu, bandwidth):
    found = seconds(lambda x: jnp.tanh(2 * x) + x, shape(N, N), gpu=gpu)
    assert found == pytest.approx(2 * MATRIX / bandwidth)


@pytest.mark.parametrize(
    ("dtype", "teraflops"), [("float32", 495), ("bfloat16", 989), ("float8_e4m3fn", 1979)]
)
def test_a_large_product_runs_near_the_rate_of_its_dtype(dtype, teraflops):
    x = shape(2**16, 2**16, dtype=dtype)
    assert 0.6 < 2 * 2**48 / seconds(lax.dot, x, x) / (teraflops * 1e12) < 0.7


def test_a_product_with_one_row_takes_as_long_as_reading_its_matrix():
    assert seconds(lax.dot, shape(1, N), shape(N, N)) == pytest.approx(MATRIX / 3.35e12, rel=0.02)


def test_a_loop_takes_its_body_each_time():
    looped = lambda x, w: lax.scan(lambda x, _: (x @ w, None), x, length=100)[0]
    once = seconds(lax.dot, shape(N, N), shape(N, N))
    assert seconds(looped, shape(N, N), shape(N, N)) == pytest.approx(100 * once, rel=0.02)


@pytest.mark.parametrize(
    ("name", "model"),
    [("NVIDIA L4", "L4"), ("sm_80", "A100"), ("TPU v5e", "H100"), ("cpu", "H100")],
)
def test_a_device_has_the_speed_of_the_nearest_known_model(name, model):
    assert Device.named(name).model == GPUS[model]


def test_the_sizes_from_which_a_rewrite_pays():
    assert block_rows() == 256
    assert float8_pays(1024, 2048, 2048)
    for sizes in (1023, 8192, 8192), (8192, 2047, 8192), (8192, 8192, 2047):
        assert not float8_pays(*sizes)


@pytest.mark.parametrize(
    ("dtype", "size"), [("int4", 8), ("uint4", 8), ("float4_e2m1fn", 8), ("int8", 15), ("bool", 15)]
)
def test_four_bits_are_half_a_byte(dtype, size):
    f = lambda codes, x: codes.astype(jnp.float32) @ x
    memory = amp.explain(f, dtype="float32")(shape(3, 5, dtype=dtype), shape(5, 8)).memory
    assert memory.by_argument["codes"] == size and memory.arguments == size + 160


def test_a_buffer_is_freed_after_its_last_read():
    def chain(x, w):
        for _ in range(6):
            x = x @ w
        return x.sum()

    assert matrices(chain, shape(N, N), shape(N, N)) == 2


def test_an_elementwise_kernel_writes_over_its_operand():
    assert matrices(lambda x, w: (jnp.tanh(x @ w) @ w[:, :1]).sum(), shape(N, N), shape(N, N)) == 1


def test_a_value_that_two_stages_read_is_stored_unless_it_is_cheap_to_make_again():
    def centered(f):
        return lambda x: ((y := f(x)) - y.mean(0)).max()

    assert matrices(centered(jnp.exp), shape(N, N)) == 1
    assert matrices(centered(lambda x: 2 * x), shape(N, N)) == 0


@pytest.mark.parametrize(
    ("terms", "examples", "rows", "is_stored"),
    [
        (lambda x, y: (x - 1) * y, 32, 4096, True),
        (lambda x, y: jax.nn.silu(x), 32, 4096, True),
        (lambda x, y: (x - 1) ** 2, 32, 4096, False),
        (lambda x, y: (x - 1) * y, 256, 4096, False),
        (lambda x, y: (x - 1) * y, 32, 16384, False),
    ],
)
def test_a_sum_that_leaves_cores_idle_reads_its_terms_from_memory(terms, examples, rows, is_stored):
    """As compiled for an H100."""
    x = shape(examples, rows, 128)
    found = matrices(lambda x, y: terms(x, y).sum(1), x, x) * N * N / x.size
    assert round(found) == is_stored


def test_a_result_lends_its_buffer_until_it_is_made():
    """The first product is held where the last one will be. The second is read to make that."""
    f = lambda x, w: ((x @ w) @ w) @ w
    assert matrices(jax.jit(f), shape(N, N), shape(N, N)) == 2


def test_a_loop_sums_products_in_one_buffer():
    def outer_products(rows):
        add = lambda total, x: (total + x.T @ x, None)
        return lax.scan(add, jnp.zeros((N, N)), rows)[0]

    assert matrices(outer_products, shape(8, 2, N)) == 1


def test_a_loop_does_not_hold_what_it_does_not_read():
    def f(x):
        return lax.scan(lambda total, row: (total + 1, None), 0.0, jnp.sin(x))[0]

    assert matrices(f, shape(N, N)) == 0


def test_a_loop_holds_its_bodys_temporaries_once():
    step = lambda total, x: (total + jnp.tanh(x.T @ x).sum(), None)
    assert matrices(lambda rows: lax.scan(step, 0.0, rows)[0], shape(8, 2, N)) == 1
