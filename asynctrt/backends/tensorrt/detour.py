"""Where known shapes run while TensorRT-RTX compiles a new one.

The slots' contexts share a runtime cache, which no other plain launch may use meanwhile. So such a
launch borrows a context that has a cache of its own. There is one for each profile, made when it is
first needed, and it runs one launch at a time. A graph's replay needs none of this.

A cache for each stream would instead compile every shape once for each.
"""

import logging
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing

from asynctrt.backends.tensorrt.context import Context
from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.runtime_cache import RuntimeCache
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError
from asynctrt.memory.buffers import Buffer
from asynctrt.spec import Shapes

logger = logging.getLogger(__name__)

_TYPICAL_COMPILE = 0.03  # Most new shapes need no new kernel, and are done in this many seconds.
_TIME_TO_MAKE = 0.4  # A context with a cache of its own, and its first run.
_LONGEST_TURN = 5e-3


class Detour:
    def __init__(self, engine: Engine) -> None:
        self.is_open = False
        self._engine = engine
        self._turn = threading.Lock()
        self._cache: RuntimeCache | None = None
        self._contexts: dict[int, Context] = {}
        self._stack = ExitStack()

    @property
    def patience(self) -> float | None:
        """How long a compile is waited for, before this is likely to be the quicker way."""
        if not self.is_open:
            return None
        return _TYPICAL_COMPILE if self._contexts else _TIME_TO_MAKE

    def run(
        self,
        profile: int,
        shapes: Shapes,
        activations: Buffer,
        tensors: Mapping[str, Buffer],
        stream: Stream,
    ) -> bool:
        """Returns False if it is taken, or cannot be had. Otherwise the run has ended."""
        if not self._turn.acquire(timeout=_LONGEST_TURN):
            return False
        try:
            if (context := self._context(profile)) is None:
                return False
            context.bind(activations, tensors)
            context.set_shapes(shapes)
            try:
                context.enqueue(stream)
            finally:
                stream.synchronize()
            return True
        finally:
            self._turn.release()

    def close(self) -> None:
        """The detour may be used again."""
        self._cache, self._contexts = None, {}
        self._stack.close()

    def _context(self, profile: int) -> Context | None:
        own = self._stack.enter_context
        try:
            if self.is_open and profile not in self._contexts:
                self._cache = self._cache or own(closing(self._engine.new_cache()))
                made = self._engine.create_context(
                    for_graphs=False, profile=profile, cache=self._cache
                )
                self._contexts[profile] = own(closing(made))
        except DeviceError as error:
            logger.info("known shapes will wait while new ones are compiled: %s", str(error))
            self.is_open = False
        return self._contexts.get(profile)
