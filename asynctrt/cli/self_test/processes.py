"""Running the checks side by side, each in a process of its own and within a time limit."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from asynctrt.cli.self_test.checks import CHECKS

# A worker takes our import path. With -m, a folder here could stand in for a package.
PROGRAM = """
import sys
sys.path[:] = sys.argv[5:]
from asynctrt.cli.self_test.worker import main
main(*sys.argv[1:5])
"""
GRACE = 10.0
"""A worker ends itself at the limit, to show where it was. This much later it is killed."""

_MOST_JOBS = 4
_MEMORY_FOR_A_JOB = 2 << 30  # For TensorRT's builder, and on a Jetson the GPU's share too.
_LONGEST_LOG = 20_000
_LOOK_EVERY = 0.05


class Result(NamedTuple):
    name: str
    status: str  # "passed", "skipped", "failed", "crashed" or "timed out".
    found: str
    seconds: float = 0.0
    log: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status not in ("passed", "skipped")


def default_jobs() -> int:
    fitting: int = psutil.virtual_memory().available // _MEMORY_FOR_A_JOB
    return max(1, min(_MOST_JOBS, os.cpu_count() or 1, fitting))


def run_checks(device: str, jobs: int, limit: float) -> list[Result]:
    results = {
        name: Result(name, "skipped", "it needs a GPU")
        for name, check in CHECKS.items()
        if check.needs_gpu and device == "cpu"
    }
    waiting = [name for name in CHECKS if name not in results]
    running: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="asynctrt-", ignore_cleanup_errors=True) as folder:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:  # The last is the slowest, so it leads.
                    running.append(_Worker(waiting.pop(), device, limit, Path(folder)))
                time.sleep(_LOOK_EVERY)
                for worker in running[:]:
                    if result := worker.poll():
                        results[result.name] = result
                        running.remove(worker)
        finally:
            for worker in running:
                worker.kill()
    return [results[name] for name in CHECKS]


class _Worker:
    """A worker writes to files, since TensorRT prints too, and an unread pipe would fill."""

    def __init__(self, name: str, device: str, limit: float, folder: Path) -> None:
        self._name, self._limit = name, limit
        self._log, self._verdict = folder / f"{name}.log", folder / f"{name}.json"
        arguments = [name, device, str(limit), str(self._verdict), *sys.path]
        self._start = time.monotonic()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            )

    def poll(self) -> Result | None:
        code, seconds = self._process.poll(), time.monotonic() - self._start
        if code is None:
            if seconds < self._limit + GRACE:
                return None
            self.kill()
        log = self._log.read_text("utf-8", "replace")[-_LONGEST_LOG:]
        return Result(self._name, *self._judge(code, seconds), round(seconds, 1), log)

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver cannot die.
            self._process.wait(GRACE)

    def _judge(self, code: int | None, seconds: float) -> tuple[str, str]:
        try:
            status, found = json.loads(self._verdict.read_text())
        except (OSError, ValueError):
            before = ""
        else:
            if code == 0:
                return status, found
            before = f", after the check had {status}: {found}"
        if code is None or seconds >= self._limit:
            return "timed out", f"it was stopped at the limit of {self._limit:g} s{before}"
        return "crashed", f"its process ended with {_describe(code)}{before}"


def _describe(code: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-code).name
    return f"status {code:#x}" if code > 255 else f"status {code}"  # Windows' are known in hex.
