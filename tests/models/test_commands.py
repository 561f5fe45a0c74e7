"""The benchmarks' commands give complete reports. No test depends on how long a step takes."""

import sys

import pytest
from helpers import products

import jmp_rewrite as amp
from benchmarks import h100, step_cost, trace_time
from benchmarks.report import Report


def test_step_cost_merges_saved_runs(tmp_path, capsys):
    cases = [("llama", "apply", "by-hand"), ("llama", "train", "autocast-f16")]
    paths = [tmp_path / "a.json", tmp_path / "b.json"]
    for case, path in zip(cases, paths, strict=True):
        Report("Run", {case: {"seconds": 1.0}}).save(path)
    step_cost.main(["--merge", *map(str, paths), f"--output={tmp_path / 'all.json'}"])
    report = Report.load([tmp_path / "all.json"])
    assert list(report.rows) == cases
    assert capsys.readouterr().out.endswith(report.table() + "\n")


def test_step_cost_draws_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    Report("Run", {("gpt", "train", "by-hand"): {"peak_bytes": 1}}).save(tmp_path / "a")
    step_cost.main(["--merge", str(tmp_path / "a"), f"--output={tmp_path / 'all.json'}"])
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not h100.available(), reason="needs the h100 extra")
def test_step_cost_labels_compiled_figures(tmp_path):
    options = ["--tiny", "--models", "gpt", "--modes", "apply", "--variants", "by-hand"]
    step_cost.main([*options, f"--output={tmp_path / 'cost.json'}"])
    report = Report.load([tmp_path / "cost.json"])
    assert "not run" in report.source
    assert report.rows["gpt", "apply", "by-hand"]["moved_bytes"] > 0


def test_ptxas_is_found_without_a_pip_package(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ptxas").touch(0o755)
    monkeypatch.setitem(sys.modules, "nvidia", None)
    monkeypatch.delenv("CUDA_ROOT", raising=False)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    for variable, folder in [("PATH", tmp_path / "bin"), ("CUDA_HOME", tmp_path)]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(folder))
            assert h100.ptxas() == str(tmp_path / "bin/ptxas")


def test_ratios_are_to_the_same_model_cast_by_hand():
    rows = {
        ("gpt", "train", "by-hand"): {"temp_bytes": 4},
        ("gpt", "train", "jmp"): {"temp_bytes": 3},
        ("gpt", "apply", "jmp"): {"temp_bytes": 1},
    }
    assert [Report("", rows).ratio(case, "temp_bytes") for case in rows] == [1, 0.75, None]


def test_reports_from_different_sources_do_not_merge(tmp_path):
    for source in "ab":
        Report(source).save(tmp_path / source)
    with pytest.raises(ValueError, match="different sources"):
        Report.load([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize("style", trace_time.STYLES)
def test_each_traced_program_is_rewritten(style):
    loss, *args = trace_time.program(style, 2)
    assert products(amp.autocast(loss, dtype="bfloat16"), *args) == ["bfloat16"] * 17
