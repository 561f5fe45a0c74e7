"""The attention kernels against float32, in both passes."""

import jax
import jax.numpy as jnp
import pytest
from attention_cases import FUSED, UNFUSED, X, by_hand, fusions, hiding, largest_error
from helpers import HALVES, TOLERANCE, error, normal

import jmp_rewrite as amp

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:attention=")]
KERNELS = ["cudnn", "tokamax"]
CASES = {name: FUSED[name][0] for name in FUSED} | {"soft_cap": UNFUSED["soft_cap"][0]}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "name",
    [
        "grouped",
        "window",
        "cross_and_odd",
        "left_padded",
        "additive_hidden_rows",
        "learned_bias",
        "soft_cap",
    ],
)
def test_a_kernel_agrees_with_float32(name, kernel):
    for dtype in HALVES:
        policy = amp.Policy(dtype=dtype, attention=kernel)
        if (row := fusions(CASES[name], policy, X)[0]).kernel is None:
            pytest.skip(row.reason)
        assert largest_error(CASES[name], policy, X) < TOLERANCE[dtype]


def very_negative_scores(x):
    return by_hand(lambda s: jnp.where(x[:, None, None, :, 0] > 0, s - 300, -1e9))(x)


REPORTED_FAULTS = {
    "float32_bias": (CASES["learned_bias"], X),
    "bias_for_each_example": (lambda x: by_hand(lambda s: s + x[:, None])(x), X),
    "mask_at_64_mod_128": (very_negative_scores, normal(0, 2, 192, 128)),
    "mask_at_an_odd_length": (lambda x: hiding(x[:, None, None, :, 0] > 0)(x), X[:, :77]),
}


@pytest.mark.parametrize("name", REPORTED_FAULTS)
def test_auto_is_right_where_kernels_have_been_wrong(name):
    f, x = REPORTED_FAULTS[name]
    assert largest_error(f, amp.Policy(dtype="float16"), x) < 2e-2


def test_per_example_gradients():
    def gradients(f):
        return jax.jit(jax.vmap(jax.grad(lambda x: jnp.sum(f(x) ** 2))))(jnp.stack([X, X[::-1]]))

    f = CASES["left_padded"]
    assert error(gradients(amp.autocast(f, dtype="bf16")), gradients(f)) < TOLERANCE["bfloat16"]
