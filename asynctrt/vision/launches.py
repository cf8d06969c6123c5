"""Bringing frames within the kernel's reach, and launching it on them under stream locks."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.cuda.driver import call
from asynctrt.memory import operations
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.vision import kernel, scratch
from asynctrt.vision.frame import Frame
from asynctrt.vision.kernel import SOURCE
from asynctrt.vision.style import Style
from asynctrt.vision.warp import Warp

Launches: TypeAlias = dict[Style, list[bytes]]
Readers: TypeAlias = list[tuple[Warp, int, int]]
"""The warps of one frame, each with the address of its target and of its image."""

# With this many bytes for each pixel that is wanted, a frame is quicker to sample across the bus
# than to upload. At 224x224, 1080p NV12 has 62 and uploading wins, and 4K has 248 and it loses.
_SPARSE = 96


def reads_in_place(device: Device, style: Style, pinned: Buffer) -> bool:
    is_sparse = pinned.size >= _SPARSE * style.width * style.height
    return is_sparse and not style.antialias and kernel.loaded[device].reads_pinned_memory


def launch_frames(
    work: LockingStream,
    warps: Sequence[Warp],
    targets: Sequence[int],
    images: Sequence[int],
    written: Sequence[Buffer],
) -> None:
    """An address of 0 is not written. Pageable frames have been read when this returns."""
    launches: Launches = {}
    pinned_frames: dict[Frame, Readers] = {}
    pageable_frames: dict[Frame, Readers] = {}
    from_host, used = False, None
    for reader in zip(warps, targets, images, strict=True):
        (style, frame, matrix, _, pinned, _), target, image = reader
        buffer = frame._buffer
        if buffer.block.device is None:
            if pinned is None:
                pageable_frames.setdefault(frame, []).append(reader)
                continue
            if not reads_in_place(work.device, style, pinned):
                pinned_frames.setdefault(frame, []).append(reader)
                continue
            buffer, from_host = pinned, True
        if buffer.block is not used:  # A frame's crops share one, as do a batch's decoded files.
            work.use(buffer)
            used = buffer.block
        source = SOURCE.pack(target, image, buffer.address + frame._first, *frame._geometry, matrix)
        launches.setdefault(style, []).append(source)
    _launch(work, launches, written, from_host=from_host)
    for frames, pageable in (pinned_frames, False), (pageable_frames, True):
        if sizes := [frame._buffer.size for frame in frames]:
            with scratch.borrowed(work, sizes, small=pageable) as room:
                bounce = Buffer.pinned(work.device, room.size) if pageable else None
                _upload_and_launch(work, frames, written, room, bounce)


def launch_images(
    work: LockingStream,
    recalled: Sequence[tuple[Style, int, Buffer | None]],
    written: Sequence[Buffer],
) -> None:
    """Write each kept image, or zeros for None, to an address in a model's input."""
    launches: Launches = {}
    for style, target, image in recalled:
        if image is None:
            source = SOURCE.pack(target, 0, 0, *kernel.ZEROS, b"")
        else:
            work.use(image)
            source = SOURCE.pack(target, 0, image.address, *kernel.IMAGE, b"")
        launches.setdefault(style, []).append(source)
    _launch(work, launches, written)


def _upload_and_launch(
    work: LockingStream,
    frames: dict[Frame, Readers],
    written: Sequence[Buffer],
    room: Buffer,
    bounce: Buffer | None,
) -> None:
    """Frames pass through `room`, as many at a time as fit; pageable ones by way of `bounce`."""
    launches: Launches = {}
    used = 0
    work.lock(room)

    def flush() -> None:
        if bounce is not None:
            work.copy(room.view(0, used), bounce.view(0, used))
        _launch(work, launches, [room, *written])
        launches.clear()

    for frame, readers in frames.items():
        size = frame._buffer.size
        if used + size > room.size:
            flush()
            used = 0
            if bounce is not None:
                work.synchronize()
        if bounce is not None:
            copy_on_the_host(bounce.view(used, size), frame._buffer)
        elif (pinned := readers[0][0].pinned) is not None:
            work.use(pinned)
            call("cuMemcpyHtoDAsync", room.address + used, pinned.address, size, work.stream.handle)
        first = room.address + used + frame._first
        for warp, target, image in readers:
            source = SOURCE.pack(target, image, first, *frame._geometry, warp.matrix)
            launches.setdefault(warp.style, []).append(source)
        used += size
    flush()


def copy_on_the_host(target: Buffer, source: Buffer) -> None:
    target.bytes()[...] = operations.host_array(Region(source, (source.size,), np.dtype(np.uint8)))


def _launch(
    work: LockingStream, launches: Launches, locked: Sequence[Buffer], *, from_host: bool = False
) -> None:
    for style, sources in launches.items():
        work.lock(*locked)
        kernel.launch(work, style, sources, from_host=from_host)
