"""Opening and closing a pool. Both block, so both run in a thread that outlives cancellation."""

import traceback
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeAlias, TypeVar

import anyio

from asynctrt.backends.choice import load_backend
from asynctrt.backends.options import Options
from asynctrt.backends.protocol import Backend
from asynctrt.backends.source import Model
from asynctrt.errors import PoolClosedError
from asynctrt.memory import reclaim
from asynctrt.pool.bucketing import Bucketing
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.independence import decide_batching
from asynctrt.pool.layouts import Layouts
from asynctrt.pool.loop import Loop, current_loop, wake_all
from asynctrt.pool.options import (
    CacheOption,
    PluginsOption,
    ProfilesOption,
    ShapesOption,
    check_count,
    check_flag,
    check_options,
)
from asynctrt.pool.pool import Pool
from asynctrt.scheduling.padding import Padding
from asynctrt.spec import Buckets, Decision

Loaded: TypeAlias = tuple[Backend, Decision, Bucketing | None]
T = TypeVar("T")


@asynccontextmanager
async def open_pool(
    model: Model,
    *,
    device: str = "auto",
    streams: int | None = None,
    max_batch: int | None = None,
    shapes: ShapesOption | None = None,
    batching: bool | None = None,
    graphs: bool = True,
    max_queue: int | None = None,
    memory_limit: int | str | None = None,
    profiles: ProfilesOption | None = None,
    buckets: Buckets | None = None,
    precision: str | None = None,
    refittable: bool = False,
    workspace: int | str | None = None,
    plugins: PluginsOption = (),
    allow_engine_code: bool = False,
    cache: CacheOption = True,
    progress: bool = False,
) -> AsyncIterator[Pool]:
    """Load a model, allocate its slots and warm them up; or fail and leave nothing behind.

    Leaving the block normally finishes the accepted requests. Leaving it by an exception or a
    cancellation fails them with `PoolClosedError`. Either way, everything is then freed.

    Args:
        model: An ONNX model or a TensorRT engine, as a path or bytes.
        device: "cuda", "cuda:1", "cpu", or "auto": the GPU, or the CPU where there is none.
        streams: How many batches run at once. The default is 4 on a GPU and 2 on the CPU.
        max_batch: The most rows in one launch. The default is the model's limit, or else 32.
        shapes: `(min, max)` or `(min, opt, max)` shapes for each input with free axes.
        batching: Whether requests may be merged, split and padded. None finds out by a check.
        graphs: Whether to capture CUDA graphs.
        max_queue: How many requests may wait before `OverloadedError`. None sets no limit.
        memory_limit: Bytes, or text such as "2 GiB". The default `streams` is lowered to fit.
        profiles: Several sets of `shapes`, each tuned by itself. A batch takes the best that fits.
        buckets: The lengths up to which an axis is padded.
        precision: "fp16" converts an ONNX model for a GPU, keeping its input and output types.
        refittable: Whether `Pool.refit` is to be possible.
        workspace: The most scratch memory that a layer may use, in bytes or as text.
        plugins: Libraries of TensorRT plugins to load.
        allow_engine_code: Whether to run host code that an engine carries.
        cache: Whether to keep built engines in the user's cache, or a folder to keep them in.
        progress: Whether to show the build's progress on standard error.
    """
    options = check_options(
        device=device,
        streams=streams,
        max_batch=max_batch,
        shapes=shapes,
        profiles=profiles,
        buckets=buckets,
        graphs=graphs,
        memory_limit=memory_limit,
        precision=precision,
        refittable=refittable,
        workspace=workspace,
        plugins=plugins,
        allow_engine_code=allow_engine_code,
        cache=cache,
    )
    check_flag("progress", progress)
    batching = None if batching is None else check_flag("batching", batching)
    max_queue = check_count("max_queue", max_queue, least=0)

    loop = current_loop()
    thread = ThreadPoolExecutor(1, "asynctrt-open")
    loading = thread.submit(_load, model, options, batching, progress)
    dispatcher = None
    try:
        backend, decision, bucketing = await _result(loop, loading)
        ranges = backend.profiles
        captured = backend.graph_shapes if decision else ()
        padding = Padding(len(ranges.data), ranges.row_ranges, captured)
        dispatcher = Dispatcher(loop, backend, padding, max_queue)
        layouts = Layouts(ranges, decision, bucketing)
        yield Pool(dispatcher, backend, layouts, decision)
        await dispatcher.drain()
    finally:
        options.progress.stop.set()
        if dispatcher is not None:
            dispatcher.stop(PoolClosedError("the pool is closed"))
        unloading = thread.submit(_unload, loading, dispatcher)
        thread.shutdown(wait=False)
        # A build may take seconds to notice that it should stop, so a cancelled open does not wait.
        if loading.done():
            with anyio.CancelScope(shield=True):
                await _result(loop, unloading)


def _load(model: Model, options: Options, batching: bool | None, progress: bool) -> Loaded:
    backend = None
    try:
        with options.progress.shown(progress):
            backend = load_backend(model, options)
            bucketing = Bucketing(backend, options.buckets) if options.buckets else None
            return backend, decide_batching(backend, batching), bucketing
    except BaseException as error:
        # Whoever keeps the error must not keep a builder, an engine or a view of a buffer.
        traceback.clear_frames(error.__traceback__)
        if backend is not None:
            backend.close()
        reclaim.flush()
        raise


def _unload(loading: Future[Loaded], dispatcher: Dispatcher | None) -> None:
    if dispatcher is not None:
        dispatcher.join()
    if loading.exception() is None:
        backend, _, _ = loading.result()
        backend.close()
        if backend.gpu is not None:
            reclaim.flush()


async def _result(loop: Loop, future: Future[T]) -> T:
    waiter = loop.waiter()
    future.add_done_callback(lambda _: loop.call_from_thread(partial(wake_all, [waiter])))
    await waiter
    return future.result()
