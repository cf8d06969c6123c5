"""Every mode, bit depth and orientation gives the picture that its plain 8-bit twin gives."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from asynctrt import InputError
from asynctrt.vision import Frame
from asynctrt.vision.libraries import library
from tests.foreign import off_the_loop
from tests.vision.conftest import ON_THE_CPU, ONE_LOOP
from tests.vision.files import PHOTO, assert_shows, encoded, exif, opened, saved, upright

pytestmark = [pytest.mark.anyio, ONE_LOOP]

GREY = np.asarray(ImageOps.autocontrast(PHOTO.convert("L")), np.int64)  # From 0 to 255.
DULL = GREY // 2 + 40  # Stretching would change it.
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="{}"/></x:xmpmeta>'


def tiff(values, dtype, **options):
    tifffile.imwrite(file := io.BytesIO(), values.astype(dtype), **options)
    return file.getvalue()


DEEP = {
    "int32": (tiff(DULL, "i4"), DULL),
    "int32, big-endian": (tiff(DULL, "i4", byteorder=">"), DULL),
    "int32, compressed": (tiff(DULL, "i4", compression="zlib"), DULL),
    "int32, big-endian and compressed": (tiff(DULL, "i4", byteorder=">", compression="zlib"), DULL),
    "int32, dark": (tiff(DULL // 16, "i4"), DULL // 16),
    "int32 of 16 bits": (tiff(DULL * 257, "i4"), DULL),
    "int32 of 10 bits": (tiff(GREY * 4, "i4"), GREY),
    "int32, whole range": (tiff(GREY * 0x01010101 - 2**31, "i4"), GREY),
    "uint32": (tiff(DULL, "u4"), DULL),
    "uint32, whole range": (tiff(GREY * 0x01010101, "u4"), GREY),
    "int16": (tiff(DULL, "i2"), DULL),
    "int16, negative": (tiff(GREY * 9 - 1000, "i2"), GREY),
    "int16, big-endian and compressed": (tiff(DULL, "i2", byteorder=">", compression="zlib"), DULL),
    "int8": (tiff(GREY - 128, "i1"), GREY),
    "uint16": (tiff(DULL * 257, "u2"), DULL),
    "uint16, big-endian": (tiff(DULL * 257, "u2", byteorder=">"), DULL),
    "uint16, dark": (tiff(DULL // 16 * 257, "u2"), DULL // 16),
    "uint16 of 8 bits": (tiff(DULL, "u2"), DULL),
    "uint16, white is zero": (tiff((255 - DULL) * 257, "u2", photometric="miniswhite"), DULL),
    "float to 1": (tiff(DULL / 255, "f4"), DULL),
    "float to 255": (tiff(DULL, "f4"), DULL),
    "float to 5": (tiff(GREY / 51, "f4"), GREY),
    "float, negative": (tiff(GREY / 127.5 - 1, "f4"), GREY),
    "float, big-endian and compressed": (tiff(DULL, "f4", byteorder=">", compression="zlib"), DULL),
    "float, not finite": (
        tiff(np.select([GREY < 9, GREY > 200], [np.nan, np.inf], DULL / 255), "f4"),
        np.select([GREY < 9, GREY > 200], [0, 255], DULL),
    ),
    "float, all NaN": (tiff(GREY * np.nan, "f4"), 0 * GREY),
    "one large value": (tiff(0 * GREY + 10**6, "i4"), 0 * GREY + 255),
    "PNG of 16 bits": (saved(Image.fromarray(np.uint16(DULL * 257)), "PNG"), DULL),
    "JPEG 2000 of 16 bits": (saved(Image.fromarray(np.uint16(DULL * 257)), "JPEG2000"), DULL),
    "PGM of 10 bits": (b"P5 61 40 1020\n" + (DULL // 16 * 4).astype(">u2").tobytes(), DULL // 16),
    "PFM": (b"Pf 61 40 -1\n" + (DULL[::-1] / 255).astype("<f4").tobytes(), DULL),
}


@ON_THE_CPU
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", DEEP)
async def test_deep_values_are_spread_over_8_bits(target, kind):
    file, expected = DEEP[kind]
    await assert_shows(target, encoded(file), expected)
    await assert_shows(target, opened(file), expected)


@ON_THE_CPU
@pytest.mark.parametrize("mode", Image.MODES)
async def test_an_image_may_have_any_mode(target, mode):
    expected = np.where(GREY > 99, 255, 0) if mode == "1" else DULL
    image = Image.fromarray(np.uint8(expected))
    if mode.startswith("I;16"):
        values = (DULL * 257).astype(">u2" if mode == "I;16B" else "<u2")
        image = Image.frombytes(mode, image.size, values.tobytes())
    else:
        through = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, "L")
        image = off_the_loop(image.convert(through).convert, mode)
    frame = off_the_loop(Frame.image, image)
    await assert_shows(target, frame, expected, within=int(mode == "LAB"))


async def test_transparent_pictures_look_as_they_do_on_a_page(target):
    clear = np.dstack([np.asarray(PHOTO), np.where(GREY > 99, 255, 0).astype(np.uint8)])
    grey = np.asarray(PHOTO.convert("L"))
    palette = Image.fromarray(np.uint8(GREY > 99), "P")
    palette.putpalette([1, 2, 3, 40, 50, 60])
    deep = Image.fromarray(np.uint16(DULL * 257))
    for file, expected in (
        (saved(Image.fromarray(clear), "PNG"), np.where(clear[..., 3:], clear[..., :3], 255)),
        (saved(Image.fromarray(clear).convert("LA"), "PNG"), np.where(GREY > 99, grey, 255)),
        (saved(palette, "PNG", transparency=0), np.where(clear[..., 3:], [40, 50, 60], 255)),
        (saved(deep, "PNG", transparency=40 * 257), np.where(DULL == 40, 255, DULL)),
        (saved(Image.new("LA", (2, 2), (0, 51)), "PNG"), np.full((2, 2), 204)),
    ):
        await assert_shows(target, encoded(file), expected)
        await assert_shows(target, opened(file), expected)


def test_samples_that_pillow_lacks_are_refused_by_name(anyio_backend):
    with pytest.raises(InputError, match="unknown pixel mode"):
        Frame.encoded(tiff(np.asarray(PHOTO), "f4", photometric="rgb"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
async def test_exif_turns_the_picture(target, kind):
    if kind not in Image.registered_extensions().values():
        pytest.skip(f"this Pillow has no {kind}")
    for orientation in range(1, 9 if kind == "AVIF" else 10):
        file = saved(kind=kind, orientation=orientation)
        await assert_shows(target, encoded(file), upright(file))
        await assert_shows(target, opened(file), upright(file))


def after_the_pixels(kind, content):
    file, chunk = saved(kind="PNG"), kind + content
    chunk = struct.pack(">I", len(content)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return file[:-12] + chunk + file[-12:]


def in_a_box(content):
    return struct.pack(">I", 24 + len(content)) + b"uuidJpgTiffExif->JP2" + content


TURNED = {
    "PNG, EXIF last": lambda n: after_the_pixels(b"eXIf", exif(n)[6:]),
    "PNG, EXIF as text": lambda n: after_the_pixels(
        b"tEXt", f"Raw profile type exif\0\nexif\n{len(exif(n))}\n{exif(n).hex()}\n".encode()
    ),
    "PNG, XMP last": lambda n: after_the_pixels(
        b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP.format(n).encode()
    ),
    "TIFF, XMP": lambda n: saved(kind="TIFF", tiffinfo={700: XMP.format(n).encode()}),
    "TIFF, compressed": lambda n: saved(kind="TIFF", orientation=n, compression="tiff_lzw"),
    "JPEG 2000": lambda n: saved(kind="JPEG2000") + in_a_box(exif(n)[6:]),
    "HEIC": lambda n: saved(kind="HEIC", orientation=n, matrix_coefficients=0),
}


@pytest.mark.parametrize("kind", TURNED)
async def test_the_orientation_is_found_wherever_a_format_keeps_it(target, kind):
    for orientation in range(1, 9):
        expected = upright(saved(kind="PNG", orientation=orientation))
        await assert_shows(target, encoded(TURNED[kind](orientation)), expected)


async def test_a_heic_photo_gives_its_picture_and_leaves_pillow_as_it_was(target, monkeypatch):
    file = saved(kind="HEIC")
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio registers it.
    await assert_shows(target, encoded(file), np.asarray(PHOTO), within=2)
    assert "HEIF" not in Image.OPEN


def test_without_its_plugin_a_heic_photo_is_refused_with_the_remedy(anyio_backend, monkeypatch):
    file = saved(kind="HEIC")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    library.cache_clear()
    with pytest.raises(InputError, match=r"pip install .asynctrt\[heic\]"):
        Frame.encoded(file)
