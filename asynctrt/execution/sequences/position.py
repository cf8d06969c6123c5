"""Where a sequence's state is, which is all that a batch needs to know of the sequence."""

from typing import Any

import numpy as np

from asynctrt.admission.state import RequestState
from asynctrt.scheduling.queue import Part
from asynctrt.spec import Array


class Position:
    """The page that the next step reads, the one that it writes, and the lengths in them."""

    def __init__(self) -> None:
        self.reads = self.writes = self.length = self.next_length = 0


def pages_of(parts: list[Part[RequestState]]) -> tuple[list[Position], Array]:
    """The steps' sequences; and the pages that they read, above those that they write."""
    sequences, pages = [], np.empty((2, len(parts)), np.int32)
    cells: Any = pages
    for index, (request, _, _) in enumerate(parts):
        sequence = request.sequence
        sequences.append(sequence)
        cells[0, index], cells[1, index] = sequence.reads, sequence.writes
    return sequences, pages
