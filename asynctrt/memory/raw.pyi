"""Shortcuts past numpy's cost for each array. They exist only in compiled code: see raw.pxd.

Each takes plain, contiguous arrays of one dtype. For any other it does nothing, and says so.
"""

from collections.abc import Sequence

from asynctrt.memory.dtypes import DType
from asynctrt.spec import Array, Shapes

def prepare() -> None:
    """Each module must call this before any other."""

def are_like(arrays: list[object], dtypes: list[DType], shapes: Shapes) -> bool:
    """Whether each is an array, of any strides, with that very dtype object and that shape."""

def hash_shapes(arrays: list[object]) -> int:
    """Equal for arrays of equal shapes. Whatever is no array is passed over."""

def join(target: Array, sources: Sequence[Array], axis: int, streams: bool) -> bool:
    """As `np.concatenate`. If it `streams`, it writes past the cache where the processor can."""

def join_all(targets: list[Array], axes: list[int | None], sources: list[Sequence[Array]]) -> bool:
    """The same for several targets, of which each sequence has an array for every one.

    It reads one sequence after another, which spares the cache. It may fill only the first rows,
    and may give up half way. Where the axis is None, it takes the first array alone.
    """

def begin_rows(target: Array, sources: Sequence[Array]) -> bool:
    """Each source is one row that may be short on axis 1, and goes to the start of its own."""

def copy_rows(
    source: Array, axis: int, count: int, lengths: list[int] | None
) -> list[Array] | None:
    """A new array for each of the first rows. `lengths` cuts each short on the next axis."""

def is_within(array: Array, rows: int, low: int, high: int) -> bool:
    """Whether the first rows of an int32 or int64 array have no value outside these bounds."""

def read_files(paths: list[bytes], most: int) -> list[bytes | None]:
    """With one release of the GIL. None is for any but a regular file of at most so many bytes."""
