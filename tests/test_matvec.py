"""A few vectors times a matrix, on every instruction set of this processor, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmp_rewrite._kernels import cpu_extension, matvec
from jmp_rewrite._kernels.matvec import Layer

both_ways = pytest.mark.parametrize("along_rows", [False, True])
BFLOAT16 = np.dtype(jnp.bfloat16)


@pytest.fixture(params=["avx512", "avx2", "portable"])
def multiply(request):
    if request.param not in cpu_extension.instruction_sets():
        pytest.skip(f"needs {request.param}")

    def run(vectors, matrices, scales=None, at=(0, 0), *, along_rows):
        """The stacks are given as `[layers, batch, summed, kept]`."""
        stacks = [x.mT.copy() if along_rows else x for x in (matrices, scales) if x is not None]

        @partial(jax.jit, static_argnums=3)
        def product(vectors, stacks, at, instruction_set):
            layers = (Layer(x, i) for x, i in zip(stacks, at, strict=False))
            params = dict(sums_along_rows=along_rows, instruction_set=instruction_set)
            groups = 1 if scales is None else scales.shape[2]
            return matvec.multiply(
                vectors, *layers, kept=matrices.shape[3], groups=groups, **params
            )

        return product(vectors, stacks, at, request.param)

    return run


def assert_is_product(actual, vectors, matrix):
    expected = vectors.astype(float) @ matrix.astype(float)
    assert actual.dtype == jnp.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-6 * abs(expected).max())


def expanded(codes, scales):
    """Of `[batch, summed, kept]`, as `Quantized` states it."""
    levels = codes.astype(float)
    if codes.dtype == np.uint8:
        c = np.stack([codes & 15, codes >> 4], 2).reshape(len(codes), -1, codes.shape[2]) - 8.0
        levels = c * (100 + c * c)
    return levels * scales.astype(float).repeat(levels.shape[1] // scales.shape[1], 1)


@pytest.mark.sweep
@both_ways
@pytest.mark.parametrize(
    ("half", "count", "shape"), [("bfloat16", 7, (2, 131, 4113)), ("float16", 1, (3, 2057, 37))]
)
def test_floats(multiply, along_rows, half, count, shape):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((shape[0], count, shape[1])).astype(jnp.dtype(half))
    wide = rng.standard_normal((2, *shape), np.float32)
    rounded = wide.astype(vectors.dtype)
    for stored in (rounded, wide):
        actual = multiply(vectors, stored, at=(1, 0), along_rows=along_rows)
        assert_is_product(actual, vectors, rounded[1])


@pytest.mark.sweep
@both_ways
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("count", "groups", "group", "kept"),
    [(1, 20, 32, 1043), (7, 9, 50, 4113), (3, 1, 302, 35), (2, 3, 2, 1)],
)
def test_codes(multiply, along_rows, bits, count, groups, group, kept):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((2, count, groups * group)).astype(BFLOAT16)
    codes = rng.integers(256, size=(2, 2, groups * group * bits // 8, kept), dtype=np.uint8)
    codes = codes.view(np.int8) if bits == 8 else codes
    scales = rng.standard_normal((3, 2, groups, kept)).astype(BFLOAT16)
    actual = multiply(vectors, codes, scales, (1, 2), along_rows=along_rows)
    assert_is_product(actual, vectors, expanded(codes[1], scales[2]))


@pytest.mark.parametrize(("at", "layer"), [(-5, 0), (1, 1), (3, 2), (2**31 - 1, 2)])
def test_an_index_is_clamped(multiply, at, layer):
    stack = np.arange(3, dtype=BFLOAT16).repeat(8).reshape(3, 1, 2, 4)
    actual = multiply(np.ones((1, 1, 2), BFLOAT16), stack, at=(at, 0), along_rows=False)
    assert (actual == 2 * layer).all()


@both_ways
def test_nan_and_overflow_reach_only_their_own_sums(multiply, along_rows):
    vectors, matrix = np.ones((1, 2, 35), np.float16), np.ones((1, 1, 35, 35), np.float32)
    matrix[..., 3, 3], matrix[..., 34, 34], vectors[0, 1, 0] = np.nan, 1e5, np.inf
    ((first, second),) = ~np.isfinite(multiply(vectors, matrix, along_rows=along_rows))
    assert np.flatnonzero(first).tolist() == [3, 34] and second.all()


@pytest.mark.skipif(not cpu_extension.available(), reason="the extension is not built")
@pytest.mark.parametrize(
    ("stack", "scales", "groups", "message"),
    [
        (np.ones(7, BFLOAT16), None, 1, "shapes match"),
        (np.ones(6, np.int8), None, 1, "shapes match"),
        (np.ones(6, np.int8), Layer(np.ones(4, BFLOAT16)), 2, "shapes match"),
        (np.ones(6, np.int8), Layer(np.ones(2, np.float32)), 1, "dtypes"),
        (np.ones(6, np.int32), None, 1, "dtypes"),
    ],
)
def test_bad_calls_raise(stack, scales, groups, message):
    vectors, matrix = np.ones((1, 1, 3), BFLOAT16), Layer(stack)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        matvec.multiply(
            vectors, matrix, scales, kept=2, groups=groups, sums_along_rows=True
        ).block_until_ready()
