"""What XLA makes of a rewritten train step for an H100. Nothing here runs on one."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jmp_rewrite as amp
from benchmarks import bytes_sent, h100, steps
from benchmarks.models import GPT, DenseNet, ResNet, UNet, layers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not h100.available(), reason="needs the h100 extra"),
]

# The same step compiles to 1.10 with JAX 0.10.2, and to 1.06 with 0.12.1.
GPT_TRAFFIC = 1.11 if jax.__version_info__ < (0, 12) else 1.08
SHORT_GPT = GPT(layers=2, vocabulary=1024, length=256, batch_size=32)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def train_step(loss, optimizer, scale):
    def step(params, state, batch):
        grads = jax.grad(amp.scaled(loss, state) if scale else loss)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def cost(loss, params, batch, scale):
    optimizer = amp.with_loss_scaling(optax.adamw(1e-3)) if scale else optax.adamw(1e-3)
    state = jax.eval_shape(optimizer.init, params)
    step = train_step(loss, optimizer, scale)
    return h100.cost(h100.compile(step, params, state, batch, donate=(0, 1)))


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_every_library_call_has_half_operands(dtype, name):
    def loss(params, images):
        x = images + lax.conv(images, params["conv"], (1, 1), "SAME")
        x = x.reshape(8, 64, 256).mT
        x = x + jax.nn.softmax(x @ x.mT) @ jax.nn.gelu(x @ params["dense"])
        return jnp.mean(x**2)

    params = {"conv": shaped(64, 64, 3, 3), "dense": shaped(64, 64)}
    step = cost(amp.autocast(loss, dtype=dtype), params, shaped(8, 64, 16, 16), dtype == "float16")
    assert step.product_dtypes == {name: 11}


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
def test_no_activation_or_cotangent_is_written_in_float32(activation):
    def loss(params, x):
        x = layers.conv(params["conv"], x, None)
        for _ in range(2):
            h = activation(layers.BatchNorms(None, None)(params["norm"], x))
            x = x + layers.conv(params["conv"], h, None)
        return layers.conv(params["conv"], x, None).sum()

    new = layers.Initializer(None)
    params = {"conv": new.conv(3, 64, 64), "norm": new.norm(64)}
    gradient = jax.grad(amp.autocast(loss, dtype="bfloat16"))
    kernels = h100.cost_of(gradient, params, shaped(32, 56, 56, 64)).kernels
    written = {shape for kernel in kernels for shape in kernel.results}
    assert "bf16[32,56,56,64]" in written and "f32[32,56,56,64]" not in written


@pytest.mark.parametrize(
    ("model", "temp", "moved"),
    [
        (SHORT_GPT, 0.97, GPT_TRAFFIC),
        (ResNet(depths=(2,), image_size=112), 0.86, 0.96),
        (DenseNet(depths=(4,)), 1.0, 1.05),
        (UNet(), 1.1, 1.1),
    ],
    ids=["transformer", "resnet", "densenet", "unet"],
)
def test_memory_and_traffic_against_casting_by_hand(model, temp, moved):
    ours, by_hand = (
        h100.cost_of(steps.build(model, "grad", variant).run, *model.shapes())
        for variant in ("autocast-bf16", "by-hand")
    )
    # A product that was lost would pass for a gain.
    assert ours.product_dtypes["bf16"] >= 0.9 * by_hand.product_dtypes["bf16"] > 0
    assert ours.product_dtypes.total() >= by_hand.product_dtypes.total()
    assert ours.temp_bytes <= temp * by_hand.temp_bytes
    # Where no kernel takes attention, each score is written and read with two more bytes.
    scores = model.layers * model.batch_size * model.heads * 256**2 if model is SHORT_GPT else 0
    assert ours.moved_bytes - 4 * scores <= moved * by_hand.moved_bytes


def test_loss_scaling_reads_the_gradients_at_most_once_more():
    @amp.autocast(dtype="float16")
    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return x.mean()

    params, batch = [shaped(2048, 2048)] * 2, shaped(64, 2048)
    extra = (
        cost(loss, params, batch, True).moved_bytes - cost(loss, params, batch, False).moved_bytes
    )
    assert extra <= 4 * sum(w.size for w in params) + 2**14  # And the scalars.


@pytest.mark.parametrize("layout", bytes_sent.LAYOUTS)
def test_sharding_sends_no_more_than_by_hand(layout):
    ours, by_hand = bytes_sent.against_hand_casting(layout, width=256)
    assert 0 < ours <= 1.01 * by_hand


@pytest.mark.parametrize("triton", [False, True])
def test_every_eligible_product_compiles_to_float8(triton):
    def loss(ws, x):
        q, k, v = (x @ w for w in ws[:3])  # XLA would merge these three.
        return jnp.mean(((jax.nn.gelu(q) * k + v) @ ws[3][:, :64]) ** 2)

    step = jax.grad(amp.autocast(loss, dtype="float8"), (0, 1))
    with h100.as_default_device():
        options = h100.COST_ONLY | {"xla_gpu_enable_triton_gemm": triton}
        text = h100.compile(step, [shaped(2048, 2048)] * 4, shaped(1024, 2048), **options).as_text()
    dtypes = dict(re.findall(r"%(\S+) = (\w+)\[", text))
    calls = re.findall(
        r' dot\(%(\S+), %([^\s)]+)|custom-call\(%(\S+), %([^\s,)]+).*"__cublas', text
    )
    in_float8 = [all(dtypes[name].startswith("f8") for name in call if name) for call in calls]
    assert in_float8.count(True) >= 3 and in_float8.count(False) == 3  # The output layer's.
