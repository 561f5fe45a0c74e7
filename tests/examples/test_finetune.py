"""The fine-tuning example from its command line, offline, on a tiny Llama."""

import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import error
from safetensors.numpy import save_file
from tiny_llama import WORDS, edit_json, read_tensors, reference_logits, write_model

import jmp_rewrite as amp
from benchmarks import half_weights
from jmp_rewrite.examples import finetune, loading
from jmp_rewrite.examples.checkpoints import Checkpoints

FLAGS = "--model=model --text=text --length=8 --learning-rate=1e-2 --prompt=two --new-tokens=6"
slow = lambda value: pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(WORDS[1:] * 40))


def run(flags):
    finetune.main(f"{FLAGS} {flags}".split())


def prepare(flags=""):
    args = finetune.make_parser().parse_args(f"{FLAGS} {flags}".split())
    return *finetune.prepare(args), args


def train(flags):
    source, rows, _, checkpoints, args = prepare(flags)
    return finetune.fine_tune(source, rows, checkpoints, args)[0]


def refusal(flags, capsys):
    with pytest.raises(SystemExit):
        run(flags)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "way",
    [
        "--lora=8 --bits=4",
        slow(""),
        slow("--lora=8 --bits=8 --memory-budget=0"),
        slow("--lora=8 --accumulate=2"),
        slow("--accumulate=2 --memory-budget=0"),
        slow("--dtype=float32"),
        slow("--lora=8 --dtype=float32"),
    ],
)
def test_it_learns_resumes_exports_and_generates(way, tmp_path, capsys, monkeypatch):
    save = Checkpoints.save

    def save_and_keep_the_first(checkpoints, step, state):
        save(checkpoints, step, state)
        if step == 50:
            shutil.copytree("uninterrupted", "finetuned")

    monkeypatch.setattr(Checkpoints, "save", save_and_keep_the_first)
    uninterrupted = train(f"{way} --steps=150 --save-every=50 --checkpoints=uninterrupted")
    run(f"{way} --steps=150 --save-every=150 --export=tuned")
    output = capsys.readouterr().out
    before, *_, after = map(float, re.findall(r"Test loss at step \d+: (.*)", output))
    assert "Resuming from step 50" in output and after < 0.1 * before
    assert output.endswith("two three four five six seven one\n")
    assert [path.name for path in (tmp_path / "finetuned").iterdir()] == ["150"]

    tensors, rows = read_tensors(tmp_path / "tuned"), prepare(way)[1].test
    logits = np.stack([reference_logits(tensors, row[:-1]) for row in rows])
    exported = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()
    assert exported == pytest.approx(after, rel=0.02, abs=1e-4)

    saved = Checkpoints(tmp_path / "finetuned").restore(jax.eval_shape(lambda: uninterrupted))
    jax.tree.map(np.testing.assert_array_equal, saved, uninterrupted)
    assert (list(saved.params) == ["adapters"]) == ("--lora" in way)


def test_full_training_learns_in_five_bytes_a_weight(capsys):
    train("--steps=30")
    size, before, after = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert size < 5.2 and before > 4 and after < 0.1


@pytest.mark.slow
def test_more_steps_are_the_same_as_one_long_run():
    train("--steps=3")
    assert error(train("--steps=14"), train("--steps=14 --checkpoints=long")) == 0


@pytest.mark.slow
def test_accumulated_batches_are_one_large_batch():
    flags = "--dtype=float32 --steps=3"
    small = train(f"{flags} --batch-size=1 --accumulate=4")
    assert error(small.params, train(f"{flags} --batch-size=4 --checkpoints=b").params) < 1e-4


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float16)])
def test_full_training_starts_from_more_bits_than_bfloat16_has(tmp_path, dtype):
    write_model(tmp_path / "model", dtype)
    source, _, _, checkpoints, args = prepare()
    state, _ = finetune.initial_state(source, finetune.make_optimizer(args), checkpoints, args)
    assert state.params["table"].dtype == jnp.bfloat16
    weights = jax.jit(amp.master_weights)(*state)
    assert error(weights, loading.load(source, source.config.shapes)) < 2**-16


@pytest.mark.slow
def test_a_step_that_is_not_finite_is_not_saved(tmp_path):
    tensors = read_tensors(tmp_path / "model")
    tensors["model.norm.weight"] = np.full_like(tensors["model.norm.weight"], np.inf)
    save_file(tensors, tmp_path / "model/model.safetensors")
    with pytest.raises(SystemExit, match="Step 1 is not finite"):
        run("--steps=1")
    assert not any((tmp_path / "finetuned").iterdir())


def test_generation_stops_at_an_end_token(tmp_path):
    tensors = read_tensors(tmp_path / "model")
    first = int(reference_logits(tensors, [2])[-1].argmax())
    edit_json(tmp_path / "model/config.json", eos_token_id=[0, first])
    source, _, prompt, _, args = prepare("--dtype=float32")
    params = loading.load(source, source.config.shapes)
    assert finetune.generate(source.config, params, prompt, args.new_tokens, args.dtype) == [2]


@pytest.mark.parametrize(
    "change",
    ["--model=other", "--text=other.txt", "--lora=8", "--bits=8", "--length=4", "--batch-size=1"],
)
def test_another_run_does_not_resume_this_one(change, tmp_path, capsys):
    write_model(tmp_path / "other", seed=1)
    (tmp_path / "other.txt").write_text(" ".join(WORDS[2:] * 40))
    prepare("--lora=4 --bits=4")[3].save(1, dict(x=np.ones(1)))
    message = refusal(f"--lora=4 --bits=4 {change}", capsys)
    assert f"has another {change.partition('=')[0]}" in message and "--checkpoints" in message


def test_a_run_resumes_from_moved_files_and_at_another_rate(tmp_path):
    prepare()[3].save(3, dict(x=np.ones(1)))
    shutil.move(tmp_path / "model", tmp_path / "moved")
    assert prepare("--model=moved --learning-rate=1 --memory-budget=0")[3].step == 3


def test_a_checkpoint_without_settings_opens_with_a_warning(tmp_path):
    with ocp.CheckpointManager(tmp_path / "finetuned") as manager:
        manager.save(5, args=ocp.args.StandardSave(dict(x=jnp.arange(3))))
    with pytest.warns(UserWarning, match="does not record"):
        checkpoints = prepare()[3]
    assert checkpoints.restore(dict(x=jax.ShapeDtypeStruct([3], "int32")))["x"].tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--steps=0", "--steps: must be more than 0"),
        ("--learning-rate=nan", "--learning-rate: must be more than 0"),
        ("--memory-budget=2", "share from 0 to 1"),
        ("--memory-budget=0 --dtype=float32", "nothing in float32"),
        ("--bits=4", "--bits needs --lora"),
        ("--length=100", "shorter --length"),
        ("--new-tokens=2048", "context is 2,048 tokens"),
        ("--text=no/such/file", "No such file"),
        ("--prompt=", "--prompt needs"),
        ("--model=.", "has no config.json"),
        ("--export=model", "is not empty"),
        ("--export=text", "File exists"),
    ],
)
def test_bad_flags_are_refused_before_training(flag, message, capsys):
    assert message in refusal(flag, capsys)


@pytest.mark.slow
def test_the_benchmark_reports_every_variant(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(half_weights, "SEEDS", 1)
    half_weights.main(["--steps=10", "--plot=a.png"])
    losses = [float(row.split("|")[-2]) for row in capsys.readouterr().out.splitlines()[2:]]
    assert len(losses) == len(half_weights.COLORS) and np.ptp(losses) < 0.5
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
