"""A batch's warps on a GPU: one launch for its frames, and one more for their pasts."""

from collections.abc import Sequence

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory import blocks
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream
from asynctrt.policy import POLICY
from asynctrt.vision import frame_uploads, kernel, parts, scratch
from asynctrt.vision.frame import Frame
from asynctrt.vision.history import Entry
from asynctrt.vision.launches import launch_frames, launch_images, reads_in_place
from asynctrt.vision.style import Style
from asynctrt.vision.warp import Warp


def is_quick(device: Device, warps: Sequence[Warp]) -> bool:
    if device not in kernel.loaded:
        return False
    kept = 0
    uploads: dict[Frame, int] = {}
    entries: set[Entry] = set()
    for warp in warps:
        style, frame, _, place, pinned, shared = warp
        if not frame_uploads.is_ready(device, warp):
            return False
        if shared is not None:
            continue
        if pinned is not None:
            if not reads_in_place(device, style, pinned):
                uploads[frame] = pinned.size
        elif frame._buffer.block.device is None:
            return False
        if place is not None:
            entries.add(place[1])
            kept += style.image_size
    if entries and not entries.issuperset(_unwarped_before(warps)):
        return False
    if kept and (device not in blocks.heaps or kept > POLICY.large_device_allocation):
        return False
    return not uploads or scratch.is_quick(device, list(uploads.values()))


def make_rows(
    work: LockingStream, sources: Sequence[Sequence[Warp]], targets: Sequence[Buffer]
) -> dict[int, InputError]:
    """Each target has a row for each of its source's warps. The errors are by source."""
    warps, each, owners = list[Warp](), list[Buffer](), list[int]()
    for number, (own, target) in enumerate(zip(sources, targets, strict=True)):
        size = target.size // len(own)
        warps += own
        each += [target.view(n * size, size) for n in range(len(own))] if own[1:] else [target]
        owners += [number] * len(own)
    return {owners[row]: error for row, error in make(work, warps, each).items()}


def make(
    work: LockingStream, warps: Sequence[Warp], targets: Sequence[Buffer]
) -> dict[int, InputError]:
    """Returns the errors of those whose files cannot be decoded. Their rows are zeros."""
    kernel.load(work.device)
    errors: dict[int, InputError] = {}
    for group in parts.in_groups(warps):
        if group.start:
            work.synchronize()  # That frees the pictures so far.
        good, own = [], []
        for index, warp in enumerate(frame_uploads.resolve(work.device, warps[group]), group.start):
            if isinstance(warp, InputError):
                errors[index] = warp
                work.fill(targets[index], 0)
            else:
                good.append(warp)
                own.append(targets[index])
        _make(work, good, own)
    return errors


def _make(work: LockingStream, warps: Sequence[Warp], targets: Sequence[Buffer]) -> None:
    addresses = [target.address for target in targets]
    if not any(warp.place for warp in warps):
        launch_frames(work, warps, addresses, [0] * len(warps), targets)
        return

    # An entry's frame is read only once, for the caller may have had it back since.
    recalled: list[tuple[Style, int, Buffer | None]] = []
    unread, newest, entries = [], [], []
    for warp, address in zip(warps, addresses, strict=True):
        entry = warp.place and warp.place[1]
        address += (warp.style.frames - 1) * warp.style.frame_offset
        if entry and entry.image is not None:
            recalled.append((warp.style, address, entry.image))
        else:
            unread.append(warp)
            newest.append(address)
            entries.append(entry)
    _warp_and_keep(work, unread, newest, entries, targets)
    if overtaken := _unwarped_before(warps):
        _warp_overtaken(work, overtaken)

    for (style, _, _, place, _, _), address in zip(warps, addresses, strict=True):
        if place is not None:
            for index, image in enumerate(place[0].past_of(place[1])):
                recalled.append((style, address + index * style.frame_offset, image))
    launch_images(work, recalled, targets)


def _unwarped_before(warps: Sequence[Warp]) -> dict[Entry, Style]:
    return {
        entry: style
        for style, _, _, place, _, _ in warps
        if place is not None
        for entry in place[0].unwarped_before(place[1])
    }


def _warp_and_keep(
    work: LockingStream,
    warps: Sequence[Warp],
    addresses: Sequence[int],
    entries: Sequence[Entry | None],
    targets: Sequence[Buffer],
) -> None:
    images = [
        work.allocate(warp.style.image_size) if entry else None
        for warp, entry in zip(warps, entries, strict=True)
    ]
    kept = [image.address if image else 0 for image in images]
    launch_frames(work, warps, addresses, kept, [*targets, *filter(None, images)])
    written = work.point()
    for entry, image in zip(entries, images, strict=True):
        if entry and image:
            image.block.fences.add(written)
            entry.keep(image)


def _warp_overtaken(work: LockingStream, overtaken: dict[Entry, Style]) -> None:
    """Warp earlier frames whose own requests have not been launched. Blocks.

    Such a request may end at any moment, and give its frame back. So no pinned memory is read in
    place, and an image is kept only once the warp is known to have ended first.
    """
    found = frame_uploads.resolve(
        work.device, [Warp(s, e.frame, e.matrix) for e, s in overtaken.items()]
    )
    warps = {e: warp for e, warp in zip(overtaken, found, strict=True) if isinstance(warp, Warp)}
    images = [work.allocate(warp.style.image_size) for warp in warps.values()]
    addresses = [image.address for image in images]
    launch_frames(work, list(warps.values()), [0] * len(warps), addresses, images)
    work.synchronize()
    for entry, image in zip(warps, images, strict=True):
        entry.keep(image)
