"""Pillow's part: opening a picture's file, reading its header, and decoding it."""

import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from asynctrt.errors import DeviceError, InputError, pip_install
from asynctrt.spec import Array
from asynctrt.vision import pixel_limit, png
from asynctrt.vision.arguments import Size
from asynctrt.vision.levels import in_8_bits
from asynctrt.vision.libraries import library, pillow

# Some of Pillow's other readers start a program, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_HEIC = re.compile(rb"....ftyp(....){0,12}?he(i[cxms]|v[cx])", re.DOTALL)  # Any of its brands.
_JPEG2000_EXIF = b"uuidJpgTiffExif->JP2"
_WIDTH, _HEIGHT, _ORIENTATION = 0x0100, 0x0101, 0x0112
_hushing = threading.Lock()


def read_header(data: bytes) -> tuple[Size, int]:
    """The size that `decode` gives, and the EXIF orientation that is then left to apply."""
    with _reading(), _opened(data) as image:
        pixel_limit.check_size(image.size)
        orientation = _orientation(image, data)
        if image.format == "TIFF":  # Pillow turns it as it loads.
            width, height = image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT]
            return (height, width) if orientation > 4 else (width, height), 1
        return image.size, orientation


def decode(data: bytes, scale: int = 1) -> Any:
    """An image in mode L or RGB. A JPEG's sides may be divided by a `scale` of 2, 4 or 8."""
    with _reading(), _opened(data) as image:
        if image.format == "PNG":
            png.check(data)
        elif image.format == "AVIF":
            pixel_limit.give_to_avif(image)
        elif scale > 1:
            image.draft(None, (image.width // scale, image.height // scale))
        return in_8_bits(image)


def from_image(image: Any) -> tuple[Array, int]:
    if not isinstance(image, pillow().Image):
        raise InputError(f"it is a {type(image).__name__}, and not one of Pillow's images")
    pixel_limit.check_size(image.size)
    with _reading():
        pixels = np.asarray(in_8_bits(image))  # Loading may find more of the EXIF, or apply it.
        return pixels, 1 if image.format == "TIFF" else _orientation(image)


def _orientation(image: Any, data: bytes = b"") -> int:
    """Given the file's `data`, this finds EXIF that Pillow would not, or only by decoding."""
    try:
        if data.startswith(png.SIGNATURE):
            image = _opened(png.without_pixels(data))
        elif image.format == "JPEG2000" and (at := data.find(_JPEG2000_EXIF)) >= 0:
            image.info["exif"] = data[at + len(_JPEG2000_EXIF) :]
        with _hushed():
            return range(1, 9).index(pillow().Image.getexif(image)[_ORIENTATION]) + 1
    except Exception:  # Damaged EXIF does not stop a viewer either.
        return 1


def _opened(data: bytes) -> Any:
    with _hushed():
        return _reader(data)(io.BytesIO(data), "")


def _reader(data: bytes) -> Any:
    if _HEIC.match(data):
        try:
            return library("pillow_heif").HeifImageFile  # To register it would change `Image.open`.
        except DeviceError:
            raise InputError(f"HEIC needs pillow-heif; {pip_install('heic')}") from None
    pillow().init()
    for reader, accepts in filter(None, map(pillow().OPEN.get, _FORMATS)):
        if accepts(data[:16]):
            return reader
    raise InputError(f"it is damaged, or is not a picture in any of {', '.join(_FORMATS)}, HEIC")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with pixel_limit.in_place_of_pillows():
            yield
    except (InputError, DeviceError):
        raise
    except Exception as error:  # Each of Pillow's readers has its own errors.
        raise InputError(f"it cannot be decoded: {str(error) or repr(error)}") from None


@contextmanager
def _hushed() -> Iterator[None]:
    """Pillow warns of odd headers. The filters belong to the whole process, hence the lock."""
    with _hushing, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
