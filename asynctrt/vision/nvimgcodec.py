"""The part of nvImageCodec's C interface that decodes a batch into memory of ours.

Its Python binding lets go of the GIL several times for each picture, and beside a busy event loop
it must wait each time to have it back. Here only the call that decodes the batch lets go.
"""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Sequence
from ctypes import byref, c_char, c_char_p, c_float, c_int, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from asynctrt.vision.encoded import Encoded

NO_GPU = -99999

_VERSION = 9  # As in 0.9. Each minor release has changed the structures.
_ON_A_GPU, _ON_THE_CPU = (4, 2, 3), (1,)  # Hardware, then CUDA, then CUDA with the host's help.
_IN_DEVICE_MEMORY, _IN_HOST_MEMORY = 1, 2
_SRGB, _PACKED_RGB, _UINT8, _DECODED = 1, 8, 0x0802, 1
# The hardware is given at most this many times the files of a decoder's first batch, which is
# often one file. The host's threads get the rest, at a third of the speed.
_SHARE, _FIXED = 4096, 2
_OPTIONS = b":fancy_upsampling=1"  # Pillow interpolates the colour of a subsampled file, too.
_POINTER = ctypes.sizeof(c_void_p)


def _structure(tag: int, **fields: Any) -> Any:
    """Each begins with its tag, its size and a link."""

    class Structure(ctypes.Structure):
        _fields_ = (("tag", c_int), ("size", c_size_t), ("link", c_void_p), *fields.items())

        def __init__(self, **values: object) -> None:
            super().__init__(tag, ctypes.sizeof(self), **values)

    return Structure


_Properties = _structure(1, version=c_uint32, cuda_version=c_uint32)
_Instance = _structure(
    2,
    load_parsers=c_int,
    load_extensions=c_int,
    extensions=c_char_p,
    make_messenger=c_int,
    messenger=c_void_p,
    severity=c_uint32,
    category=c_uint32,
)
_Settings = _structure(5, apply_orientation=c_int)
_Orientation = _structure(7, rotated=c_int, flip_x=c_int, flip_y=c_int)
_Plane = _structure(
    12,
    width=c_uint32,
    height=c_uint32,
    stride=c_size_t,
    channels=c_uint32,
    sample=c_int,
    precision=c_uint8,
)
_Image = _structure(
    11,
    codec=c_char * 256,
    colours=c_int,
    subsampling=c_int,
    format=c_int,
    orientation=_Orientation,
    plane_count=c_uint32,
    planes=_Plane * 32,
    address=c_void_p,
    memory=c_int,
    stream=c_void_p,
)
_Extension = _structure(
    27,
    instance=c_void_p,
    name=c_char_p,
    version=c_uint32,
    interface_version=c_uint32,
    create=c_void_p,
    destroy=c_void_p,
)
_Share = _structure(29, share=c_float, policy=c_int)
_Backend = _structure(17, kind=c_int, share=_Share)
_Execution = _structure(
    30,
    device_allocator=c_void_p,
    pinned_allocator=c_void_p,
    threads=c_int,
    executor=c_void_p,
    device=c_int,
    start_now=c_int,
    skip_first_sync=c_int,
    backend_count=c_int,
    backends=c_void_p,
)


class _Library(NamedTuple):
    instance: c_void_p
    quick: ctypes.PyDLL
    """This library's calls keep the GIL."""
    slow: ctypes.CDLL


class Codec:
    """A codec lasts as long as the process, and one thread uses it at a time.

    Raises ImportError or OSError if the library cannot be used.
    """

    def __init__(self, ordinal: int, threads: int) -> None:
        on_a_gpu = ordinal != NO_GPU
        self._library = _load("nvjpeg" if on_a_gpu else "jpeg_turbo")
        kinds = _ON_A_GPU if on_a_gpu else _ON_THE_CPU
        share = _Share(share=_SHARE, policy=_FIXED)
        self._backends = (_Backend * len(kinds))(*[_Backend(kind=k, share=share) for k in kinds])
        self._execution = _Execution(
            threads=threads,
            device=ordinal,
            backend_count=len(kinds),
            backends=ctypes.addressof(self._backends),
        )
        self._decoder, instance = c_void_p(), self._library.instance
        create = self._library.slow.nvimgcodecDecoderCreate
        _check(create, instance, byref(self._decoder), byref(self._execution), _OPTIONS)
        memory = _IN_DEVICE_MEMORY if on_a_gpu else _IN_HOST_MEMORY
        self._image = _Image(
            colours=_SRGB,
            format=_PACKED_RGB,
            orientation=_Orientation(),
            plane_count=1,
            memory=memory,
        )
        self._image.planes[0] = _Plane(channels=3, sample=_UINT8, precision=8)

    def decode(self, files: Sequence[Encoded], addresses: Sequence[int], stream: int) -> list[bool]:
        """Each as packed RGB, as it is stored, in the stream's order. Says which it took.

        Raises OSError if the library refuses the whole batch.
        """
        instance, quick, _ = self._library
        sources, targets = (c_void_p * len(files))(), (c_void_p * len(files))()
        image, plane = self._image, self._image.planes[0]
        image.stream, described = stream, ctypes.addressof(image)
        source, target = ctypes.addressof(sources), ctypes.addressof(targets)
        wrap, describe = quick.nvimgcodecCodeStreamCreateFromHostMem, quick.nvimgcodecImageCreate
        try:
            for file, image.address in zip(files, addresses, strict=True):
                plane.width, plane.height = file.size
                plane.stride = 3 * file.size[0]
                _check(wrap, instance, source, file.data, len(file.data), None)
                _check(describe, instance, target, described)
                source, target = source + _POINTER, target + _POINTER
            return self._run(sources, targets)
        finally:
            for handle in filter(None, sources[:]):
                quick.nvimgcodecCodeStreamDestroy(handle)
            for handle in filter(None, targets[:]):
                quick.nvimgcodecImageDestroy(handle)

    def _run(self, sources: Any, targets: Any) -> list[bool]:
        (_, quick, slow), count, future = self._library, len(sources), c_void_p()
        arguments = sources, targets, count, byref(_Settings()), byref(future)
        _check(slow.nvimgcodecDecoderDecode, self._decoder, *arguments)
        try:
            _check(slow.nvimgcodecFutureWaitForAll, future)
            statuses, size = (c_uint32 * count)(), c_size_t(count)
            _check(quick.nvimgcodecFutureGetProcessingStatus, future, statuses, byref(size))
        finally:
            quick.nvimgcodecFutureDestroy(future)
        return [status == _DECODED for status in statuses]


@functools.cache
def _load(extension: str) -> _Library:
    """With this extension alone, as each of the others complains of its own missing package."""
    spec = importlib.util.find_spec("nvidia.nvimgcodec")
    if spec is None or spec.origin is None:
        raise ImportError("nvImageCodec is not installed")
    folder = Path(spec.origin).parent
    path = _find(folder, "nvimgcodec")
    quick, slow, properties = ctypes.PyDLL(path), ctypes.CDLL(path), _Properties()
    _check(quick.nvimgcodecGetProperties, byref(properties))
    if properties.version // 100 != _VERSION:
        raise ImportError(f"nvImageCodec must be version 0.{_VERSION}")
    from_memory = (c_void_p, c_void_p, c_char_p, c_size_t, c_void_p)
    quick.nvimgcodecCodeStreamCreateFromHostMem.argtypes = from_memory
    quick.nvimgcodecImageCreate.argtypes = (c_void_p,) * 3
    quick.nvimgcodecCodeStreamDestroy.argtypes = (c_void_p,)
    quick.nvimgcodecImageDestroy.argtypes = (c_void_p,)

    instance, settings, described = c_void_p(), _Instance(load_parsers=1), _Extension()
    _check(slow.nvimgcodecInstanceCreate, byref(instance), byref(settings))
    # Only on Linux does the extension look in nvJPEG's wheel. Windows finds what is loaded already.
    for dependency in folder.parent.glob(f"*/bin/**/{extension}64_*.dll"):
        ctypes.CDLL(str(dependency))
    module = ctypes.CDLL(_find(folder / "extensions", f"{extension}_ext"))
    _check(module.nvimgcodecExtensionModuleEntry, byref(described))
    instance.extension = described  # type: ignore[attr-defined]  # The library may keep a pointer.
    _check(slow.nvimgcodecExtensionCreate, instance, byref(c_void_p()), byref(described))
    return _Library(instance, quick, slow)


def _find(folder: Path, name: str) -> str:
    for path in folder.glob(f"{name}_*.dll" if os.name == "nt" else f"lib{name}.so*"):
        return str(path)
    raise ImportError(f"{folder} has no library {name}")


def _check(function: Any, *arguments: object) -> None:
    if status := function(*arguments):
        raise OSError(f"{function.__name__} failed with status {status}")
