"""How many rows to launch for a batch that holds fewer."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from asynctrt.spec import Shapes


def padded_rows(rows: int, ranges: Iterable[tuple[int, int]]) -> int:
    """The fewest rows that can run and hold these. One of the ranges must reach that far."""
    return min(max(rows, low) for low, high in ranges if high >= rows)


class Padding:
    """Pads up to the nearest captured size, and at least to the fewest rows that can run."""

    def __init__(
        self,
        data_inputs: int,
        row_ranges: Callable[[Shapes], Sequence[tuple[int, int]]],
        graph_shapes: Iterable[Shapes] = (),
    ) -> None:
        """In a key, the data inputs come first. What follows them has no rows."""
        self._count = count = data_inputs
        self._row_ranges = row_ranges
        self._captured: dict[Shapes, list[Shapes]] = {}
        self.sizes: dict[Hashable, list[int]] = {}  # The captured rows for each key, rising.
        for shapes in sorted(graph_shapes):
            key = (*(shape[1:] for shape in shapes[:count]), *shapes[count:])
            self._captured.setdefault(key, []).append(shapes)
            self.sizes.setdefault(key, []).append(shapes[0][0])

    def launch_shapes(self, key: Shapes, rows: int) -> Shapes:
        for shapes in self._captured.get(key, ()):
            if shapes[0][0] >= rows:
                return shapes
        rows = padded_rows(rows, self._row_ranges(key))
        return (*[(rows, *shape) for shape in key[: self._count]], *key[self._count :])

    def without_graphs(self) -> "Padding":
        return Padding(self._count, self._row_ranges)
