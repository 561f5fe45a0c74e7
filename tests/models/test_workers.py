"""A case that raises, crashes or hangs is reported, and costs no other its figures."""

import os
import time

import pytest

from benchmarks import workers

STAND_IN = """
import os, time

def misbehave(how):
    if how == "raises":
        raise ValueError("a | b\\nsecond line")
    if how == "fills" or (how == "needs the device" and not os.environ.get("ALONE")):
        raise RuntimeError("RESOURCE_EXHAUSTED: 90 GiB")
    if how == "crashes":
        os._exit(7)
    if how == "hangs":
        time.sleep(600)

def prepare(case):
    _, when, how = case
    misbehave(when == "compiling" and how)

    def measure():
        misbehave(when == "running" and how)
        return {"pid": os.getpid()}

    return measure
"""
FAULTS = {
    "raises": "ValueError: a / b",
    "fills": "out of memory",
    "crashes": "crashed: exit status 7",
    "needs the device": None,
}
FINE = ("first", "", ""), ("second", "", "")


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)


def results(*groups, seconds=600):
    chosen = [workers.Group(g, "stand_in:prepare", when_alone={"ALONE": "1"}) for g in groups]
    return workers.results(chosen, time.monotonic() + seconds)


@pytest.mark.parametrize("when", ["compiling", "running"])
def test_a_fault_is_reported_and_the_rest_are_measured(when):
    cases = [("", when, how) for how in FAULTS]
    found = dict(results([FINE[0], *cases, FINE[1]]))
    assert [found[case].get("fault") for case in cases] == list(FAULTS.values())
    assert all("pid" in found[case] for case in FINE)


def test_what_hangs_while_compiling_is_measured_last(monkeypatch):
    hangs = "", "compiling", "hangs"
    monkeypatch.setattr(workers, "_wait_for_compiling", lambda *_: ({FINE[0]}, set()))
    found = results([hangs, FINE[0]])
    case, figures = next(found)
    assert case == FINE[0] and "pid" in figures
    monkeypatch.setattr(workers, "LONGEST_CASE", 0.1)
    assert list(found) == [(hangs, {"fault": "out of time"})]


def test_every_case_has_a_row_when_time_runs_out():
    cases = [("", "compiling", "hangs"), *FINE]
    assert dict(results(cases, seconds=0.2)) == {case: {"fault": "out of time"} for case in cases}


def test_a_group_s_process_has_ended_before_the_next_one_measures():
    found = results([FINE[0]], [FINE[1]])
    pid = next(found)[1]["pid"]
    os.kill(pid, 0)
    next(found)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    found.close()
