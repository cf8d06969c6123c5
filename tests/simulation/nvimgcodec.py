"""A stand-in for nvImageCodec's decoder, with the faults that the real one showed on an H100.

It decodes a file that is damaged or was cut short, and takes RGB components for YCbCr. Its work is
deferred to the stream.
"""

import io
from functools import partial

import numpy as np
from PIL import Image

from asynctrt.cuda.driver import api

REFUSED_WIDTH = 47
batches = []


class Codec:
    def __init__(self, ordinal, threads):
        api().enter("making a decoder", slow=True)

    def decode(self, files, addresses, stream):
        driver = api()
        driver.enter("decoding", slow=True)
        batches.append(len(files))
        found = [_pixels(file.data) for file in files]
        for pixels, address in zip(found, addresses, strict=True):
            if pixels is not None:
                driver.enqueue(stream, partial(_write, driver, address, pixels))
        return [pixels is not None for pixels in found]


def _write(driver, address, pixels):
    driver.memory(address, pixels.size)[:] = pixels.ravel()


def _pixels(data):
    try:
        with Image.open(io.BytesIO(data + b"\xff\xd9")) as image:
            if image.format != "JPEG" or image.width == REFUSED_WIDTH:
                return None
            pixels = np.asarray(image.convert("RGB"))
            return 255 - pixels if image.info.get("adobe_transform") == 0 else pixels
    except OSError:
        return None
