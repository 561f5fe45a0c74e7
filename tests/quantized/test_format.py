"""Codes and scales against NumPy, and the files that hold them."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import error, normal

import jmp_rewrite as amp
from jmp_rewrite._quantized import loading
from jmp_rewrite._quantized.codes import Layout

BITS = pytest.mark.parametrize("bits", [8, 4])
TOLERANCE = {8: 0.01, 4: 0.085}  # For normal weights. NF4 gives 0.092.
RELEASED = Path(__file__).parents[1] / "released/quantized"


def quantized(w, bits, spec="ti,io->to"):
    sizes = dict(zip(spec.split("->")[0].split(",")[1], w.shape, strict=True), t=8)
    x = jax.ShapeDtypeStruct([sizes[a] for a in spec.split(",")[0]], jnp.float32)

    def f(w, x):
        y = jnp.tanh(jnp.einsum(spec, x, w))
        return y @ jnp.ones((y.shape[-1], 8))

    return amp.quantize_inputs(f, bits=bits)(w, x)[0]


def as_documented(q):
    codes, scales = (np.moveaxis(np.asarray(x, float), q.axis, -1) for x in (q.codes, q.scales))
    if q.bits == 4:
        c = np.stack([codes % 16, codes // 16], -1).reshape(*codes.shape[:-1], -1) - 8
        codes = c * (100 + c * c)
    values = codes * np.repeat(scales, codes.shape[-1] // scales.shape[-1], -1)
    return np.moveaxis(values[..., : q.length], -1, q.axis)


@pytest.mark.sweep
@BITS
@pytest.mark.parametrize("length", [64, 67, 201, 200, 576, 1031])
def test_any_length_is_small_accurate_and_as_documented(length, bits):
    w = normal(length, length, 64)
    q = quantized(w, bits)
    assert (q.shape, q.bits) == (w.shape, bits) and 8 * q.nbytes / w.size <= {8: 8.3, 4: 4.6}[bits]
    np.testing.assert_array_equal(amp.dequantize(q), as_documented(q))
    assert error(amp.dequantize(q), w) < TOLERANCE[bits] * (1.1 if length % 2 else 1)


def test_an_odd_group_is_padded_alike_for_arrays_tracers_and_shapes():
    w, layout = normal(0, 8, 67), Layout.of((8, 67), 8, [1], mixed=True)
    quantize = lambda w: loading.quantize(w, layout, "w", lambda count: None)
    shape = jax.eval_shape(lambda: w)
    results = quantize(w), jax.eval_shape(quantize, w), quantize(shape)
    assert [q.codes.shape for q in results] == [(8, 68)] * 3


@BITS
def test_values_at_the_ends_of_the_range(bits):
    sizes = jnp.array([0, 1e-25, 1e-8, 1, 1e6, 1e30, 1e37, 1])
    w = normal(0, 512, 8) * sizes
    found = np.asarray(amp.dequantize(quantized(w, bits)), float)
    assert not found[:, 0].any()
    for column in range(1, 8):
        assert error(found[:, column], w[:, column]) < TOLERANCE[bits]


@BITS
def test_zeros_stay_zero(bits):
    w = jnp.maximum(normal(0, 128, 64), 0)
    assert not np.asarray(amp.dequantize(quantized(w, bits)))[np.asarray(w == 0)].any()


@pytest.mark.sweep
@BITS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_mapped_file_is_read_in_blocks(bits, dtype, tmp_path, monkeypatch, capsys):
    w = normal(0, 3, 64, 101).astype(dtype)
    whole = jax.jit(lambda w: quantized(w, bits, "eti,eio->eto"))(w)
    np.asarray(w).tofile(tmp_path / "w")
    reads = []

    class Watched(np.memmap):
        def __getitem__(self, index):
            reads.append((block := np.asarray(super().__getitem__(index))).size)
            return block

    monkeypatch.setattr(loading, "_BLOCK", 2048)
    parts = quantized(Watched(tmp_path / "w", w.dtype, "r", shape=w.shape), bits, "eti,eio->eto")
    assert max(reads) <= 2048 < sum(reads) < 1.1 * w.size
    assert error(amp.dequantize(parts), amp.dequantize(whole)) < 0.005
    assert "quantizing: 100%" in capsys.readouterr().err


@BITS
def test_orbax_restores_into_the_result_for_shapes(bits, tmp_path):
    import orbax.checkpoint as ocp

    w = normal(0, 201, 64)
    saved, target = (quantized(x, bits) for x in (w, jax.eval_shape(lambda: w)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "w", {"w": saved})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "w", {"w": target})["w"]
    np.testing.assert_array_equal(amp.dequantize(restored), amp.dequantize(saved))
    assert amp.dequantize(target).shape == w.shape


@BITS
@pytest.mark.parametrize("name", ["matrix", "awkward", "heads"])
def test_released_arrays_open(name, bits):
    stored = np.load(RELEASED / f"{name}_{bits}.npz")
    shape = jax.ShapeDtypeStruct(stored["values"].shape, jnp.float32)
    target = quantized(shape, bits, str(stored["product"]))
    leaves = stored["codes"], stored["scales"].view(jnp.bfloat16)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(target)] == [
        (x.shape, x.dtype) for x in leaves
    ]
    restored = dataclasses.replace(target, codes=leaves[0], scales=leaves[1])
    np.testing.assert_array_equal(amp.dequantize(restored), stored["values"])
