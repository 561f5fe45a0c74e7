import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import HALVES, TOLERANCE, error, normal, products
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Model(nnx.Module):
    def __init__(self, rngs):
        init = nnx.initializers.lecun_normal()
        sharded = lambda *axes: dict(kernel_init=nnx.with_partitioning(init, axes), rngs=rngs)
        self.up = nnx.Linear(8, 16, **sharded(None, "model"))
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.down = nnx.Linear(16, 4, **sharded("model", None))

    def __call__(self, x):
        return self.down(jnp.tanh(self.norm(self.up(x))), out_sharding=P("data", None))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_model_on_an_explicit_mesh(dtype):
    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    def gradient(loss, x):
        model = Model(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, amp.with_loss_scaling(optax.sgd(0.1)), wrt=nnx.Param)
        grads = nnx.grad(amp.scaled(loss, optimizer))(model, x)
        optimizer.update(model, grads)
        return grads, nnx.state(model)

    explicit = (AxisType.Explicit,) * 2
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("data", "model"), explicit, devices=jax.devices("cpu"))
    ):
        x = jax.device_put(normal(0, 16, 8), P("data", None))
        mixed = jax.jit(lambda x: gradient(amp.autocast(loss, dtype=dtype), x))
        actual, expected = mixed(x), jax.jit(lambda x: gradient(loss, x))(x)
        assert set(products(mixed, x)) == {dtype}
    assert error(actual[0], expected[0]) < TOLERANCE[dtype]
    assert error(actual[1], expected[1]) < TOLERANCE[dtype]
    assert list(map(jax.typeof, jax.tree.leaves(actual))) == list(
        map(jax.typeof, jax.tree.leaves(expected))
    )
    assert actual[0]["up"]["kernel"].get_value().sharding.spec == P(None, "model")
