"""Compiles many cases side by side, then measures each alone on the device.

Cases run in worker processes, so one that raises, crashes or hangs costs no other its result. This
file imports neither JAX nor PyTorch.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pkgutil
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from unittest import mock

from benchmarks.report import Case, Figures

COMPILING_SHARE = 0.6  # Of the time. What has not compiled by then is measured last.
LONGEST_CASE = 120  # Seconds.
SHORTEST_CASE = 5  # Seconds, which are kept free for each compiled case of the later groups.
OUT_OF_TIME = "out of time"


@dataclasses.dataclass(frozen=True)
class Group:
    """Cases that share a process."""

    cases: Sequence[Case]
    # "module:function". It takes a case and `options`, compiles, and returns what measures.
    prepare: str
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    threads: int = 1
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    when_alone: Mapping[str, str] = dataclasses.field(default_factory=dict)  # More environment.


class Worker:
    """A process that compiles `cases`, and then measures whichever case it is sent."""

    def __init__(self, group: Group, cases: Sequence[Case] = ()) -> None:
        context = multiprocessing.get_context("spawn")
        self.group, self.unstarted, self.is_shared = group, list(cases), bool(cases)
        self.has_started = False
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, group, cases))
        # JAX reads its settings when it is imported, which `spawn` does before it calls `_serve`.
        with mock.patch.dict(os.environ, group.environment, **{} if cases else group.when_alone):
            self._process.start()
        theirs.close()

    def measure(self, case: Case, seconds: float) -> Figures:
        try:
            self.pipe.send(case)
            return self.pipe.recv() if self.pipe.poll(seconds) else Figures(fault=OUT_OF_TIME)
        except (EOFError, OSError):
            self.stop()
            return Figures(fault=f"crashed: exit status {self._process.exitcode}")

    def stop(self) -> None:
        """Waits for the end, after which the device's memory is free."""
        self._process.kill()
        self._process.join()


def results(groups: Sequence[Group], deadline: float) -> Iterator[tuple[Case, Figures]]:
    """Figures or a fault for every case, by a `deadline` on `time.monotonic`'s clock.

    The first group's worker ends before any other measures, so only it may keep device memory.
    """
    workers = [Worker(group, group.cases) for group in groups]
    try:
        now = time.monotonic()
        compiled, idle = _wait_for_compiling(workers, now + COMPILING_SHARE * (deadline - now))
        for worker in workers:
            if worker not in idle:
                worker.stop()
        for index, worker in enumerate(workers):
            later = sum(case in compiled for group in groups[index + 1 :] for case in group.cases)
            cases = sorted(worker.group.cases, key=lambda case: case not in compiled)
            first = worker if worker in idle else None
            yield from _measure(worker.group, cases, first, deadline - later * SHORTEST_CASE)
    finally:
        for worker in workers:
            worker.stop()


def _wait_for_compiling(workers: list[Worker], deadline: float) -> tuple[set[Case], set[Worker]]:
    """The cases that compiled, and the workers that finished. One that crashes is replaced."""
    compiled, idle = set(), set()
    busy = {worker.pipe: index for index, worker in enumerate(workers)}
    while busy and (pipes := wait(busy, max(0, deadline - time.monotonic()))):
        for pipe in pipes:
            worker = workers[busy[pipe]]
            try:
                event, case = pipe.recv()
            except (EOFError, OSError):
                worker.stop()
                index = busy.pop(pipe)
                if worker.unstarted and worker.has_started:
                    workers[index] = Worker(worker.group, worker.unstarted)
                    busy[workers[index].pipe] = index
                continue
            if event == "started":
                worker.unstarted.remove(case)
                worker.has_started = True
            elif event == "compiled":
                compiled.add(case)
            else:
                idle.add(worker)
                del busy[pipe]
    return compiled, idle


def _measure(
    group: Group, cases: Sequence[Case], worker: Worker | None, deadline: float
) -> Iterator[tuple[Case, Figures]]:
    """A fault can leave the device unusable to its process, so a new worker follows each."""
    pending = list(cases)
    try:
        while pending:
            if (seconds := min(LONGEST_CASE, deadline - time.monotonic())) <= 0:
                yield pending.pop(0), Figures(fault=OUT_OF_TIME)
                continue
            worker = worker or Worker(group)
            figures = worker.measure(pending[0], seconds)
            # The cause may be memory that was fragmented, or that others held while it compiled.
            try_again = worker.is_shared and figures.get("fault") not in (None, OUT_OF_TIME)
            if "fault" in figures:
                worker.stop()
                worker = None
            if not try_again:
                yield pending.pop(0), figures
    finally:
        if worker:
            worker.stop()


def _serve(pipe: Connection, group: Group, cases: Sequence[Case]) -> None:
    function, sending = pkgutil.resolve_name(group.prepare), threading.Lock()

    @functools.cache
    def prepare(case: Case) -> Callable[[], Figures]:
        return function(case, **group.options)

    def send(event: str, case: Case | None = None) -> None:
        with sending:
            pipe.send((event, case))

    def compile_ahead(case: Case) -> None:
        send("started", case)
        start = time.monotonic()
        with contextlib.suppress(Exception):  # It is tried again, and reported, in its turn.
            prepare(case)
            print(*case, f"compiled in {time.monotonic() - start:.0f} s", flush=True)
            send("compiled", case)

    if cases:
        with ThreadPoolExecutor(group.threads) as pool:
            # PyTorch's compiler must stay on the thread that will run the case.
            list((pool.map if group.threads > 1 else map)(compile_ahead, cases))
        send("idle")
    with contextlib.suppress(EOFError):
        while True:
            case = pipe.recv()
            try:
                pipe.send(prepare(case)())
            except Exception as error:
                traceback.print_exc()
                pipe.send(Figures(fault=_described(error)))


def _described(error: Exception) -> str:
    if re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE):
        return "out of memory"
    first_line = str(error).strip().partition("\n")[0].replace("|", "/")
    return f"{type(error).__name__}: {first_line}"[:100]
