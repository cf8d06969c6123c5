"""A picture's file: its bytes, what its header says, and its pixels as the host decodes them."""

import functools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from asynctrt.errors import InputError
from asynctrt.spec import Array
from asynctrt.vision import jpeg_damage, jpeg_header, pictures, pixel_limit
from asynctrt.vision.arguments import Size
from asynctrt.vision.kept import Kept
from asynctrt.vision.libraries import library

MOST_BYTES = 512 << 20
LARGE = 1 << 25
"""A picture of more pixels than this is used only in parts."""

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_MOST_JPEG_SCALE = 8
_QUICK_TO_CHECK = 256 << 10  # A larger file takes far longer than a wait for the GIL.


class Part(NamedTuple):
    """A box of a picture as it is stored, with one pixel for each square of `factor` a side."""

    left: int
    top: int
    right: int
    bottom: int
    factor: int
    """A power of two, which divides `left` and `top`."""

    @property
    def size(self) -> Size:
        return _reduced((self.right - self.left, self.bottom - self.top), self.factor)


class Encoded:
    """Any thread may use it. The bytes are its own, or cannot change."""

    __slots__ = (
        "_is_flawless",
        "_jpeg",
        "_kept",
        "data",
        "is_large",
        "name",
        "orientation",
        "size",
    )

    def __init__(self, source: object, read: bytes | None = None) -> None:
        """`read` has the bytes of a path, if they have been read already."""
        is_path = isinstance(source, str | os.PathLike)
        self.name = repr(os.fspath(source)) if is_path else "the picture"  # type: ignore[call-overload]
        try:
            self.data = data = read or (_read(source) if is_path else _as_bytes(source))
            self._jpeg = jpeg = jpeg_header.read(data)
            if jpeg is None or jpeg.has_metadata:
                self.size, self.orientation = pictures.read_header(data)
                if jpeg is not None and jpeg.size != self.size:
                    raise InputError("it is damaged: its header gives two sizes")
            else:
                pixel_limit.check_size(jpeg.size)
                self.size, self.orientation = jpeg.size, 1
        except InputError as error:
            raise self._named(error) from None
        if jpeg is not None:
            library("simplejpeg")  # If it is missing, this call fails and no launch does.
        self.is_large = self.size[0] * self.size[1] > LARGE
        self._is_flawless: bool | None = None
        self._kept: dict[int, Kept] = {}  # By scale.

    @property
    def suits_a_gpu(self) -> bool:
        """As far as its header tells. It must also be flawless."""
        return self._jpeg is not None and self._jpeg.is_plain and not self.is_large

    @property
    def is_checked(self) -> bool:
        return self._is_flawless is not None

    def is_flawless(self) -> bool:
        """Whether it is a JPEG that all decoders read alike. Blocks, and raises for damage."""
        if self._is_flawless is None:
            self._is_flawless = self._jpeg is not None and jpeg_damage.check(self.data, self._jpeg)
        return self._is_flawless

    def pixels(self) -> Array:
        """Decoded by Pillow, and not yet turned upright. Blocks."""
        return np.asarray(self._picture(1))

    def parts(self, parts: Iterable[Part]) -> dict[Part, Array]:
        """Likewise, of a large one. It is decoded at most once for each scale."""
        found, picture = {}, functools.lru_cache(1)(self._picture)
        for part in sorted(set(parts), key=lambda part: -part.factor):
            scale = 1 if self._jpeg is None else min(part.factor, _MOST_JPEG_SCALE)
            box = (*_reduced(part[:2], scale), *_reduced(part[2:4], scale))
            found[part] = np.asarray(picture(scale).reduce(part.factor // scale, box))
        return found

    def _picture(self, scale: int) -> Any:
        size = _reduced(self.size, scale)
        # libjpeg holds every coefficient of a file that has several scans.
        held = size if self._jpeg is None or self._jpeg.has_one_scan else self.size
        decode = functools.partial(self._decode, scale)
        try:
            kept = self._kept.setdefault(scale, Kept())
            return kept.get(decode, size[0] * size[1], held[0] * held[1])
        except InputError as error:
            raise self._named(error) from None

    def _decode(self, scale: int) -> Any:
        """Pillow's image of a large one, as an array would need a second copy."""
        data = self.data
        if self._jpeg is not None and not self.is_flawless():
            data += jpeg_header.END  # The file's flaw may be that it has none.
        image = pictures.decode(data, scale)
        if image.size != _reduced(self.size, scale):
            raise InputError("its pixels do not have the size that its header gives")
        return image if self.is_large else np.asarray(image)

    def _named(self, error: InputError) -> InputError:
        return InputError(f"cannot use {self.name}: {error}")


def check_together(files: Iterable[Encoded]) -> None:
    """Spares `is_flawless` its work for small files from one source, if none has a flaw. Blocks."""
    kinds: dict[bytes, dict[Encoded, jpeg_header.Header]] = {}
    for file in files:
        if file._jpeg and not file.is_checked and len(file.data) <= _QUICK_TO_CHECK:
            kinds.setdefault(file._jpeg.essentials, {})[file] = file._jpeg
    for kind in kinds.values():
        if len(alike := list(kind)) == 1:
            continue
        most = jpeg_damage.most_together(kind[alike[0]])
        for some in (alike[start : start + most] for start in range(0, len(alike), most)):
            if some[1:] and jpeg_damage.are_flawless([(own.data, kind[own]) for own in some]):
                for file in some:
                    file._is_flawless = True


def _reduced(size: Size, factor: int) -> Size:
    return -(-size[0] // factor), -(-size[1] // factor)


def _read(path: Any) -> bytes:
    """In as few calls as can be, for each one lets go of the GIL."""
    try:
        file = os.open(path, _READING)
        try:
            _check_length(size := os.fstat(file).st_size)
            data = os.read(file, size)
            while len(data) < size and (more := os.read(file, size - len(data))):
                data += more
            return data
        finally:
            os.close(file)
    except (OSError, ValueError) as error:
        raise InputError(str(getattr(error, "strerror", None) or error)) from None


def _as_bytes(source: object) -> bytes:
    try:
        view = memoryview(source)  # type: ignore[arg-type]
    except TypeError:
        raise InputError(f"it must be bytes or a path, not a {type(source).__name__}") from None
    _check_length(view.nbytes)
    return source if type(source) is bytes else view.tobytes()


def _check_length(size: int) -> None:
    if not 0 < size <= MOST_BYTES:
        raise InputError(
            f"it has {size:,} bytes, and the most is {MOST_BYTES:,}" if size else "it is empty"
        )
