"""Graphs for the shapes that recur after the open, of which a stream keeps the latest few.

None is captured once another CUDA library is present, whose calls could end the capture. A green
context does not isolate it, because TensorRT uses streams of the primary context.
"""

import logging
from collections import OrderedDict
from contextlib import ExitStack, closing
from typing import Any

from asynctrt.backends.tensorrt.cache_lock import Compiling
from asynctrt.backends.tensorrt.context import Context
from asynctrt.cuda.captures import is_alone_with_cuda, unless_disturbed
from asynctrt.cuda.graph import Graph
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError
from asynctrt.spec import Shapes

logger = logging.getLogger(__name__)

MOST_GRAPHS = 16
LAUNCHES_FIRST = 3
_MOST_COUNTED = 256


class LateGraphs:
    def __init__(self, graphs: dict[Shapes, Any]) -> None:
        """A graph that is dropped is also taken out of `graphs`."""
        self.is_on = False
        self.held: OrderedDict[Shapes, ExitStack] = OrderedDict()  # The one used longest ago first.
        self._graphs = graphs
        self._launches: dict[Shapes, int] = {}

    def is_due(self, shapes: Shapes) -> bool:
        """Count a plain launch. The stream must be idle, since a graph may make way."""
        if not self.is_on:
            return False
        count = self._launches[shapes] = self._launches.pop(shapes, 0) + 1
        if len(self._launches) > _MOST_COUNTED:
            del self._launches[next(iter(self._launches))]
        if count < LAUNCHES_FIRST or not is_alone_with_cuda():
            return False
        del self._launches[shapes]
        self.held.pop(shapes, ExitStack()).close()  # From a capture that came to nothing.
        self.drop(keep=MOST_GRAPHS - 1)
        self.held[shapes] = ExitStack()
        return True

    def capture(self, shapes: Shapes, context: Context) -> Graph | None:
        """The context has just been launched on these shapes. A failure costs only speed.

        It records on a stream of its own, because other threads use the slot's.
        """
        try:
            with unless_disturbed() as may, closing(Stream()) as stream:
                if may and context.can_capture(stream, patience=0):
                    graph = context.capture(stream, lambda: context.enqueue(stream, patience=0))
                    return self.held[shapes].enter_context(closing(graph))
        except Compiling:
            pass
        except DeviceError as error:
            self.is_on = False
            logger.warning("no more CUDA graphs are captured: %s", str(error))
        return None

    def drop(self, keep: int = 0) -> None:
        while len(self.held) > keep:
            shapes, stack = self.held.popitem(last=False)
            self._graphs.pop(shapes, None)
            stack.close()
