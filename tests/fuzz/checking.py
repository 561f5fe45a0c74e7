"""Runs a random program with and without the rewrite, under a random transformation."""

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from helpers import as_planned
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp
from jmp_rewrite import _fuse

DEVICES = 2  # Of a mesh, and the size of a batch that is sharded.
TOLERANCE = {"float16": 1e-2, "bfloat16": 6e-2}


class Draw:
    """Seeded choices, which it remembers for a failure's message."""

    def __init__(self, seed, half_code=False):
        self.rng, self.log = np.random.default_rng(seed), []
        self.half = self("half code", *TOLERANCE) if half_code else None

    def in_half(self, name, *options):
        """A choice that only half code makes. Float32 code takes the first option."""
        return self(name, *options) if self.half else options[0]

    def held(self, x):
        """As the code's dtype holds it."""
        with np.errstate(over="ignore"):
            return np.float32(np.asarray(x).astype(self.half or "float32"))

    def __call__(self, name, *options):
        """An option that is given twice is twice as likely."""
        self.log.append((name, options[self.rng.integers(len(options))]))
        return self.log[-1][1]

    def normal(self, *shape):
        """Values that both half dtypes hold, so that what differs is the rewrite's doing."""
        return np.float32(np.round(self.rng.standard_normal(shape) * 32) / 32)


class Program(NamedTuple):
    fun: Callable  # Of the floats, and of the data. Given half floats, it is half code.
    floats: tuple
    data: dict  # Masks and labels. The first axis of each is the batch, or has size one.
    policy: dict
    shared: tuple = ()  # The floats that have no batch axis.
    is_local: bool = True  # Each example's result reads only its own arguments.
    is_poisoned: bool = False  # Some hidden key is huge or NaN.


def in_a_call(draw, fun):
    scan = lambda *xs: lax.scan(lambda _, __: (None, fun(*xs)), None, length=1)[1][0]
    branch = lambda *xs: lax.cond(jnp.array(True), fun, lambda *xs: fun(*xs) * 0, *xs)
    calls = dict(jit=jax.jit(fun), checkpoint=jax.checkpoint(fun), scan=scan, cond=branch)
    return calls.get(draw("call", *[None] * 10, "jit", "jit", "checkpoint", "scan", "cond"), fun)


def _derivative(name, fun):
    def pulled_back(floats, data):
        out, pull_back = jax.vjp(lambda *x: fun(x, data), *floats)
        weights = np.cos(np.arange(out.size, dtype=np.float32)).reshape(out.shape)
        return out, *pull_back(jnp.zeros_like(out) + weights)

    def pushed_forward(floats, data):
        tangents = tuple(jnp.round(jnp.cos(x) * 32) / 32 for x in floats)  # Half holds these too.
        return jax.jvp(lambda *x: fun(x, data), floats, tangents)

    def second(floats, data):
        penalty = lambda x: jnp.sum(jnp.sin(pulled_back(x, data)[1]))
        return fun(floats, data), *jax.grad(penalty)(floats)

    def mapped(floats, data):
        one = lambda first: pulled_back((first, *floats[1:]), data)
        return jax.vmap(one)(jnp.stack([floats[0], -floats[0]]))

    plain = lambda floats, data: (fun(floats, data),)
    return dict(vjp=pulled_back, jvp=pushed_forward, second=second, vmap=mapped).get(name, plain)


@contextlib.contextmanager
def _recording_routes():
    """Yields a set that gets the route of each attention and each loss that is rewritten."""
    routes, fuse = set(), _fuse.fuse

    def spy(*args):
        graph = fuse(*args)
        routes.update(outcome.route.value for outcome in graph.fusions())
        if any(node.name == "jit" and node.primitive is None for node in graph.walk()):
            routes.add("blocks")  # Also where each block is tiled.
        return graph

    with mock.patch.object(_fuse, "fuse", spy):
        yield routes


def _on_a_mesh(kind, program):
    """The arguments, a wrapper of the function, and a context."""
    args = program.floats, program.data
    if kind is None:
        return args, lambda f: f, contextlib.nullcontext()
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((DEVICES,), ("x",), (axis_type,), devices=jax.devices()[:DEVICES])
    specs = (
        tuple(P() if i in program.shared else P("x") for i in range(len(program.floats))),
        {name: P("x") if len(x) > 1 else P() for name, x in program.data.items()},
    )
    args = jax.device_put(args, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    mapped = lambda f: jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P("x"))
    return args, mapped if kind == "manual" else lambda f: f, jax.set_mesh(mesh)


def _traces(fun, args):
    try:
        jax.eval_shape(fun, *args)
    except Exception:  # Some spellings are not valid on a mesh with explicit axes.
        return False
    return True


def _on_half_floats(fun, dtype):
    cast = lambda floats: tuple(x.astype(dtype) for x in floats)
    return (lambda floats, data: fun(cast(floats), data).astype("float32")) if dtype else fun


def check(make_program, seed, half_code=False):
    """Raises if the rewrite changes the program. Returns which routes it took.

    Half code that takes a route must equal its float32 twin, and any other itself as written.
    """
    draw = Draw(seed, half_code)
    program = make_program(draw)
    can_shard = len(program.floats[0]) == DEVICES
    meshes = ["auto", "explicit", *["manual"] * program.is_local] * can_shard
    mesh = draw("mesh", *[None] * 16, *meshes)
    name = draw("derivative", *["vjp"] * 10, *[None] * 7, "jvp", "second", "vmap")
    dtype = draw.half or draw("dtype", "float16", "float16", "float16", "bfloat16")
    flag = draw("flag", *[None] * 14, "x64", "x64" if half_code else "strict")
    flags = dict(x64=jax.enable_x64, strict=lambda: jax.numpy_dtype_promotion("strict"))
    name = None if program.is_poisoned and name != "vjp" else name
    half = amp.autocast(program.fun, policy=amp.Policy(dtype=dtype, **program.policy))
    half = _on_half_floats(half, draw.half)
    try:
        args, wrap, context = _on_a_mesh(mesh, program)
        with context, flags.get(flag, contextlib.nullcontext)(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "attention=|autocast rewrote none")
            warnings.filterwarnings("error", ".*failed a trial")
            if mesh == "explicit" and not _traces(_derivative(name, program.fun), args):
                return set()
            with _recording_routes() as routes:
                actual = as_planned(_derivative(name, wrap(half)))(*args)
        reference = _derivative(name, program.fun)
        if half_code and routes <= {"as written"}:
            reference = as_planned(_derivative(name, _on_half_floats(program.fun, draw.half)))
        expected = reference(program.floats, program.data)
        _compare(actual, expected, TOLERANCE[dtype] * (3 if name == "second" else 1), program)
    except Exception as error:
        error.add_note(f"seed {seed}: {draw.log}")
        raise
    return routes


def _compare(actual, expected, tolerance, program):
    """Where float32 is finite, so is the rewrite. A NaN of the result stays one."""
    actual, expected = ([np.asarray(x, np.float64) for x in xs] for xs in (actual, expected))
    if not program.is_poisoned:
        np.testing.assert_array_equal(np.isnan(actual[0]), np.isnan(expected[0]))
    finite = [np.isfinite(e) for e in expected]
    norms = [np.linalg.norm(e[where]) for e, where in zip(expected, finite, strict=True)]
    # One empty row makes the values' whole gradient NaN. The result is about as large as it.
    sizes = [norm if where.any() else norms[0] for norm, where in zip(norms, finite, strict=True)]
    for i, (a, e, where) in enumerate(zip(actual, expected, finite, strict=True)):
        # A gradient that cancels, as where one key has all the weight, has the others' errors.
        scale = norms[i] + (0.2 * max(sizes[1:]) if i else 0) + 1e-4
        distance = np.linalg.norm(a[where] - e[where]) / scale
        assert distance < tolerance, f"array {i} is off by {distance:.3g}"
