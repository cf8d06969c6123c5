"""The copies of a batch in which some input is read in place, or some output is not downloaded.

The other batches, which are the usual ones, copy each tensor whole, often inside their graph.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from asynctrt.backends.protocol import Port
from asynctrt.cuda.device import Device
from asynctrt.errors import ModelError
from asynctrt.memory import blocks, copying, kernels, reclaim
from asynctrt.memory.allocating import device_region
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.pool.job import Job
from asynctrt.pool.produced import Produced, Source
from asynctrt.scheduling.queue import Part
from asynctrt.spec import Shapes

# Finding this much new device memory can take a millisecond, so it is done in a thread.
LARGE_KEEP = 32 << 20
# Every other source is produced. Asking an abstract class about an instance is slow.
_STORED = (Region, np.ndarray)


class Route:
    def __init__(
        self,
        parts: list[Part[Job]],
        sources: list[Sequence[Source]],
        launched: int | None,
        output_names: Sequence[str],
    ) -> None:
        """`launched` is the rows in the launch, or None if it is one request and no more."""
        self._parts = parts
        self._sources = sources
        self._launched = launched
        self._names = output_names
        self._selective = any(job.selection and job.selection.routed for job, _, _ in parts)

    def is_quick(self, device: Device, output_size: int) -> bool:
        keeps = self._selective and any(j.selection and j.selection.kept for j, _, _ in self._parts)
        if keeps and (device not in blocks.heaps or output_size > LARGE_KEEP):
            return False
        if device not in kernels.modules:
            return False
        produced: dict[type[Produced], list[Produced]] = {}
        for (job, _, _), sources in zip(self._parts, self._sources, strict=True):
            if job.produced:
                for source in sources:
                    if not isinstance(source, _STORED):
                        produced.setdefault(type(source), []).append(source)
        return all(kind.is_quick(device, rows) for kind, rows in produced.items())

    def check(self, output_shapes: Shapes) -> None:
        if self._launched is not None:
            check_rows(self._names, output_shapes, self._launched)

    def send(self, work: LockingStream, ports: Sequence[Port]) -> None:
        produced: dict[type[Produced], tuple[list[Produced], list[Buffer]]]
        produced = defaultdict(lambda: ([], []))
        for index, port in enumerate(ports):
            staged: list[list[int]] = []
            pieces: list[int] = []
            offset, base = 0, port.device.address
            shares = zip(self._parts, self._sources, self._sizes(port), strict=True)
            for (job, _, _), sources, size in shares:
                source = sources[index]
                if not size:
                    continue
                if not isinstance(source, _STORED):
                    rows, targets = produced[type(source)]
                    rows.append(source)
                    targets.append(Buffer(port.device.block, base + offset, size))
                elif not isinstance(source, Region):
                    _add_span(staged, offset, size)
                elif job.cut is not None and (pad := job.cut.pads[index]) is not None:
                    shape = (source.shape[0], *port.shape[1:])
                    target = Region(port.device.view(offset, size), shape, source.dtype)
                    copying.fill(work, target, pad)
                    copying.copy_direct(work, target[job.cut.filled], source)
                elif source.contiguous and source.buffer.block.device:
                    work.use(source.buffer)
                    pieces += (base + offset, source.address, size)
                else:
                    target = Region(port.device.view(offset, size), source.shape, source.dtype)
                    copying.copy_direct(work, target, source)
                offset += size
            kernels.copy_pieces(work, pieces)
            for span in staged:
                work.copy(port.device.view(*span), port.host.view(*span))
        for kind, (rows, targets) in produced.items():
            kind.make(work, rows, targets)

    def fetch(self, work: LockingStream, ports: Sequence[Port]) -> None:
        reclaim.catch_up()
        for name, port in zip(self._names, ports, strict=True):
            sizes = self._sizes(port)
            spans = self._select(work, name, port, sizes) if self._selective else [[0, sum(sizes)]]
            for span in spans:
                work.copy(port.host.view(*span), port.device.view(*span))

    def _sizes(self, port: Port) -> list[int]:
        """Each part's bytes of a tensor."""
        if self._launched is None:
            return [port.device.size]
        row = port.device.size // self._launched
        return [(stop - start) * row for _, start, stop in self._parts]

    def _select(
        self, work: LockingStream, name: str, port: Port, sizes: list[int]
    ) -> list[list[int]]:
        """Copy out the parts that stay on the device. Returns the spans to download."""
        downloaded: list[list[int]] = []
        pieces: list[int] = []
        offset = 0
        for part, size in zip(self._parts, sizes, strict=True):
            job = part[0]
            if job.selection is None or name in job.selection.downloaded:
                _add_span(downloaded, offset, size)
            elif name in job.selection.kept and not job.ended:
                kept = self._keep(work, name, port, part)
                if size:
                    work.use(kept)
                    pieces += (kept.address, port.device.address + offset, size)
            offset += size
        work.lock(port.device)
        kernels.copy_pieces(work, pieces)
        return downloaded

    def _keep(self, work: LockingStream, name: str, port: Port, part: Part[Job]) -> Buffer:
        """Give the job an output of its own, and return the piece that this part fills."""
        job, start, stop = part
        shape = port.shape if self._launched is None else (job.rows, *port.shape[1:])
        if stop - start == job.rows:
            job.outputs[name] = kept = device_region(work, shape, port.dtype)
            return kept.buffer

        # Its other rows run on other streams, perhaps at this moment, and setdefault is atomic.
        joined: Region | None = job.outputs.get(name)
        if joined is None:
            fresh = device_region(work, shape, port.dtype)
            fresh.buffer.block.fences.add(work.point())
            joined = job.outputs.setdefault(name, fresh)
        check_joins(name, joined.shape, shape)
        return joined[start:stop].buffer


def check_rows(names: Sequence[str], shapes: Iterable[tuple[int, ...]], launched: int) -> None:
    for name, shape in zip(names, shapes, strict=True):
        if shape[:1] != (launched,):
            raise _not_by_row(name, f"shape {shape} for {launched} rows")


def check_joins(name: str, earlier: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if earlier != shape:
        raise _not_by_row(name, f"rows of shapes {earlier[1:]} and {shape[1:]}")


def _not_by_row(name: str, found: str) -> ModelError:
    return ModelError(f"output {name!r} has {found}, so it cannot be split; pass batching=False")


def _add_span(spans: list[list[int]], offset: int, size: int) -> None:
    """Spans are [offset, size], and neighbours become one."""
    if spans and sum(spans[-1]) == offset:
        spans[-1][1] += size
    else:
        spans.append([offset, size])
