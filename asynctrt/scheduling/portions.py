"""How many of the waiting rows to put in the next batch, and whether it should wait.

- A small wave is shared among the streams, if the model runs as fast that way. One part is then
  staged or answered while the others run.
- Padding costs a busy GPU as much as real rows. So a batch that would need much of it stops at the
  captured size below, and the rest go with the next.
- Small batches make poor use of a GPU that large ones are sharing. So just after a launch, the next
  waits a moment to be as large as those. Otherwise sizes drift apart, and the p99 grows by a third.
- Batches that run abreast end together. So where two all but fill the GPU, and there are rows for
  three or more, one is kept back to run while the host answers and stages the others.
- While a map has more items at hand, a batch waits to be full. Small ones would take more of the
  loop's time, of which the map is already short.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

MOST_PADDING = 1 / 4
LONGEST_HOLD = 1.5e-3  # In seconds from the last launch.
FEEDING_HOLD = 4e-3  # The same, for a map's batch that an idle GPU is waiting for.
_SMALL = 4  # A batch of up to this many rows takes about as long as one row.


def should_hold(waiting: int, running: int, batches: int) -> bool:
    """`running` rows are in that many `batches`."""
    return batches > 1 and running > batches * _SMALL and running > batches * waiting


def most_abreast(rows: int, full: int) -> float:
    """How many heavy batches should run at once, with this many rows waiting or running."""
    batches = rows // full
    return batches - 1 if batches > 2 else math.inf


def portion(waiting: int, running: int, sizes: Sequence[int], ways: int) -> float:
    """`waiting` and `running` are rows, and `sizes` are the captured ones, in rising order."""
    wanted = min(waiting, math.ceil((waiting + running) / ways))
    index = bisect_left(sizes, wanted)
    if index == len(sizes):
        return math.inf
    size = sizes[index]
    if running and index and size > _SMALL and waiting < size * (1 - MOST_PADDING):
        return sizes[index - 1]
    return size
