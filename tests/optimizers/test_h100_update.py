"""What XLA makes of the update for an H100. Nothing here runs on one."""

import jax
import optax
import pytest
from optimizers.runs import BF16, both

from benchmarks import h100, optimizer_cost

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not h100.available(), reason="needs the h100 extra"),
]


@pytest.mark.parametrize("bits", [24, 32])
def test_unpacking_updating_and_packing_fuse(bits):
    adamw = optax.adamw(1e-5)
    ours = optimizer_cost.measure(both(adamw, bits), BF16)
    assert ours.moved < 0.7 * optimizer_cost.measure(adamw, "float32").moved
    assert ours.temporary < 0.25  # Bytes a weight. One float32 moment would take 4.


def test_init_holds_no_float32_weights_or_moments():
    params = jax.ShapeDtypeStruct((32, 4096, 4096), BF16)
    assert h100.cost_of(both(optax.adamw(1e-5)).init, params).temp_bytes < params.size / 2
