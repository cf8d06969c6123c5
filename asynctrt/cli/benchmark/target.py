"""The model as `bench` opens it, again and again, just as a pool with each setting would."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from asynctrt.errors import OutOfMemory
from asynctrt.graph.models import Model, read
from asynctrt.graph.source import Source
from asynctrt.opener import open_pool
from asynctrt.options import Options
from asynctrt.pool.pool import Pool

NO_MEMORY = (OutOfMemory, MemoryError)


@dataclass
class Target:
    source: Source
    given: dict[str, Any]
    """Arguments of `open_pool`."""

    def open(self, streams: int | None, max_batch: int | None) -> AbstractAsyncContextManager[Pool]:
        return open_pool(cast(Model, self.source), **self.arguments(streams, max_batch))

    def arguments(self, streams: int | None, max_batch: int | None) -> dict[str, Any]:
        return self.given | {"streams": streams} | ({"max_batch": max_batch} if max_batch else {})


@contextmanager
def prepared(model: Path, given: Mapping[str, Any]) -> Iterator[Target]:
    """With a cache, or each open would build the engine and compile its kernels again."""
    with ExitStack() as stack:
        cache = bool(Options.of().cache) or stack.enter_context(TemporaryDirectory())
        yield Target(read(model), {**given, "cache": cache})
