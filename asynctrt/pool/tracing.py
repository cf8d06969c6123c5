"""NVTX ranges, which put each batch on the timeline of Nsight Systems."""

from collections.abc import Hashable
from typing import Any

from asynctrt.errors import InputError

DOMAIN = "asynctrt"


class Tracer:
    """A batch's phases begin and end on different turns of the loop, so they are not nested."""

    def __init__(self) -> None:
        try:
            import nvtx
        except ImportError:
            raise InputError("nvtx=True needs the nvtx package; install the `nvtx` extra") from None
        self._nvtx = nvtx
        self._open: dict[Hashable, Any] = {}

    def begin(self, batch: Hashable, phase: str, rows: int) -> None:
        self.end(batch)
        self._open[batch] = self._nvtx.start_range(phase, domain=DOMAIN, payload=rows)

    def end(self, batch: Hashable) -> None:
        if batch in self._open:
            self._nvtx.end_range(self._open.pop(batch))

    def end_all(self) -> None:
        for batch in list(self._open):
            self.end(batch)
