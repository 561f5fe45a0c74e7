"""Half matmuls get a fast form on a CPU, with the same values, and nothing else changes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HALVES, TOLERANCE, as_planned, equations, error, normal, products
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp
from jmp_rewrite._compat.stablehlo import CPU_MULTIPLIES_BFLOAT16
from jmp_rewrite._kernels import cpu_extension, product_forms

needs_kernel = pytest.mark.skipif(not cpu_extension.available(), reason="it is not built")
W, ROW, ROWS = normal(0, 256, 320, scale=0.06), normal(1, 1, 256), normal(2, 9, 256)


def half(fun, dtype="bfloat16"):
    return amp.autocast(fun, dtype=dtype, half_inputs=True)


def model(w, x):
    return jnp.sin(jnp.tanh(x @ w) @ w.T).sum()


def compiled(fun, *args):
    return jax.jit(fun).lower(*args).compile()


def kernel_calls(fun, *args):
    return compiled(fun, *args).as_text().count('custom_call_target="jmp_rewrite_matvecs"')


@pytest.fixture
def unmarked(monkeypatch):
    """Calls a function as if no product were ever marked."""

    def call(fun):
        with monkeypatch.context() as patch:
            patch.setattr(product_forms, "marked", lambda primitive, result, *_: result)
            jax.clear_caches()
            result = fun()
        jax.clear_caches()
        return result

    return call


def random_product(rng, rows):
    """A `dot_general` of transposed arrays, with its axes in any order, and the same in NumPy."""
    sizes = dict(b=2, c=3, k=8, l=24, m=rows, n=5, o=72, u=1)
    batch = "bc"[: rng.integers(3)]
    if not batch:
        sizes |= dict(l=40)
    groups = [[batch, "kl", "m"], [batch, *rng.permutation(["kl", "nou"])]]
    shuffled = lambda axes: "".join(rng.permutation(list(axes)))
    stored = ["".join(map(shuffled, group)) for group in groups[:: rng.choice([1, -1])]]
    stored = [shuffled(axes) if rng.random() < 0.15 else axes for axes in stored]
    lhs, rhs = seen = [shuffled(axes) if rng.random() < 0.6 else axes for axes in stored]
    batch, summed = shuffled(batch), shuffled("kl")
    numbers = [[[axes.index(a) for a in group] for axes in seen] for group in (summed, batch)]
    out = batch + "".join(a for a in lhs + rhs if a not in batch + summed)

    def fun(*operands):
        orders = ([old.index(a) for a in new] for old, new in zip(stored, seen, strict=True))
        return lax.dot_general(*map(lax.transpose, operands, orders), numbers)

    arrays = [rng.standard_normal([sizes[a] for a in axes], np.float32) for axes in stored]
    return fun, arrays, f"{stored[0]},{stored[1]}->{out}"


@pytest.mark.parametrize("seed", range(36))
def test_random_products_keep_their_roundings(seed):
    rng, dtype = np.random.default_rng(seed), jnp.dtype(HALVES[seed % 4 == 3])
    fun, arrays, spec = random_product(rng, rows=(1, 3, 9)[seed % 3])
    rounded = [x.astype(dtype) for x in arrays]
    expected = np.einsum(spec, *(x.astype(float) for x in rounded), optimize=True)
    given = rounded if rng.random() < 0.5 else arrays
    ours = amp.autocast(lambda *xs: fun(*xs).astype(jnp.float32), dtype=dtype, half_inputs=True)
    assert error(as_planned(ours)(*given), expected) < 1e-6


@needs_kernel
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (lambda w, x: x @ w, ROW[None]),
        (lambda w, x: x @ w, ROW[0]),
        (lambda w, x: w.T @ x.T, ROW),
        (lambda w, x: w.T @ x.T, ROWS[:8]),
        (lambda w, x: x @ w, ROWS[:4].reshape(2, 2, 256)),
        (lambda w, x: jax.nn.relu(x @ w) @ w.T, ROW),
    ],
)
def test_few_rows_read_the_matrix_where_it_lies(fun, x, stored):
    args = W.astype(stored), x
    assert kernel_calls(half(fun), *args) == len(products(half(fun), *args)) > 0
    assert compiled(half(fun), *args).memory_analysis().temp_size_in_bytes < W.size


@needs_kernel
@pytest.mark.filterwarnings("ignore:autocast rewrote none")
def test_half_code_runs_the_kernel():
    fun, args = lambda w, x: jnp.tanh(x @ w), (jnp.bfloat16(W), jnp.bfloat16(ROW))
    assert kernel_calls(amp.autocast(fun, dtype="bfloat16"), *args) == 1
    assert error(jax.jit(amp.autocast(fun, dtype="bfloat16"))(*args), fun(W, ROW)) < 1e-2


def layer(x, w):
    return x + jnp.tanh(x @ w) @ w.T, None


def scanned(layer, **options):
    return lambda stack, x: lax.scan(layer, x, stack, **options)[0]


def indexed(stack, x):
    """Two of its indices are out of range."""
    step = lambda i, x: jax.jit(layer)(x, lax.dynamic_index_in_dim(stack, i, 0, False))[0]
    return lax.fori_loop(0, len(stack) + 2, step, x)


def in_pairs(stack, x):
    step = lambda x, pair: (x + jnp.tanh(x @ pair[1]) @ pair[0].T, None)
    return lax.scan(step, x, stack.reshape(2, 2, *W.shape))[0]


STACK = normal(3, 4, *W.shape, scale=0.03)
STACK_READERS = {
    "scan": scanned(layer),
    "reversed and unrolled": scanned(layer, reverse=True, unroll=2),
    "calls": scanned(jax.checkpoint(jax.jit(layer))),
    "fori_loop": indexed,
    "slices of slices": in_pairs,
    "a static index": lambda stack, x: layer(x, stack[2])[0],
}


@needs_kernel
@pytest.mark.parametrize(
    ("fun", "stored", "dtype"),
    [(name, "bfloat16", "bfloat16") for name in STACK_READERS]
    + [("calls", "float32", "bfloat16"), ("scan", "float16", "float16")],
)
def test_a_stack_is_read_in_place(fun, stored, dtype):
    fun, stack = STACK_READERS[fun], STACK.astype(stored)
    program = compiled(half(fun, dtype), stack, ROWS[:2])
    assert program.memory_analysis().temp_size_in_bytes < W.size
    assert error(program(stack, ROWS[:2]), fun(STACK, ROWS[:2])) < TOLERANCE[dtype]


@needs_kernel
@pytest.mark.filterwarnings("ignore:autocast rewrote none")
def test_half_code_reads_a_stack_in_place():
    fun, args = STACK_READERS["calls"], (jnp.bfloat16(STACK), jnp.bfloat16(ROW))
    program = compiled(amp.autocast(fun, dtype="bfloat16"), *args)
    assert program.memory_analysis().temp_size_in_bytes < W.size
    assert error(program(*args), fun(STACK, ROW)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    "part",
    [lambda s: s[1, :, 32:], lambda s: s[1:3].reshape(512, 320), lambda s: s[::2].reshape(512, -1)],
    ids=["columns", "two layers", "strided"],
)
def test_other_parts_of_a_stack_are_right(part):
    fun, stack = lambda stack, x: x[:, : len(part(stack))] @ part(stack), jnp.bfloat16(STACK)
    x = jnp.bfloat16(normal(0, 1, 512))
    assert error(as_planned(half(fun))(stack, x), fun(jnp.float32(stack), jnp.float32(x))) < 1e-6


def decode(stack, caches, x, position):
    def step(x, inputs):
        cache = lax.dynamic_update_slice_in_dim(inputs[1], x, position, 0)
        return layer(x + jax.nn.softmax(x @ cache.T) @ cache, inputs[0])[0], cache

    return lax.scan(step, x, (stack, caches))


DECODING = jnp.bfloat16(STACK), jnp.bfloat16(normal(4, 4, 24, 256, scale=0.1)), ROW / 8, 5


def test_a_stack_of_caches_is_not_widened():
    program = compiled(half(decode), *DECODING)
    assert "f32[4,24,256]" not in program.as_text()
    expected = decode(*map(jnp.float32, DECODING[:2]), *DECODING[2:])
    assert error(program(*DECODING), expected) < TOLERANCE["bfloat16"]


def test_decoding_from_a_stack_can_be_inspected():
    assert "4 products" in str(amp.explain(half(decode))(*DECODING))
    assert "Largest" in str(amp.diagnose(half(decode))(*DECODING))


def test_a_stack_of_few_rows_can_be_differentiated():
    loss = lambda stack, x: STACK_READERS["calls"](stack, x).sum()
    actual, expected = (jax.jit(jax.grad(fun))(STACK, ROW) for fun in (half(loss), loss))
    assert error(actual, expected) < TOLERANCE["bfloat16"]


def test_without_the_extension_one_row_is_a_sum(monkeypatch):
    monkeypatch.setattr(cpu_extension, "_extension", None)
    fun = half(lambda w, x: x @ w)
    text = compiled(fun, W, ROW).as_text()
    assert (
        "matvecs" not in re.findall(r'custom_call_target="\w+_(\w+)"', text) and " dot(" not in text
    )
    assert error(as_planned(fun)(W, ROW), fun(W, ROW)) < 1e-6


@pytest.mark.skipif(not CPU_MULTIPLIES_BFLOAT16, reason="XLA widens them all")
@pytest.mark.parametrize(
    "fun",
    [
        lambda w: w.T @ (w + 1),
        lambda w: w @ (3 * w.T + 1),
        lambda w: jax.jit(jnp.matmul)(w.T, w + 1),
        lambda w: (x := w.reshape(4, 64, 320)) @ (x + 1).swapaxes(1, 2),
    ],
)
def test_transposed_operands_are_not_widened(fun):
    text = compiled(half(fun), W).as_text()
    (operands,) = re.findall(r" dot\(%(\S+), %(\S+)\)", text)
    assert all(f"%{name} = bf16[" in text for name in operands)
    assert " slice(" not in text


def second_derivative(fun):
    return lambda w, x: jax.jvp(lambda w: jax.grad(fun)(w, x), [w], [w])[1]


def saving_dots(fun):
    return jax.grad(jax.checkpoint(fun, policy=jax.checkpoint_policies.dots_saveable))


TRANSFORMS = {
    "grad": lambda fun: jax.grad(fun, (0, 1)),
    "jvp": lambda fun: lambda w, x: jax.jvp(fun, [w, x], [w, x])[1],
    "second derivative": second_derivative,
    "checkpoint": saving_dots,
    "vmap": lambda fun: lambda w, x: jax.vmap(jax.grad(fun, 1), (None, 0))(w, jnp.stack([x, -x])),
    "vmap of weights": lambda fun: lambda w, x: jax.vmap(fun, (2, None))(jnp.dstack([w, w / 2]), x),
    "scan": lambda fun: jax.grad(lambda w, x: lax.map(lambda x: fun(w, x), x[None]).sum()),
}


@pytest.mark.sweep
@pytest.mark.parametrize("x", [ROW, ROWS], ids=["one row", "rows"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations(transform, x):
    actual, expected = (jax.jit(transform(fun))(W, x) for fun in (half(model), model))
    assert error(actual, expected) < TOLERANCE["bfloat16"]


def test_a_marked_product_can_be_transposed():
    (actual,) = jax.jit(jax.linear_transpose(half(lambda x: x @ W), ROW))(W[:1])
    assert error(actual, W[:1] @ W.T) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_the_same_program(platform, unmarked):
    def programs():
        steps = [half(model), *(TRANSFORMS[name](half(model)) for name in ("grad", "checkpoint"))]
        traced = [jax.jit(step).trace(W, x) for step in steps for x in (ROW, ROWS)]
        return [t.lower(lowering_platforms=(platform,)).as_text() for t in traced]

    assert product_forms.product_form_p in [eqn.primitive for eqn in equations(half(model), W, ROW)]
    assert programs() == unmarked(programs)


def test_reports_and_an_enclosing_autocast_see_no_mark(unmarked):
    def seen():
        nested = half(jax.grad(half(model)))
        ops = [eqn.primitive.name for eqn in equations(nested, W, ROW)]
        report = amp.explain(jax.grad(half(model)))(W, ROW)
        return str(report), [name for name in ops if name != "product_form"]

    assert seen() == unmarked(seen)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("x", [ROW, ROWS], ids=["one row", "rows"])
def test_sharded_weights_are_not_gathered(x, axis_type, devices):
    mesh = jax.make_mesh((devices,), ("d",), (axis_type,), devices=jax.devices()[:devices])
    fun = half(lambda w, x: jnp.tanh(x @ w.T))
    args = jax.device_put((W.T, x), (NamedSharding(mesh, P("d")), NamedSharding(mesh, P())))
    with jax.set_mesh(mesh):
        program = compiled(fun, *args)
        actual = program(*args)
    assert "all-gather" not in program.as_text() and actual.sharding.shard_shape(actual.shape) == (
        len(x),
        320 // devices,
    )
    assert error(actual, jnp.tanh(x @ W)) < TOLERANCE["bfloat16"]


@needs_kernel
def test_each_device_of_a_shard_map_runs_the_kernel():
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    fun = jax.shard_map(half(lambda x: x @ W), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert kernel_calls(fun, ROWS[:4]) == 1
    assert error(jax.jit(fun)(ROWS[:4]), ROWS[:4] @ W) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("platforms", "rows"), [(["cpu"], "1"), (["cpu", "cuda"], "1"), (["cpu"], "rows")]
)
def test_an_export_is_plain_xla(platforms, rows):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 256"), jnp.float32)
    exported = jax.export.export(jax.jit(half(model)), platforms=platforms)(W, x)
    assert "jmp_rewrite_matvec" not in exported.mlir_module()
    assert error(exported.call(W, ROW), model(W, ROW)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("shape", [(8, 16, 12), (8, 256, 320)], ids=["small", "large"])
def test_a_float32_result_can_be_transposed(shape):
    x, w = normal(0, *shape[:2]), normal(1, *shape[1:])
    actual = jax.jit(lambda x, w: half(jnp.dot)(x, w).T)(x, w)
    assert 0 < error(actual, (x @ w).T) < TOLERANCE["bfloat16"]
