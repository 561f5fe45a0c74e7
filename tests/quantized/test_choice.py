"""Which arrays `quantize_inputs` picks, along which axes, and what it refuses."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import pytest
from helpers import error, normal
from jax import lax
from quantized.model import PARAMS, TOKENS, formats, model, with_up

import jmp_rewrite as amp

each = pytest.mark.parametrize
OUTPUTS = jnp.logspace(-3, 3, 96)  # A group that crossed output channels would lose the small ones.
NHWC = ("NHWC", "HWIO", "NHWC")
LAYOUTS = {
    "transposed": (lambda w, x: x @ w.T, (96, 128), 0, (8, 128)),
    "heads": (lambda w, x: jnp.einsum("thd,hdo->to", x, w), (6, 32, 96), 2, (8, 6, 32)),
    "merged heads": (lambda w, x: x @ w.reshape(-1, 96), (6, 32, 96), 2, (8, 192)),
    "experts": (lambda w, x: jax.vmap(jnp.inner)(x, w), (4, 96, 64), 1, (4, 8, 64)),
    "chosen experts": (lambda w, x: x @ w[jnp.array([1, 3])], (4, 64, 96), 2, (8, 64)),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([3, 5])), (2, 64, 96), 2, (8, 64)),
    "stacked last": (lambda w, x: x @ w[..., 1], (64, 96, 3), 1, (8, 64)),
    "mapped": (lambda w, x: lax.map(lambda w: x @ w.T, w), (3, 96, 64), 1, (8, 64)),
    "joined": (lambda w, x: x @ jnp.concatenate([w, w]), (64, 96), 1, (8, 128)),
    "convolution": (
        lambda w, x: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC),
        *((3, 3, 32, 96), 3, (1, 4, 4, 32)),
    ),
}


@pytest.mark.sweep
@each(("bits", "tolerance"), [(8, 0.012), (4, 0.1)])
@each("name", LAYOUTS)
def test_groups_lie_along_the_summed_axes(name, bits, tolerance):
    product, shape, axis, inputs = LAYOUTS[name]
    w = normal(0, *shape) * jnp.expand_dims(OUTPUTS, range(1, len(shape) - axis))
    f = lambda w, x: jnp.tanh(product(w, x) / OUTPUTS) @ jnp.ones((96, 8))
    q, x = amp.quantize_inputs(f, bits=bits)(w, normal(1, *inputs))
    assert q.bits == bits and 8 * q.nbytes / w.size <= {8: 8.3, 4: 4.6}[bits]
    assert error(product(amp.dequantize(q), x) / OUTPUTS, product(w, x) / OUTPUTS) < tolerance


def test_a_flat_vector_of_weights_gets_groups_in_8_bits_too():
    f = lambda w, x: x @ w.reshape(96, 64).T
    w = (normal(0, 96, 64) * OUTPUTS[:, None]).ravel()
    q, x = amp.quantize_inputs(f)(w, normal(1, 8, 64))
    assert error(f(amp.dequantize(q), x) / OUTPUTS, f(w, x) / OUTPUTS) < 0.012


SHAPES = jax.eval_shape(lambda: PARAMS)
CHOSEN = {"head": 8, "layers/down": 4, "layers/up": 4, "table": 8}


@each("dtype", [None, jnp.bfloat16], ids=["float32 code", "half code"])
def test_tables_and_output_layers_keep_8_bits(dtype):
    f = lambda p, tokens: model(jax.tree.map(lambda x: x.astype(dtype or x.dtype), p), tokens)
    assert formats(amp.quantize_inputs(f, bits=4)(SHAPES, TOKENS)[0]) == CHOSEN


def test_backward_products_do_not_choose_the_axes():
    loss = amp.autocast(lambda shift, p: model(p, TOKENS, shift).sum(), dtype="float16")
    picked = lambda f: amp.quantize_inputs(f, 1, bits=4)(jnp.zeros(64), SHAPES)[1]
    assert picked(jax.grad(loss))["layers"] == picked(loss)["layers"]
    assert formats(picked(loss)) == CHOSEN


@each("imported", ["jax", "flax.nnx"])  # Arguments are searched for NNX objects once it is loaded.
def test_a_tied_table_stays_one_array(imported):
    importlib.import_module(imported)
    f = lambda p, tokens: model(p | dict(head=p["head"].T), tokens)
    small, _ = amp.quantize_inputs(f, bits=4)(PARAMS | dict(head=PARAMS["table"]), TOKENS)
    assert small["head"] is small["table"] and small["table"].scales.shape == (100, 1)


@each("half", [False, True], ids=["float32 code", "half code"])
def test_explain_gives_each_format_and_why_one_was_left_alone(half):
    def f(p, rows):
        p = jax.tree.map(lambda x: x.astype(jnp.bfloat16), p) if half else p
        x = jnp.tanh((p["features"][rows] - 2000) @ p["first"])
        cache = p["cache"].at[0].set(x[0])
        gates = lax.top_k(jax.nn.softmax(x @ p["router"]), 2)[1]
        return gates, cache, x @ cache.T, x @ p["dense"] @ p["kept"] + p["bias"][0], p["returned"]

    names = ["features", "first", "cache", "router", "dense", "kept", "bias", "returned", "unread"]
    p = dict.fromkeys(names, jax.ShapeDtypeStruct((64, 64), jnp.float32))
    args = amp.quantize_inputs(f, bits=4, keep="kept")(p, TOKENS)
    report = amp.explain(f, dtype="bfloat16")(*args)
    rows = {row.path: f"{row.bits} bits: {row.reason}" for row in report.weights}
    expected = dict(features="raw features", cache="as a cache", router="as a router's")
    expected |= dict(dense="4 bits: a scale for each 32", kept="could be", bias="add reads it")
    expected |= dict(returned="returns it", unread="no product")
    assert {name: rows[name] for name, why in expected.items() if why not in rows[name]} == {}
    assert "4.50 bits a weight" in str(report)


def test_only_the_named_arguments_change():
    args = amp.quantize_inputs(lambda a, b, *, x: x @ a @ b, -1)(
        *[normal(0, 64, 64)] * 2, x=normal(1, 64, 64)
    )
    assert [isinstance(x, amp.Quantized) for x in args] == [False, True, False]


def test_quantizing_again_and_casting_leave_a_quantized_alone():
    small, _ = amp.quantize_inputs(model, bits=4, keep="*/down")(SHAPES, TOKENS)
    assert formats(amp.quantize_inputs(model)(small, TOKENS)[0]) == CHOSEN | {"layers/down": 8}
    cast, _ = amp.cast_inputs(model, dtype="float16")(small, TOKENS)
    assert cast["table"] == small["table"] and cast["layers"]["down"].dtype == jnp.float16


def test_it_warns_if_there_is_nothing_to_quantize():
    with pytest.warns(UserWarning, match="nothing to quantize in argnums=1"):
        amp.quantize_inputs(model, 1)(SHAPES, TOKENS)


@each(
    ("options", "up", "message"),
    [
        (dict(bits=3), 0, "bits must be 8 or 4"),
        (dict(keep=["*donw*"]), 0, r"'\*donw\*' matches no array.*layers/up"),
        (dict(argnums=2), 0, "argnums=2"),
        (dict(), jnp.nan, r"\['up'\] has a value that is not finite"),
        (dict(bits=4), jnp.inf, r"\['up'\] has a value that is not finite"),
    ],
)
def test_bad_input(options, up, message):
    with pytest.raises(ValueError, match=message):
        amp.quantize_inputs(model, **options)(
            with_up(PARAMS["layers"]["up"].at[1, 2, 3].add(up)), TOKENS
        )


def test_misuse_names_the_array():
    small, _ = amp.quantize_inputs(model, bits=4)(PARAMS, TOKENS)
    half, up = amp.autocast(model, dtype="bfloat16"), small["layers"]["up"]
    for changes in dict(codes=up.codes.astype("int8")), dict(scales=up.scales.astype("float16")):
        with pytest.raises(TypeError, match=r"\['up'\] is a Quantized with .* has cast them"):
            half(with_up(dataclasses.replace(up, **changes)), TOKENS)
    with pytest.raises(ValueError, match=r"\['up'\] is a Quantized whose codes"):
        half(with_up(jax.tree.map(lambda x: x.mT, up)), TOKENS)
    with pytest.raises(TypeError, match=r"\['up'\] is a Quantized, which has no gradient"):
        jax.grad(lambda up: half(with_up(up), TOKENS).sum(), allow_int=True)(up)
    with pytest.raises(TypeError, match="not through a closure"):
        amp.autocast(lambda x: x @ up, dtype="bfloat16")(jnp.ones(64))
