"""On random programs, a product's dtypes depend on what is computed, and on nothing else.

Only shapes are traced. `JMP_REWRITE_PROGRAMS=1000` tries more programs than the usual few.
"""

import os
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, equations
from jax import lax

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("ignore:autocast rewrote none")
N = 8
SEEDS = range(int(os.environ.get("JMP_REWRITE_PROGRAMS", 24)))
MASK = np.tri(N, dtype=bool)


def product(a, b, spec="ij,jk->ik"):
    with jax.named_scope("watched"):
        return lax.dot_general(a, b, (((spec.index("j"),), (spec[3:].index("j"),)), ((), ())))


def distances(squares):
    return lambda a, b, w: squares(a)[:, None] + squares(b) - 2 * product(a, b.T)


def means(a):
    return jnp.outer(a.mean(0), a.mean(0))


# Each is the spellings of one function, of two values and a weight.
LAYERS = {
    "layer": [lambda a, b, w: product(a, w), lambda a, b, w: product(w.T, a.T).T],
    "residual": [
        lambda a, b, w: a + product(jnp.tanh(a), w),
        lambda a, b, w: product(jnp.tanh(a), w) - -a,
    ],
    "scores": [lambda a, b, w: product(a, b.T), lambda a, b, w: product(a, b, "ij,kj->ik")],
    "gram": [lambda a, b, w: product(a.T, a), lambda a, b, w: product(a, a, "ji,jk->ik")],
    "power": [lambda a, b, w: product(a, a), lambda a, b, w: product(a.T, a, "ji,jk->ik")],
    "one_hot": [
        lambda a, b, w: product((w > 0).astype(a.dtype), a),
        lambda a, b, w: product(jnp.where(w > 0, 1.0, 0.0), a),
    ],
    "covariance": [
        lambda a, b, w: product(a.T, a) / N - means(a),
        lambda a, b, w: product(a.T, a) * (1 / N) + -means(a),
        lambda a, b, w: -1 * means(a) + product(a.T / N, a),
    ],
    "distances": [
        distances(lambda x: (x * x).sum(1)),
        distances(lambda x: jnp.square(x).sum(1)),
        distances(lambda x: (x**2.0).sum(1)),
        distances(lambda x: jnp.einsum("id,id->i", x, x)),
    ],
}
ARITHMETIC = {
    "add": [lambda a, b, w: a + b, lambda a, b, w: b + a],
    "subtract": [lambda a, b, w: a - b, lambda a, b, w: a + -b, lambda a, b, w: a + -1 * b],
    "bias": [lambda a, b, w: a + w[0], lambda a, b, w: w[0] + a],
    "shrink": [lambda a, b, w: a / 64, lambda a, b, w: 2.0**-6 * a],
    "gate": [lambda a, b, w: a * b, lambda a, b, w: b * a],
    "square": [lambda a, b, w: a * a, lambda a, b, w: a**2, lambda a, b, w: jnp.square(a)],
    "complement": [lambda a, b, w: 1 - a**2, lambda a, b, w: -(a * a) + 1],
    "reciprocal": [lambda a, b, w: 1 / a, lambda a, b, w: a**-1],
    "root": [lambda a, b, w: jnp.sqrt(a), lambda a, b, w: a**0.5],
    "relu": [lambda a, b, w: jax.nn.relu(a), lambda a, b, w: jnp.maximum(a, 0)],
    "decay": [lambda a, b, w: jnp.exp(-a), lambda a, b, w: jnp.exp(-1 * a)],
    "floor": [lambda a, b, w: jnp.maximum(a, 1e-20), lambda a, b, w: jnp.clip(a, 1e-20)],
    "mean": [lambda a, b, w: b + a.mean(0), lambda a, b, w: b + a.sum(0) / N],
    "norm": [
        lambda a, b, w: a * lax.rsqrt((a * a).mean(1, keepdims=True)),
        lambda a, b, w: a * (a**2).mean(1, keepdims=True) ** -0.5,
    ],
    "mask": [lambda a, b, w: jnp.where(MASK, a, 0), lambda a, b, w: jnp.where(~MASK, 0, a)],
    "softplus": [lambda a, b, w: jax.nn.softplus(a), lambda a, b, w: jnp.logaddexp(0, a)],
    "above": [lambda a, b, w: jnp.where(a > 0, b, 0)],
    "transpose": [lambda a, b, w: a.T],
    "cholesky": [lambda a, b, w: lax.linalg.cholesky(a)],
    "fft": [lambda a, b, w: abs(jnp.fft.fft(a))],
    "route": [lambda a, b, w: b[a.argmax(1)]],
    **{
        f.__name__: [lambda a, b, w, f=f: f(a)]
        for f in (jnp.log, jnp.sin, jnp.exp, jnp.tanh, jax.nn.gelu, jax.nn.leaky_relu)
    },
}
OPS = LAYERS | ARITHMETIC
WRAPPERS = [
    jax.jit,
    jax.checkpoint,
    lambda f: lambda *xs: lax.scan(lambda xs, _: (f(*xs), None), xs, length=1)[0],
    lambda f: lambda *xs: [y[0] for y in lax.map(lambda xs: f(*xs), [x[None] for x in xs])],
]


class Step(NamedTuple):
    op: str
    a: int  # Positions among the values so far.
    b: int
    spelling: int = 0


def random_steps(rng):
    steps = [Step("layer", 0, 0)]
    for count in range(3, rng.randint(5, 9)):
        op = rng.choice(list(LAYERS if rng.random() < 0.35 else ARITHMETIC))
        steps.append(Step(op, count - 1, rng.randrange(count)))
    return steps


def dtypes(steps, dtype, returned=(-1,), wrapped=(0, 0, lambda f: f)):
    """The bytes in an element of each product's operands, and of its result."""
    start, stop, wrap = wrapped

    def run(part, w, *values):
        """Takes and returns as many values, so that they can be a loop's state."""
        values = list(values)
        for i in part:
            op, a, b, spelling = steps[i]
            values[2 + i] = OPS[op][spelling](values[a], values[b], w)
        return w, *values

    def f(w, x, y):
        state = run(range(start), w, x, y, *[x] * len(steps))
        state = wrap(lambda *state: run(range(start, stop), *state))(*state)
        values = run(range(stop, len(steps)), *state)[1:]
        return [values[i] for i in returned]

    half = amp.autocast(f, policy=amp.Policy(dtype=dtype, attention="off"))
    return [
        (eqn.invars[0].aval.dtype.itemsize, eqn.outvars[0].aval.dtype.itemsize)
        for eqn in equations(half, *[jax.ShapeDtypeStruct((N, N), "float32")] * 3)
        if eqn.primitive.name == "dot_general" and "watched" in str(eqn.source_info.name_stack)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_readers_spellings_and_wrappers(seed):
    rng, dtype = random.Random(seed), HALVES[seed % 2]
    steps = random_steps(rng)
    plain = dtypes(steps, dtype)
    assert len(plain) == sum(step.op in LAYERS for step in steps)

    reader = Step(rng.choice(list(OPS)), *(rng.randrange(2, len(steps) + 2) for _ in "ab"))
    with_a_reader = dtypes([*steps, reader], dtype, returned=(-2, -1))[: len(plain)]
    assert np.all(np.array(with_a_reader) >= plain), f"{steps}, {reader}"

    respelled = [step._replace(spelling=rng.randrange(len(OPS[step.op]))) for step in steps]
    assert dtypes(respelled, dtype) == plain, str(respelled)

    wrapped = *sorted(rng.sample(range(len(steps) + 1), 2)), rng.choice(WRAPPERS)
    assert dtypes(steps, dtype, wrapped=wrapped) == plain, f"{steps}, {wrapped}"
