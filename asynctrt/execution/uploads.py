"""The copies of a batch whose inputs all lie in a map's pinned arenas, and need no gathering."""

from collections.abc import Sequence

from asynctrt.admission.state import Spot
from asynctrt.backends.protocol import Port
from asynctrt.cuda.device import Device
from asynctrt.execution.batch import Batch
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Shapes


class Uploads:
    """A `Route`. Neighbours in an arena are one copy.

    `DeviceCopies` could do this for pinned regions, but makes a map over a generator 8% slower.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def is_quick(self, device: Device, output_size: int) -> bool:
        return True

    def check(self, output_shapes: Shapes) -> None:
        self._batch.check_outputs(output_shapes)

    def send(self, work: LockingStream, ports: Sequence[Port]) -> None:
        for port, spots in zip(ports, zip(*self._batch.spots, strict=True), strict=True):
            offset = 0
            for chunk, start, stop in _merged(spots):
                work.copy(port.device.view(offset, stop - start), chunk.view(start, stop - start))
                offset += stop - start

    def fetch(self, work: LockingStream, ports: Sequence[Port]) -> None:
        batch = self._batch
        for (_, axes), port in zip(batch.tensors.outputs, ports, strict=True):
            size = port.device.size
            if batch.rows and not (batch.is_one_request or axes.batch):
                size = size // batch.launched_rows * batch.rows
            work.copy(port.host, port.device, size)


def _merged(spots: Sequence[Spot]) -> list[Spot]:
    runs = []
    chunk, start, stop = spots[0]
    for spot in spots[1:]:
        if spot[0] is chunk and spot[1] == stop:
            stop = spot[2]
        else:
            runs.append((chunk, start, stop))
            chunk, start, stop = spot
    return [*runs, (chunk, start, stop)]
