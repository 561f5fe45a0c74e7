"""Under `grad(jit(vmap(f)))`, JAX traces derivative rules after the axis has lost its name."""

import jax
import jax.numpy as jnp
import pytest
from helpers import error, normal
from jax import lax

import jmp_rewrite as amp


def layer(x, w):
    return jnp.tanh((x - lax.pmean(x, "batch")) @ w)


def recurrence(w, x):
    return lax.scan(lambda x, _: (layer(x, w), None), x, length=3)[0]


def gathered(w, x):
    return lax.all_gather(x, "batch") @ w * lax.axis_index("batch")


def with_custom_jvp(w, x):
    custom = jax.custom_jvp(layer)
    custom.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))
    return custom(x @ w, w)


def with_custom_vjp(w, x):
    custom = jax.custom_vjp(layer)
    custom.defvjp(lambda *args: jax.vjp(layer, *args), lambda pullback, ct: pullback(ct))
    return custom(x @ w, jnp.outer(x, x) / 16)


@pytest.mark.parametrize(
    ("model", "budget"),
    [
        (recurrence, None),
        (lambda w, x: layer(layer(x, w), w), 0),
        (gathered, None),
        (with_custom_jvp, None),
        (with_custom_vjp, None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*memory_budget")
def test_gradient_through_a_named_vmap_axis(model, budget):
    def loss(model):
        return lambda w, x: jnp.sum(jax.vmap(model, (None, 0), axis_name="batch")(w, x) ** 2)

    args = normal(0, 16, 16) / 4, normal(1, 8, 16)
    mixed = amp.autocast(model, policy=amp.Policy(dtype="bfloat16", memory_budget=budget))
    assert (
        error(jax.grad(jax.jit(loss(mixed)))(*args), jax.jit(jax.grad(loss(model)))(*args)) < 0.03
    )
