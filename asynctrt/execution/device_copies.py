"""The copies of a batch in which some input is read in place, or some output is not downloaded.

The other batches, which are the plain ones, copy each tensor whole, often inside their graph.

An output that stays on the GPU is copied out of the slot, so that holding one row does not hold its
batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from asynctrt.admission.produced import Produced
from asynctrt.admission.state import RequestState
from asynctrt.backends.protocol import Port, Route
from asynctrt.cuda.batched_copies import Copy
from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, InputError
from asynctrt.execution.batch import Batch, check_joins
from asynctrt.execution.uploads import Uploads
from asynctrt.memory import blocks, kernels, reclaim, strided_copies
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.new_regions import device_region
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.policy import POLICY
from asynctrt.scheduling.queue import Part
from asynctrt.signature import Axes
from asynctrt.spec import Shapes

# Every other source is produced. Asking an abstract class about an instance is slow.
_STORED = (Region, np.ndarray, type(None))


def route_for(batch: Batch) -> Route | None:
    if batch.in_place or (batch.selections and any(s.routed for s in batch.selections)):
        return DeviceCopies(batch)
    return Uploads(batch) if batch.spots else None


class DeviceCopies:
    """A `Route`. Among the batch's sources, an array or None has been gathered into the slot."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._sources = batch.sources or [[None] * len(batch.shapes)] * len(batch.parts)
        self._selections = [selection for selection in batch.selections if selection.routed]
        axes = batch.tensors.signature.inputs
        self._is_strided = bool(batch.in_place and (batch.padding or any(a.batch for a in axes)))
        self._spans = [(0, 1)] if batch.is_one_request else batch.spans()

    def is_quick(self, device: Device, output_size: int) -> bool:
        keeps = any(selection.kept for selection in self._selections)
        if keeps and (device not in blocks.heaps or output_size > POLICY.large_device_allocation):
            return False
        if device not in kernels.modules:
            return False
        if self._is_strided and device not in blocks.heaps:  # An upload may need a stopover.
            return False
        produced: dict[type[Produced], list[Produced]] = {}
        for source in chain.from_iterable(self._sources):
            if not isinstance(source, _STORED):
                produced.setdefault(type(source), []).append(source)
        return all(kind.is_quick(device, rows) for kind, rows in produced.items())

    def check(self, output_shapes: Shapes) -> None:
        self._batch.check_outputs(output_shapes)

    def send(self, work: LockingStream, ports: Sequence[Port]) -> None:
        batch = self._batch
        if self._is_strided and work.device not in blocks.heaps:
            work.allocate(0)  # This makes the heap, so that the next launch is quick.
        produced: dict[type[Produced], tuple[list[Produced], list[Buffer], list[RequestState]]]
        produced = defaultdict(lambda: ([], [], []))
        for index, (axes, port) in enumerate(
            zip(batch.tensors.signature.inputs, ports, strict=True)
        ):
            if axes.batch is None and batch.rows is not None:  # A shared input was gathered.
                work.copy(port.device, port.host)
                continue
            row, base, padding = self._row_size(axes, port), port.device.address, batch.padding
            if not (is_packed := row is not None):
                work.copy(port.device, port.host)
            pad = None if padding is None else padding.values[index]
            uploads: list[list[int]] = []
            pieces: list[int] = []
            pinned: list[Copy] = []
            row = row or 0
            parts = zip(batch.requests, self._sources, self._spans, strict=True)
            for request, sources, span in parts:
                source, offset, size = sources[index], span[0] * row, (span[1] - span[0]) * row
                if type(source) is not Region:
                    if size and isinstance(source, _STORED):
                        _add_range(uploads, offset, size)
                    elif size:
                        if pad is not None and request.padding:
                            strided_copies.fill(work, self._rows_of(axes, port, span), pad)
                            source = source.within(port.shape)
                        rows, targets, owners = produced[type(source)]
                        rows.append(source)
                        owners.append(request)
                        targets.append(Buffer(port.device.block, base + offset, size))
                elif not (is_packed and source.contiguous) or (pad is not None and request.padding):
                    _copy_strided(work, self._rows_of(axes, port, span), source, request, index)
                elif size and source.buffer.block.device is None:
                    work.use(source.buffer)
                    pinned.append((base + offset, source.address, size))
                elif size:
                    work.use(source.buffer)
                    pieces += (base + offset, source.address, size)
            kernels.copy_pieces(work, pieces)
            work.upload_all(pinned)
            for offset, size in uploads:
                work.copy(port.device.view(offset, size), port.host.view(offset, size))
        for kind, (rows, targets, owners) in produced.items():
            for number, error in kind.make(work, rows, targets).items():
                batch.errors[owners[number]] = error

    def fetch(self, work: LockingStream, ports: Sequence[Port]) -> None:
        reclaim.catch_up()
        batch = self._batch
        for (name, axes), port in zip(batch.tensors.outputs, ports, strict=True):
            row = self._row_size(axes, port)
            if not self._selections:
                work.copy(port.host, port.device, None if row is None else self._spans[-1][1] * row)
                continue
            downloads: list[list[int]] = []
            pieces: list[int] = []
            for part, span in zip(batch.parts, self._spans, strict=True):
                request, selection = part[0], part[0].selection
                offset, size = span[0] * (row or 0), (span[1] - span[0]) * (row or 0)
                if selection is None or name in selection.downloaded:
                    _add_range(downloads, offset, size)
                elif name in selection.kept and not request.ended:
                    kept = self._keep(work, name, axes, port, part)
                    if kept is not None and (row is None or not kept.contiguous):
                        strided_copies.copy_direct(work, kept, self._rows_of(axes, port, span))
                    elif kept is not None and size:
                        work.use(kept.buffer)
                        pieces += (kept.address, port.device.address + offset, size)
            work.lock(port.device)
            kernels.copy_pieces(work, pieces)
            for offset, size in downloads:
                size = port.device.size if row is None else size
                work.copy(port.host.view(offset, size), port.device.view(offset, size))

    def _row_size(self, axes: Axes, port: Port) -> int | None:
        """The bytes for each step of a span, or None if a span is not one range of bytes."""
        if self._batch.is_one_request:
            return port.device.size
        is_packed = axes.rows_are_contiguous(port.shape)
        return port.device.size // self._batch.launched_rows if is_packed else None

    def _rows_of(self, axes: Axes, port: Port, span: tuple[int, int]) -> Region:
        whole = Region(port.device, port.shape, port.dtype)
        return whole if self._batch.is_one_request else whole[axes.span(*span)]

    def _keep(
        self, work: LockingStream, name: str, axes: Axes, port: Port, part: Part[RequestState]
    ) -> Region | None:
        """Give the request an output of its own, and return the rows that this part fills."""
        request, start, stop = part
        shape = (
            port.shape if self._batch.is_one_request else axes.with_rows(port.shape, request.rows)
        )
        joined: Region | None = request.outputs.get(name)
        try:
            if stop - start == request.rows:
                request.outputs[name] = kept = device_region(work, shape, port.dtype)
                return kept
            if joined is None:  # Other rows run on other streams, and setdefault is atomic.
                fresh = device_region(work, shape, port.dtype)
                fresh.buffer.block.fences.add(work.point())
                joined = request.outputs.setdefault(name, fresh)
        except (DeviceError, InputError) as error:
            self._batch.errors[request] = DeviceError(f"output {name!r} of shape {shape}: {error}")
            return None
        if joined.shape != shape and request.padding:  # This part runs again, without its padding.
            joined = joined[request.padding.kept.get(name, ())]
        check_joins(name, joined.shape, shape)
        return joined[axes.span(start, stop)]


def _copy_strided(
    work: LockingStream, target: Region, source: Region, request: RequestState, index: int
) -> None:
    if request.padding is not None and (pad := request.padding.values[index]) is not None:
        strided_copies.fill(work, target, pad)
        target = target[request.padding.filled[index]]
    if source.nbytes:
        strided_copies.copy_direct(work, target, source)


def _add_range(ranges: list[list[int]], offset: int, size: int) -> None:
    """Each is an offset and a size, and neighbours become one."""
    if ranges and sum(ranges[-1]) == offset:
        ranges[-1][1] += size
    else:
        ranges.append([offset, size])
