"""`benchmarks.gpu` keeps to its budget and loses no results. Its stages here are stand-ins."""

import json
import re
import shlex
import subprocess
import sys
import time

from benchmarks import gpu


def stage(name, code, share=1, **options):
    return gpu.Stage(name, share, f"-c {shlex.quote(code)}", **options)


def run(stages, output, seconds=600, rehearse=False):
    succeeded = gpu.run(stages, output, time.monotonic() + seconds, {"device": "test"}, rehearse)
    results = json.loads((output / "summary.json").read_text())["stages"]
    return succeeded, [r["status"] for r in results.values()], (output / "log.txt").read_text()


def test_a_failure_is_saved_before_the_next_stage_runs(tmp_path):
    stages = [stage("a", "exit(3)"), stage("b", "print(open('{output}/summary.json').read())")]
    succeeded, statuses, log = run(stages, tmp_path)
    assert not succeeded and statuses == ["failed: exit status 3", "passed"]
    assert re.findall('"status": "(.*)"', log) == ["failed: exit status 3", "not finished"]


def test_a_stage_that_hangs_keeps_its_output_and_leaves_time_for_the_next(tmp_path):
    hangs = stage("a", "import time; print(6 * 7); time.sleep(600)", share=2)
    succeeded, statuses, log = run([hangs, stage("b", "pass", share=58)], tmp_path, seconds=60)
    assert not succeeded and statuses == ["out of time", "passed"]
    assert "\n42\n" in log


def test_a_missing_package_skips_a_stage(tmp_path):
    stages = [stage("a", "exit(1)", needs=("json", "not_installed"))]
    assert run(stages, tmp_path)[:2] == (True, ["skipped: needs not_installed"])


def test_only_a_rehearsal_gets_its_arguments(tmp_path):
    stages = [stage("a", "import sys; print(sys.argv[1:])", rehearsal="--tiny")]
    assert run(stages, tmp_path)[2].endswith("\n[]\n")
    assert run(stages, tmp_path, rehearse=True)[2].endswith("\n['--tiny']\n")


def test_it_refuses_to_pass_without_a_gpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", f"--output={tmp_path}"]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "JAX sees no GPU" in done.stderr


def test_the_docs_list_every_stage_and_its_share():
    page = (gpu.ROOT / "docs/gpu.md").read_text("utf-8")
    total = sum(s.share for s in gpu.STAGES)
    listed = re.findall(r"^\| `(\w+)` \| (\d+%) \|", page, re.MULTILINE)
    assert listed == [(s.name, f"{s.share / total:.0%}") for s in gpu.STAGES]


def test_a_stage_is_told_to_stop_before_it_is_stopped(tmp_path):
    log = run([stage("a", "print({seconds})")], tmp_path, seconds=600)[2]
    assert 500 < float(log.split()[-1]) <= 590


def test_shapes_are_quantized_without_tqdm():
    code = """
import sys
sys.modules["tqdm"] = None
import jax, jmp_rewrite as amp
w = jax.ShapeDtypeStruct((64, 64), "float32")
assert amp.quantize_inputs(lambda w, x: x @ w, dtype="bfloat16")(w, w.update())[0].bits == 8
"""
    subprocess.run([sys.executable, "-c", code], cwd=gpu.ROOT, check=True)
