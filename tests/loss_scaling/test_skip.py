import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import normal

import jmp_rewrite as amp


def state_after(gradient):
    optimizer = amp.with_loss_scaling(optax.sgd(1.0))
    return optimizer.update(gradient, optimizer.init(0.0))[1]


@pytest.mark.parametrize("keep", [amp.keep_if_finite, jax.jit(amp.keep_if_finite)])
def test_it_chooses_every_kind_of_leaf(keep):
    new, old = (
        dict(mean=jnp.full(2, i, jnp.float16), count=jnp.uint8(i), key=jax.random.key(i), none=None)
        for i in (2, 1)
    )
    with jax.numpy_dtype_promotion("strict"):
        for gradient, expected in ((1.0, new), (jnp.nan, old)):
            kept = keep(state_after(gradient), new, old)
            assert jax.tree.all(jax.tree.map(jnp.array_equal, kept, expected))
            chex.assert_trees_all_equal_dtypes(kept, expected)


def test_static_leaves_stay_static():
    new, old = ((eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(i)), 1000, "same") for i in (0, 1))
    assert eqx.tree_equal(amp.keep_if_finite(state_after(jnp.inf), new, old), old)


def test_an_overflow_stays_out_of_nnx_batch_statistics():
    from flax import nnx

    model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, amp.with_loss_scaling(optax.sgd(0.1)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        old = nnx.clone(nnx.state(model, nnx.BatchStat))
        grads = nnx.grad(amp.scaled(lambda model: jnp.mean(model(x) ** 2), optimizer))(model)
        optimizer.update(model, grads)
        nnx.update(model, amp.keep_if_finite(optimizer, nnx.state(model, nnx.BatchStat), old))

    step(model, optimizer, normal(0, 8, 3))
    before = nnx.clone(nnx.state(model))
    assert model.mean[...].all() and (model.scale[...] != 1).all()
    step(model, optimizer, normal(0, 8, 3) * jnp.inf)
    chex.assert_trees_all_equal(nnx.state(model), before)
    assert amp.loss_scale_state(optimizer).skipped == 1


def test_nnx_random_streams_are_rolled_back():
    from flax import nnx

    rngs = nnx.Rngs(0)
    old = nnx.clone(nnx.state(rngs))
    first = rngs.normal(())
    nnx.update(rngs, amp.keep_if_finite(state_after(jnp.inf), nnx.state(rngs), old))
    assert rngs.normal(()) == first


def nnx_variable(x):
    from flax import nnx

    return nnx.BatchStat(x)


@pytest.mark.parametrize("box", [nnx_variable, jax.new_ref])
def test_an_old_value_that_was_overwritten_in_place_is_refused(box):
    shared = box(jnp.ones(2))
    with pytest.raises(ValueError, match="Copy it before the step"):
        amp.keep_if_finite(state_after(jnp.inf), [shared], [shared])


def test_mismatched_leaves_are_refused():
    with pytest.raises(ValueError, match=r"new\['mean'\] has \(3,\)"):
        amp.keep_if_finite(state_after(1.0), {"mean": jnp.ones(3)}, {"mean": jnp.ones(1)})
    with pytest.raises(TypeError, match=r"new\[0\] is 'train'"):
        amp.keep_if_finite(state_after(1.0), ["train"], ["eval"])
