"""`Tensor`: an array on the host or a GPU, for moving data and not for computing."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self

from asynctrt.errors import InputError
from asynctrt.memory import dlpack, geometry, loans, operations
from asynctrt.memory.dtypes import DType, as_dtype, as_element
from asynctrt.memory.foreign_arrays import borrow_from_gpu, borrow_from_host
from asynctrt.memory.new_regions import ShapeLike, as_shape
from asynctrt.memory.region import Region
from asynctrt.memory.streams import Stream, parse_device
from asynctrt.spec import Array, Shape


class Tensor:
    """A shape, strides and a dtype over memory that its views share.

    Methods that take `stream=` block without one. With one they return at once, and later work
    on the same memory, by any stream or pool, waits its turn.

    A copy into unpinned memory, or between two GPUs, always blocks. torch cannot read a view with a
    negative stride.
    """

    __slots__ = ("__weakref__", "_loan", "_region")
    _region: Region
    _loan: loans.Loan | None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError("make a Tensor with from_numpy, from_dlpack, empty, zeros, ones or full")

    @classmethod
    def from_numpy(cls, array: Array) -> "Tensor":
        """A host tensor that shares the array's memory."""
        if not isinstance(array, np.ndarray) or np.ma.is_masked(array):
            raise InputError(f"from_numpy takes a plain numpy array, not {type(array).__name__}")
        as_dtype(array.dtype)
        return wrap(Region.of_array(array))

    @classmethod
    def from_dlpack(cls, array: Any) -> "Tensor":
        """A tensor that shares the memory of an array with DLPack or the CUDA array interface."""
        if isinstance(array, Tensor):
            return wrap(array._region)
        if isinstance(array, np.ndarray):
            return cls.from_numpy(array)
        return wrap(borrow_from_gpu(array, lasting=True) or borrow_from_host(array))

    @classmethod
    def empty(
        cls,
        shape: ShapeLike,
        dtype: DTypeLike = np.float32,
        device: str = "cpu",
        *,
        stream: Stream | None = None,
    ) -> "Tensor":
        """A new contiguous tensor, with whatever its memory held."""
        checked = as_shape(shape), as_dtype(dtype), parse_device(device)
        return wrap(operations.allocate(*checked, stream))

    @classmethod
    def empty_like(
        cls, other: Any, device: str | None = None, *, stream: Stream | None = None
    ) -> "Tensor":
        """A new contiguous tensor with another's shape and dtype, and by default its device."""
        like = cls.from_dlpack(other)
        return cls.empty(like.shape, like.dtype, device or like.device, stream=stream)

    @classmethod
    def full(
        cls,
        shape: ShapeLike,
        value: float,
        dtype: DTypeLike = np.float32,
        device: str = "cpu",
        *,
        stream: Stream | None = None,
    ) -> "Tensor":
        return cls.empty(shape, dtype, device, stream=stream).fill(value, stream=stream)

    @classmethod
    def zeros(
        cls,
        shape: ShapeLike,
        dtype: DTypeLike = np.float32,
        device: str = "cpu",
        *,
        stream: Stream | None = None,
    ) -> "Tensor":
        return cls.full(shape, 0, dtype, device, stream=stream)

    @classmethod
    def ones(
        cls,
        shape: ShapeLike,
        dtype: DTypeLike = np.float32,
        device: str = "cpu",
        *,
        stream: Stream | None = None,
    ) -> "Tensor":
        return cls.full(shape, 1, dtype, device, stream=stream)

    @property
    def shape(self) -> Shape:
        return self._region.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in numpy."""
        return self._region.strides

    @property
    def dtype(self) -> DType:
        return self._region.dtype

    @property
    def device(self) -> str:
        return str(self._region.device or "cpu")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._region.nbytes

    @property
    def contiguous(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        return self._region.contiguous

    @property
    def address(self) -> int:
        """Where the first element lies, on the tensor's device."""
        return self._region.address

    def __getitem__(self, key: object) -> "Tensor":
        return wrap(self._region[key])

    def __setitem__(self, key: object, value: Any) -> None:
        if isinstance(value, int | float | np.generic):
            self[key].fill(value)
        else:
            self[key].copy_from(value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no truth value; use tensor.numpy(), or `is None`")

    def reshape(self, *shape: ShapeLike) -> "Tensor":
        """A view in another shape, where one length may be -1. It never copies."""
        region = self._region
        wanted = geometry.as_integers("a shape", shape[0] if len(shape) == 1 else shape)
        found = geometry.reshape(region.shape, region.strides, region.dtype.itemsize, wanted)
        return wrap(region.view(0, *found))

    def transpose(self, *axes: ShapeLike) -> "Tensor":
        """A view with the axes in this order, as in numpy. By default they are reversed."""
        order = geometry.as_integers("axes", axes[0] if len(axes) == 1 else axes)
        found = geometry.transpose(self.shape, self.strides, order or range(self.ndim)[::-1])
        return wrap(self._region.view(0, *found))

    def fill(self, value: float | np.generic, *, stream: Stream | None = None) -> Self:
        operations.fill(self._region, as_element(value, self.dtype), stream)
        return self

    def copy_from(self, source: Any, *, stream: Stream | None = None) -> Self:
        """Take the values of a tensor or array of the same shape and dtype, wherever it lies."""
        operations.copy(self._region, Tensor.from_dlpack(source)._region, stream)
        return self

    def copy(self, *, stream: Stream | None = None) -> "Tensor":
        """A contiguous copy on the same device."""
        return wrap(operations.clone(self._region, self._region.device, stream))

    def to(self, device: str, *, stream: Stream | None = None) -> "Tensor":
        """The tensor itself if it is on that device, or else a contiguous copy there."""
        target = parse_device(device)
        if target is self._region.device:
            return self
        return wrap(operations.clone(self._region, target, stream))

    def numpy(self) -> Array:
        """A host tensor's own memory, or a GPU tensor's values. It waits for pending work."""
        return operations.host_array(self.to("cpu")._region)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._region.device is not None:
            raise TypeError(f"this tensor is on {self.device}; download it with .numpy()")
        array = self.numpy()
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ValueError(f"a {array.dtype} tensor cannot be read as {dtype} without a copy")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._region.device
        return (dlpack.CUDA, device.ordinal) if device else (dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        source = self.copy() if copy else self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"this tensor is on {self.device}; move it with .to()")
            source = self.to("cpu")
        region = source._region
        if region.device is None:
            return dlpack.write(region, source.numpy(), max_version)
        loan = loans.lend(region.buffer.block, region.device, stream)
        return dlpack.write(region, loan, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        region = self._region
        if region.device is None or region.dtype.type.__module__ != "numpy":
            raise AttributeError("only a GPU tensor with one of numpy's dtypes has this interface")
        # The consumer keeps this tensor alive, and with it the loan.
        if self._loan is None:
            self._loan = loans.lend_blindly(region.buffer.block, region.device)
        else:
            loans.wait_for(region.buffer.block, region.device)
        return {
            "version": 3,
            "shape": region.shape,
            "typestr": region.dtype.str,
            "data": (region.address if self.size else 0, region.read_only),
            "strides": None if region.contiguous else region.strides,
            "stream": None,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Tensor cannot be pickled; use .numpy() to store it, or .copy()")

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype} {self.shape} on {self.device}>"


def wrap(region: Region) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._region, tensor._loan = region, None
    return tensor
