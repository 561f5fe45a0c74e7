"""The C++ kernels, on every instruction set that this processor can run."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmp_rewrite._kernels import cpu_extension
from jmp_rewrite._kernels.l2_normalize.dispatch import on_cpu

pytestmark = pytest.mark.skipif(not cpu_extension.available(), reason="the extension is not built")

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
PAIRS = [(F32, F32), (BF16, BF16), (F16, F16), (BF16, F32), (F16, F32), (F32, BF16), (F32, F16)]
every_pair = pytest.mark.parametrize(("x_dtype", "y_dtype"), PAIRS)


@pytest.fixture(params=["avx512", "avx2", "portable"])
def run(request):
    if request.param not in cpu_extension.instruction_sets():
        pytest.skip(f"needs {request.param}")
    return partial(forward_and_backward, instruction_set=request.param)


@partial(jax.jit, static_argnames=["epsilon", "instruction_set"])
def forward_and_backward(x, g, epsilon=1e-12, instruction_set="fastest"):
    options = dict(epsilon=epsilon, instruction_set=instruction_set)
    return on_cpu(x, out_dtype=g.dtype, **options), on_cpu(x, g, out_dtype=x.dtype, **options)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def assert_matches_float64(results, x, g, epsilon=1e-12):
    assert [result.dtype for result in results] == [g.dtype, x.dtype]
    x, g = x.astype(np.float64), g.astype(np.float64)
    squares = np.sum(x * x, 1, keepdims=True)
    scale = np.maximum(squares, epsilon) ** -0.5
    projection = np.where(squares < epsilon, 0, np.sum(x * g, 1, keepdims=True) * scale**2)
    expected = x * scale, scale * (g - x * projection)
    # The gradient is a difference, so its float32 error goes with the size of the terms.
    sizes = abs(x) * scale, abs(g).max(1, keepdims=True) * scale
    for result, exact, size in zip(results, expected, sizes, strict=True):
        info = jnp.finfo(result.dtype)
        rounding = float(info.eps) / 2 * np.maximum(abs(exact), float(info.smallest_normal))
        error = abs(np.asarray(result, np.float64) - exact)
        assert np.all(error <= rounding + 1e-6 * size)


@pytest.mark.sweep
@every_pair
def test_widths_around_each_vector_and_block_size(run, x_dtype, y_dtype):
    for width in [1, 2, 3, 4, 7, 8, 15, 16, 17, 33, 127, 300, 1024, 1025]:
        x, g = normal((19, width), x_dtype), normal((19, width), y_dtype, seed=1)
        assert_matches_float64(run(x, g), x, g)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("shape", [(1, 1), (70_001, 3), (701, 301), (3, 65_537), (2, 196_613)])
def test_work_split_between_threads(run, shape, dtype):
    x, g = normal(shape, dtype), normal(shape, dtype, seed=1)
    assert_matches_float64(run(x, g), x, g)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(87_400, 48), (14_000, 300), (2, 2**21 + 16)])
@pytest.mark.parametrize("x_dtype", [F32, BF16])
def test_results_too_large_for_the_cache(run, shape, x_dtype):
    x, g = normal(shape, x_dtype), normal(shape, F32, seed=1)
    assert_matches_float64(run(x, g), x, g)


# The second shape's rows end in a piece that is shorter than a vector.
@pytest.mark.parametrize("shape", [(246_800, 17), (3, 22 * 2**16 + 3)])
def test_rows_written_past_the_cache_share_vectors_but_no_values(run, shape):
    x, g = normal(shape, F32), normal(shape, F32, seed=1)
    x[1::3, -1] = np.nan
    y, dx = map(np.asarray, run(x, g))
    assert np.isnan(y[1::3]).all() and np.isnan(dx[1::3]).all()
    for others in (np.s_[0::3], np.s_[2::3]):
        assert_matches_float64((y[others], dx[others]), x[others], g[others])


def test_sums_do_not_drift_over_millions_of_elements(run):
    x, g = np.full((1, 3_000_001), 0.1, F32), 1 + normal((1, 3_000_001), F32)
    assert_matches_float64(run(x, g), x, g)


@every_pair
def test_epsilon_floors_the_sum_and_its_gradient(run, x_dtype, y_dtype):
    # Sums of squares of zero, below the floor, on it and above it.
    x = np.outer([0, 0.125, 0.25, 1], np.ones(4)).astype(x_dtype)
    g = normal(x.shape, y_dtype)
    assert_matches_float64(run(x, g, epsilon=0.25), x, g, epsilon=0.25)


@every_pair
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("width", [3, 33])
def test_nonfinite_values_show_in_their_own_row_only(run, x_dtype, y_dtype, bad, width):
    x, g = normal((19, width), x_dtype), normal((19, width), y_dtype, seed=1)
    x[9] = 0
    x[2, 0] = g[5, 0] = g[9, 0] = bad
    y, dx = (np.asarray(result, np.float32) for result in run(x, g, epsilon=1e-3))
    assert np.flatnonzero(~np.isfinite(y).all(1)).tolist() == [2]
    assert np.flatnonzero(~np.isfinite(dx).all(1)).tolist() == [2, 5, 9]


def convert(run, values, dtype):
    """At x = 0 with a floor of one, dx is g in x's dtype."""
    g = values.reshape(-1, 64)
    return np.asarray(run(np.zeros(g.shape, dtype), g, epsilon=1.0)[1]).ravel()


@pytest.mark.parametrize("half", [BF16, F16])
def test_every_half_is_read_exactly(run, half):
    values = np.arange(2**16, dtype=np.uint16).view(half)
    # XLA's threads flush float32's subnormals.
    np.testing.assert_allclose(convert(run, values, F32), values.astype(F32), rtol=0, atol=2e-38)


@pytest.mark.parametrize("half", [BF16, F16])
def test_results_round_to_nearest_even_and_keep_nan_and_overflow(run, half):
    # Every tie of both formats, with its neighbours.
    ties = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(F32)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = values.astype(half).astype(F32)
    actual = convert(run, values, half).astype(F32)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-38)


def test_bfloat16_throughout_rounds_like_the_conversion(run):
    # With the floor at 2**20 / 9, the scale is close to 3 / 1024, and many products are ties.
    x = np.arange(2**16, dtype=np.uint16).view(BF16).reshape(-1, 64)
    wide, narrow = (run(x, np.zeros(x.shape, dtype), epsilon=2**20 / 9)[0] for dtype in (F32, BF16))
    floored = ~(abs(x.astype(F32)) > 32).any(1)  # Other rows' sums depend on the order.
    expected = np.asarray(wide).astype(BF16).astype(F32)
    np.testing.assert_array_equal(np.asarray(narrow, F32)[floored], expected[floored])
    np.testing.assert_array_equal(np.isnan(np.asarray(narrow, F32)), np.isnan(expected))


def test_concurrent_calls_share_the_pool_and_agree():
    x = normal((1, 500_000), F32)
    on_device = lambda device: forward_and_backward(*jax.device_put((x, x[:, ::-1]), device))[1]
    with ThreadPoolExecutor(8) as threads:
        first, *others = threads.map(on_device, jax.devices("cpu") * 8)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize(
    ("x", "g", "instruction_set", "message"),
    [
        (np.ones((2, 3), F32), np.ones((2, 4), F32), "fastest", "one .rows, width. shape"),
        (np.ones(3, F32), np.ones(3, F32), "fastest", "one .rows, width. shape"),
        (np.ones((2, 3), F16), np.ones((2, 3), BF16), "fastest", "no CPU kernel"),
        (np.ones((2, 3), F32), np.ones((2, 3), F32), "mmx", "cannot run mmx"),
    ],
)
def test_bad_calls_raise(x, g, instruction_set, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(forward_and_backward(x, g, instruction_set=instruction_set))


def test_import_starts_no_backend():
    # JAX refuses this option once a backend has started.
    code = "import jax, jmp_rewrite; jax.config.update('jax_num_cpu_devices', 3)"
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert result.returncode == 0
