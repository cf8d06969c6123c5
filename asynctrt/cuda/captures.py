"""Keeping graph captures, ours and other libraries', apart from the calls that would end them.

While any stream is captured, a wait for the whole device fails in whichever thread makes it, and
ends the capture. While one is captured in the global mode, which is torch's default, so does an
allocation, a free or a query in any thread that has not left that mode.
"""

import ctypes
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from asynctrt.cuda.driver import api, call

_CUDA_LIBRARIES = (
    *("torch", "cupy", "jax", "tensorflow", "paddle", "mxnet", "numba.cuda", "pycuda", "warp"),
    *("rmm", "cuda.core", "cuda.bindings.runtime", "cuda.cudart", "nvidia.dali", "cvcuda"),
    *("nvidia.nvimgcodec", "PyNvVideoCodec", "faiss", "ctranslate2", "taichi", "polygraphy.cuda"),
)
_TORCHS_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
_TORCHS_GRAPHS, _TORCHS_BEGINNINGS = "torch.cuda.graphs", ("__enter__", "capture_begin")
_SETTLING_TIME = 1e-3  # For a thread that has let go of the GIL to reach the driver.
_LONGEST_CAPTURE = 3.0
_ACTIVE = 1
_CAPTURE_UNSUPPORTED = 900
_ANY_VERSION = 12000

_capturing = threading.RLock()
_disturbances: set[object] = set()
_guards: set[object] = set()
_unguarded: dict[str, Callable[..., Any]] = {}
_has_waited_in_vain = _is_shared = False


def _after_fork() -> None:
    global _capturing
    _capturing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_alone_with_cuda() -> bool:
    """Whether no library that is known to use CUDA has been imported."""
    return not (_is_shared or any(name in sys.modules for name in _CUDA_LIBRARIES))


def share_cuda() -> None:
    """For a library that uses CUDA only when we ask it to."""
    global _is_shared
    _is_shared = True


# Our captures


@contextmanager
def between_captures() -> Iterator[None]:
    """For one of our captures, or for a wait for the whole device. They take turns."""
    with _capturing:
        yield


@contextmanager
def disturbing() -> Iterator[None]:
    """For our own work that may wait for the whole device. No pool that is open captures in it."""
    token = object()
    with _capturing:
        _disturbances.add(token)
    try:
        yield
    finally:
        _disturbances.discard(token)


@contextmanager
def unless_disturbed() -> Iterator[bool]:
    if _disturbances:  # The lock may be held for as long as the device is busy.
        yield False
        return
    with _capturing:
        yield not _disturbances


@contextmanager
def guarding_torchs_waits() -> Iterator[None]:
    """In this block, `torch.cuda.synchronize` takes turns with our captures.

    CUDA has no way to hold such a wait back, so torch's own function is wrapped meanwhile.
    """

    def guarded(wait: Callable[..., Any], *arguments: object) -> Any:
        with _capturing:
            return wait(*arguments)

    token, core = object(), sys.modules.get("torch._C")
    with _capturing:
        _guards.add(token)
        for name in _TORCHS_WAITS:
            if name not in _unguarded and hasattr(core, name):
                _unguarded[name] = getattr(core, name)
                setattr(core, name, partial(guarded, _unguarded[name]))
    try:
        yield
    finally:
        with _capturing:
            _guards.discard(token)
            while _unguarded and not _guards:
                setattr(sys.modules["torch._C"], *_unguarded.popitem())


# Other libraries' captures


class sparing_captures:
    """Queries in this block leave intact a capture that torch has under way, in any thread.

    `with device:` spares only other threads' captures, so this is for finalisers, which may run in
    the thread that captures, and for event queries that are made with no current device.

    One of these may be entered again and again, but not by two threads or within itself.
    """

    def __init__(self) -> None:
        self._relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def __enter__(self) -> None:
        self._status, self._earlier = api().cuThreadExchangeStreamCaptureMode(self._relaxed)

    def __exit__(self, *exc_info: object) -> None:
        if not self._status:
            api().cuThreadExchangeStreamCaptureMode(self._earlier)


def wait_for_torchs_capture() -> None:
    """Only once and for a while, since the thread that captures may be waiting for this one."""
    global _has_waited_in_vain
    end = time.perf_counter() + _LONGEST_CAPTURE * (not _has_waited_in_vain)
    while (is_active := _status_of_torchs_capture() == _ACTIVE) and time.perf_counter() < end:
        time.sleep(_SETTLING_TIME)
    _has_waited_in_vain = is_active


def is_any_capture_under_way() -> bool:
    """After a no, Python begins none in the global mode until this thread lets go of the GIL.

    Only a call that ends such a capture can find it, so torch's usual stream is looked at first.
    """
    driver = api()
    free = _holding_the_gil(b"cuMemFree", ctypes.c_uint64)
    set_mode = _holding_the_gil(b"cuThreadExchangeStreamCaptureMode", ctypes.c_void_p)
    if _status_of_torchs_capture(settling=not is_alone_with_cuda()) or _is_torch_beginning_one():
        return True
    mode = ctypes.c_int(int(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    if set_mode(ctypes.addressof(mode)):
        return False
    status: int = free(0)
    set_mode(ctypes.addressof(mode))
    return status == _CAPTURE_UNSUPPORTED


def _is_torch_beginning_one() -> bool:
    """torch does that without the GIL, and on a busy machine it may take any time."""
    return "torch" in sys.modules and any(
        frame.f_code.co_name in _TORCHS_BEGINNINGS
        and frame.f_globals.get("__name__") == _TORCHS_GRAPHS
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )


def _status_of_torchs_capture(*, settling: bool = False) -> int:
    """That of the stream which `torch.cuda.graph` uses unless it is given another."""
    if "torch" not in sys.modules and not settling:
        return 0
    ask = _holding_the_gil(b"cuStreamIsCapturing", ctypes.c_void_p, ctypes.c_void_p)
    # That look-up let go of the GIL, so this thread now keeps it for Python's switch interval.
    end = time.perf_counter() + _SETTLING_TIME * settling
    while time.perf_counter() < end:
        pass
    graph = getattr(sys.modules.get(_TORCHS_GRAPHS), "graph", None)
    status = ctypes.c_int(0)
    if stream := getattr(graph, "default_capture_stream", None):
        ask(stream.cuda_stream, ctypes.addressof(status))
    return status.value


def _holding_the_gil(name: bytes, *arguments: Any) -> Callable[..., int]:
    """A function of the driver's. cuda-python lets go of the GIL in each."""
    address = call("cuGetProcAddress", name, _ANY_VERSION, 0)
    return ctypes.PYFUNCTYPE(ctypes.c_int, *arguments)(int(address))
