"""A half vector times a matrix: through XLA, and on every instruction set of this processor."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_planned

from jmp_rewrite._kernels import cpu_extension, matvec

both_ways = pytest.mark.parametrize("along_rows", [False, True])


@pytest.fixture(params=["avx512", "avx2", "portable", "xla"])
def multiply(request):
    if request.param == "xla":
        return lambda *args, **params: as_planned(partial(matvec.through_xla, **params))(*args)
    if request.param not in cpu_extension.instruction_sets():
        pytest.skip(f"needs {request.param}")
    return partial(matvec.kernel, instruction_set=request.param)


def operands(shape, along_rows, half):
    rng = np.random.default_rng(0)
    vector = rng.standard_normal((shape[0], shape[1 + along_rows])).astype(jnp.dtype(half))
    return vector, rng.standard_normal(shape, np.float32)


@both_ways
@pytest.mark.parametrize(
    ("half", "shape"), [("bfloat16", (2, 131, 4113)), ("float16", (3, 257, 37))]
)
def test_sums_of_rounded_operands_match_float64(multiply, along_rows, half, shape):
    vector, matrix = operands(shape, along_rows, half)
    rounded = matrix.astype(vector.dtype)
    spec = "bc,brc->br" if along_rows else "br,brc->bc"
    expected = np.einsum(spec, vector.astype(float), rounded.astype(float))
    for stored in (rounded, matrix):
        actual = multiply(vector, stored, sums_along_rows=along_rows)
        assert actual.dtype == jnp.float32
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * abs(expected).max())


@both_ways
def test_nan_and_overflow_reach_only_their_own_sums(multiply, along_rows):
    vector, matrix = operands((1, 35, 35), along_rows, "float16")
    matrix[0, 3, 3], matrix[0, 34, 34] = np.nan, 1e5
    actual = multiply(vector, matrix, sums_along_rows=along_rows)
    assert np.flatnonzero(~np.isfinite(actual)).tolist() == [3, 34]


@pytest.mark.skipif(not cpu_extension.available(), reason="the extension is not built")
@pytest.mark.parametrize(
    ("vector", "message"),
    [(np.ones((1, 4), np.float16), "shapes match"), (np.ones((1, 3), np.float32), "dtypes")],
)
def test_bad_calls_raise(vector, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        matrix = np.ones((1, 2, 3), np.float32)
        matvec.kernel(vector, matrix, sums_along_rows=True).block_until_ready()
