"""A stream's captured graphs, and which of them a launch replays."""

from collections.abc import Sequence
from dataclasses import dataclass

from asynctrt.cuda.graph import Graph
from asynctrt.spec import Array, Shapes


@dataclass(frozen=True)
class Captured:
    """Folding the copies in is faster, but fixes their sources and sizes."""

    run: Graph
    with_copies: Graph | None
    output_shapes: Shapes
    values: Sequence[Array]
    fewest_rows: float
    """With these, copying the padding too costs less than the further calls."""
    is_large: bool
    row_sizes: Sequence[int]
    """A row's bytes in each input and output, or 0 where its rows are not runs of bytes."""


class Graphs:
    def __init__(self) -> None:
        self.main: dict[Shapes, Captured] = {}
        self.one_row: dict[Shapes, Captured] = {}
        """On the profile for one row, which is quicker only while the GPU has nothing else."""

    def choose(self, shapes: Shapes, is_alone: bool) -> Captured | None:
        return (self.one_row.get(shapes) if is_alone else None) or self.main.get(shapes)

    def clear(self) -> None:
        self.main.clear()
        self.one_row.clear()
