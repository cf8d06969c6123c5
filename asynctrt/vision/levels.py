"""Making 8-bit RGB or grey of any kind of Pillow's images."""

from typing import Any

import numpy as np

from asynctrt.spec import Array
from asynctrt.vision.libraries import pillow

_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags.
_WHITE_IS_ZERO, _UNSIGNED, _SIGNED = 0, 1, 2
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_NEARLY_BLACK = 1 / 16
_STRIPS = 16


def in_8_bits(image: Any) -> Any:
    """A loaded image in mode L or RGB. What is transparent shows white, as it does on a page."""
    _load(image)
    tags = getattr(image, "tag_v2", {})
    is_signed = _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    if image.mode[0] in "IF" or (image.mode == "L" and is_signed):
        return pillow().fromarray(_grey(image, tags, is_signed))
    if image.has_transparency_data:
        clear = _in_mode(image.convert("LA") if image.mode == "La" else image, "RGBA")
        image = pillow().new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    return _in_mode(image, "L" if image.mode in ("1", "L") else "RGB")


def _load(image: Any) -> None:
    """libtiff gives this machine's byte order, and Pillow would swap some kinds of value again."""
    for number, tile in enumerate(getattr(image, "tile", None) or ()):
        if tile[0] == "libtiff" and (native := _NATIVE_ORDER.get(tile.args[0])):
            image.tile[number] = tile._replace(args=(native, *tile.args[1:]))
    image.load()


def _in_mode(image: Any, mode: str) -> Any:
    return image if image.mode == mode else image.convert(mode)


def _grey(image: Any, tags: Any, is_signed: bool) -> Array:
    """Pillow would cut these values off at 0 and 255."""
    values = np.asarray(image)
    if tags and image.mode in ("I", "L"):  # Pillow has one sign for each width.
        values = values.view(f"{'i' if is_signed else 'u'}{values.itemsize}")
    bits = None
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        bits = tags.get(_BITS, [16])[0]
    black, white = _range(values, bits)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        black, white = white, black
    grey = np.empty(values.shape, np.uint8)
    for strip, own in zip(*(np.array_split(a, _STRIPS) for a in (grey, values)), strict=True):
        scaled = (own.astype(np.float64) - black) * (255 / (white - black))
        strip[...] = np.rint(np.fmin(np.fmax(scaled, 0), 255))  # NaN becomes 0.
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return grey


def _range(values: Array, bits: int | None) -> tuple[float, float]:
    """The values of black and white. Only unsigned integers of up to 16 `bits` declare them."""
    is_float = values.dtype.kind == "f"
    finite = values[np.isfinite(values)] if is_float else values
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    narrowest = 1 if is_float else 255
    if low >= 0 and high <= narrowest:
        return 0, narrowest
    if bits:
        return 0, 2**bits - 1
    for white in 255, 65535:
        if low >= 0 and white * _NEARLY_BLACK < high <= white:
            return 0, white
    return (low, high) if low < high else (min(low, 0), max(high, 0))
