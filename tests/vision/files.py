"""Pictures' files, and what a model sees of them."""

import io

import numpy as np
import pillow_heif
from PIL import Image, ImageOps
from skimage import data

from asynctrt.vision import Frame
from tests.foreign import off_the_loop
from tests.vision.pictures import SAME, warped

ASTRONAUT = Image.fromarray(data.astronaut())
PHOTO = ASTRONAUT.resize((61, 40))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def saved(image=PHOTO, kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = exif(orientation)
    file = io.BytesIO()
    if kind == "HEIC":
        pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def upright(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))


def encoded(source):
    return off_the_loop(Frame.encoded, source)


def opened(file):
    return off_the_loop(lambda: Frame.image(Image.open(io.BytesIO(file))))


async def seen(target, frame, matrix=SAME, size=None, **options):
    width, height = size or frame.size
    return await warped(target, frame, matrix, (height, width, 3), layout="nhwc", **options)


async def assert_shows(target, frame, expected, within=0):
    assert frame.size == expected.shape[1::-1]
    error = abs(await seen(target, frame) - expected.reshape(*expected.shape[:2], -1))
    # A GPU's inverse transform and colour arithmetic round in their own way.
    assert error.max() <= (3 if target == "gpu" and frame.format == "encoded" else 0) + within
    assert error.mean() <= 0.1 + within
