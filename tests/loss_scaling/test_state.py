import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import normal

import jmp_rewrite as amp

PARAMS = {"w": np.ones(3, np.float32)}
OPTIMIZER = amp.with_loss_scaling(
    optax.adam(0.1), amp.DynamicLossScale(initial=64, growth_interval=3, hysteresis=2)
)


@pytest.mark.parametrize("x64", [False, True])
def test_the_checkpoint_format_is_frozen(x64):
    """Changing this list breaks every saved checkpoint."""
    with jax.enable_x64(x64):
        state = amp.with_loss_scaling(optax.trace(0.9)).init(PARAMS)
    leaves = jax.tree.leaves_with_path(state)
    assert [(jax.tree_util.keystr(path), x.dtype.name, x.shape) for path, x in leaves] == [
        (".loss_scale", "float32", ()),
        (".good_steps", "int32", ()),
        (".finite", "bool", ()),
        (".skipped", "int32", ()),
        (".consecutive_skips", "int32", ()),
        (".stalled", "bool", ()),
        (".inner_state.trace['w']", "float32", (3,)),
    ]
    assert state[:-1] == (2**15, 0, True, 0, 0, False)


def through_orbax(tree, template, path):
    ocp = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", template)


def through_flax(tree, template, path):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(tree))


@pytest.mark.parametrize("round_trip", [through_orbax, through_flax])
def test_training_resumes_bit_identically(round_trip, tmp_path):
    @jax.jit
    def step(params, state, x):
        grads = jax.grad(amp.scaled(lambda p: jnp.sum(jnp.sin(p["w"]) * x), state))(params)
        updates, state = OPTIMIZER.update(grads, state)
        return optax.apply_updates(params, updates), state

    def train(carry, weights):
        for seed, weight in enumerate(weights):
            carry = step(*carry, normal(seed, 3) * weight)
        return carry

    start = (jax.tree.map(jnp.asarray, PARAMS), OPTIMIZER.init(PARAMS))
    # Saved between two overflows, so the hysteresis count has to survive too.
    saved = train(start, [1, 1, 1, 1, np.inf])
    restored = round_trip(saved, start, tmp_path)
    resumed, uninterrupted = (train(carry, [np.inf, 1, 1]) for carry in (restored, saved))
    chex.assert_trees_all_equal(resumed, uninterrupted, strict=True)
    assert (saved[1].loss_scale, resumed[1].loss_scale) == (128, 64)


def nnx_optimizer():
    from flax import nnx

    return nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), OPTIMIZER, wrt=nnx.Param)


HOLDERS = {
    "state": lambda: OPTIMIZER.init(PARAMS),
    "numpy": lambda: jax.device_get(OPTIMIZER.init(PARAMS)),
    "chain": lambda: optax.chain(OPTIMIZER, optax.identity()).init(PARAMS),
    "hyperparams": lambda: optax.inject_hyperparams(lambda rate: OPTIMIZER)(0.1).init(PARAMS),
    "train_state": lambda: TrainState.create(apply_fn=None, params=PARAMS, tx=OPTIMIZER),
    "nnx_optimizer": nnx_optimizer,
    "nnx_opt_state": lambda: nnx_optimizer().opt_state,
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_the_state_is_found_wherever_it_is_held(make):
    holder = make()
    state = amp.loss_scale_state(holder)
    assert all(isinstance(x, jax.Array | np.ndarray) for x in state[:-1])
    assert state.loss_scale == 64
    assert jax.grad(amp.scaled(jnp.square, holder))(3.0) == 6
    assert amp.keep_if_finite(holder, 2.0, 1.0) == 2


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.adam(0.1), r"no loss scale.*with_loss_scaling\(optimizer\)"),
        (optax.chain(OPTIMIZER, OPTIMIZER), "2 loss scales"),
        (optax.MultiSteps(OPTIMIZER, 2), r"with_loss_scaling\(optax.MultiSteps"),
        (optax.chain(optax.apply_if_finite(optax.chain(OPTIMIZER), 3)), "apply_if_finite"),
    ],
)
def test_a_missing_or_misplaced_state_is_refused(optimizer, message):
    state = optimizer.init(PARAMS)
    with pytest.raises(ValueError, match=message):
        amp.loss_scale_state(state)
    with pytest.raises(ValueError, match=message):
        amp.scaled(jnp.sum, state)
    with pytest.raises(ValueError, match=message):
        amp.keep_if_finite(state, 2.0, 1.0)


def test_a_stack_of_states_can_be_read_but_not_used():
    states = jax.vmap(OPTIMIZER.init)(jnp.ones((2, 3)))
    assert amp.loss_scale_state(states).loss_scale.tolist() == [64, 64]
    with pytest.raises(ValueError, match=r"stack of shape \(2,\)"):
        amp.scaled(jnp.sum, states)
    with pytest.raises(ValueError, match=r"stack of shape \(2,\)"):
        amp.keep_if_finite(states, jnp.ones(2), jnp.zeros(2))
