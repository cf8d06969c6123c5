"""Camera frames, warped straight into a model's input."""

from asynctrt.vision.device_memory import DeviceMemory
from asynctrt.vision.frame import Frame
from asynctrt.vision.live import LiveSource
from asynctrt.vision.matrices import (
    boxes_to_frame,
    crop_matrix,
    letterbox_matrix,
    points_to_frame,
    resize_matrix,
)
from asynctrt.vision.projection import Projection
from asynctrt.vision.projector import Projector
from asynctrt.vision.video import Video, open_video

__all__ = [
    "DeviceMemory",
    "Frame",
    "LiveSource",
    "Projection",
    "Projector",
    "Video",
    "boxes_to_frame",
    "crop_matrix",
    "letterbox_matrix",
    "open_video",
    "points_to_frame",
    "resize_matrix",
]
