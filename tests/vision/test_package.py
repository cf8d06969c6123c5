import inspect
import re
from pathlib import Path

import pytest

from asynctrt import DeviceError, vision
from asynctrt.admission.produced import Produced
from asynctrt.cuda.nvrtc import compile_source
from asynctrt.vision import kernel

pytest.importorskip("cuda.bindings.driver")


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names_are_these_and_are_documented():
    members = {
        "DeviceMemory": set(),
        "Frame": {
            "nv12",
            "i420",
            "encoded",
            "image",
            "rgb",
            "bgr",
            "gray",
            "size",
            "format",
            "time",
            "device",
        },
        "LiveSource": {"put", "close", "received", "dropped"},
        "Projection": {"tensor", "numpy", "shape", "dtype"},
        "Projector": {"project", "infer", "reset", "size"},
        "Video": {"dropped", "reconnects"},
    }
    functions = {"resize_matrix", "letterbox_matrix", "crop_matrix"}
    functions |= {"points_to_frame", "boxes_to_frame", "open_video"}
    assert set(vision.__all__) == {*members, *functions}
    names = set(vision.__all__)
    for name, expected in members.items():
        assert public(getattr(vision, name)) - public(Produced) - {"device"} == expected - {
            "device"
        }
        names |= expected
    for function in vision.Projector, vision.Frame.nv12, vision.Frame.i420, vision.DeviceMemory:
        names |= set(inspect.signature(function).parameters)
    page = (Path(__file__).parents[2] / "docs/cameras.md").read_text()
    assert names - set(re.findall(r"\w+", page)) == set()


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (9, 0), (12, 0)])
def test_nvrtc_compiles_the_kernel(capability):
    assert kernel.compile_for(capability).startswith(b"\x7fELF")


def test_a_gpu_newer_than_nvrtc_gets_ptx_of_the_size_that_is_passed():
    assert f"warp_param_0[{kernel._ARGUMENT_SIZE}]".encode() in kernel.compile_for((99, 0))


def test_failures_to_compile_are_explained(monkeypatch):
    def missing():
        raise RuntimeError("Failure finding libnvrtc.so")

    with pytest.raises(DeviceError, match=r"(?s)bad\.cu.*error"):
        compile_source(b"not C++", "bad.cu", (9, 0))
    with pytest.raises(DeviceError, match=r"cannot compile for compute capability 3\.0"):
        compile_source(b"", "empty.cu", (3, 0))
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", missing)
    with pytest.raises(DeviceError, match=r"NVRTC was not found.*pip install .nvidia-cuda-nvrtc"):
        compile_source(b"", "empty.cu", (9, 0))
