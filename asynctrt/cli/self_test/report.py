"""Choosing the device for the self-test, and saying how it went."""

import platform
from collections import Counter
from typing import Any, NamedTuple

from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cli.self_test.processes import Result
from asynctrt.cuda import inventory
from asynctrt.cuda.driver import OR_THE_CPU
from asynctrt.errors import DeviceError
from asynctrt.planning import tables


def choose_device(wanted: str) -> tuple[str, str | None]:
    """The device, and why it is not a GPU if one was hoped for. It makes no CUDA context."""
    if wanted != "auto":
        return wanted, None
    try:
        if not inventory.list_gpus():
            return "cpu", "there is none"
        load_library().require_builder()
    except DeviceError as error:
        return "cpu", str(error).removesuffix(OR_THE_CPU)
    return "cuda:0", None


class Report(NamedTuple):
    version: str | None
    device: str
    why_no_gpu: str | None
    results: list[Result]

    @property
    def passed(self) -> bool:
        return self.why_no_gpu is None and not any(result.is_failure for result in self.results)

    def fields(self) -> dict[str, Any]:
        return {
            "asynctrt": self.version,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "device": self.device,
            "why_no_gpu": self.why_no_gpu,
            "checks": [result._asdict() for result in self.results],
        }

    def lines(self) -> list[str]:
        rows = []
        for result in self.results:
            status = result.status.upper() if result.is_failure else result.status
            took = "" if result.status == "skipped" else f"{result.seconds:.1f} s"
            first, *more = result.found.split("\n")
            rows += [(status, result.name, took, first), *(("", "", "", line) for line in more)]
        counts = Counter(result.status for result in self.results)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        lines = [*tables.table(rows), "", f"On {self.device}: {summary}."]
        if self.why_no_gpu:
            lines.append(f"No GPU was tested: {self.why_no_gpu}")
        if any(result.is_failure for result in self.results):
            lines.append("--json adds each check's log, for a bug report.")
            lines.append("On a small or exclusive GPU, try --jobs 1.")
        return lines
