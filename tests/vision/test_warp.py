"""The arithmetic, against OpenCV."""

import cv2
import ml_dtypes
import numpy as np
import pytest
from skimage import data

from asynctrt.cuda.driver import api
from asynctrt.vision import Frame, letterbox_matrix, resize_matrix
from tests.vision.conftest import ON_A_GPU, ONE_LOOP
from tests.vision.pictures import SAME, opencv_planes, opencv_warp, put, tilted, to_nv12, warped

pytestmark = [pytest.mark.anyio, ONE_LOOP]

PHOTOS = [data.astronaut(), data.coffee(), data.chelsea()[:, :450].copy()]
NOISE = np.random.default_rng(0).integers(0, 256, (36, 32), np.uint8)


def assert_close(found, expected):
    """OpenCV rounds twice, and before version 5 places a sample to 1/32 of a pixel."""
    error = abs(found.astype(np.float32) - expected)
    assert found.shape == expected.shape
    assert error.mean() < 0.5
    assert error.max() < 6


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("channels", ["rgb", "bgr", "luma", "yuv420"])
async def test_nv12_photos(target, channels, layout):
    size = (162, 118)
    for photo, make, border in zip(
        PHOTOS, (tilted, letterbox_matrix, tilted), (0, 114, "edge"), strict=True
    ):
        nv12 = to_nv12(photo)
        frame = Frame.nv12(nv12)
        matrix = make(frame.size, size)
        expected = opencv_planes(nv12, matrix, size, channels, border)
        if layout == "nchw":
            expected = expected.transpose(2, 0, 1)
        options = {"channels": channels, "border": border}
        assert_close(await warped(target, frame, matrix, expected.shape, **options), expected)


@pytest.mark.parametrize("channels", ["rgb", "bgr", "luma"])
@pytest.mark.parametrize("format", ["rgb", "bgr", "gray"])
async def test_packed_photos(target, format, channels):
    def converted(picture, source, wanted):
        code = f"COLOR_{source}2{wanted}".upper().replace("LUMA", "GRAY")
        return cv2.cvtColor(picture, getattr(cv2, code)) if hasattr(cv2, code) else picture

    picture = converted(data.chelsea(), "rgb", format)
    frame = getattr(Frame, format)(picture)
    matrix, border = tilted(frame.size, (99, 77)), 7 if channels == "luma" else (10, 90, 200)
    expected = opencv_warp(converted(picture, format, channels), matrix, (99, 77), border)
    expected = expected.reshape(77, 99, -1)
    options = {"channels": channels, "border": border}
    assert_close(await warped(target, frame, matrix, expected.shape, **options), expected)


@pytest.mark.parametrize("size", [(71, 50), (700, 601)])
async def test_a_resize_is_opencvs(target, size):
    frame, expected = Frame.rgb(PHOTOS[0]), cv2.resize(PHOTOS[0], size)
    matrix = resize_matrix(frame.size, size)
    found = await warped(target, frame, matrix, expected.shape, border="edge")
    assert abs(found - expected).max() < 1


async def test_every_luma_and_chroma_converts_as_in_opencv(target):
    found = await warped(target, Frame.nv12(NOISE), SAME, (24, 32, 3))
    assert abs(found - cv2.cvtColor(NOISE, cv2.COLOR_YUV2RGB_NV12)).max() < 1


@pytest.mark.parametrize(
    ("yuv", "options", "rgb"),
    [
        ((128, 128, 192), {"standard": "bt709", "full_range": True}, (229, 98, 128)),
        ((128, 128, 192), {"full_range": True}, (218, 82, 128)),
        ((128, 128, 192), {"standard": "bt2020", "full_range": True}, (222, 91, 128)),
        ((63, 102, 240), {"standard": "bt709"}, (255, 1, 0)),
        ((16, 128, 128), {}, (0, 0, 0)),
        ((235, 128, 128), {}, (255, 255, 255)),
    ],
)
async def test_known_colours(target, yuv, options, rgb):
    frame = Frame.nv12(bytes([yuv[0]] * 4 + [*yuv[1:]]), width=2, height=2, **options)
    assert (await warped(target, frame, SAME, (2, 2, 3), np.uint8) == rgb).all()


@pytest.mark.parametrize(("channels", "depth"), [("rgb", 3), ("luma", 1), ("yuv420", 6)])
@pytest.mark.parametrize("border", [0, "edge"])
async def test_padding_is_never_seen(target, channels, depth, border):
    packed = NOISE[:6, :6].copy()
    padded = np.full(16 * 7 + 32 * 2, 255, np.uint8)
    padded[:64].reshape(4, 16)[:, :6] = packed[:4]
    padded[112:].reshape(2, 32)[:, :6] = packed[4:]
    frame = Frame.nv12(padded, width=6, height=4, stride=16, uv_offset=112, uv_stride=32)
    for matrix in SAME, [[0.6, 0, -1.2], [0, 0.6, -1.2], [0, 0, 1]]:
        found, expected = [
            await warped(target, f, matrix, (depth, 12, 14), channels=channels, border=border)
            for f in (frame, Frame.nv12(packed))
        ]
        assert (found == expected).all()
        assert found.any()


async def test_views_are_read_where_they_lie(target):
    rgba = np.random.default_rng(1).integers(0, 256, (9, 8, 4), np.uint8)
    whole = put(rgba, "pageable" if target == "cpu" else "gpu")
    for view in (
        lambda a: a[..., :3],
        lambda a: a[::-1, 1::2, :0:-1],
        lambda a: a[:3].transpose(1, 2, 0),
    ):
        expected = view(rgba)
        found = await warped(target, Frame.rgb(view(whole)), SAME, expected.shape, layout="nhwc")
        assert (found == expected).all()
    found = await warped(
        target, Frame.bgr(whole.reshape(-1), width=7, height=9, stride=32), SAME, (9, 7, 3)
    )
    assert (found == rgba.reshape(9, 32)[:, :21].reshape(9, 7, 3)[..., ::-1]).all()
    rows = whole.reshape(9, 32)[:, 2:8]
    expected = cv2.cvtColor(rgba.reshape(9, 32)[:, 2:8].copy(), cv2.COLOR_YUV2RGB_NV12)
    assert abs(await warped(target, Frame.nv12(rows), SAME, (6, 6, 3)) - expected).max() < 1


async def test_an_odd_frame_is_a_corner_of_an_even_one(target):
    odd = np.concatenate([NOISE[:23, :31].ravel(), NOISE[24:].ravel()])
    found = await warped(target, Frame.nv12(odd, width=31, height=23), SAME, (23, 31, 3))
    assert (found == await warped(target, Frame.nv12(NOISE), SAME, (23, 31, 3))).all()


@pytest.mark.parametrize(
    "dtype", [np.uint8, np.int8, np.int32, np.float16, ml_dtypes.bfloat16, np.float32]
)
async def test_values_are_normalised_rounded_and_saturated(target, dtype):
    picture = NOISE[:, :30].reshape(36, 10, 3)
    mean, scale = np.float32([100.5, 0, 128]), np.float32([1, 1.37, -1 / 58])
    options = {"channels": "bgr", "mean": mean, "scale": scale}
    found = await warped(target, Frame.rgb(picture), SAME, picture.shape, dtype, **options)
    expected = (picture[..., ::-1] - mean) * scale
    if np.dtype(dtype).kind in "iu":
        expected = np.rint(expected).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert found.dtype == dtype
    assert (found == expected.astype(dtype)).all()


@pytest.mark.parametrize(
    "matrix",
    [
        [[1, 0, 1e30], [0, 1, 0], [0, 0, 1]],
        [[1, 0, -4e9], [0, 1, 4e9], [0, 0, 1]],
        [[1, 0, -99], [0, 1, 0], [0, 0, 1]],
        [[1, 0, 99], [0, 1, 99], [1e-3, 0, 1e-60]],
    ],
)
async def test_outside_the_frame_is_the_border(target, matrix):
    found = await warped(target, Frame.nv12(NOISE), matrix, (5, 7, 3), border=(1, 2, 3))
    assert (found == (1, 2, 3)).all()
    options = {"channels": "yuv420", "border": 9}
    found = await warped(target, Frame.nv12(NOISE), matrix, (5, 7, 6), **options)
    assert (found == (9, 9, 9, 9, 128, 128)).all()


@pytest.mark.parametrize("factor", [-1, 2.0**-600, 2.0**600])
async def test_a_multiple_of_a_matrix_is_the_same_mapping(target, factor):
    frame, matrix = Frame.nv12(NOISE), tilted((32, 24), (7, 5))
    found = await warped(target, frame, matrix * factor, (5, 7, 3))
    assert (found == await warped(target, frame, matrix, (5, 7, 3))).all()


@ON_A_GPU
async def test_odd_sizes_and_wild_matrices_stay_inside_the_frame(target):
    """Each frame fills its allocation, so compute-sanitizer sees any read beyond it."""
    random = np.random.default_rng(2)
    for trial in range(60):
        width, height = [(257, 1), (1, 259), (17, 19), (33, 9), (18, 21)][trial % 5]
        channels, depth = [("rgb", 3), ("luma", 1), ("yuv420", 6)][trial % 3]
        size = width * height + (width + width % 2) * ((height + 1) // 2)
        make = Frame.nv12
        if channels != "yuv420" and trial % 2:
            make, size = Frame.bgr, width * height * 3
        pixels = random.integers(0, 256, size, np.uint8)
        matrix = SAME + random.normal(size=(3, 3)) * [[1, 1, 9], [1, 1, 9], [0.1, 0.1, 0]]
        if trial % 4 == 0:
            matrix[2] = -0.25, 0, 1  # The horizon runs through a column of pixels.
        options = {"channels": channels, "border": "edge" if trial % 7 < 3 else 50}
        memory = put(pixels, "gpu")
        found, expected = [
            await warped(
                on, make(d, width=width, height=height), matrix, (depth, 23, 29), **options
            )
            for on, d in ((target, memory), ("cpu", pixels))
        ]
        assert abs(found - expected).mean() < 0.01
        while target == "simulated" and api().frame_reads:
            low, high = api().frame_reads.pop()
            assert memory.address <= low < high <= memory.address + size
