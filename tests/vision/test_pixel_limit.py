"""Our limit on pixels stands in for Pillow's, and leaves no read unguarded."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from asynctrt import InputError
from asynctrt.vision import pictures, pixel_limit
from tests.vision.files import saved, upright


def test_pillows_own_limit_guards_other_threads_and_later_calls(monkeypatch):
    file = saved()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pixel_limit.in_place_of_pillows(), ThreadPoolExecutor(1) as other:
        assert upright(file).shape == (40, 61, 3)
        assert isinstance(other.submit(upright, file).exception(), Image.DecompressionBombError)
    with pytest.raises(InputError):
        pictures.decode(file[:100])
    with pytest.raises(Image.DecompressionBombError):
        upright(file)


def test_a_huge_frame_within_a_small_picture_is_refused(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    frame = b"," + struct.pack("<4H", 0, 0, 61, 40)
    file = saved(kind="GIF").replace(frame, b"," + struct.pack("<4H", 0, 0, 60000, 60000))
    with pytest.raises(InputError, match="60000x60000 pixels, and the most is 268,435,456"):
        pictures.decode(file)
