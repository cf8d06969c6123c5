"""Before a batch's warps on a GPU: decoding its files, and uploading frames with many crops.

Any other frame in host memory passes through scratch memory at its launch.
"""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.streams import operation
from asynctrt.runtime.threads import side_by_side
from asynctrt.vision import jpeg, parts
from asynctrt.vision.encoded import Encoded, check_together
from asynctrt.vision.frame import Frame, with_pixels
from asynctrt.vision.launches import copy_on_the_host
from asynctrt.vision.warp import Warp

T = TypeVar("T")

# That takes about 20 ms. While the GIL is in demand, a thread's start and end take a few.
_PIXELS_CHECKED_BY_A_THREAD = 1 << 23


def is_ready(device: Device, warp: Warp) -> bool:
    """Whether `resolve` has nothing slow to do for it."""
    if warp.uploads is not None:
        return device in warp.uploads.frames
    return warp.frame._encoded is None


def resolve(device: Device, warps: Sequence[Warp]) -> list[Warp | InputError]:
    """The same with frames that a kernel can be launched on; or why a file cannot be decoded."""
    readers: dict[Encoded, list[Warp]] = {}
    for warp in warps:
        if (file := warp.frame._encoded) is not None and not is_ready(device, warp):
            readers.setdefault(file, []).append(warp)
    found = _decode(device, readers) if readers else {}
    resolved: list[Warp | InputError] = []
    for warp in warps:
        own = warp if warp.frame._encoded is None else found.get(warp, warp)
        if not isinstance(own, InputError) and (uploads := own.uploads) is not None:
            if device not in uploads.frames:
                with uploads.making:  # The frame's other rows may be in another stream's batch.
                    if device not in uploads.frames:
                        uploads.frames[device] = _on_the_gpu(device, own.frame, own.pinned)
            own = own.of(uploads.frames[device])
        resolved.append(own)
    return resolved


def _decode(device: Device, readers: dict[Encoded, list[Warp]]) -> dict[Warp, Warp | InputError]:
    found: dict[Warp, Warp | InputError] = {}
    taken = _by_the_gpu(device, [file for file in readers if file.suits_a_gpu])
    for file, pixels in taken.items():
        frame = with_pixels(readers[file][0].frame, pixels)
        found.update((warp, warp._replace(frame=frame)) for warp in readers[file])
    rest = [file for file in readers if file not in taken]
    outcomes = _outcomes(lambda file: parts.decoded(readers[file]), rest, len(rest))
    for file, outcome in zip(rest, outcomes, strict=True):
        for number, warp in enumerate(readers[file]):
            found[warp] = outcome if isinstance(outcome, InputError) else outcome[number]
    return found


def _by_the_gpu(device: Device, files: Sequence[Encoded]) -> dict[Encoded, Buffer]:
    """The GPU's decoder notices no damage, so the host has the say on any file with a flaw."""
    if not files or not (decoder := jpeg.decoder_for(device)):
        return {}
    pixels = sum([file.size[0] * file.size[1] for file in files if not file.is_checked])
    if (threads := pixels // _PIXELS_CHECKED_BY_A_THREAD) < 2:
        check_together(files)
    verdicts = _outcomes(Encoded.is_flawless, files, threads)
    files = [file for file, verdict in zip(files, verdicts, strict=True) if verdict is True]
    found = zip(files, decoder.decode(files) if files else [], strict=True)
    return {file: pixels for file, pixels in found if pixels is not None}


def _outcomes(
    work: Callable[[Encoded], T], files: Sequence[Encoded], threads: int
) -> list[T | InputError]:
    def attempt(file: Encoded) -> T | InputError:
        try:
            return work(file)
        except InputError as error:
            return InputError(*error.args)

    if (threads := min(threads, len(files), os.cpu_count() or 1)) < 2:
        return list(map(attempt, files))
    return side_by_side(attempt, files, threads, "asynctrt-decode")


def _on_the_gpu(device: Device, frame: Frame, pinned: Buffer | None) -> Frame:
    """Blocks. On a slot's stream, other streams would have to wait for that one's last batch."""
    if frame._buffer.block.device is not None:
        return frame
    if pinned is None:
        copy_on_the_host(pinned := Buffer.pinned(device, frame._buffer.size), frame._buffer)
    with operation(device, None) as work:
        own = work.allocate(pinned.size)
        work.use(pinned)
        work.copy(own, pinned)
    return with_pixels(frame, own)
