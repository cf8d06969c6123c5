"""The model as `bench` opens it, again and again, from one build."""

import re
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from asynctrt.backends.options import Options
from asynctrt.builder import build
from asynctrt.errors import DeviceError, ModelError
from asynctrt.graph.source import Model, identify
from asynctrt.model.devices import warn_of_fallback
from asynctrt.pool.open import open_pool
from asynctrt.pool.options import (
    AxesOption,
    BatchAxesOption,
    BucketsOption,
    ProfilesOption,
    StepsOption,
    check_cache,
    check_options,
)
from asynctrt.pool.pool import Pool

# As the driver, TensorRT, the CPU backend and the memory plan each put it.
_NO_MEMORY = re.compile(r"(?i)out.?of.?memory|memory is short|cannot allocate|not fit in memory")
_FEWEST_BUILT_ROWS = 32  # What `build` allows for by itself, even where a pool takes fewer.


@dataclass(frozen=True, kw_only=True)
class Target:
    model: Model
    device: str
    max_batch: int | None
    profiles: ProfilesOption | None
    axes: AxesOption | None = None
    batch_axes: BatchAxesOption | None = None
    buckets: BucketsOption = None
    before: StepsOption | None = None
    after: StepsOption | None = None
    precision: str | None
    plugins: list[Path]
    allow_engine_code: bool
    memory_limit: str | None
    cache: Path | bool = True

    def options(self, streams: int) -> Options:
        given = {name: value for name, value in vars(self).items() if name != "model"}
        return check_options(
            **given, streams=streams, shapes=None, refittable=False, workspace=None
        )

    def open(
        self, streams: int | None, max_batch: int | None, batching: bool
    ) -> AbstractAsyncContextManager[Pool]:
        given: dict[str, Any] = vars(self) | {"max_batch": max_batch or self.max_batch}
        return open_pool(**given, streams=streams, batching=batching)


@contextmanager
def prepared(target: Target, rows: int) -> Iterator[Target]:
    """With its device settled, and if that is a GPU, its ONNX built for at least `rows`."""
    if target.device != "cpu" and identify(target.model).is_onnx:
        target = _built(target, rows)
    with ExitStack() as stack:
        if check_cache(True) is None:  # Or TensorRT-RTX would compile its kernels at every open.
            target = replace(target, cache=Path(stack.enter_context(TemporaryDirectory())))
        yield target


def lacks_memory(error: Exception) -> bool:
    if isinstance(error, DeviceError | ModelError):
        return bool(_NO_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


def _built(target: Target, rows: int) -> Target:
    device = "cuda" if target.device == "auto" else target.device
    max_batch = rows if rows > _FEWEST_BUILT_ROWS else target.max_batch
    try:
        plan = build(
            target.model,
            device=device,
            max_batch=max_batch,
            profiles=target.profiles,
            axes=target.axes,
            batch_axes=target.batch_axes,
            buckets=target.buckets,
            before=target.before,
            after=target.after,
            precision=target.precision,
            plugins=target.plugins,
        )
    except DeviceError as error:
        if target.device != "auto" or lacks_memory(error):
            raise
        warn_of_fallback(error)
        return replace(target, device="cpu")
    built = replace(target, model=plan, device=device, max_batch=max_batch)
    return replace(built, profiles=None, axes=None, precision=None, before=None, after=None)
