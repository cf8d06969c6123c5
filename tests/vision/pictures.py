"""Frames, models that return their input, and OpenCV's answers."""

import cv2
import numpy as np

import asynctrt
from asynctrt.cuda.device import get_device
from asynctrt.spec import InputSpec
from asynctrt.vision import Frame, Projection, matrices
from asynctrt.vision.style import choose_style
from asynctrt.vision.warp import Warp
from tests import models
from tests.foreign import off_the_loop, on_gpu

SAME = np.eye(3)
PLACES = ("pageable", "pinned", "gpu")


def echo(shape, kind="float"):
    body = "y = Identity(x)" if kind == "float" else "y = Cast<to = 1>(x)"
    return models.model(f"({kind}[n, {shape}] x) => (float[n, {shape}] y)", body)


def places(target):
    return PLACES[:2] if target == "cpu" else PLACES


def put(array, place):
    if place == "gpu":
        return on_gpu(array)
    if place == "pinned":
        pinned = off_the_loop(asynctrt.pinned_empty, array.shape, array.dtype)
        pinned[...] = array
        return pinned
    return array.copy()


def plain(value, place="pageable"):
    return Frame.gray(put(np.full((4, 5), value, np.uint8), place))


def to_nv12(rgb):
    height = rgb.shape[0]
    planar = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    chroma = planar[height:].reshape(2, -1).T.reshape(height // 2, -1)
    return np.concatenate([planar[:height], chroma])


def opencv_warp(picture, matrix, size, border=0):
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    if border == "edge":
        return cv2.warpPerspective(picture, matrix, size, None, flags, cv2.BORDER_REPLICATE)
    colour = np.resize(border, 3).tolist()
    return cv2.warpPerspective(picture, matrix, size, None, flags, cv2.BORDER_CONSTANT, colour)


def opencv_planes(nv12, matrix, size, channels, border=0):
    """An NV12 frame as a model of these channels sees it, channels last."""
    height = len(nv12) * 2 // 3
    if channels in ("rgb", "bgr"):
        code = cv2.COLOR_YUV2RGB_NV12 if channels == "rgb" else cv2.COLOR_YUV2BGR_NV12
        return opencv_warp(cv2.cvtColor(nv12, code), matrix, size, border)
    luma = opencv_warp(nv12[:height], matrix, size, border)
    if channels == "luma":
        return luma[..., None]
    double = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]])
    chroma = opencv_warp(
        nv12[height:].reshape(height // 2, -1, 2),
        np.linalg.inv(double) @ matrix @ double,
        (size[0] // 2, size[1] // 2),
        "edge" if border == "edge" else 128,
    )
    return np.dstack([luma[::2, ::2], luma[1::2, ::2], luma[::2, 1::2], luma[1::2, 1::2], chroma])


def tilted(frame_size, size):
    """A view in perspective, with one corner outside the frame."""
    corners = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]])
    seen = np.float32([[0.2, 0.1], [0.85, 0.2], [1.1, 1.05], [0.05, 0.8]])
    return cv2.getPerspectiveTransform(corners * np.float32(size), seen * np.float32(frame_size))


async def warped(target, frame, matrix, shape, dtype=np.float32, **options):
    """With no pool, whose engines are slow to build and do not take every dtype."""
    shape = (1, *shape)
    defaults = {"channels": "rgb", "layout": None, "size": None, "mean": 0, "scale": 1, "border": 0}
    spec = InputSpec("x", np.dtype(dtype), shape, shape, shape, shape)
    style = choose_style(spec, frames=1, **defaults | options)
    gpu = None if target == "cpu" else off_the_loop(get_device, 0)
    return (await Projection(Warp(style, frame, matrices.pack(matrix)), gpu, gpu).numpy())[0]
