import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import TOLERANCE, error, normal, products

import jmp_rewrite as amp

diffrax = pytest.importorskip("diffrax", exc_type=ImportError)


@pytest.mark.parametrize(
    ("adjoint", "dtype"),
    [
        ("RecursiveCheckpointAdjoint", "float16"),
        pytest.param("BacksolveAdjoint", "bfloat16", marks=pytest.mark.extended),
    ],
)
def test_gradient_of_a_solve(adjoint, dtype):
    def loss(w):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w)),
            diffrax.Heun(),
            t0=0.0,
            t1=1.0,
            dt0=0.125,
            y0=normal(1, 4, 8),
            args=w,
            adjoint=getattr(diffrax, adjoint)(),
            max_steps=16,
        )
        return jnp.mean(solution.ys**2)

    w = normal(0, 8, 8, scale=0.3)
    opt_state = amp.with_loss_scaling(optax.sgd(0.1), 256).init(w)
    grad = jax.jit(jax.grad(amp.scaled(amp.autocast(loss, dtype=dtype), opt_state)))
    assert 0 < error(grad(w), jax.jit(jax.grad(loss))(w)) < TOLERANCE[dtype]
    assert dtype in products(grad, w)
