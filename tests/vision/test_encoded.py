"""Files and Pillow's images as frames."""

import importlib.util
import itertools
import struct
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from asynctrt import InputError
from asynctrt.vision import Frame, Projector, jpeg, parts, resize_matrix
from asynctrt.vision.encoded import Encoded
from asynctrt.vision.nvimgcodec import NO_GPU, Codec, _load
from tests.foreign import off_the_loop
from tests.pool.checks import answers
from tests.simulation import nvimgcodec
from tests.vision.conftest import ON_A_GPU, ONE_LOOP, SIMULATED
from tests.vision.files import PHOTO, assert_shows, encoded, saved, upright
from tests.vision.pictures import SAME, echo

pytestmark = [pytest.mark.anyio, ONE_LOOP]

SMALL = echo("8, 8, 3")

KINDS = {
    "4:2:0": saved(),
    "4:4:4": saved(subsampling=0),
    "progressive": saved(progressive=True),
    "grey": saved(PHOTO.convert("L")),
    "CMYK": saved(PHOTO.convert("CMYK")),
    "RGB components": saved(keep_rgb=True, subsampling=0),
    "a video after it": saved() + b"ftyp" * 100,
    "fill bytes": saved().replace(b"\xff\xdb", b"\xff\xff\xdb", 1),
    "not taken": saved(PHOTO.resize((nvimgcodec.REFUSED_WIDTH, 9))),
    **{kind: saved(kind=kind) for kind in ("PNG", "WEBP", "BMP", "TIFF")},
    "palette": saved(PHOTO.quantize(), "GIF"),
    "one bit": saved(PHOTO.convert("1"), "PNG"),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_every_kind_of_file_gives_pillows_picture(target, kind, capfd):
    await assert_shows(target, encoded(KINDS[kind]), upright(KINDS[kind]))
    assert capfd.readouterr() == ("", "")


def claiming(width, height):
    """A PNG and a JPEG of a few bytes whose headers give this size."""
    header = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    png, jpg = KINDS["PNG"], KINDS["4:2:0"]
    at = jpg.index(b"\xff\xc0") + 5
    return (
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
        jpg[:at] + struct.pack(">2H", height, width) + jpg[at + 4 :],
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (b"<html>404</html>", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
        (KINDS["4:2:0"][:100], "cannot"),
        *((file, "268,435,456") for side in (16385, 60000) for file in claiming(side, side)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_header_is_refused_at_once_by_name(tmp_path, content, message):
    path = tmp_path / "[red]\x1b.jpg"
    if content is not None:
        off_the_loop(path.write_bytes, content)
    with pytest.raises(InputError, match=message) as refusal:
        encoded(path)
    assert repr(str(path)) in str(refusal.value)


async def test_what_is_no_file_or_no_image_is_refused(tmp_path):
    for make, value in (
        (Frame.encoded, tmp_path),
        (Frame.encoded, "a\0b"),
        (Frame.encoded, 3),
        (Frame.image, np.zeros((2, 2, 3), np.uint8)),
        (Frame.image, Image.new("L", (0, 2))),
    ):
        with pytest.raises(InputError, match="cannot use"):
            off_the_loop(make, value)


@given(st.data())
def test_a_damaged_header_gives_an_input_error_or_pillows_size(anyio_backend, chance):
    file = bytearray(saved(orientation=chance.draw(st.sampled_from([None, 6]))))
    for _ in range(chance.draw(st.integers(1, 3))):
        file[chance.draw(st.integers(0, 660))] = chance.draw(
            st.sampled_from([0, 1, 0xC0, 0xDA, 0xFF])
        )
    try:
        found = Encoded(bytes(file))
        shape = found.pixels().shape
    except InputError as error:
        shape, message = None, str(error)
    assert shape[1::-1] == found.size if shape else message.startswith("cannot use the picture: ")


async def test_a_file_that_was_cut_short_fails_alone(open_pool, tmp_path, capfd):
    files = [saved(PHOTO.rotate(10 * n), "JPEG" if n % 4 else "PNG") for n in range(12)]
    files[4], files[6] = files[4][:-200], files[6][:-200]
    paths = [tmp_path / f"{n}.img" for n in range(12)]
    for path, file in zip(paths, files, strict=True):
        off_the_loop(path.write_bytes, file)

    def prepare(path):
        return projector.project(Frame.encoded(path), [SAME] * (1 + int(path.stem) % 3))

    async with open_pool(SMALL) as pool:
        projector = Projector(pool)
        async with pool.map(
            paths, prepare=prepare, with_items=True, return_exceptions=True
        ) as found:
            results = [pair async for pair in found]
        with pytest.raises(InputError, match="truncated"):
            await off_the_loop(prepare, paths[6]).numpy()
    assert [path for path, _ in results] == paths
    for number, (path, outputs) in enumerate(results):
        if number in (4, 6):
            assert (type(outputs), repr(str(path)) in str(outputs)) == (InputError, True)
        else:
            assert abs(outputs["y"] - upright(files[number])[:8, :8]).max() <= 3
    assert capfd.readouterr() == ("", "")


@ON_A_GPU
async def test_jpegs_are_decoded_a_batch_at_a_time_and_never_by_pillow(
    open_pool, target, monkeypatch
):
    if target == "gpu":
        needs_the_library()
    shades = list(itertools.product(range(0, 250, 10), (16, 40)))
    files = [bytearray(saved(Image.new("RGB", (side, side), (n,) * 3))) for n, side in shades]
    frames = [Frame.encoded(file) for file in files]
    for file in files:
        file[:] = b""
    monkeypatch.setattr(Encoded, "pixels", None)
    sizes, decode = [], jpeg.Decoder.decode
    monkeypatch.setattr(jpeg.Decoder, "decode", lambda s, f: sizes.append(len(f)) or decode(s, f))
    async with open_pool(SMALL) as pool:
        projector = Projector(pool, border="edge")
        requests = [projector.project(frame, resize_matrix(frame.size, (8, 8))) for frame in frames]
        found = await answers(pool, requests)
        async with pool.map(iter(requests)) as results:
            found += [outputs async for outputs in results]
        assert len(sizes) == pool.statistics().batches < 60
        before = len(sizes)
        assert (await projector.infer(frames[9], [SAME] * 30))["y"].mean() == 40
        assert len(sizes) - before <= pool.streams
    assert [outputs["y"].mean() for outputs in found] == [shade for shade, _ in shades] * 2


@SIMULATED
async def test_large_pictures_are_decoded_a_few_at_a_time(open_pool, monkeypatch):
    monkeypatch.setattr(parts, "MOST_DECODED", 2 * 61 * 40 * 3)
    async with open_pool(SMALL, streams=1) as pool:
        requests = [Projector(pool).project(Frame.encoded(saved()), SAME) for _ in range(4)]
        nvimgcodec.batches.clear()
        found = await answers(pool, requests)
    assert nvimgcodec.batches == [2, 2]
    assert all((outputs["y"] == upright(saved())[:8, :8]).all() for outputs in found)


@SIMULATED
async def test_without_the_library_pillow_decodes(target, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    monkeypatch.setattr(jpeg, "Codec", Codec)
    monkeypatch.setattr("asynctrt.vision.nvimgcodec._load", _load.__wrapped__)
    await assert_shows(target, Frame.encoded(saved()), upright(saved()))
    assert list(jpeg.decoders.values()) == [None]


async def test_encoded_frames_have_a_history(open_pool):
    async with open_pool(echo("2, 8, 8")) as pool:
        projector = Projector(pool, history=2, channels="luma")
        files = [saved(Image.new("L", (8, 8), n)) for n in (10, 20, 30)]
        frames = [encoded(file) for file in (files[0], files[1][:-4], files[2])]
        first, damaged, last = (projector.project(frame, SAME) for frame in frames)
        assert (await pool.infer(last))["y"][0, :, 0, 0].tolist() == [10, 30]
        assert (await pool.infer(first))["y"][0, :, 0, 0].tolist() == [0, 10]
        with pytest.raises(InputError, match="truncated"):
            await pool.infer(damaged)


def needs_the_library():
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec")):
        pytest.skip("nvImageCodec is not installed")


def test_the_real_library_loads_in_silence_and_decodes_into_our_memory(anyio_backend, capfd):
    """Its decoder for the CPU takes the same structures as that for a GPU."""
    needs_the_library()
    headless = saved().replace(b"\xff\xdb", b"\xff\xfe")  # Its tables become comments.
    sizes = ((50, 37), (9, 8), (1, 1))
    files = list(map(Encoded, [headless, *(saved(PHOTO.resize(size)) for size in sizes)]))
    found = [np.zeros((*file.size[::-1], 3), np.uint8) for file in files]
    codec = Codec(NO_GPU, 1)
    assert capfd.readouterr() == ("", "")
    taken = codec.decode(files, [own.ctypes.data for own in found], 0)
    assert taken == [False, True, True, True]
    for own, file in zip(found[1:], files[1:], strict=True):
        np.testing.assert_array_equal(own, file.pixels())


def test_a_jpeg_that_gives_two_sizes_is_kept_from_the_gpu(anyio_backend):
    plain = saved()
    at = plain.index(b"\xff\xc0")
    larger = b"\xff\xc9" + plain[at + 2 : at + 5] + b"\1\0\1\0" + plain[at + 9 : at + 19]
    assert Encoded(plain).suits_a_gpu
    assert not Encoded(plain[:at] + larger + plain[at:]).suits_a_gpu
