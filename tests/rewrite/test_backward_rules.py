"""Each rule of the backward pass leaves its mark on the program. `test_h100.py` has the gains."""

import jax
import jax.numpy as jnp
import pytest
from helpers import equations

import jmp_rewrite as amp
from jmp_rewrite._backward import cut

X, W, B = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(256, 16), (16, 16), (16,)])


class Gradient:
    def __init__(self, f):
        loss = amp.autocast(lambda *args: f(*args).sum(), dtype="bfloat16")
        self.equations = equations(jax.grad(loss, (0, 1, 2)), X, W, B)
        self.makers = {v: eqn for eqn in self.equations for v in eqn.outvars}

    def named(self, name):
        return [eqn for eqn in self.equations if eqn.primitive.name == name]

    def chain(self, eqn, length):
        """The ops that lead to an equation's first operand, latest first."""
        maker = self.makers.get(eqn.invars[0])
        return [maker.primitive.name, *self.chain(maker, length - 1)] if maker and length else []


def norm(x, b):
    return (x - x.mean(0)) * b + b


def test_a_cotangent_is_masked_in_half():
    gradient = Gradient(lambda x, w, b: jax.nn.relu(norm(x @ w, b)) @ w)
    assert [eqn.outvars[0].aval.dtype for eqn in gradient.named("select_n")] == ["bfloat16"]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w, b: jnp.tanh(x @ w + b) @ w,
        lambda x, w, b: jax.nn.silu(norm(x @ w, b)) @ w,
    ],
    ids=["for_a_product_too", "waiting_for_a_norm"],
)
def test_a_bias_sums_a_half_cotangent_that_is_in_memory_anyway(f):
    gradient, cast = Gradient(f), "convert_element_type"
    chains = [gradient.chain(eqn, 3) for eqn in gradient.named("reduce_sum")]
    assert [cast, "optimization_barrier", cast] in chains


@pytest.mark.parametrize(
    ("pinned", "f"),
    [
        (True, lambda x, w, b: jnp.square(x @ w + b)),
        (True, lambda x, w, b: jnp.sin(jnp.tanh(x + b))),
        (False, lambda x, w, b: jnp.square(x + b)),
    ],
    ids=["computed", "an_input_of_a_costly_op", "an_input"],
)
def test_xla_cannot_merge_a_recomputation_with_the_forward_pass(pinned, f):
    barriers = Gradient(f).named("optimization_barrier")
    assert any([v.aval.shape for v in eqn.invars] == [X.shape] for eqn in barriers) == pinned


@pytest.mark.parametrize(
    ("before", "read_off"),
    [(norm, "add"), (jnp.add, "convert_element_type")],
    ids=["the_norm_that_is_recomputed_anyway", "the_half_result"],
)
def test_where_a_relus_mask_comes_from(before, read_off):
    gradient = Gradient(lambda x, w, b: jax.nn.relu(before(x @ w, b)) @ w)
    assert [gradient.chain(eqn, 1) for eqn in gradient.named("gt")] == [[read_off]]


def test_a_budget_limits_how_many_operands_are_written_again(monkeypatch):
    def saved():
        def loss(x, w):
            for _ in range(12):
                x = jax.nn.gelu(x @ w)
            return (x @ w).sum()

        step = jax.grad(amp.autocast(loss, dtype="bfloat16"), (0, 1))
        return sum(row.bytes for row in amp.explain(step)(X, W).saved)

    found = [saved()]
    for share in (0, 1e9):
        monkeypatch.setattr(cut, "_EXTRA_TRAFFIC", share)
        found.append(saved())
    usual, recomputing_none, recomputing_all = found
    assert recomputing_all < usual < recomputing_none
