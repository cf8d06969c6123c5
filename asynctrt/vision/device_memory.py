"""GPU memory that is known only by its address, such as a decoder's surface."""

from typing import Any

from asynctrt.vision.arguments import whole


class DeviceMemory:
    """`size` bytes at `address`, which stay valid as long as `owner` lives.

    `stream` is the handle of a CUDA stream that may still be writing them when a `Frame` is made.
    """

    __slots__ = ("_address", "_owner", "_size", "_stream")

    def __init__(
        self, address: int, size: int, owner: object, *, stream: int | None = None
    ) -> None:
        self._address = whole("address", address)
        self._size = whole("size", size)
        self._owner = owner
        self._stream = None if stream is None else whole("stream", stream, 0)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self._size,),
            "typestr": "|u1",
            "data": (self._address, False),
            "stream": None if self._stream is None else self._stream or 1,
        }

    def __repr__(self) -> str:
        return f"<DeviceMemory: {self._size} bytes at {self._address:#x}>"
