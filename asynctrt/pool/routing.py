"""The copies of a batch in which some input is read in place, or some output is not downloaded.

The other batches, which are the usual ones, copy each tensor whole, often inside their graph.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from asynctrt.backends.protocol import Port
from asynctrt.cuda.device import Device
from asynctrt.errors import ModelError
from asynctrt.memory import blocks, copying, reclaim, strided
from asynctrt.memory.allocating import device_region
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.pool.intake import Source
from asynctrt.pool.job import Job
from asynctrt.scheduling.queue import Part
from asynctrt.spec import Shapes

# Finding this much new device memory can take a millisecond, so it is done in a thread.
LARGE_KEEP = 32 << 20


class _Share(NamedTuple):
    """A part, and its place in the slot's tensors: rows `first` to `last`."""

    job: Job
    sources: Sequence[Source]
    start: int  # Its first row within its request.
    first: int
    last: int


class Route:
    def __init__(
        self,
        parts: list[Part[Job]],
        sources: list[Sequence[Source]],
        launched: int | None,
        output_names: Sequence[str],
    ) -> None:
        """`launched` is the rows in the launch, or None if it is one whole request."""
        self._launched = launched
        self._names = output_names
        self._shares = []
        first = 0
        for (job, start, stop), own in zip(parts, sources, strict=True):
            last = first + (1 if launched is None else stop - start)
            self._shares.append(_Share(job, own, start, first, last))
            first = last

    def is_quick(self, device: Device, output_size: int) -> bool:
        if any(job.selection and job.selection.kept for job, *_ in self._shares) and (
            device not in blocks.heaps or output_size > LARGE_KEEP
        ):
            return False
        return device in strided.kernels or all(
            source.contiguous
            for share in self._shares
            for source in share.sources
            if type(source) is Region
        )

    def check(self, output_shapes: Shapes) -> None:
        if self._launched is not None:
            check_rows(self._names, output_shapes, self._launched)

    def send(self, work: LockingStream, ports: Sequence[Port]) -> None:
        for index, port in enumerate(ports):
            staged = []
            row = port.device.size // (self._launched or 1)
            for share in self._shares:
                source = share.sources[index]
                if not isinstance(source, Region):
                    staged.append(share)
                    continue
                target = _rows(port.device, row, share.first, share.last)
                if source.contiguous:
                    work.follow(source.buffer)
                    work.copy(target, source.buffer)
                else:
                    copying.copy_direct(work, Region(target, source.shape, source.dtype), source)
            for span in _merged(staged):
                work.copy(_rows(port.device, row, *span), _rows(port.host, row, *span))

    def fetch(self, work: LockingStream, ports: Sequence[Port]) -> None:
        reclaim.catch_up()
        for name, port in zip(self._names, ports, strict=True):
            downloaded = []
            row = port.device.size // (self._launched or 1)
            for share in self._shares:
                selection = share.job.selection
                if selection is None or name in selection.downloaded:
                    downloaded.append(share)
                elif name in selection.kept and not share.job.ended:
                    source = _rows(port.device, row, share.first, share.last)
                    work.copy(self._keep(work, name, port, share), source)
            for span in _merged(downloaded):
                work.copy(_rows(port.host, row, *span), _rows(port.device, row, *span))

    def _keep(self, work: LockingStream, name: str, port: Port, share: _Share) -> Buffer:
        """Give the job an output of its own, and return the piece that this share fills."""
        job, rows = share.job, share.last - share.first
        shape = port.shape if self._launched is None else (job.rows, *port.shape[1:])
        if self._launched is None or rows == job.rows:
            job.outputs[name] = kept = device_region(work, shape, port.dtype)
            return kept.buffer

        # Its other rows run on other streams, perhaps at this moment, and setdefault is atomic.
        joined = job.outputs.get(name)
        if joined is None:
            fresh = device_region(work, shape, port.dtype)
            fresh.buffer.block.fences.add(work.mark())
            joined = job.outputs.setdefault(name, fresh)
        check_joins(name, joined.shape, shape)
        work.follow(joined.buffer)
        row = math.prod(shape[1:]) * port.dtype.itemsize
        return _rows(joined.buffer, row, share.start, share.start + rows)


def check_rows(names: Sequence[str], shapes: Iterable[tuple[int, ...]], launched: int) -> None:
    for name, shape in zip(names, shapes, strict=True):
        if shape[:1] != (launched,):
            raise _not_by_row(name, f"shape {shape} for {launched} rows")


def check_joins(name: str, earlier: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if earlier != shape:
        raise _not_by_row(name, f"rows of shapes {earlier[1:]} and {shape[1:]}")


def _not_by_row(name: str, found: str) -> ModelError:
    return ModelError(f"output {name!r} has {found}, so it cannot be split; pass batching=False")


def _rows(buffer: Buffer, row: int, first: int, last: int) -> Buffer:
    return buffer.view(first * row, (last - first) * row)


def _merged(shares: list[_Share]) -> Iterator[tuple[int, int]]:
    """The shares' rows, with neighbours joined into one span."""
    first = last = 0
    for share in shares:
        if share.first != last:
            if last > first:
                yield first, last
            first = share.first
        last = share.last
    if last > first:
        yield first, last
