"""NVTX ranges, which put each batch on the timeline of Nsight Systems."""

from typing import Any

from asynctrt.errors import InputError, pip_install
from asynctrt.execution.batch import Batch

DOMAIN = "asynctrt"
_RANGES = {"gathering": "copy in", "launching": "compute", "scattering": "copy out"}


class Tracer:
    """A batch's phases begin and end on different turns of the loop, so they are not nested."""

    def __init__(self) -> None:
        try:
            import nvtx
        except ImportError:
            raise InputError(f"nvtx=True needs the nvtx package; {pip_install('nvtx')}") from None
        self._nvtx = nvtx
        self._open: dict[Batch, Any] = {}

    def moved(self, batch: Batch) -> None:
        if batch.phase != "running" and batch in self._open:
            self._nvtx.end_range(self._open.pop(batch))
        if name := _RANGES.get(batch.phase):
            rows = batch.rows or batch.launched_rows
            self._open[batch] = self._nvtx.start_range(name, domain=DOMAIN, payload=rows)
