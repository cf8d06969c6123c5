"""`open_pool`."""

import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Literal

import anyio

from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, PoolClosedError
from asynctrt.execution.metrics import Metrics
from asynctrt.execution.tracer import Tracer
from asynctrt.graph.models import Model
from asynctrt.model.devices import gpus_for
from asynctrt.options import DECLARATIONS, Options, checks
from asynctrt.planning.stages import StagePlan
from asynctrt.pool import process
from asynctrt.pool.pool import Pool
from asynctrt.pool.router import Opening, Router
from asynctrt.pool.runner import Shared
from asynctrt.raw_inputs import read_with_collator
from asynctrt.runtime.async_with import async_with_only
from asynctrt.runtime.failures import add_note
from asynctrt.runtime.loop import current_loop, in_a_thread
from asynctrt.spec import State

logger = logging.getLogger("asynctrt.pool")


@async_with_only
async def open_pool(
    model: Model,
    *,
    device: str | Sequence[str] = "auto",
    example: object = None,
    pooling: Literal["mean", "cls", "last"] | None = None,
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
    fallback: bool = True,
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

    A cancelled open returns at once, and its build stops in the background.

    Args:
        model: An ONNX model or a TensorRT engine, as a path or bytes; a `ModelProto`; a file on
            the hub, as "hf://org/name/file.onnx"; or a torch module, export or .pt2 file. A
            folder, or "hf://org/name", is a text model with its tokenizer.
        device: "cuda", "cuda:1", "cpu", or "auto": the GPU, or the CPU where there is none.
            A list of GPUs loads the model on each, and one queue feeds them all.
        example: For a torch module, inputs to call it on: a tensor, a tuple or a dict.
        pooling: For a text model, how its tokens make an embedding. The default is its own.
        streams: How many batches run at once on each device: by default 4, or 2 on the CPU.
        max_batch: The most rows in one launch. The default is the model's limit, or else from 4
            to 128, by what a row costs.
        shapes: `(min, max)` or `(min, opt, max)` shapes by input. By default, ranges follow the
            graph and the requests.
        batching: Whether requests may be merged, split and padded. By default the graph must
            prove it safe. "declared" is your word, unless the graph or samples show otherwise.
        graphs: Whether to capture CUDA graphs.
        max_queue: How many requests may wait before `OverloadedError`. None sets no limit.
        memory_limit: Bytes, or text such as "2 GiB". The default `streams` is lowered to fit.
        profiles: Several sets of `shapes`, each tuned by itself. A batch takes the best that fits.
        axes: `(min, max)` or `(min, opt, max)` lengths by ONNX's axis names. `shapes` wins over it.
            A name such as "past + length" follows from its terms. To allow an empty axis, begin
            its range at 0.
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
        fallback: Whether what TensorRT refuses or gets wrong may run in ONNX Runtime.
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

    router = await _opened(model, options)
    try:
        pool = Pool(router)
        logger.info("opened %s", repr(pool))
        yield pool
        if not router.is_disowned and router.loop.is_current():
            with anyio.move_on_after(options.grace):
                await router.finish()
    except BaseException as error:
        if abandoned := await _close(router):
            add_note(error, str(abandoned))
        raise
    if abandoned := await _close(router):
        raise abandoned


async def _opened(model: Model, options: Options) -> Router:
    router = None
    try:
        tracer = await in_a_thread(Tracer) if options.nvtx else None
        opening, gpus = await in_a_thread(_planned, model, options)
        router = Router(opening, Shared(current_loop(), Metrics(), tracer), gpus)
        process.open_pools.add(router)
        await router.root.open(opening.plan.source)
        if opening.collate is not None:
            router.serve(router.root, await in_a_thread(opening.collate, router.summary))
    except BaseException:
        options.progress.stop.set()
        if router is not None:
            await _close(router)
        raise
    return router


def _planned(model: Model, given: Options) -> tuple[Opening, list[Device]]:
    source, options, collate = read_with_collator(model, given)
    gpus = gpus_for(source, options.device)
    devices = tuple(map(str, gpus)) or ("cpu",)
    options = replace(options, device=devices, takes_any_size=not (gpus or options.state))
    if collate is not None:  # Requests wait before the model's own queue.
        options = replace(options, max_queue=None)
    plan = StagePlan(source, options, "TensorRT takes it" if gpus else "the pool runs on the CPU")
    later = replace(given, device=devices)
    return Opening(plan, given.max_queue, collate, lambda other: _planned(other, later)[0]), gpus


async def _close(router: Router) -> DeviceError | None:
    """Returns the error to raise if memory had to be abandoned."""
    if router.is_disowned:
        return None
    router.stop(PoolClosedError("the pool is closed"))
    process.open_pools.discard(router)
    if (abandoned := await router.runners.close()) is None:
        logger.info("the pool is closed")
    else:
        router.refusal = abandoned
    return abandoned and DeviceError(*abandoned.args)
