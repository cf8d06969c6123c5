"""Damaged files are refused, and those with a camera's harmless flaws are not, on any device."""

import itertools
import random
import re

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from asynctrt import InputError
from asynctrt.vision import Frame, Projector, jpeg_damage
from asynctrt.vision.encoded import Encoded, check_together
from tests.vision.conftest import ON_A_GPU, ONE_LOOP
from tests.vision.files import ASTRONAUT, assert_shows, encoded, saved, seen, upright
from tests.vision.pictures import SAME, echo

pytestmark = [pytest.mark.anyio, ONE_LOOP]

PHOTO = ASTRONAUT.resize((250, 190))
END, RESTART = b"\xff\xd9", re.compile(rb"\xff[\xd0-\xd7]")
CODINGS = {
    "baseline": saved(PHOTO, quality=95),
    "optimised": saved(PHOTO, quality=95, optimize=True),
    "restarts": saved(PHOTO, quality=95, restart_marker_blocks=5),
    "progressive": saved(PHOTO, quality=95, progressive=True),
    "grey": saved(PHOTO.convert("L"), quality=95, restart_marker_rows=1),
    "CMYK": saved(PHOTO.convert("CMYK"), quality=95),
}
BASELINE, RESTARTS = CODINGS["baseline"], CODINGS["restarts"]


def overwritten(file, at, content):
    return file[:at] + content + file[at + len(content) :]


DAMAGE = {
    "zeros": lambda file, at: overwritten(file, at, bytes(4096)),
    "ones": lambda file, at: overwritten(file, at, b"\xff" * 4096),
    "zeros to the end": lambda file, at: file[:at].ljust(len(file) - 2, b"\0") + END,
    "a part lost": lambda file, at: file[:at] + file[at + 1000 :],
    "a part twice": lambda file, at: file[: at + 1000] + file[at:],
    "a stray marker": lambda file, at: file[:at] + b"\xff\xd3" + file[at:],
    "cut short": lambda file, at: file[:at],
    "cut short and ended": lambda file, at: file[:at] + END,
    "cut short and filled": lambda file, at: file[:at].ljust(len(file), b"\0"),
}


def without_scan_parameters(file):
    at = file.index(b"\xff\xda")
    return overwritten(file, at + file[at + 3] - 1, bytes(3))


FLAWS = {
    "zeros before the end": lambda file: file[:-2] + bytes(3000) + END,
    "fill before the end": lambda file: file[:-2] + b"\xff" * 3000 + END,
    "bytes before the end": lambda file: file[:-2] + b"camera\1\2\3\4" + END,
    "data after the end": lambda file: file + bytes(3000) + BASELINE[:900],
    "bytes in the header": lambda file: file.replace(b"\xff\xdb", b"\0\1\2\xff\xdb", 1),
    "an unknown JFIF": lambda file: file.replace(b"JFIF\0\1", b"JFIF\0\7"),
}
SEQUENTIAL_FLAWS = {
    "no end": lambda file: file[:-2],
    "a comment after padding": lambda file: file[:-2] + bytes(600) + b"\xff\xfe\0\3!" + END,
    "no scan parameters": without_scan_parameters,
    "bytes before restarts": lambda file: RESTART.sub(lambda found: b"\1\2\3\4" + found[0], file),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_jpeg_is_refused(target, damage, capfd):
    for file in CODINGS.values():
        with pytest.raises(InputError, match=r"it is (damaged|truncated)"):
            await seen(target, encoded(DAMAGE[damage](file, len(file) // 2)))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("flaw", FLAWS | SEQUENTIAL_FLAWS)
async def test_a_harmless_flaw_gives_the_same_picture_and_hides_no_damage(target, flaw):
    spoil = (FLAWS | SEQUENTIAL_FLAWS)[flaw]
    for coding, file in CODINGS.items():
        if flaw in FLAWS or coding != "progressive":
            await assert_shows(target, encoded(spoil(file)), upright(file))
            for damage in "zeros", "a part lost", "cut short and ended":
                with pytest.raises(InputError, match=r"it is (damaged|truncated)"):
                    Encoded(spoil(DAMAGE[damage](file, len(file) // 2))).pixels()


def test_a_lost_sector_is_noticed_wherever_it_lies(anyio_backend):
    """libjpeg alone misses about one in ten."""
    for file in BASELINE, CODINGS["optimised"], RESTARTS:
        for at in range(1024, len(file) - 514, 512):
            with pytest.raises(InputError, match="it is damaged"):
                Encoded(overwritten(file, at, bytes(512))).is_flawless()


def test_restart_markers_must_be_in_order(anyio_backend):
    for marker in RESTART.finditer(RESTARTS):
        file = overwritten(RESTARTS, marker.start() + 1, bytes([marker[0][1] ^ 1]))
        with pytest.raises(InputError, match="restart marker"):
            Encoded(file).pixels()


async def test_rows_beyond_a_scanned_page_are_left_out(target):
    file = saved(PHOTO, restart_marker_rows=1, subsampling=0)
    shorter = overwritten(file, file.index(b"\xff\xc0") + 5, (96).to_bytes(2, "big"))
    await assert_shows(target, encoded(shorter), upright(file)[:96])


async def test_zeros_that_code_a_flat_area_are_no_damage(target):
    page = Image.new("RGB", (640, 480), "white")
    page.paste(PHOTO.resize((16, 16)))
    for options in {"optimize": True}, {"progressive": True}:
        file = saved(page, subsampling=0, **options)
        assert bytes(256) in file
        await assert_shows(target, encoded(file), upright(file))


async def test_a_jpeg_that_the_check_cannot_decode_still_gives_its_picture(target):
    """It has three blocks of luma for each of chroma, and all are mid-grey."""
    file = saved(Image.new("RGB", (24, 32)))
    header = overwritten(file, file.index(b"\xff\xc0") + 11, b"\x31")[
        : file.index(b"\xff\xda") + 14
    ]
    coded = int(("001010" * 3 + "0000" * 2) * 4, 2).to_bytes(13, "big")
    await assert_shows(target, encoded(header + coded + END), np.full((32, 24, 3), 128))
    with pytest.raises(InputError, match="truncated"):
        await seen(target, encoded(header + coded[:6]))


async def test_a_png_must_match_its_checksums(target):
    file = saved(PHOTO, "PNG", compress_level=0)
    with pytest.raises(InputError, match="it is damaged"):
        await seen(target, encoded(overwritten(file, len(file) // 2, bytes(100))))


async def test_flipped_bytes_have_one_outcome_on_every_device(open_pool):
    chance = random.Random(0)
    places = [chance.randrange(700, len(BASELINE) - 2) for _ in range(40)]
    files = [overwritten(BASELINE, at, bytes([BASELINE[at] ^ 0xFF])) for at in places]

    def on_the_host(file):
        try:
            return Encoded(file).pixels()[:8, :8]
        except InputError as error:
            return str(error)

    expected = list(map(on_the_host, files))
    assert {type(own) for own in expected} == {str, np.ndarray}
    async with open_pool(echo("8, 8, 3")) as pool:
        projector = Projector(pool)
        async with pool.map(
            files,
            prepare=lambda file: projector.project(Frame.encoded(file), SAME),
            return_exceptions=True,
        ) as results:
            found = [outputs async for outputs in results]
    for outputs, own in zip(found, expected, strict=True):
        if isinstance(own, str):
            assert (type(outputs), str(outputs)) == (InputError, own)
        else:
            assert abs(outputs["y"] - own).max() <= 3


@ON_A_GPU
async def test_a_file_is_checked_once_and_only_when_a_request_needs_it(target, monkeypatch):
    checks, check = [], jpeg_damage.check
    monkeypatch.setattr(jpeg_damage, "check", lambda *file: checks.append(1) or check(*file))
    frame = encoded(BASELINE)
    assert checks == []
    for _ in range(2):
        await assert_shows(target, frame, upright(BASELINE))
    assert checks == [1]


def verdicts(files, *, together):
    def verdict(file):
        try:
            return file.is_flawless()
        except InputError as error:
            return str(error)

    own = list(map(Encoded, files))
    if together:
        check_together(own)
    return list(map(verdict, own))


def test_files_from_one_source_are_checked_in_one_call(anyio_backend, monkeypatch):
    sizes, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a, **k: sizes.append(len(a[0])) or decode(*a, **k)
    )
    kinds = {"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}
    files = [saved(PHOTO.rotate(n), **kind) for n in range(11) for kind in kinds]
    files += [saved(PHOTO.rotate(n).convert("L")) for n in range(11)]
    assert (verdicts(files, together=True), len(sizes)) == ([True] * 44, 4)
    tall = [saved(Image.new("L", (8, 20_000), n)) for n in range(5)]
    assert (verdicts(tall, together=True), len(sizes)) == ([True] * 5, 6)


def test_a_verdict_does_not_depend_on_the_files_checked_with_it(anyio_backend):
    chance = random.Random(0)
    for file in CODINGS.values():
        places = [chance.randrange(700, len(file) - 2) for _ in range(30)]
        spoilt = [overwritten(file, at, bytes([file[at] ^ 0xFF])) for at in places]
        spoilt += [damage(file, at) for damage in DAMAGE.values() for at in places[:3]]
        spoilt += [spoil(file) for spoil in (FLAWS | SEQUENTIAL_FLAWS).values()]
        for own, place in zip(spoilt, itertools.cycle(range(3))):
            files = [*[file] * place, own, *[file] * (2 - place)]
            assert verdicts(files, together=True) == verdicts(files, together=False)


def test_one_file_cannot_stand_in_for_the_next(anyio_backend):
    twice = BASELINE[:-2] + b"\xff\xd0" + BASELINE[BASELINE.index(b"\xff\xda") + 14 :]
    files = twice + END, DAMAGE["a part lost"](BASELINE, 5000)
    assert "it is damaged" in verdicts(files, together=True)[1]
