"""The meaning of `l2_normalize`, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import equations, error, l2_reference, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

TOLERANCE = {"float32": 1e-6, "bfloat16": 4e-3, "float16": 5e-4}
both_ways = pytest.mark.parametrize("do_fusion", [True, False])


def value_and_pullback(x, g, *args, **kwargs):
    y, pullback = jax.vjp(lambda x: amp.l2_normalize(x, *args, **kwargs), x)
    return y, pullback(g)[0]


@st.composite
def shapes_and_axes(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 7, 33]), max_size=3))
    axes = st.sets(st.integers(-len(shape), -1)).map(tuple) if shape else st.just(())
    return tuple(shape), draw(st.none() | axes)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(shapes_and_axes(), st.sampled_from(list(TOLERANCE)), st.booleans())
def test_any_shape_axis_and_dtype(case, dtype, do_fusion):
    shape, axis = case
    x, g = (normal(0, *shape) + 3).astype(dtype), normal(1, *shape).astype(dtype)
    actual = jax.jit(lambda x, g: value_and_pullback(x, g, axis, do_fusion=do_fusion))(x, g)
    for a, e in zip(actual, l2_reference(x, g, axis), strict=True):
        assert (a.dtype, a.shape) == (x.dtype, x.shape)
        np.testing.assert_allclose(a.astype(np.float32), e, atol=2 * TOLERANCE[dtype])


@both_ways
@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_wide_and_complex_dtypes(dtype, do_fusion):
    with jax.enable_x64():
        x, g = (normal(seed, 3, 5) + 1j * normal(seed + 2, 3, 5) for seed in (0, 1))
        x, g = ((v if "complex" in dtype else v.real).astype(dtype) for v in (x, g))
        y, pullback = jax.vjp(lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True), x)
        actual = value_and_pullback(x, g, 1, do_fusion=do_fusion)
        assert error(actual, (y, *pullback(g))) < 4 * jnp.finfo(dtype).eps


@both_ways
@pytest.mark.parametrize("epsilon", [1e-12, 4.0, 0.0])
def test_epsilon_is_a_floor_in_the_gradient_too(epsilon, do_fusion):
    x = jnp.array([[3e-7, 4e-7], [0.6, 0.8], [3, 4], [0, 0]])
    actual = value_and_pullback(x, jnp.ones_like(x), -1, epsilon, do_fusion=do_fusion)
    expected = l2_reference(x, np.ones((4, 2)), -1, max(epsilon, jnp.finfo(x).tiny))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@both_ways
@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_bad_value_shows_in_its_own_row_alone(dtype, bad, do_fusion):
    x = normal(0, 4, 40).at[0, 3].set(bad).at[2].set(0).astype(dtype)
    g = normal(1, 4, 40, scale=1e-3).at[1:3, 5].set(bad).astype(dtype)
    y, dx = value_and_pullback(x, g, -1, do_fusion=do_fusion)
    assert jnp.isfinite(y).all(1).tolist() == [False, True, True, True]
    assert jnp.isfinite(dx).all(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_arrays(shape):
    x = jnp.zeros(shape)
    assert [v.shape for v in value_and_pullback(x, x, -1)] == [shape] * 2


def test_only_x_is_saved():
    x = normal(0, 4, 8).astype(jnp.bfloat16)
    (saved,) = jax.tree.leaves(jax.vjp(lambda x: amp.l2_normalize(x, -1), x)[1])
    np.testing.assert_array_equal(saved, x)


def test_nested_vmap_and_higher_derivatives():
    x, w = normal(0, 5, 2, 3), normal(1, 5)

    def derivatives(do_fusion):
        f = lambda v: amp.l2_normalize(v, do_fusion=do_fusion) @ w
        each = lambda v: (jax.hessian(f)(v), jax.jacrev(jax.jacrev(f))(v))
        return jax.jit(jax.vmap(jax.vmap(each, 1), 2))(x)

    assert error(derivatives(True), derivatives(False)) < 1e-5


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast_makes_no_float32_copy(dtype, outside):
    x, w = normal(0, 8, 16), normal(1, 16, 16)

    def loss(w):
        first = amp.l2_normalize(x @ w, -1)
        return jnp.sum(amp.l2_normalize(first @ w, -1) @ w * x)

    half = amp.autocast(dtype=dtype)
    step = half(jax.grad(loss)) if outside else jax.grad(half(loss))
    kernels = [e for e in equations(step, w) if e.primitive.name.startswith("l2_normalize")]
    assert [e.invars[0].aval.dtype for e in kernels] == [dtype] * 4
    assert [e.outvars[0].aval.dtype for e in kernels] == [dtype] * 4
    assert error(jax.jit(step)(w), jax.grad(loss)(w)) < 4 * TOLERANCE[dtype]


@pytest.mark.parametrize("spec", [P("d"), P(None, "d")])
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_sharded_arrays_are_not_gathered(kind, spec):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = Mesh(np.array(jax.devices("cpu")), ("d",), axis_types=(axis_type,))
    x, g = (jax.device_put(normal(i, 8, 4, 12), NamedSharding(mesh, spec)) for i in (0, 1))
    axis = (2,) if kind == "shard_map" else (1, 2)
    step = lambda x, g: value_and_pullback(x, g, axis)
    if kind == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(x, g).compile()
    assert "all-gather" not in compiled.as_text()
    assert error(compiled(x, g), l2_reference(x, g, axis)) < 1e-6


@pytest.mark.parametrize("shape", ["4, 1024", "rows, width"])
def test_one_export_for_several_platforms(shape):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    step = jax.jit(lambda x: value_and_pullback(x, x**2, -1))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(spec)
    x = normal(0, 4, 1024)
    assert error(exported.call(x), l2_reference(x, x**2, -1)) < 1e-6


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: amp.l2_normalize(jnp.arange(3)), TypeError, "astype"),
        (lambda: amp.l2_normalize(jnp.ones(3), 1), ValueError, "from -1 to 0"),
        (lambda: amp.l2_normalize(jnp.ones(3), (0, -1)), ValueError, "distinct"),
        (lambda: amp.l2_normalize(jnp.ones(3), 0.5), TypeError, "axis"),
        (lambda: amp.l2_normalize(jnp.ones(3), 0, -1e-6), ValueError, "negative"),
        (lambda: amp.l2_normalize(jnp.ones(3), 0, float("nan")), ValueError, "finite"),
        (lambda: jax.jit(amp.l2_normalize)(jnp.ones(3), epsilon=1.0), TypeError, "Python number"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
