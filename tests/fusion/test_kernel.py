"""The CUDA path, executed: on a stand-in for cuDNN, and under `pytest -m gpu` on cuDNN itself."""

import contextlib
import re

import cudnn_on_cpu
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import error, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp

pytestmark = pytest.mark.filterwarnings("error:.*failed a trial")
POLICY = amp.Policy(dtype="float16")
LENGTHS = np.int32([32, 20, 7, 0])
RIGHT = (np.arange(32) < LENGTHS[:, None])[:, None, None]


@pytest.fixture(scope="module", params=["stand-in", pytest.param("cudnn", marks=pytest.mark.gpu)])
def installed(request):
    is_real = request.param == "cudnn" and jax.default_backend() == "gpu"
    with contextlib.nullcontext() if is_real else cudnn_on_cpu.installed(most_rows=127) as calls:
        yield calls


@pytest.fixture
def calls(installed):
    """What the stand-in was asked for, apart from trials. On a GPU it is always empty."""
    if installed is not None:
        installed.clear()
    return [] if installed is None else installed


def qkv(*batch, rows=32, keys=None, key_heads=4):
    batch = batch or (4,)
    shapes = [(*batch, rows, 4, 16), *[(*batch, keys or rows, key_heads, 16)] * 2]
    return [normal(seed, *shape) for seed, shape in enumerate(shapes)]


def attention(edit):
    def f(q, k, v, *rest):
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = edit(jnp.einsum("bthd,bshd->bhts", q, k) / 4, *rest)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    return f


def tri(s):
    return jnp.tri(*s.shape[2:], dtype=bool)


causal = attention(lambda s, mask=True: jnp.where(tri(s) & mask, s, -1e9))
masked = attention(lambda s, mask: jnp.where(mask, s, -1e9))
by_lengths = attention(
    lambda s, n: jnp.where(tri(s) & (jnp.arange(32) < n[:, None, None, None]), s, -1e9)
)


def both_passes(f):
    def run(*args):
        out, pull_back = jax.vjp(lambda *x: f(*x, *args[3:]), *args[:3])
        return out, *pull_back(jnp.cos(3 * lax.stop_gradient(args[0])))

    return run


def check(f, *args, outer=both_passes, compile=jax.jit):
    half = amp.autocast(f, policy=POLICY)
    actual = compile(outer(half))(*args)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(outer(f))(*args)
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert error(a, e) < 4e-3
    assert "attention_forward" in str(jax.make_jaxpr(outer(half))(*args))


def ran_both_passes(calls):
    return jax.default_backend() == "gpu" or {call.backward for call in calls} == {False, True}


# Each with whether the kernel needs a dense mask for it.
CASES = {
    "causal": (causal, qkv(), False),
    "odd": (attention(lambda s: s), qkv(rows=33, keys=17), False),
    "window_odd": (
        lambda *x: jax.nn.dot_product_attention(*x, is_causal=True, local_window_size=(4, 0)),
        qkv(rows=33),
        False,
    ),
    "lengths": (by_lengths, [*qkv(), LENGTHS], False),
    "any_mask_of_keys": (masked, [*qkv(), normal(3, 4, 1, 1, 32) > 0], False),
    "minus_infinity": (
        attention(lambda s, mask: s + jnp.where(mask, 0, -jnp.inf)),
        [*qkv(), RIGHT | (np.arange(32) == 0)],
        False,
    ),
    "one_minus_integers": (
        attention(lambda s, mask: s - 1e30 * (1.0 - mask)),
        [*qkv(), np.int32(RIGHT)],
        False,
    ),
    "left_padded": (causal, [*qkv(), RIGHT[..., ::-1]], True),
    "for_each_head_odd": (masked, [*qkv(rows=33, key_heads=2), normal(3, 4, 4, 33, 33) > 0], True),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_masks(calls, name):
    f, args, is_dense = CASES[name]
    check(f, *args)
    assert ran_both_passes(calls) and all(bool(call.bias) == is_dense for call in calls)


def test_repeated_key_heads_go_once(calls):
    check(causal, *qkv(key_heads=2))
    assert all(call.k[2] == 2 for call in calls)


def test_a_mask_never_reaches_it_at_64_mod_128(calls):
    check(masked, *qkv(1, rows=64), normal(3, 1, 1, 64, 64) > 0)
    assert not calls  # They are padded to 128 rows, which the stand-in does not list.


@pytest.mark.parametrize("hidden", [np.nan, 6e4])
@pytest.mark.parametrize("shape", [(1, 1, 1, 32), (1, 1, 32, 32)])
def test_a_hidden_key_does_not_show_through(calls, shape, hidden):
    q, k, v = qkv()
    mask = (normal(3, *shape) > 0).at[..., 0].set(True).at[..., -1].set(False)
    check(masked, jnp.abs(q), k.at[:, -1].set(hidden), v, mask, outer=lambda f: f)


# What the normal form does not cover is found when the program runs.
NOT_EXACT = {
    "a_mild_mask_and_huge_scores": (lambda s, m: s * 4e3 + jnp.where(m, 0, -1e4), RIGHT),
    "a_lost_row_with_large_scores": (lambda s, m: s * 32 + jnp.where(m, 0, -1e9), RIGHT),
    "a_lost_row_under_two_masks": (
        lambda s, m: jnp.where(tri(s), s, -1e4) + jnp.where(m, 0, -1e9),
        RIGHT[..., ::-1],
    ),
    "a_mask_that_is_not_zeros_and_ones": (lambda s, m: s - 1e30 * (1.0 - m), 2 * np.int32(RIGHT)),
}


@pytest.mark.parametrize("name", NOT_EXACT)
def test_plain_ops_take_over(calls, name):
    edit, mask = NOT_EXACT[name]
    q, k, v = (jnp.round(8 * x) / 8 for x in qkv())  # So that float16 holds them.
    check(attention(edit), q, k, v, mask, outer=lambda f: f if "huge" in name else both_passes(f))


TRANSFORMS = {
    "scan_of_checkpoint": lambda f: both_passes(
        lambda q, *rest: lax.scan(
            lambda q, _: (q + jax.checkpoint(f)(q, *rest), None), q, length=2
        )[0]
    ),
    "vmap_of_the_mask": lambda f: (
        lambda *x: jax.vmap(lambda m: both_passes(f)(*x[:3], m))(jnp.stack([x[3], ~x[3]]))
    ),
    "many_cotangents": lambda f: jax.jacrev(lambda *x: f(*x)[0, -1, 0, :2]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(calls, name):
    check(causal, *qkv(), RIGHT, outer=TRANSFORMS[name])
    assert ran_both_passes(calls)


def test_eager(calls):
    check(causal, *qkv(), compile=lambda f: f)
    assert ran_both_passes(calls)


def test_a_batch_that_vmap_makes_too_large_is_split(calls):
    x = jax.ShapeDtypeStruct((256, 256, 16, 1, 16), "float32")
    jax.jit(jax.vmap(both_passes(amp.autocast(causal, policy=POLICY)))).lower(x, x, x).compile()
    assert ran_both_passes(calls) and all(call.q[0] == 2**15 for call in calls)


def mesh_of(shape, kind=AxisType.Auto):
    if len(jax.devices()) < 4:
        pytest.skip("needs four devices")
    return jax.make_mesh(shape, ("x", "y"), (kind,) * 2, devices=jax.devices()[:4])


def placed(mesh, specs, args):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch_and_grouped_heads(calls, kind):
    mesh = mesh_of((2, 2), AxisType.Auto if kind is AxisType.Manual else kind)
    specs = (*[P("x", None, "y")] * 3, P("x"))
    args = placed(mesh, specs, [*qkv(key_heads=2), RIGHT[..., ::-1]])
    f = lambda q, k, v, mask: jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)
    if kind is AxisType.Manual:
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=specs[0])

    def compile(step):
        compiled = jax.jit(step).lower(*args).compile()
        assert not re.search(r" (all-[\w-]+|collective-permute)\(", compiled.as_text())
        return compiled

    with jax.set_mesh(mesh):
        check(f, *args, compile=compile)
    assert ran_both_passes(calls) and all(call.q == (2, 32, 2, 16) for call in calls)


def test_sharded_queries_share_one_key_head(calls):
    args = placed(mesh_of((2, 2)), [P("x", None, "y"), P("x"), P("x")], qkv(key_heads=1))
    check(causal, *args)
    assert ran_both_passes(calls) and all(call.q == (2, 32, 2, 16) for call in calls)


def test_vmap_keeps_a_batch_sharded(calls):
    args = placed(mesh_of((4, 1)), [P(None, "x")] * 3, qkv(3, 4))
    check(causal, *args, outer=lambda f: jax.vmap(both_passes(f)))
    assert ran_both_passes(calls) and all(call.q[0] == 3 for call in calls)


@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
def test_a_partly_manual_mesh(calls, shape):
    mesh = mesh_of(shape)
    mapped = lambda f: jax.shard_map(
        f, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}
    )
    check(causal, *placed(mesh, [P("x")] * 3, qkv()), outer=lambda f: both_passes(mapped(f)))
    assert ran_both_passes(calls) or shape[1] > 1  # JAX cannot partition a kernel there.


@pytest.mark.parametrize("devices", [1, 2])
def test_an_abstract_mesh(calls, devices):
    sharding = NamedSharding(jax.sharding.AbstractMesh((devices,), ("x",)), P("x"))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in qkv()]
    step = jax.jit(both_passes(amp.autocast(causal, policy=POLICY)))
    platform = "cuda" if jax.default_backend() == "gpu" else "cpu"
    text = step.trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
    assert ran_both_passes(calls) if devices == 1 else "dot_general" in text
