"""With each other, with Optax's wrappers, and with the frameworks. Mistakes name their fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import error, normal
from optimizers.runs import BF16, FULL, HALF, assert_same_bits, both, drifting, moved, run, step

import jmp_rewrite as amp

SGD = optax.sgd(1e-5, 0.9)
FIRST_STEP = jax.tree.map(lambda g: g[0], drifting(1))


def test_a_skipped_step_changes_nothing():
    optimizer = amp.with_loss_scaling(both(optax.adam(1e-3), bits=24))
    jitted = jax.jit(step, static_argnums=0)
    params, state = jitted(optimizer, HALF, optimizer.init(HALF), FIRST_STEP)
    after, skipped = jitted(
        optimizer, params, state, {**FIRST_STEP, "scale": np.full(8, np.inf, "f")}
    )
    assert state.finite and not skipped.finite
    assert_same_bits((after, skipped.inner_state), (params, state.inner_state))


@pytest.mark.parametrize(
    "build",
    [
        lambda master, small: master(optax.MultiSteps(small(SGD), 4)),
        pytest.param(lambda m, s: m(s(optax.MultiSteps(SGD, 4))), marks=pytest.mark.slow),
        pytest.param(lambda m, s: optax.MultiSteps(m(s(SGD)), 4), marks=pytest.mark.slow),
        pytest.param(lambda m, s: optax.chain(optax.clip(1.0), m(s(SGD))), marks=pytest.mark.slow),
        pytest.param(
            lambda m, s: m(s(optax.inject_hyperparams(optax.adam)(lambda i: 1e-4 / (1 + i)))),
            marks=pytest.mark.slow,
        ),
        lambda master, small: optax.partition(
            {"a": master(small(SGD)), "b": master(optax.sgd(1e-4))}, {"w": "a", "scale": "b"}
        ),
        pytest.param(
            lambda m, s: m(s(optax.masked(SGD, {"w": True, "scale": False}))),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["accumulated", "8-bit outside", "both inside", "chain", "injected", "partition", "mask"],
)
def test_with_optax_wrappers(build):
    same = lambda optimizer: optimizer
    expected, _ = run(build(same, same), FULL, drifting(40))
    params, state = run(build(amp.with_master_weights, amp.with_8bit_state), HALF, drifting(40))
    weights = amp.master_weights(params, state)
    assert all(error(moved(weights)[name], moved(expected)[name]) < 0.05 for name in FULL)


def test_frozen_half_weights_need_no_remainder():
    params = {"base": HALF["w"], "adapter": HALF["w"]}
    parts = {"base": optax.set_to_zero(), "adapter": amp.with_master_weights(optax.sgd(1.0))}
    optimizer = optax.partition(parts, {name: name for name in params})
    params, state = step(optimizer, params, optimizer.init(params), params)
    assert [x.shape for x in jax.tree.leaves(state)] == [(), HALF["w"].shape]
    assert_same_bits(
        amp.master_weights(params, state), {"base": FULL["w"], "adapter": 0 * abs(FULL["w"])}
    )


def test_extra_arguments_reach_the_optimizer():
    def update(updates, state, params=None, *, factor):
        return optax.tree.scale(factor, updates), state

    scale = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    optimizer = both(optax.MultiSteps(optax.chain(optax.trace(0.9), scale), 1))
    take = jax.jit(lambda p, factor: step(optimizer, p, optimizer.init(p), p, factor=factor))
    assert_same_bits(amp.master_weights(*take(HALF, 2.0)), optax.tree.scale(3, FULL))


def test_optax_can_look_inside_the_state():
    optimizer = both(optax.adam(1e-3))
    state = jax.eval_shape(optimizer.init, HALF)
    assert optax.tree.get(state, "count").shape == ()
    labels = optax.tree.map_params(
        optimizer,
        lambda x, label: x if isinstance(x, optax.MaskedNode) else label,
        state,
        {"w": "w", "scale": "scale"},
        transform_non_params=lambda _: "other",
        is_leaf=lambda x: isinstance(x, optax.MaskedNode),
    )
    assert sorted(jax.tree.leaves(labels)) == 3 * ["other"] + 2 * ["scale"] + 5 * ["w"]


@pytest.mark.slow
def test_under_vmap():
    optimizer = both(SGD, bits=24)
    alone = lambda grads: step(optimizer, HALF, optimizer.init(HALF), grads)
    first = jax.tree.map(lambda x: x[0], jax.jit(jax.vmap(alone))(drifting(2)))
    assert_same_bits(first, jax.jit(alone)(jax.tree.map(lambda g: g[0], drifting(2))))


# With this loss the gradient is 1, and three steps of momentum move a weight by this much.
X, THREE_STEPS = jnp.ones(32), -1e-5 * (1 + 1.9 + 2.71)


def assert_took_three_steps(weight, start):
    np.testing.assert_allclose(weight - start, THREE_STEPS, rtol=0.03)


def test_flax_train_state():
    import flax.linen as nn
    from flax.training.train_state import TrainState

    model = nn.Dense(32, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "x")))
    weights = model.init(jax.random.key(0), X)
    weights = jax.tree.map(lambda w: w / 30, weights)
    loss = amp.autocast(lambda p: model.apply(p, X).sum(), dtype=BF16, half_inputs=True)
    state = TrainState.create(apply_fn=None, params=amp.cast_inputs(loss)(weights)[0], tx=both(SGD))
    params, state = amp.set_master_weights(state.params, state, weights)
    state = state.replace(params=params, step=jnp.int32(0))
    train = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
    state = train(train(train(state)))
    kernel = lambda tree: nn.unbox(tree)["params"]["kernel"]
    assert kernel(state.params).dtype == BF16
    assert_took_three_steps(kernel(amp.master_weights(state.params, state)), kernel(weights))
    specs = nn.get_partition_spec(state.opt_state).inner_state.inner_state[0].trace.scales
    assert specs["params"]["kernel"] == jax.P(None, "x")


def test_flax_nnx():
    from flax import nnx

    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    weights = nnx.clone(nnx.state(model, nnx.Param))
    model.kernel = nnx.Param(model.kernel[...].astype(BF16))
    optimizer = nnx.Optimizer(model, both(SGD), wrt=nnx.Param)
    params, optimizer = amp.set_master_weights(nnx.state(model, nnx.Param), optimizer, weights)
    nnx.update(model, params)

    @nnx.jit
    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))

    for _ in range(3):
        train(model, optimizer)
    assert model.kernel.dtype == BF16
    assert_took_three_steps(
        amp.master_weights(model, optimizer).kernel[...], weights["kernel"][...]
    )


def test_each_nnx_variable_of_the_state_has_a_dtype():
    """Tunix's trainer reads them before and after each update."""
    from flax import nnx

    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    model.kernel = nnx.Param(model.kernel[...].astype(BF16))

    @nnx.jit
    def train(model, optimizer):
        dtypes = lambda: [v.get_value().dtype for _, v in nnx.to_flat_state(nnx.state(optimizer))]
        before = dtypes()
        optimizer.update(model, nnx.state(model))
        assert dtypes() == before

    train(model, nnx.Optimizer(model, both(SGD), wrt=nnx.Param))


@pytest.mark.parametrize("scaling", [False, True])
def test_equinox_may_pass_the_whole_model_with_its_frozen_part(scaling):
    import equinox as eqx

    model = eqx.nn.MLP(8, 8, 8, depth=1, dtype=BF16, key=jax.random.key(0))
    trained = eqx.tree_at(lambda m: m.layers[0].weight, eqx.filter(model, eqx.is_array), None)
    full, adamw = optax.tree.cast(trained, jnp.float32), optax.adamw(1e-4, weight_decay=1.0)
    optimizer = amp.with_master_weights(adamw)
    optimizer = amp.with_loss_scaling(optimizer) if scaling else optimizer
    updates, state = eqx.filter_jit(optimizer.update)(trained, optimizer.init(trained), model)
    weights = amp.master_weights(eqx.apply_updates(trained, updates), state)
    assert error(moved(weights, full), adamw.update(full, adamw.init(full), full)[0]) < 1e-3


def test_equinox():
    import equinox as eqx

    full = eqx.nn.MLP(32, 32, 32, depth=0, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].weight, full, replace_fn=lambda w: w.astype(BF16))
    optimizer = both(SGD)
    model, state = amp.set_master_weights(
        model, optimizer.init(eqx.filter(model, eqx.is_array)), full
    )

    @eqx.filter_jit
    def train(model, state):
        grads = eqx.filter_grad(lambda model: model(X).sum())(model)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    for _ in range(3):
        model, state = train(model, state)
    assert model.layers[0].weight.dtype == BF16
    assert_took_three_steps(
        amp.master_weights(model, state).layers[0].weight, full.layers[0].weight
    )


master, small, scaling = amp.with_master_weights, amp.with_8bit_state, amp.with_loss_scaling
PLAIN = optax.sgd(1.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: master(scaling(PLAIN)), r"with_loss_scaling\(with_master_weights\(optimizer"),
        (lambda: small(scaling(SGD)), r"with_loss_scaling\(with_8bit_state\(optimizer"),
        (lambda: small(master(SGD)), r"with_master_weights\(with_8bit_state\(optimizer"),
        (lambda: master(optax.chain(master(PLAIN))), "already has with_master_weights"),
        (lambda: small(small(SGD)), "already has with_8bit_state"),
        (lambda: optax.chain(master(PLAIN), optax.scale(2)), r"with_master_weights\(chain\("),
        (lambda: optax.chain(optax.chain(master(PLAIN)), PLAIN), r"with_master_weights\(chain\("),
        (lambda: optax.named_chain(("a", master(PLAIN)), ("b", PLAIN)), r"weights\(named_chain\("),
        (lambda: optax.apply_if_finite(master(PLAIN), 3), r"weights\(apply_if_finite\("),
        (lambda: optax.contrib.schedule_free(master(PLAIN), 1.0), r"weights\(schedule_free\("),
        (lambda: optax.flatten(master(PLAIN)), r"with_master_weights\(flatten\("),
        (lambda: optax.chain(optax.scale_by_adam(), master(PLAIN)), r"mu\['w'\] in bfloat16"),
        (lambda: master(PLAIN, bits=16), "bits must be 32 or 24"),
        (lambda: master(optax.adam), "needs an Optax optimizer"),
        (lambda: small(None), "needs an Optax optimizer"),
    ],
)
def test_a_wrong_optimizer_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer = build()
        jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), HALF)


OPTIMIZER = master(PLAIN)
cast = optax.tree.cast


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: OPTIMIZER.init({"w": jnp.ones(2, "float16")}), r"\['w'\] is float16. Store it"),
        (lambda s: OPTIMIZER.update(HALF, s), r"update\(grads, opt_state, params\)"),
        (lambda s: OPTIMIZER.update(FULL, s, FULL), "optax.apply_updates"),
        (lambda _: OPTIMIZER.update(HALF, OPTIMIZER.init(FULL), HALF), "set_master_weights"),
        (lambda s: master(PLAIN, bits=24).update(HALF, s, HALF), "that this state was saved with"),
        (lambda s: OPTIMIZER.update(HALF, s.inner_state, HALF), "Pass the state from `init`"),
        (lambda s: small(SGD).update(HALF, s), "Pass the state from `init`"),
        (lambda s: OPTIMIZER.update(HALF, cast(s, "float32"), HALF), "dtypes that `init` gives"),
        (lambda s: amp.master_weights(HALF, cast(s, "int32")), "dtypes that `init` gives"),
        (lambda s: amp.set_master_weights(HALF, cast(s, BF16), FULL), "dtypes that `init` gives"),
        (lambda _: OPTIMIZER.update(HALF, OPTIMIZER.init({**HALF, "w": None}), HALF), "was None"),
        (lambda s: amp.master_weights(HALF, s.inner_state), "Found no master weights"),
        (lambda s: amp.master_weights(HALF, [s, s]), "two master weights for 'w'"),
        (lambda s: amp.master_weights({"params": HALF}, s), "bfloat16 parameter 'w'"),
        (lambda s: amp.master_weights(FULL, s), "bfloat16 parameter 'w'"),
        (
            lambda s: amp.set_master_weights(HALF, s, {"w": FULL["w"]}),
            "'scale'.*nothing in weights",
        ),
        (lambda s: amp.set_master_weights(HALF, s, {**FULL, "w": normal(0, 2)}), r"shape \(2,\)"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: call(OPTIMIZER.init(HALF)))
