"""What must keep working when a JAX release takes private names away."""

import subprocess
import sys
import types
from pathlib import Path

import jax
import optax
from helpers import normal

import jmp_rewrite as amp
from jmp_rewrite._compat import jaxprs

# JAX itself still needs these names, so they are hidden from the package alone. `util` has the
# caches, which the rewrite needs too.
WITHOUT_THE_KERNELS_NAMES = """
import builtins, sys
from jax._src.interpreters import partial_eval as pe

real_import, real_trace = builtins.__import__, getattr(pe, "trace_to_jaxpr_dynamic", None)

def hiding_import(name, globals=None, locals=None, fromlist=(), level=0):
    for_a_kernel = (globals or {}).get("__name__") in (
        "jmp_rewrite._compat.kernels", "jmp_rewrite._compat.attention"
    )
    if for_a_kernel and name.startswith("jax._src") and fromlist != ("util",):
        raise ImportError(f"{name} has no {fromlist}")
    return real_import(name, globals, locals, fromlist, level)

def hidden_trace(*args, **kwargs):
    assert not sys._getframe(1).f_globals["__name__"].startswith("jmp_rewrite")
    return real_trace(*args, **kwargs)

builtins.__import__, pe.trace_to_jaxpr_dynamic = hiding_import, hidden_trace

import jax, jax.numpy as jnp, optax, jmp_rewrite as amp
from helpers import error, normal, products

w, x = normal(0, 16, 16, scale=0.25), normal(1, 8, 16)
loss = lambda w: 1e-8 * jnp.sum(jax.lax.map(lambda x: jnp.tanh(x @ w) @ w, x))
half, optimizer = amp.autocast(loss, dtype="float16"), amp.with_loss_scaling(optax.sgd(1.0))
step = lambda w, state: optimizer.update(jax.grad(amp.scaled(half, state))(w), state)[0]
assert set(products(step, w, optimizer.init(w))) == {"float16"}
assert error(jax.jit(step)(w, optimizer.init(w)), -jax.jit(jax.grad(loss))(w)) < 6e-3

large = normal(2, 1, 256), normal(3, 256, 256)  # The CPU's lowering looks at such a product.
assert 0 < error(jax.jit(amp.autocast(jnp.dot, dtype="bfloat16"))(*large), jnp.dot(*large)) < 6e-3
"""


def test_import_loss_scaling_and_the_plain_rewrite_survive_the_kernels_names():
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    done = subprocess.run(
        [sys.executable, "-c", code + WITHOUT_THE_KERNELS_NAMES], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_loss_scaling_survives_what_only_its_warning_reads(monkeypatch):
    optimizer, w = amp.with_loss_scaling(optax.sgd(1.0)), normal(0, 4)
    monkeypatch.setattr(jaxprs, "batching", types.SimpleNamespace())
    assert (jax.jit(optimizer.update)(w, optimizer.init(w))[0] == -w).all()
