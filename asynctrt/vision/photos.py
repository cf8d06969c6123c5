"""`steps.photo`: files into one input of many rows, which a batch decodes and warps together."""

import functools
import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from typing_extensions import Self

from asynctrt.admission.checker import misnamed
from asynctrt.admission.produced import Produced, Source
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.pins import Pin
from asynctrt.memory.transfers import LockingStream
from asynctrt.pool.collation import Collated, listed, raw_input, raw_stage
from asynctrt.signature import Index
from asynctrt.spec import FREE, Array, InputSpec, Shape, TensorSpec
from asynctrt.steps import Photo
from asynctrt.vision import jpeg, kernel, matrices, on_gpu, on_host, parts
from asynctrt.vision.arguments import Size
from asynctrt.vision.encoded import Encoded, check_together
from asynctrt.vision.files import read_ahead
from asynctrt.vision.frame import of_file
from asynctrt.vision.libraries import library
from asynctrt.vision.projector import of_any_size
from asynctrt.vision.style import Style, choose_style, within
from asynctrt.vision.warp import Warp

_LETTERBOX_GREY = 114  # As Ultralytics trains with.
_SIZES_KEPT = 4096
_MOST_THREADS = 8  # More only wait for the GIL.


class PhotoCollator:
    """This is a `Collator`. A `str` is a path, and `bytes` are a file's."""

    least, lot = 2, 32

    def __init__(self, spec: InputSpec, step: Photo, gpus: Sequence[Device]) -> None:
        """Blocks."""
        library("PIL.Image")
        self._name, self._step, self._on_gpu = spec.name, step, bool(gpus)
        try:
            self._style = choose_style(
                of_any_size(spec, step.size) if FREE in spec.max_shape or step.size else spec,
                frames=1,
                channels=step.channels,
                layout=None,
                size=step.size,
                mean=step.mean,
                scale=step.scale,
                border=_LETTERBOX_GREY if step.fit == "letterbox" else "edge",
                antialias=True,
                is_padded=False,
            )
        except InputError as error:
            raise InputError(f"{step} does not fit input {spec.name!r}: {error}") from None
        self.threads = min(max(os.cpu_count() or 1, 2), _MOST_THREADS)
        self.inputs: Mapping[str, InputSpec] = MappingProxyType({spec.name: raw_input(spec.name)})
        self._sizes = f"{spec.name}.size"
        self.notes: Mapping[str, TensorSpec] = {
            self._sizes: TensorSpec(self._sizes, np.dtype(np.int64), (FREE, 2))
        }
        self.metadata: Mapping[str, Any] = {}
        self.stage = raw_stage("images", "files are read together", f"before= has {step}")
        self._matrix = functools.lru_cache(_SIZES_KEPT)(self._fitting)
        for gpu in gpus:  # These take seconds, for which no request should wait.
            with gpu:
                kernel.load(gpu)
                jpeg.warm_up(gpu)

    def take(self, inputs: Any) -> tuple[list[Any], bool]:
        if type(inputs) is str or isinstance(inputs, os.PathLike):
            return [inputs], False
        if isinstance(inputs, Mapping):
            if problem := misnamed(inputs, [self._name], [self._name]):
                raise InputError(problem)
            inputs = inputs[self._name]
        kinds = str, os.PathLike, bytes, bytearray, memoryview
        items = listed(self._name, inputs, kinds, "a picture's path or bytes")
        return [bytes(own) if isinstance(own, kinds[3:]) else own for own in items], False

    def is_quick(self, items: Sequence[Any]) -> bool:
        return False

    def collate(self, items: list[Any]) -> Collated:
        files, errors = {}, {}
        for number, (item, data) in enumerate(zip(items, read_ahead(items), strict=True)):
            try:
                files[number] = Encoded(item, data)
            except InputError as error:
                errors[number] = InputError(*error.args)
        check_together(files.values())
        numbers, warps, sizes = [], [], [(0, 0)] * len(items)
        for number, file in files.items():
            try:
                frame = of_file(file)
                sizes[number] = frame.size
                warps.append(self._checked(Warp(self._style, frame, self._matrix(frame.size))))
                numbers.append(number)
            except InputError as error:
                errors[number] = InputError(*error.args)
        photos = Photos(self._style, warps)
        groups = [(numbers, {self._name: photos})] * bool(warps)
        notes = {self._sizes: np.array(sizes, np.int64)}
        return Collated(groups, notes, errors, size=photos.held)  # type: ignore[arg-type]

    def _checked(self, warp: Warp) -> Warp:
        """What the host must do is done now, so that no launch waits for it, or fails for it."""
        file = warp.frame._encoded
        assert file is not None
        if self._on_gpu and file.suits_a_gpu:
            try:
                if file.is_flawless():
                    return warp
            except InputError:
                pass  # Decoding it raises that again, with the file's name.
        return parts.decoded([warp])[0]

    def _fitting(self, size: Size) -> bytes:
        step, wanted = self._step, self._style.size
        if step.fit == "letterbox":
            return matrices.pack(matrices.letterbox_matrix(size, wanted))
        half = np.array(size) / 2
        box = half if step.fit == "stretch" else min(half / wanted) * np.array(wanted)
        box = box * step.share
        return matrices.pack(matrices.crop_matrix([*(half - box), *(half + box)], wanted))


class Photos(Produced):
    """A frame for each row. Nobody else has their memory."""

    __slots__ = ("_style", "_warps", "device", "dtype", "shape")

    def __init__(self, style: Style, warps: list[Warp]) -> None:
        self._style, self._warps = style, warps
        self.device, self.dtype, self.shape = None, style.dtype, (len(warps), *style.shape[1:])

    @property
    def held(self) -> int:
        frames = (warp.frame for warp in self._warps)
        return sum(len(own._encoded.data) if own._encoded else own._buffer.size for own in frames)

    def __getitem__(self, rows: Index) -> Self:
        return type(self)(self._style, self._warps[rows[0]])

    def within(self, shape: Shape) -> Self:
        style = within(self._style, shape[1:])
        return type(self)(style, [warp._replace(style=style) for warp in self._warps])

    def admit(self, spec: TensorSpec, gpus: Sequence[Device], held: list[Pin]) -> Source:
        return self

    @classmethod
    def make(
        cls, work: LockingStream, rows: Sequence[Self], targets: Sequence[Buffer]
    ) -> Mapping[int, InputError]:
        return on_gpu.make_rows(work, [own._warps for own in rows], targets)

    def fill(self, target: Array) -> None:
        for row, warp in enumerate(self._warps):
            on_host.fill([warp], target[row : row + 1])

    async def snapshot(self) -> Source:
        return self
