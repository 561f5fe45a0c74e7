"""Each rule of the planner, on the least program that it decides. Only shapes are traced."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PRODUCTS, equations
from jax import lax

import jmp_rewrite as amp
from jmp_rewrite._ir.graph import Node

pytestmark = pytest.mark.filterwarnings("ignore:autocast rewrote none")
N = 8
X, W, V = (np.ones((N, N), np.float32) for _ in range(3))
HALF, WIDE, FLOAT32 = "half", "a float32 result", "float32 operands"


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def traced(f, *args, dtype="bfloat16"):
    return equations(amp.autocast(f, policy=amp.Policy(dtype=dtype, attention="off")), *args)


def plan(f, *args, dtype="bfloat16"):
    """What each product gets."""
    found = [e for e in traced(f, *args, dtype=dtype) if e.primitive.name in PRODUCTS]
    sizes = [(e.invars[1].aval.dtype.itemsize, e.outvars[0].aval.dtype.itemsize) for e in found]
    return [{(2, 2): HALF, (2, 4): WIDE, (4, 4): FLOAT32}[pair] for pair in sizes]


def first(reader, dtype="bfloat16"):
    """What a layer gets when `reader` reads it."""
    return plan(lambda x: reader(x @ W), shaped(N, N), dtype=dtype)[0]


def layer(x=X):
    return jnp.matmul(x, V)


def loop(step, state):
    return lax.scan(lambda s, _: (step(s), None), state, length=2)[0]


# The manual's tables, cell by cell.
KINDS = {
    "linear": lambda y: (y.T * V[0] + layer())[::-1] - 1,
    "sum": lambda y: y.cumsum(0),
    "stream": lambda y: (layer() + layer()) + y,
    "mix": lambda y: jnp.fft.fft(y).real,
    "clip": lambda y: jnp.clip(y, -1, 1),
    "blend": lambda y: jnp.where(X > 0, y, 0.5 * y),
    "gate": lambda y: y * layer(),
    "square": jnp.square,
    "curve": jnp.tanh,
}
READERS = {
    "a conversion to an integer": lambda y: y.astype(int),
    "a sine or cosine": jnp.cos,
    "a logarithm": jnp.log,
    "a root": jnp.sqrt,
    "a linear recurrence": lambda y: loop(lambda s: s @ V, y),
    "a square matrix that is factored": jnp.linalg.cholesky,
    "a product that these keep": lambda y: jnp.sin(layer(y)),
    "a ranking of a few choices": lambda y: lax.top_k(y, 2)[1],
    "a comparison": lambda y: layer(jnp.where(y > V, X, 0)),
    "an op that is kept or unknown": lambda y: layer(amp.full_precision(jnp.negative)(y)),
    "the caller": lambda y: y,
    "a loop's state": lambda y: layer(loop(jnp.tanh, y)),
    "an exponent": lambda y: layer(jnp.tanh(jnp.exp(y))),
    "a divisor": lambda y: layer(V / y),
    "a small factor, in float16": lambda y: layer(jnp.tanh(y / 8)),
}


def documented():
    text = (Path(__file__).parents[2] / "docs/dtypes.md").read_text("utf-8")
    tables = re.findall(r"^\| its result reaches .*?\n\n", text, re.MULTILINE | re.DOTALL)
    for table, demand in zip(tables, (FLOAT32, WIDE), strict=True):
        kinds = [kind for kind in KINDS if kind != "mix" or demand == FLOAT32]
        for cause, through in re.findall(r"^\| (.*) \| (.*) \|$", table, re.MULTILINE)[2:]:
            cells = dict.fromkeys(kinds, "") | {k.strip("()"): k for k in through.split(", ")}
            yield pytest.param(cause, demand, cells, id=cause)


@pytest.mark.parametrize(("cause", "demand", "cells"), list(documented()))
def test_a_cause_passes_the_ops_that_the_manual_says(cause, demand, cells):
    dtype = "float16" if "float16" in cause else "bfloat16"
    passes = [
        k for k in cells if first(lambda y, k=k: READERS[cause](KINDS[k](y)), dtype) == demand
    ]
    assert passes == [kind for kind, cell in cells.items() if cell]


def conv(x, outputs=N):
    return lax.conv(x, np.ones((outputs, x.shape[1], 1), np.float32), (1,), "SAME")


def is_stored_in_half(make, reader=layer, dtype="bfloat16"):
    """Whether the first value that `make` computes from a convolution reaches memory in half."""
    f = lambda x: reader(lax.optimization_barrier(make(conv(x)))[0])
    found = traced(f, shaped(1, N, N), dtype=dtype)
    barrier = next(e for e in found if e.primitive.name == "optimization_barrier")
    return barrier.outvars[0].aval.dtype == dtype


@pytest.mark.parametrize(("cause", "demand", "cells"), list(documented())[-7:-2])
def test_what_dilutes_a_cause_lets_a_convolutions_result_be_rounded_again(cause, demand, cells):
    def is_diluted(kind):
        return is_stored_in_half(lambda y: y * 2, lambda y: READERS[cause](KINDS[kind](y)))

    assert list(filter(is_diluted, cells)) == [kind for kind, cell in cells.items() if "(" in cell]


def softplus(y):
    return jnp.maximum(y, 0) + jnp.log1p(jnp.exp(-abs(y)))


def means(y):
    return jnp.outer(y.mean(0), y.mean(0))


LABELS = np.arange(N)
EXPERTS = np.arange(N)[None]
# What a layer gets from each reader.
CASES = {
    "a root of one minus its square": (FLOAT32, lambda y: jnp.sqrt(1 - y**2)),
    "a root of its square less one": (FLOAT32, lambda y: jnp.sqrt(y * y + -1)),
    "a root of one plus its square": (WIDE, lambda y: jnp.sqrt(1 + y**2)),
    "the logarithm of a sum of squares": (WIDE, lambda y: jnp.log((y**2).sum(0))),
    "the logarithm of a variance": (WIDE, lambda y: jnp.log((y**2).mean() - y.mean() ** 2)),
    "a norm by einsum": (HALF, lambda y: layer(y * lax.rsqrt(jnp.einsum("id,id->i", y, y)))),
    "a root of twice it": (FLOAT32, lambda y: jnp.sqrt(y + y)),
    "the logarithm of its softplus": (WIDE, lambda y: jnp.log(softplus(y))),
    "a power above one": (HALF, lambda y: layer(y**1.5)),
    "a power below one": (FLOAT32, lambda y: layer(y**0.7)),
    "a negative power": (WIDE, lambda y: layer(y**-2)),
    "a phase": (FLOAT32, lambda y: jnp.exp(1j * y)),
    "quantization": (WIDE, lambda y: layer(y.astype(jnp.int8))),
    "the function's own cast": (WIDE, lambda y: jnp.sin(y.astype(jnp.float16))),
    "rounding": (WIDE, lambda y: layer(jnp.round(y))),
    "a sigmoid by hand": (HALF, lambda y: layer(jnp.tanh(jnp.exp(-y)))),
    "an ELU by hand": (HALF, lambda y: layer(jnp.tanh(jnp.exp(jnp.minimum(y, 0))))),
    "a negative exponent over a temperature": (WIDE, lambda y: layer(jnp.tanh(jnp.exp(-y / 0.1)))),
    "a leaky relu": (HALF, lambda y: layer(jax.nn.leaky_relu(y))),
    "a GELU": (HALF, lambda y: layer(jax.nn.gelu(y))),
    "a threshold": (WIDE, lambda y: layer((y > 0) * X)),
    "a threshold for whole rows": (WIDE, lambda y: layer(jnp.where(y[:, :1] > 0, X, 0))),
    "a float32 stream": (WIDE, lambda y: layer(X + y)),
    "a float32 stream and a layer": (WIDE, lambda y: (layer(X + y), layer(y))),
    "a float32 stream after a relu": (HALF, lambda y: layer(X + jax.nn.relu(y))),
    "an accuracy": (WIDE, lambda y: jnp.mean(y.argmax(1) == LABELS)),
    "a top-2 accuracy": (WIDE, lambda y: (lax.top_k(y, 2)[1] == LABELS[:, None]).any(1).mean()),
    "a one-hot choice": (FLOAT32, lambda y: jax.nn.one_hot(y.argmax(1), N)),
    "a choice among numbered experts": (FLOAT32, lambda y: y.argmax(1)[:, None] == EXPERTS),
    "the choice of one expert": (FLOAT32, lambda y: y.argmax(1) == 3),
    "a ranking of more than it contracts": (WIDE, lambda y: y.argmax()),
    "a distance": (FLOAT32, lambda y: jnp.square(W).sum(0) - 2 * y),
    "a distance whose sign is not known": (FLOAT32, lambda y: jnp.square(W).sum(0) + y * V[0, 0]),
    "the norm of something else": (WIDE, lambda y: jnp.square(X).sum(1) - 2 * y),
    "a loss and a penalty": (WIDE, lambda y: -y.sum() + jnp.square(W).sum()),
    "a covariance": (FLOAT32, lambda y: y.T @ X - means(y)),
    "the sum of such terms": (WIDE, lambda y: y.T @ X + means(y)),
    "its own mean": (HALF, lambda y: layer(y - y.mean(0))),
    "a Gram matrix that is factored": (WIDE, lambda y: jnp.linalg.cholesky(y @ y.T)),
    "a product that is factored": (FLOAT32, lambda y: jnp.linalg.cholesky(layer(y))),
    "a tall matrix that is factored": (WIDE, lambda y: jnp.linalg.qr(y[:, :2])),
    "the right side of a solve": (WIDE, lambda y: lax.linalg.triangular_solve(V, y)),
    "geometry": (FLOAT32, lambda y: jnp.sin(jax.nn.relu(y)[:, :3] @ V[:3])),
}


@pytest.mark.parametrize("name", CASES)
def test_a_reader(name):
    expected, reader = CASES[name]
    assert first(reader) == expected


@pytest.mark.parametrize(
    ("expected", "reader"),
    [
        (HALF, lambda y: layer(y / 8)),
        (HALF, lambda y: layer(jnp.tanh(y / 2))),
        (WIDE, lambda y: layer(jnp.tanh(y * V[0, 0, None, None]))),
        (WIDE, lambda y: (layer(jnp.tanh(y / 8)), layer(y))),
        (HALF, lambda y: layer(jnp.tanh(jax.nn.leaky_relu(y)))),
    ],
)
def test_a_result_that_is_scaled_down_could_overflow_float16_first(expected, reader):
    assert first(reader, "float16") == expected


def one_hot(tokens, size):
    return jax.nn.one_hot(tokens, size) @ np.ones((size, N), np.float32)


def doubling(a):
    return (a + a @ a) @ V


def exponential(shift):
    return lambda x: jnp.exp(x - shift(x)) @ W


MATRIX, TOKENS, SIGNAL = shaped(N, N), shaped(N, dtype="int32"), shaped(1, N, N)
# Each is what the products get, a function, and its argument.
KEPT = {
    "a sum of squares": ([FLOAT32], lambda x: jnp.einsum("id,id->i", x, x), MATRIX),
    "inner products": ([FLOAT32], lambda x: jnp.vecdot(x, W), MATRIX),
    "a layer before them": ([WIDE, FLOAT32], lambda x: jnp.vecdot(x @ W, V), MATRIX),
    "a filter": ([FLOAT32], lambda x: conv(x, 1).sum(), shaped(1, 1, N)),
    "a stem with one channel": ([HALF], conv, shaped(1, 1, N)),
    "a returned head": ([HALF, FLOAT32], lambda x: jnp.tanh(conv(conv(x), 4)), SIGNAL),
    "a wider head": ([HALF], lambda x: conv(x, 5), SIGNAL),
    "a head under a loss": ([HALF], lambda x: jnp.mean(conv(x, 1) ** 2), SIGNAL),
    "an image's gradient": ([HALF] * 2, jax.grad(lambda x: (conv(x) ** 2).sum()), shaped(1, 3, N)),
    "a lookup": ([FLOAT32], lambda t: one_hot(t, N).sum(), TOKENS),
    "a dispatch": ([HALF, WIDE], lambda t: layer(one_hot(t, N)), TOKENS),
    "an embedding": ([HALF, WIDE], lambda t: layer(jnp.tanh(one_hot(t, 1024))), TOKENS),
    "a returned lookup in a large table": ([FLOAT32], lambda t: one_hot(t, 1024), TOKENS),
    "a boolean operand": ([FLOAT32], lambda x: (x > 0) @ W, MATRIX),
    "a mask of constants": ([FLOAT32], lambda x: jnp.where(x > 0, 1.0, 0.0) @ W, MATRIX),
    "a running sum": ([FLOAT32], lambda x: jnp.tri(N) @ x, MATRIX),
    "an identity": ([WIDE], lambda x: x @ jnp.eye(N), MATRIX),
    "powers": ([FLOAT32] * 3, lambda x: doubling(x @ W), MATRIX),
    "a large power": ([HALF, WIDE], lambda x: (a := x @ x.T) @ a, shaped(256, N)),
    "a power of that": ([FLOAT32] * 3, lambda x: (a := x @ x.T) @ a @ a, shaped(256, N)),
    "a layer after a whitened stream": (
        [WIDE],
        lambda x: layer(x + lax.linalg.triangular_solve(V, x)),
        MATRIX,
    ),
    "an argument's square": ([WIDE], lambda x: x @ x, MATRIX),
    "a Gram matrix": ([HALF, WIDE], lambda x: (a := x @ W) @ a.T, MATRIX),
    "a running Gram matrix": ([FLOAT32], lambda x: 0.9 * V + 0.1 * x @ x.T, MATRIX),
    "a carried one": ([FLOAT32], lambda x: loop(lambda s: s + x @ x.T, V).sum(), MATRIX),
    "a running product": ([WIDE], lambda x: 0.9 * V + 0.1 * x @ W, MATRIX),
    "an exponential in bfloat16": ([WIDE], exponential(lambda x: 0), MATRIX),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_kind_of_product(name):
    expected, f, x = KEPT[name]
    assert plan(f, x) == expected


@pytest.mark.parametrize(
    ("expected", "f"),
    [
        (FLOAT32, exponential(lambda x: 0)),
        (FLOAT32, exponential(lambda x: (x * x).sum(1, keepdims=True))),
        (WIDE, exponential(lambda x: x.max(1, keepdims=True))),
        (FLOAT32, lambda x: (x * 0.9 ** -jnp.cumsum(x, 0)) @ W),
        (WIDE, lambda x: x / (1 + jnp.exp(-x)) @ W),
        (WIDE, lambda x: jnp.where(x > 0, x, jnp.exp(x) - 1) @ W),
    ],
)
def test_an_exponential_may_not_fit_float16(expected, f):
    assert plan(f, MATRIX, dtype="float16") == [expected]


def test_the_layers_before_a_kept_head_are_stored_in_half():
    head = lambda y: conv(jnp.tanh(y)[None], 1)
    assert is_stored_in_half(lambda y: y * 2, head)


@pytest.mark.parametrize("factor", [jnp.linalg.cholesky, lambda a: jnp.linalg.eigh(a)[1]])
def test_a_factored_gram_matrix_is_float32_in_both_passes(factor):
    gradient = jax.grad(lambda x: factor(x @ x.T).sum())
    assert set(plan(gradient, shaped(N, 2 * N))) == {FLOAT32}


@pytest.mark.parametrize(
    ("fits", "make"),
    [
        (True, lambda y: jax.nn.standardize(y, 1) * V[0] + W[0]),
        (True, lambda y: (y - V[0]) / jnp.sqrt(W[0]) + W[0]),
        (True, lambda y: (y - V[0]) * (lax.rsqrt(W[0]) * V[0]) + W[0]),
        (False, lambda y: y * V[0] + W[0]),
        (False, lambda y: jax.nn.standardize(y, 1) + W),  # That may be a mask.
        (False, lambda y: jax.nn.standardize(y, 1) + jnp.arange(y.size).reshape(y.shape)),
        (False, lambda y: jax.nn.standardize(y, 1) * 1e9),
    ],
)
def test_a_norms_result_fits_float16(fits, make):
    assert is_stored_in_half(make, lambda y: layer(jnp.tanh(y)), "float16") == fits


@pytest.mark.parametrize("square", [jnp.square, lambda y: y * y])
def test_a_square_is_not_stored_in_half(square):
    assert not is_stored_in_half(square, lambda y: layer(jnp.tanh(y)))


@pytest.mark.parametrize(
    ("dtype", "reader", "added_in"),
    [
        ("bfloat16", lambda y: conv(jax.nn.relu(y)), "bfloat16"),
        ("bfloat16", lambda y: conv(jnp.tanh(lax.optimization_barrier(y))), "bfloat16"),
        ("bfloat16", lambda y: conv(jnp.tanh(y)), "float32"),
        ("float16", lambda y: conv(jax.nn.relu(y)), "float32"),
    ],
)
def test_a_bias_is_part_of_a_convolution_whose_result_is_rounded(dtype, reader, added_in):
    found = traced(lambda x: reader(conv(x) + V[0]), SIGNAL, dtype=dtype)
    assert [e.outvars[0].aval.dtype for e in found if e.primitive.name == "add"] == [added_in]


def test_a_softmax_that_weighs_values_has_float32_scores_and_half_weights(monkeypatch):
    f = lambda x: jnp.tanh(jax.nn.softmax(x @ W)) @ V
    assert plan(f, MATRIX) == [HALF, WIDE]
    monkeypatch.setattr(Node, "weighs_values", property(lambda node: node.name == "softmax"))
    scores, *rest, _ = amp.explain(lambda x: f(x), dtype="bfloat16")(MATRIX).ops
    assert "attention's scores" in scores.reason and scores.result_dtype == "float32"
    assert any("attention's weights" in op.reason for op in rest)
