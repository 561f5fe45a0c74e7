"""On four CPU devices."""

import contextlib
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import normal
from jax.sharding import AxisType
from optimizers.runs import BF16, assert_same_bits, both, step

import jmp_rewrite as amp

OPTIMIZER = both(optax.sgd(0.5, 0.5), bits=24)  # Its products are exact, however XLA fuses them.
COLLECTIVE = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def take_step(params, state):
    return step(OPTIMIZER, params, state, params)


def place(shape, spec, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    params = normal(0, *shape).astype(BF16)
    return params, jax.device_put(params, jax.NamedSharding(mesh, spec))


def assert_sharded_like(params, tree):
    arrays = [x for x in jax.tree.leaves(tree) if x.ndim]
    assert arrays and all(x.sharding.is_equivalent_to(params.sharding, x.ndim) for x in arrays)


@pytest.mark.parametrize(
    ("shape", "spec", "axis_type"),
    [
        ((32, 128), jax.P(None, ("x", "y")), AxisType.Auto),
        ((32, 128), jax.P("x", "y"), AxisType.Explicit),
        slow((32, 128), jax.P(("x", "y")), AxisType.Auto),
        slow((512, 576), jax.P(None, ("x", "y")), AxisType.Auto),
        slow((512, 576), jax.P(None, ("x", "y")), AxisType.Explicit),
        slow((3, 64, 4, 16), jax.P(None, "x", "y"), AxisType.Auto),
    ],
)
def test_the_state_is_sharded_like_the_weights_with_no_collective(shape, spec, axis_type):
    whole, params = place(shape, spec, axis_type)
    state = OPTIMIZER.init(params)
    assert_sharded_like(params, state)
    compiled = jax.jit(take_step).lower(params, state).compile()
    assert not re.search(COLLECTIVE, compiled.as_text())
    assert_sharded_like(params, after := compiled(params, state))
    assert_same_bits(after, jax.jit(lambda p: take_step(p, OPTIMIZER.init(p)))(whole))


def test_float32_moments_and_weights_from_the_host_are_sharded_too():
    whole, params = place((32, 128), jax.P("x", "y"), AxisType.Auto)
    state = jax.jit(amp.with_master_weights(optax.adam(1e-3)).init)(params)
    assert_sharded_like(params, state)
    assert_sharded_like(params, amp.set_master_weights(params, state, jax.device_get(whole)))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_block_may_straddle_shards(axis_type):
    whole, params = place((8192, 64), jax.P(None, ("x", "y")), axis_type)
    whole_step = jax.jit(lambda p: take_step(p, OPTIMIZER.init(p)))
    with jax.set_mesh(params.sharding.mesh):
        after = whole_step(params)
    assert_same_bits(after, whole_step(whole))


@pytest.mark.slow
def test_a_state_that_was_made_whole_is_updated_in_shards():
    whole, params = place((32, 128), jax.P("x", "y"), AxisType.Auto)
    state = OPTIMIZER.init(params)
    specs = jax.tree.map(lambda x: x.sharding.spec, (params, state))
    in_shards = jax.shard_map(take_step, mesh=params.sharding.mesh, in_specs=specs, out_specs=specs)
    weights = amp.master_weights(*jax.jit(in_shards)(params, state))
    assert_same_bits(weights, whole.astype("float32") / 2)


# An array's shape and annotation, and its scales' annotation on a mesh of 2 by 2 and with none.
ANNOTATIONS = pytest.mark.parametrize(
    ("shape", "names", "on_the_mesh", "on_any_mesh"),
    [
        ((4096, 64), (None, ("x", "y")), (None, None), (None, None)),
        ((4096, 64), ("x", "y"), ("x", "y"), ("x", None)),
        ((2048, 128), ("x", "y"), ("x", "y"), ("x", "y")),
        ((64, 128, 32), ("x", None, "y"), ("x", None, None), ("x", None, None)),
    ],
)


@ANNOTATIONS
@pytest.mark.parametrize("known", ["mesh", "no mesh", "logical"])
def test_linen_annotations_fit_the_scales(shape, names, on_the_mesh, on_any_mesh, known):
    import flax.linen as nn

    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    box = nn.LogicallyPartitioned if known == "logical" else nn.Partitioned
    params = box(jax.ShapeDtypeStruct(shape, BF16), names)
    with contextlib.nullcontext() if known == "no mesh" else jax.set_mesh(mesh):
        state = jax.eval_shape(OPTIMIZER.init, params)
    codes, scales = state.inner_state.inner_state[0].trace
    assert (codes.names, scales.names) == (names, on_the_mesh if known == "mesh" else on_any_mesh)
    shardings = nn.get_sharding((params, state), mesh)
    jax.jit(take_step, in_shardings=shardings, out_shardings=shardings).lower(params, state)


@pytest.mark.parametrize(
    ("axis_type", "key", "annotate"),
    [
        (AxisType.Auto, "out_sharding", lambda _, spec: tuple(spec)),
        slow(AxisType.Explicit, "out_sharding", lambda _, spec: spec),
        slow(AxisType.Auto, "optimizer_sharding", jax.NamedSharding),
    ],
)
def test_nnx_annotations_fit_the_scales(axis_type, key, annotate):
    from flax import nnx

    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    with jax.set_mesh(mesh):
        annotation = {key: annotate(mesh.abstract_mesh, jax.P(None, ("x", "y")))}
        model = nnx.Dict(
            kernel=nnx.Param(jnp.ones((4096, 64), BF16), **annotation),
            small=nnx.Param(jnp.ones((1, 64), BF16), **annotation),
        )
        optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
        nnx.jit(lambda model, optimizer: optimizer.update(model, model))(model, optimizer)
    codes = optimizer.opt_state.inner_state.inner_state[0].trace.codes["kernel"]
    assert not codes.get_value().is_fully_replicated
    assert (jax.device_get(model.kernel.get_value()) == 0.5).all()
