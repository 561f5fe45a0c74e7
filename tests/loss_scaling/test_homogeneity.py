"""Under `scaled`, a custom backward rule gives its true gradient or is refused."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import error, normal

import jmp_rewrite as amp

W, X = normal(0, 8, 8, scale=0.3), normal(1, 4, 8)
STATE = amp.with_loss_scaling(optax.sgd(1.0), 256).init(W)
norm = jnp.linalg.norm
max_pool = lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2), (1, 1), "SAME")
CHANGED = {
    "clip": lambda g, x: jnp.clip(g, -1, 1),
    "clip by a residual": lambda g, x: jnp.minimum(g, x),
    "clip the norm": lambda g, x: g * jnp.minimum(1, 1 / norm(g)),
    "drop outliers": lambda g, x: jnp.where(jnp.abs(g) < 3, g, 0),
    "normalize": lambda g, x: g / norm(g),
    "sign": lambda g, x: jnp.sign(g),
    "squash": lambda g, x: jnp.tanh(g),
    "add a penalty's gradient": lambda g, x: g + 0.1 * x,
}
UNCHANGED = {
    "reverse": lambda g, x: -g,
    "product": lambda g, x: (g @ x.T) @ jnp.exp(x) / 8 - g.mean(0),
    "mask": lambda g, x: jnp.where(x > 0, g, 0) * (x < 1),
    "guided": lambda g, x: jax.nn.relu(g) + jnp.where(jnp.isnan(g), 0, g),
    "scatter": lambda g, x: jnp.zeros_like(x).at[x.argmax(1) % 4].add(g),
    "relative clip": lambda g, x: jnp.minimum(g, norm(g) / 8),
    "max pool": lambda g, x: jax.vjp(max_pool, x)[1](g)[0],
    "quantize": lambda g, x: (g / (s := jnp.abs(g).max() + 1e-12)).astype("float16") * s,
    "loop": lambda g, x: jax.lax.fori_loop(0, 2, lambda _, u: g + u * jnp.tanh(x), g),
}
AROUND = {
    "plain": lambda f: f,
    "autocast": amp.autocast(dtype="float16"),
    "loop": lambda f: amp.autocast(lambda w: jax.lax.map(f, w[None]).sum(), dtype="float16"),
}


def loss_with(rule):
    @jax.custom_vjp
    def edit_gradient(x):
        return x

    edit_gradient.defvjp(lambda x: (x, x), lambda x, g: (rule(g, x),))
    return lambda w: jnp.sum(jnp.tanh(edit_gradient(X @ w) @ w))


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("rule", CHANGED.values(), ids=CHANGED)
def test_a_rule_that_the_scale_would_change_is_refused(rule, around):
    with pytest.raises(ValueError, match="edit_gradient is not linear"):
        jax.eval_shape(jax.grad(amp.scaled(around(loss_with(rule)), STATE)), W)


@pytest.mark.parametrize("rule", UNCHANGED.values(), ids=UNCHANGED)
def test_any_other_rule_gives_its_gradient(rule):
    loss = loss_with(rule)
    got = jax.jit(jax.grad(amp.scaled(AROUND["autocast"](loss), STATE)))(W)
    assert error(got, jax.jit(jax.grad(loss))(W)) < 0.01
