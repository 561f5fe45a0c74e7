"""Budgets and estimates against XLA's own plan for an H100. Nothing here runs on one."""

import json

import jax
import pytest

import jmp_rewrite as amp
from benchmarks import h100, memory_budget
from benchmarks.models import GPT, TINY, DenseNet, Experts, Llama, LoRA, ResNet, UNet

pytestmark = pytest.mark.slow
MODELS = {
    "gpt": GPT(layers=3, vocabulary=8192, length=256, batch_size=64),
    "llama": Llama(vocabulary=8192, length=256, batch_size=64),
    "resnet": ResNet(depths=(3, 2)),
}


@pytest.mark.skipif(not h100.available(), reason="needs the h100 extra")
@pytest.mark.parametrize("name", MODELS)
def test_the_compiled_peak_follows_the_budget_and_the_estimate(name):
    model, temporaries = MODELS[name], []
    for budget in None, 0.6:
        policy = amp.Policy(dtype="bfloat16", attention="off", memory_budget=budget)
        gradient = jax.grad(amp.autocast(lambda *args: model.loss(*args)[0], policy=policy))
        temporaries.append(h100.cost_of(gradient, *model.shapes()).temp_bytes)
        memory = amp.explain(gradient)(*model.shapes()).memory
        compiled = memory.arguments + memory.by_argument["args[0]"] + temporaries[-1]
        assert memory.peak == pytest.approx(compiled, rel=0.1)
    assert temporaries[1] / temporaries[0] == pytest.approx(0.6, rel=0.15)


@pytest.mark.skipif(not h100.available(), reason="needs the h100 extra")
@pytest.mark.parametrize(
    "model",
    [
        Experts(),
        LoRA(),
        DenseNet(depths=(6,)),
        UNet(),
        GPT(layers=1, width=4096, vocabulary=8192, heads=32),
    ],
    ids=["experts", "lora", "densenet", "unet", "wide"],
)
def test_the_peak_is_within_a_tenth_of_the_compilers(model):
    policy = amp.Policy(dtype="bfloat16", attention="tokamax")
    gradient = jax.grad(amp.autocast(lambda *args: model.loss(*args)[0], policy=policy))
    with h100.as_default_device():
        temporaries = h100.cost_of(gradient, *model.shapes()).temp_bytes
        memory = amp.explain(gradient)(*model.shapes()).memory
    compiled = memory.arguments + memory.by_argument["args[0]"] + temporaries
    assert memory.peak == pytest.approx(compiled, rel=0.1)


@pytest.mark.skipif(not h100.available(), reason="needs the h100 extra")
def test_a_loop_does_not_transpose_its_stack_of_attention_weights():
    def temporaries(kv_heads):
        model = Llama(layers=8, vocabulary=1024, kv_heads=kv_heads)
        policy = amp.Policy(dtype="bfloat16", attention="off")
        gradient = jax.grad(amp.autocast(lambda *args: model.loss(*args)[0], policy=policy))
        return h100.cost_of(gradient, *model.shapes()).temp_bytes

    assert temporaries(4) < temporaries(16)


@pytest.mark.parametrize("name", ["llama", "resnet50"])
def test_the_benchmarks_checkpoints_leave_a_model_as_it_is(name):
    model = TINY[name]
    args = model.init(), model.batch()
    losses = (float(jax.jit(m.loss)(*args)[0]) for m in (model, memory_budget.checkpointed(model)))
    assert next(losses) == pytest.approx(next(losses), rel=1e-6)


def test_the_benchmark_runs_and_draws(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(memory_budget.SMALL, "llama", TINY["llama"])
    options = ["--method=run", "--models=llama", "--budgets=0.01", "--rounds=1"]
    memory_budget.main([*options, f"--output={tmp_path / 'sweep.json'}"])
    rows = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert [row["warned"] for row in rows] == [False] * 4 + [True]
    assert "| llama | 0.01 (warns) |" in capsys.readouterr().out
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
