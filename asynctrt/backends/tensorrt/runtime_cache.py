"""TensorRT-RTX's compiled kernels and plans, which the contexts that are made with them share."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from asynctrt.backends.tensorrt import disposal
from asynctrt.backends.tensorrt.cache_lock import CacheLock
from asynctrt.backends.tensorrt.library import Library
from asynctrt.backends.tensorrt.log import checked
from asynctrt.backends.tensorrt.shape_memory import ShapeMemory
from asynctrt.cuda import fault
from asynctrt.errors import ModelError
from asynctrt.spec import Shapes

logger = logging.getLogger(__name__)


class RuntimeCache:
    """Standard TensorRT has none, and then this only holds the contexts' settings."""

    def __init__(self, library: Library, engine: Any, memory: ShapeMemory) -> None:
        self.settings: tuple[Any, ...] = library.context_settings(engine)
        self._compiles, self._memory = library.is_rtx, memory
        self._lock = CacheLock()
        self._seen: set[Hashable] = set()

    def has_run(self, shapes: Shapes) -> bool:
        """In a plain launch."""
        return (shapes, False) in self._seen

    def creating(self, profile: int, *, for_graphs: bool) -> AbstractContextManager[None]:
        return self._using((profile, for_graphs), nullcontext(), None)

    def launching(
        self, shapes: Shapes | None, patience: float | None, *, for_graphs: bool
    ) -> AbstractContextManager[None]:
        """For shapes that have run before, `patience` is as in `CacheLock.reading`."""
        counting = nullcontext() if for_graphs else self._memory.counting()
        return self._using((shapes, for_graphs), counting, patience)

    def restore(self, saved: bytes) -> bool:
        """Before any context is made. After a refusal, this cache must not be used."""
        try:
            problem = "the saved kernels were refused"
            checked(ModelError, problem, self.settings[2].deserialize, saved)
        except ModelError as error:
            logger.info("%s", str(error))
            return False
        return True

    def kernels(self) -> bytes:
        with self._lock.reading():
            return bytes(self.settings[2].serialize() or b"")

    def close(self) -> None:
        """Unloading kernels takes tenths of a second. A destructor would hold the GIL meanwhile."""
        fault.keep_if_faulted(self.settings)
        if self._compiles and self.settings and not (fault.seen or disposal.waiting):
            self.settings[2].reset()  # If it fails, the destructor does the same.
        self.settings = ()

    @contextmanager
    def _using(
        self, work: Hashable, at_first: AbstractContextManager[None], patience: float | None
    ) -> Iterator[None]:
        if not self._compiles:
            yield
        elif work in self._seen:
            with self._lock.reading(patience):
                yield
        else:
            with self._lock.writing(), nullcontext() if work in self._seen else at_first:
                yield
                self._seen.add(work)
