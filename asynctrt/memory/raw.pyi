"""Shortcuts past numpy's cost for each array. They exist only in compiled code: see raw.pxd.

Each takes plain, contiguous arrays of one dtype. For any other it does nothing, and says so.
"""

from collections.abc import Sequence

from asynctrt.spec import Array, Shapes

def prepare() -> None:
    """Each module must call this before any other."""

def have_shapes(arrays: list[Array], shapes: Shapes) -> bool: ...
def join(target: Array, sources: Sequence[Array], axis: int) -> bool:
    """As `np.concatenate`."""

def begin_rows(target: Array, sources: Sequence[Array]) -> bool:
    """Each source is one row that may be short on axis 1, and goes to the start of its own."""

def copy_rows(
    source: Array, axis: int, count: int, lengths: list[int] | None
) -> list[Array] | None:
    """A new array for each of the first rows. `lengths` cuts each short on the next axis."""
