"""The race's steps compute the same losses, and its table says when they do not."""

import math
import sys

import jax
import pytest
from helpers import error

import jmp_rewrite as amp
from benchmarks import checkpoints, gpu, jax_runs, race, steps, timing, workers
from benchmarks.models import TINY, TINY_LARGE
from benchmarks.report import Report

CASES = [("gpt", "train", variant) for variant in ("float32", "by-hand", "autocast-bf16")]


@pytest.mark.parametrize(
    ("losses", "fault"),
    [
        ([5.01, 4.1], None),
        ([5.0, 5.0], "loss is 1.000 from by-hand's"),  # It does not train.
        ([5.0, math.nan], "a loss is not finite"),
    ],
)
def test_losses_are_checked_against_the_first_variant_that_has_them(losses, fault):
    figures = {"fault": "out of memory"}, {"losses": [5.0, 4.0]}, {"losses": losses}
    rows = dict(zip(CASES, figures, strict=True)) | {("llama", "train", "jmp"): {"losses": [9, 8]}}
    faults = [row.get("fault") for row in race.checked(rows).values()]
    assert faults == ["out of memory", None, fault, None]


def test_each_result_is_saved_as_it_arrives_and_a_fault_fails_the_command(tmp_path, monkeypatch):
    path = tmp_path / "race.json"

    def results(groups, deadline):
        yield CASES[0], {"fault": "out of memory"}
        faults = [row["fault"] for row in Report.load([path]).rows.values()]
        assert faults == ["out of memory", "not finished"]
        yield CASES[1], {"seconds": 0.0125, "losses": [5.0, 4.0]}

    monkeypatch.setattr(workers, "results", results)
    monkeypatch.setattr(gpu, "describe_device", lambda _: dict(platform="gpu", device="X", jax="1"))
    for package in "torch", "matplotlib":
        monkeypatch.setitem(sys.modules, package, None)
    variants = ["--variants", "float32", "by-hand", "torch-compiled"]
    with pytest.raises(SystemExit, match="1 of 2 variants have a fault"):
        race.main(["--races=gpt/train", *variants, f"--output={path}"])
    *_, failed, timed = path.with_suffix(".md").read_text().splitlines()
    assert "out of memory" in failed and "12.50" in timed and "5.000 to 4.000" in timed


@pytest.mark.parametrize("name", ["gpt", "gpt/fly", "bert/train", "llama-70b/train"])
def test_an_unknown_race_is_refused(name):
    with pytest.raises(SystemExit, match=r"not a race|Nothing to race"):
        race.chosen_cases([name], None)


def test_the_docs_list_every_race():
    page = (gpu.ROOT / "docs/gpu.md").read_text("utf-8")
    assert all(f"`{name}`" in page and race.chosen_cases([name], None) for name in race.RACES)


@pytest.mark.extended
def test_decoding_from_4_bits_gives_the_losses_of_bfloat16():
    cases = [("llama-7b", "token", variant) for variant in ("by-hand", "autocast-4bit")]
    half, small = (jax_runs.prepare(case, tiny=True, seconds=1e-4)() for case in cases)
    assert len(set(half["losses"])) == timing.FIRST_STEPS
    assert small["losses"] == pytest.approx(half["losses"], abs=0.05)
    assert small["peak_bytes"] < half["peak_bytes"]


def test_a_checkpoint_has_the_layout_that_a_user_would_get():
    params, batch = TINY_LARGE.shapes()
    quantize = amp.quantize_inputs(TINY_LARGE.loss, bits=4, dtype="bfloat16")
    expected = quantize(jax.tree.map(lambda x: x.update(dtype="bfloat16"), params), batch)[0]
    assert checkpoints.shapes(TINY_LARGE, 4) == expected


@pytest.mark.filterwarnings("ignore:memory_budget=")
@pytest.mark.parametrize(
    ("mode", "variant"), [("tune", "autocast-bf16"), ("lora", "autocast-4bit")]
)
def test_a_step_from_a_checkpoint_returns_the_state_that_it_takes(mode, variant):
    step = steps.build(TINY_LARGE, mode, variant)
    state, batch = step.shapes(TINY_LARGE)
    assert jax.eval_shape(step.run, state, batch)[0] == state


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "llama", "resnet50"])
def test_pytorch_trains_as_jax_does(name):
    pytest.importorskip("torch")
    from benchmarks import torch_models

    exact = jax_runs.prepare((name, "train", "float32"), tiny=True, seconds=1e-4)()["losses"]
    losses = timing.measure(torch_models.runner(TINY[name], "train", "cpu"), 1e-4)["losses"]
    assert error(losses, exact) < 0.005
