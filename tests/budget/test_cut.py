"""The values that a backward pass saves are the cheapest ones to save."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmp_rewrite as amp
from jmp_rewrite._backward import cut
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import needed_for

X, W = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(256, 16), (16, 16)])


@pytest.mark.parametrize("seed", range(10))
def test_no_other_set_of_saved_values_is_cheaper(seed):
    rng = np.random.default_rng(seed)

    def sums(*values):
        for _ in range(7):
            values += (jnp.add(*(values[i] for i in rng.integers(len(values), size=2))),)
        return values

    graph = build.build(jax.make_jaxpr(sums)(X, X).jaxpr)
    values, wanted = graph.outputs, graph.outputs[-3:]
    prices = {
        v: cut._Price(rng.uniform(1, 10), rng.uniform(0, 3) if v.node else math.inf) for v in values
    }

    def total(saved):
        nodes = needed_for(wanted, saved)
        read = {*wanted, *(v for node in nodes for v in node.inputs)} - set(saved)
        return sum(prices[v].saving for v in saved) + sum(prices[v].recomputing for v in read)

    subsets = (s for n in range(len(values) + 1) for s in itertools.combinations(values, n))
    assert total(cut._minimum_cut(prices, wanted)) == pytest.approx(min(map(total, subsets)))


def saved_per_element(f):
    """Of a value between two products, besides the first product's operands."""
    loss = amp.autocast(lambda x, w: (f(x @ w) @ w).sum(), dtype="bfloat16")
    rows = amp.explain(jax.grad(loss, (0, 1)))(X, W).saved
    return sum(row.bytes for row in rows) // X.size - 2


@pytest.mark.parametrize(
    ("f", "size"),
    [
        (jax.nn.relu, 2),  # The next product's operand, which has the mask too.
        (lambda y: jnp.sin(jnp.tanh(y) * y) * jnp.cos(y), 4),  # That, and the first one's result.
    ],
    ids=["relu", "a_long_chain"],
)
def test_elementwise_ops_save_nothing_of_their_own(f, size):
    assert saved_per_element(f) == size


def test_an_operand_is_not_made_again_from_float32():
    """That would move more than holding it is worth."""
    loss = amp.autocast(lambda x, w: (jnp.sin(x) @ w).sum(), dtype="bfloat16")
    rows = amp.explain(jax.grad(loss, (0, 1)))(X, jax.ShapeDtypeStruct((16, 1024), "float32")).saved
    assert 2 * X.size in [row.bytes for row in rows]
