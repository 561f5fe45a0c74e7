"""On four CPU devices."""

import re

import jax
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
