"""Opening and closing a pool. Both block, so both run in a thread that outlives cancellation."""

import traceback
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio

from asynctrt.backends.choice import load_backend
from asynctrt.backends.protocol import Backend, Options
from asynctrt.backends.ranges import row_limits
from asynctrt.backends.source import Model
from asynctrt.errors import PoolClosedError
from asynctrt.memory import reclaim
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.independence import decide_batching
from asynctrt.pool.loop import Loop, current_loop, wake_all
from asynctrt.pool.options import (
    ShapesOption,
    check_count,
    check_device,
    check_flag,
    check_shapes,
    check_size,
)
from asynctrt.pool.pool import Pool
from asynctrt.scheduling.padding import Padding
from asynctrt.spec import Decision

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
    """
    options = Options(
        device=check_device(device),
        streams=check_count("streams", streams),
        max_batch=check_count("max_batch", max_batch),
        shapes=check_shapes(shapes),
        graphs=check_flag("graphs", graphs),
        memory_limit=check_size("memory_limit", memory_limit),
    )
    batching = None if batching is None else check_flag("batching", batching)
    max_queue = check_count("max_queue", max_queue, least=0)

    loop = current_loop()
    thread = ThreadPoolExecutor(1, "asynctrt-open")
    loading = thread.submit(_load, model, options, batching)
    dispatcher = None
    try:
        backend, decision = await _result(loop, loading)
        min_rows, max_rows = row_limits(backend.inputs)
        max_rows = max(max_rows, 1)
        padding = Padding(min_rows, backend.graph_shapes if decision else ())
        dispatcher = Dispatcher(loop, backend, padding, max_rows, max_queue)
        yield Pool(dispatcher, backend, decision, max_rows)
        await dispatcher.drain()
    finally:
        if dispatcher is not None:
            dispatcher.stop(PoolClosedError("the pool is closed"))
        unloading = thread.submit(_unload, loading, dispatcher)
        thread.shutdown(wait=False)
        # A build cannot be interrupted and may take minutes, so a cancelled open does not wait.
        if loading.done():
            with anyio.CancelScope(shield=True):
                await _result(loop, unloading)


def _load(model: Model, options: Options, batching: bool | None) -> tuple[Backend, Decision]:
    backend = None
    try:
        backend = load_backend(model, options)
        return backend, decide_batching(backend, batching)
    except BaseException as error:
        # Whoever keeps the error must not keep a builder, an engine or a view of a buffer.
        traceback.clear_frames(error.__traceback__)
        if backend is not None:
            backend.close()
        reclaim.flush()
        raise


def _unload(loading: Future[tuple[Backend, Decision]], dispatcher: Dispatcher | None) -> None:
    if dispatcher is not None:
        dispatcher.join()
    if loading.exception() is None:
        backend, _ = loading.result()
        backend.close()
        if backend.gpu is not None:
            reclaim.flush()


async def _result(loop: Loop, future: Future[T]) -> T:
    waiter = loop.waiter()
    future.add_done_callback(lambda _: loop.call_from_thread(partial(wake_all, [waiter])))
    await waiter
    return future.result()
