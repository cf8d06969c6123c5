"""Large photos: each row gets the part that it reads, at the detail that it needs."""

import struct
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from asynctrt.vision import (
    Frame,
    Projector,
    crop_matrix,
    kept,
    letterbox_matrix,
    parts,
    pictures,
    resize_matrix,
)
from asynctrt.vision.encoded import Encoded
from tests.vision.conftest import ON_THE_CPU, ONE_LOOP
from tests.vision.files import ASTRONAUT, assert_shows, encoded, saved, seen, upright
from tests.vision.pictures import echo, tilted

pytestmark = [pytest.mark.anyio, ONE_LOOP]

PHOTO = ASTRONAUT.resize((777, 603))  # No factor divides its sides.
SIZE = (16, 12)


@pytest.fixture
def decodes(monkeypatch):
    """The size of each picture that Pillow decodes."""
    sizes, decode = [], pictures.decode

    def noting(*arguments):
        sizes.append((image := decode(*arguments)).size)
        return image

    monkeypatch.setattr(pictures, "decode", noting)
    return sizes


@pytest.fixture
def _all_are_large(monkeypatch):
    monkeypatch.setattr("asynctrt.vision.encoded.LARGE", 0)


def quarters(width, height):
    """A JPEG of four colours, put together from two rows of blocks so that it takes no memory."""
    rows = []
    for left, right in ("red", "lime"), ("blue", "white"):
        strip = Image.new("RGB", (width, 8), left)
        strip.paste(right, (width // 2, 0, width, 8))
        file = saved(strip, subsampling=0, restart_marker_rows=1, orientation=6)
        header, coded = file[: (start := file.index(b"\xff\xda") + 14)], file[start:-2]
        rows += [coded] * (height // 16 + 1)
    size = header.index(struct.pack(">2H", 8, width))
    header = header[:size] + struct.pack(">H", height) + header[size + 2 :]
    marked = [bytes([0xFF, 0xD0 + n % 8]) + row for n, row in enumerate(rows[1 : height // 8])]
    return b"".join([header, rows[0], *marked, b"\xff\xd9"])


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(12000, 9000), (16320, 12240)])
async def test_a_phones_largest_photos_are_decoded_at_an_eighth(target, size, decodes):
    frame = encoded(quarters(*size))
    assert frame.size == size[::-1]
    found = await seen(target, frame, resize_matrix(frame.size, (64, 64)), (64, 64), antialias=True)
    corners = [[(0, 0, 255), (255, 0, 0)], [(255, 255, 255), (0, 255, 0)]]
    assert abs(found[::63, ::63].round() - corners).max() <= 1
    assert decodes == [(size[0] // 8, size[1] // 8)]


@ON_THE_CPU
@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", pictures._FORMATS)
async def test_pillows_own_limit_neither_applies_nor_changes(target, kind, monkeypatch):
    expected = upright(file := saved(kind=kind))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    await assert_shows(target, encoded(file), expected)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.usefixtures("_all_are_large")
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
async def test_a_small_crop_keeps_its_full_detail(target, orientation, antialias):
    file = saved(PHOTO, orientation=orientation)
    frame, whole = encoded(file), Frame.rgb(upright(file))
    width, height = frame.size
    boxes = [(301, 203, 317, 215), (90.5, 70, 150, 120), (-9, -7, 9, 9), (0, 0, 0, 0)]
    boxes += [(width - 20, height - 9, width + 9, height + 5), (9000, 50, 9020, 70)]
    behind = np.array([[9, 0, 0], [0, 9, 0], [0, -0.13, 1]])
    near = crop_matrix((200, 200, 260, 240), (60, 40)) @ tilted((60, 40), SIZE)
    for matrix in *crop_matrix(boxes, SIZE), near, *([] if antialias else [behind]):
        for border in 114, "edge":
            options = {"antialias": antialias, "border": border}
            found, expected = [
                await seen(target, f, matrix, SIZE, **options) for f in (frame, whole)
            ]
            assert abs(found - expected).max() < 0.05


@pytest.mark.usefixtures("_all_are_large")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
async def test_a_reduced_picture_lies_where_the_whole_one_does(target, orientation, kind):
    file = saved(PHOTO, kind, orientation, compress_level=1)
    frame, whole = encoded(file), Frame.rgb(upright(file))
    for size in (12, 12), (30, 30), (100, 100):
        boxed = letterbox_matrix(frame.size, size)
        for matrix in boxed, crop_matrix((101, 53, 590, 560), size):
            found, expected = [
                await seen(target, f, matrix, size, antialias=True) for f in (frame, whole)
            ]
            assert abs(found - expected).mean() < 1
        # With no antialiasing, the same pixels are the border's.
        found, expected = [await seen(target, f, boxed, size, border=0.5) for f in (frame, whole)]
        np.testing.assert_array_equal(found == 0.5, expected == 0.5)


@pytest.mark.usefixtures("_all_are_large")
async def test_scattered_crops_share_a_decode_and_take_only_their_parts(
    open_pool, decodes, monkeypatch
):
    sizes, upright_frame = [], parts.upright
    monkeypatch.setattr(parts, "upright", lambda a, n: sizes.append(a.size) or upright_frame(a, n))
    file = saved(PHOTO)
    frame, corners = encoded(file), [(80 * n, 590 - 60 * n) for n in range(10)]
    async with open_pool(echo("8, 8, 3")) as pool:
        projector = Projector(pool)
        crops = crop_matrix([(x, y, x + 8, y + 8) for x, y in corners], (8, 8))
        found = (await projector.infer(frame, crops, width=5))["y"]
        again = (await projector.infer(frame, crops[3], width=5))["y"]
    expected = np.array([upright(file)[y : y + 8, x : x + 8] for x, y in corners])
    expected[:, :, 5:] = 0
    np.testing.assert_allclose(found, expected, atol=1e-3)
    np.testing.assert_array_equal(again[0], found[3])
    assert decodes == [PHOTO.size]
    assert max(sizes) <= 16 * 16 * 3


@pytest.mark.usefixtures("_all_are_large")
async def test_large_photos_have_a_history(open_pool):
    async with open_pool(echo("2, 8, 8")) as pool:
        projector = Projector(pool, history=2, channels="luma")
        frames = [encoded(saved(Image.new("L", (400, 300), n))) for n in (10, 20)]
        _, last = (projector.project(f, resize_matrix(f.size, (8, 8))) for f in frames)
        assert (await pool.infer(last))["y"][0, :, 7, 7].tolist() == [10, 20]


def test_the_host_keeps_a_bounded_number_of_pixels(anyio_backend, monkeypatch):
    monkeypatch.setattr(kept, "MOST_PIXELS", 3 * 61 * 40)
    files = [Encoded(saved()) for _ in range(8)]
    pixels = [weakref.ref(file.pixels()) for file in files]
    assert [own() is not None for own in pixels] == [False] * 5 + [True] * 3
    np.testing.assert_array_equal(files[0].pixels(), files[7].pixels())
    files.clear()
    assert [own() for own in pixels] == [None] * 8


def test_large_decodes_wait_for_room_and_small_ones_pass_them(anyio_backend):
    at_work, most, begun, may_end = [], [], threading.Event(), threading.Event()

    def decode():
        at_work.append(1)
        most.append(len(at_work))
        begun.set()
        may_end.wait()
        return at_work.pop()

    with ThreadPoolExecutor(32) as threads:
        for _ in range(32):
            threads.submit(kept.Kept().get, decode, 1, 16320 * 12240)
        try:
            begun.wait()
            assert kept.Kept().get(lambda: "small", 1, 1920 * 1080) == "small"
        finally:
            may_end.set()
    assert most == [1] * 32
