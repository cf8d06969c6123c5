"""`open_pool`. Loading and freeing block, so they run in a thread that outlives cancellation."""

import logging
import math
from collections.abc import AsyncIterator, Sequence
from typing import Literal

import anyio

from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.execution.tracer import Tracer
from asynctrt.graph.source import Model, read
from asynctrt.model.loaded import LoadedModel
from asynctrt.model.loader import Loader
from asynctrt.options import DECLARATIONS, Options, checks
from asynctrt.pool import process
from asynctrt.pool.close import close
from asynctrt.pool.pool import Pool
from asynctrt.runtime.async_with import async_with_only
from asynctrt.runtime.failures import add_note
from asynctrt.runtime.loop import current_loop, result_of
from asynctrt.runtime.threads import Threads
from asynctrt.spec import State

logger = logging.getLogger(__name__)

# A launch may include TensorRT-RTX's compiling, for some seconds. On the CPU it may take any time.
GPU_WATCHDOG = 120.0


@async_with_only
async def open_pool(
    model: Model,
    *,
    device: str | Sequence[str] = "auto",
    streams: int | None = None,
    max_batch: int | None = None,
    shapes: checks.ShapesOption | None = None,
    batching: bool | Literal["declared"] | None = None,
    graphs: bool = True,
    max_queue: int | None = None,
    memory_limit: int | str | None = None,
    profiles: checks.ProfilesOption | None = None,
    axes: checks.AxesOption | None = None,
    batch_axes: checks.BatchAxesOption | None = None,
    buckets: checks.BucketsOption = None,
    before: checks.StepsOption | None = None,
    after: checks.StepsOption | None = None,
    state: State | None = None,
    max_sequences: int | None = None,
    precision: str | None = None,
    refittable: bool = False,
    workspace: int | str | None = None,
    plugins: checks.PluginsOption = (),
    allow_engine_code: bool = False,
    check: bool = True,
    cache: checks.CacheOption = True,
    progress: bool = False,
    grace: float | None = None,
    watchdog: float | None = None,
    nvtx: bool = False,
) -> AsyncIterator[Pool]:
    """Load a model, allocate its slots and warm them up; or fail and leave nothing behind.

    Leaving the block normally finishes the accepted requests, within `grace`. Leaving it by an
    exception or a cancellation fails them with `PoolClosedError`. Either way, everything is then
    freed, unless a launch never ends: that raises `DeviceError`.

    Args:
        model: An ONNX model or a TensorRT engine, as a path or bytes.
        device: "cuda", "cuda:1", "cpu", or "auto": the GPU, or the CPU where there is none.
            A list of GPUs loads the model on each, and one queue feeds them all.
        streams: How many batches run at once on each device: by default 4, or 2 on the CPU.
        max_batch: The most rows in one launch. The default is the model's limit, or else from 4
            to 128, by what a row costs.
        shapes: `(min, max)` or `(min, opt, max)` shapes for each input with free axes.
        batching: Whether requests may be merged, split and padded. By default the graph must
            prove it safe. "declared" is your word, unless the graph or samples show otherwise.
        graphs: Whether to capture CUDA graphs.
        max_queue: How many requests may wait before `OverloadedError`. None sets no limit.
        memory_limit: Bytes, or text such as "2 GiB". The default `streams` is lowered to fit.
        profiles: Several sets of `shapes`, each tuned by itself. A batch takes the best that fits.
        axes: `(min, max)` or `(min, opt, max)` lengths by ONNX's axis names. `shapes` wins over it.
        batch_axes: A tensor's batch axis, or None for an input that a batch shares. By default
            they are found from the graph.
        buckets: How free axes are padded. None pads where that keeps the answer, and False never.
        before: For an input, a step or a list of steps to run first, as a part of the model. A step
            is ONNX, or comes from `asynctrt.steps`.
        after: The same for an output.
        state: The outputs that feed the inputs of the next step, for `Pool.sequence`.
        max_sequences: How many sequences may be open. The default is 1,024, or fewer if their
            state would take over 2 GiB, or a quarter of `memory_limit`.
        precision: "fp16" converts an ONNX model for a GPU, keeping its input and output types.
        refittable: Whether `Pool.refit` is to be possible.
        workspace: The most scratch memory that a layer may use, in bytes or as text.
        plugins: Libraries of TensorRT plugins to load.
        allow_engine_code: Whether to run host code that an engine carries.
        check: Whether an engine must match ONNX Runtime on sample inputs before it serves.
        cache: Whether to keep built engines in the user's cache, or a folder to keep them in.
        progress: Whether to show the build's progress on standard error.
        grace: The seconds for which closing lets accepted requests finish. None sets no limit.
        watchdog: The seconds after which a launch counts as stuck. The default is 120 on a GPU,
            and no limit on the CPU.
        nvtx: Whether to mark each batch's phases with NVTX ranges.
    """
    options = Options.of(
        **{name: value for name, value in locals().items() if name in DECLARATIONS}
    )

    def load() -> tuple[LoadedModel, Tracer | None]:
        tracer = Tracer() if options.nvtx else None
        with options.progress.shown():
            return loader.load(read(model)), tracer

    loop = current_loop()
    loader = Loader(options)
    thread = Threads(1, "asynctrt-open")
    loading = thread.submit(load)
    try:
        loaded, tracer = await result_of(loading)
        watchdog = options.watchdog or (GPU_WATCHDOG if loaded.backend.gpu else math.inf)
        dispatcher = Dispatcher(loop, loaded, options.max_queue, watchdog, tracer)
    except BaseException:
        options.progress.stop.set()
        unloading = thread.submit(loader.unload)
        thread.close()
        # A build may take seconds to notice that it should stop, so a cancelled open does not wait.
        if loading.done():
            with anyio.CancelScope(shield=True):
                await result_of(unloading)
        raise

    process.open_pools.add(dispatcher)
    try:
        pool = Pool(dispatcher, loader)
        logger.info("opened %s", repr(pool))
        yield pool
        if not dispatcher.is_disowned and loop.is_current():
            with anyio.move_on_after(options.grace):
                await dispatcher.finish()
    except BaseException as error:
        if abandoned := await close(dispatcher, loader, thread):
            add_note(error, str(abandoned))
        raise
    if abandoned := await close(dispatcher, loader, thread):
        raise abandoned
