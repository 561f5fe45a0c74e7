"""`Report.memory`: whether a step will fit, from shapes alone."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from budget_cases import block, flops, report, rows, scanned, unrolled, weights, within
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jmp_rewrite as amp
from jmp_rewrite._devices import Device

PARAMS, OPTIMIZER, GIB = weights(8), optax.adam(1e-3), 2**30
STATE = jax.eval_shape(OPTIMIZER.init, PARAMS)


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def train_step(budget=None, **fields):
    def step(params, state, x):
        gradient = jax.grad(within(budget, scanned(block), **fields))(params, x)
        updates, state = OPTIMIZER.update(gradient, state)
        return optax.apply_updates(params, updates), state

    return step


def test_a_train_step_is_split_by_argument():
    found = amp.explain(train_step())(PARAMS, STATE, x=rows())
    memory = found.memory
    assert memory.by_argument == dict(params=size(PARAMS), state=size(STATE), x=size(rows()))
    assert memory.arguments == size((PARAMS, STATE, rows()))
    assert memory.saved == sum(row.bytes for row in found.saved) > 8 * size(rows())
    assert memory.arguments + memory.saved < memory.peak < memory.arguments + 1.5 * memory.saved
    assert re.search(r"params +64.0 KiB\n +state +128.0 KiB\n +x +256.0 KiB", str(memory))
    assert str(memory).splitlines()[0] in str(found) and not memory.advice


def test_only_what_reaches_memory_counts():
    f = lambda x, w: jnp.exp(jnp.tanh(jnp.sin(x) @ w) * 2).sum()
    x, w = rows(), PARAMS[0][0]
    half_operands, result = size((x, w)) // 2, x.shape[0] * w.shape[1] * 4
    peak = amp.explain(f, dtype="bfloat16")(x, w).memory.peak
    assert result // 2 <= peak - size((x, w)) - half_operands - 4 <= result


def test_a_jitted_step_holds_its_results_too_unless_it_donates():
    steps = train_step(), jax.jit(train_step(), donate_argnums=(0, 1)), jax.jit(train_step())
    plain, donating, copying = (amp.explain(f)(PARAMS, STATE, rows()).memory.peak for f in steps)
    results = size((PARAMS, STATE))  # Until they are made, small temporaries use their buffers.
    assert plain == donating and 0.75 * results < copying - plain <= results


@pytest.mark.parametrize("spelling", [unrolled, scanned])
def test_the_added_flops_are_those_of_what_is_recomputed(spelling):
    plain, least = (report(budget, spelling(block), PARAMS, rows()) for budget in (None, 0))
    added = flops(least) - flops(plain)
    assert not plain.memory.recomputed and "Recomputed" not in str(plain)
    assert sum(row.flops for row in least.memory.recomputed) == added > 0
    assert f"Recomputed, adding {added:.3g} FLOPs, or {added / flops(plain):.1%}" in str(least)


def test_it_names_the_budget_that_would_fit_the_device():
    args = PARAMS, STATE, rows(2**26)
    memory = amp.explain(train_step(device="H100"))(*args).memory
    assert memory.peak > 80 * GIB and memory.advice in str(memory)
    budget = float(re.search(r"memory_budget=([\d.]+)\) would fit", memory.advice)[1])
    fitted, milder = (
        amp.explain(train_step(share, device="H100"))(*args).memory
        for share in (budget, budget + 0.05)
    )
    assert fitted.peak <= 0.9 * 80 * GIB < milder.peak and not fitted.advice
    assert memory.advice.endswith(f"in {fitted.peak / GIB:.1f} GiB.")


def test_it_says_when_no_budget_would():
    memory = amp.explain(train_step(device="H100"))(PARAMS, STATE, rows(2**29)).memory
    assert "No memory_budget fits" in memory.advice


def test_a_plan_that_would_fill_the_device_is_not_advised(monkeypatch):
    args = PARAMS, STATE, rows()
    least = amp.explain(train_step(0))(*args).memory.peak
    monkeypatch.setattr(Device, "memory_bytes", int(1.05 * least))
    advice = amp.explain(train_step(device="H100"))(*args).memory.advice
    assert "No memory_budget fits with 10% left free" in advice


def test_a_sharded_batch_is_held_against_one_devices_share():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.ShapeDtypeStruct(rows(2**26).shape, "float32", sharding=NamedSharding(mesh, P("x")))
    memory = amp.explain(train_step(device="H100"))(PARAMS, STATE, x).memory
    assert memory.peak > 80 * GIB and not memory.advice


def test_a_policy_that_names_a_gpus_kernel_is_estimated_for_a_gpu():
    x = jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.float32)
    attend = lambda x: jnp.sin(jax.nn.dot_product_attention(x, x, x)).sum()

    def peak(**fields):
        half = amp.autocast(attend, policy=amp.Policy(dtype="bfloat16", **fields))
        return amp.explain(jax.grad(half))(x).memory.peak

    with pytest.warns(UserWarning, match="does not take"):
        assert peak(attention="cudnn") == peak(attention="cudnn", device="H100") < peak()


def test_the_zero_gradient_of_a_frozen_weight_takes_memory():
    loss = amp.autocast(lambda x, w: jnp.sin(x @ jax.lax.stop_gradient(w)).sum(), dtype="bfloat16")
    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8, 512), (512, 512)])
    one, both = (amp.explain(jax.grad(loss, wrt))(x, w).memory.peak for wrt in [0, (0, 1)])
    assert both == one + size(w)
