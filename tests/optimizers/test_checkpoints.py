"""A run resumes bit for bit, and what users have stored keeps opening.

`released/half_weights/` stands for their checkpoints, so it is never written again.
"""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import error
from optimizers.runs import BF16, HALF, assert_same_bits, both, drifting, run, step

import jmp_rewrite as amp
from jmp_rewrite._optimizers import blocks, codes

STORED = Path(__file__).parent.parent / "released" / "half_weights"


def test_a_run_resumes_from_orbax_bit_for_bit(tmp_path):
    import orbax.checkpoint as ocp

    optimizer = amp.with_loss_scaling(both(optax.adamw(1e-3), bits=24))
    target = HALF, optimizer.init(HALF)
    grads = jax.tree.map(lambda g: g[0], drifting(1))
    advance = jax.jit(lambda params, state: step(optimizer, params, state, grads))
    halfway = advance(*advance(*target))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", target)
    assert_same_bits(restored, halfway)
    assert_same_bits(advance(*jax.device_get(restored)), advance(*halfway))


def stored_run(bits):
    from flax import serialization

    optimizer = both(optax.adamw(1e-3), bits)
    params = {"w": np.zeros((8, 128), BF16), "scale": np.zeros(8, np.float32)}
    target = params, jax.eval_shape(optimizer.init, params)
    restored = serialization.from_bytes(target, (STORED / f"adamw_{bits}.msgpack").read_bytes())
    assert jax.eval_shape(lambda: restored) == jax.eval_shape(lambda x: x, target)
    return optimizer, *restored, np.load(STORED / f"adamw_{bits}.npz")


def decode_as_documented(packed):
    """The formula in docs/half-weights.md."""
    code, scale = packed.codes["w"].astype(int), packed.scales["w"].astype(int)
    scale = np.kron(scale, np.ones(np.floor_divide(code.shape, scale.shape), int))
    lowest, k = scale >> 8, scale & 255
    e, m = np.abs(code) >> k, np.abs(code) % 2**k
    return np.sign(code) * 2.0 ** (lowest + np.maximum(e, 1) - 127) * ((e > 0) + m / 2**k)


@pytest.mark.parametrize("bits", [24, 32])
def test_a_stored_state_means_the_same(bits):
    _, params, state, expected = stored_run(bits)
    assert_same_bits(amp.master_weights(params, state)["w"], expected["weights"])
    for name in ("mu", "nu"):
        packed = getattr(state.inner_state.inner_state[0], name)
        assert_same_bits(codes.unpack(packed.codes["w"], packed.scales["w"]), expected[name])
        np.testing.assert_array_equal(decode_as_documented(packed), expected[name])


def test_a_stored_state_resumes():
    optimizer, params, state, expected = stored_run(24)
    gradients = {"w": expected["next_gradients"], "scale": np.ones((1, 8), np.float32)}
    weights = amp.master_weights(*run(optimizer, params, gradients, state))["w"]
    assert (
        error(weights - expected["weights"], expected["next_weights"] - expected["weights"]) < 1e-2
    )


def test_scales_keep_their_shapes():
    for shape, expected in json.loads((STORED / "scale_shapes.json").read_text("utf-8")):
        assert blocks.grid(tuple(shape)) == tuple(expected)
