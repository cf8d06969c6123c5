"""Data that is on the GPU already, or pinned; and how much memory a pool takes."""

import asyncio
import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

import asynctrt
from asynctrt import Tensor
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import call
from asynctrt.cuda.stream import Stream
from asynctrt.memory.buffers import Buffer
from tests import models
from tests.benchmarks.assets import resnet_images, resnet_plan
from tests.benchmarks.bare import Lane, ceiling, load_engine
from tests.benchmarks.integrity import memory_in_use, resident
from tests.benchmarks.rounds import CALLERS, LANES, SECONDS, interleave, throughput
from tests.benchmarks.workloads import MODELS
from tests.foreign import copied_bytes

CEILING = "Full batches with no upload: the ceiling"
BARE_COPY = "A bare copy from cuMemHostAlloc memory"
UPLOAD = 64 << 20
MIB = 1 << 20
OPENS = NEW_SHAPES = 100


async def run(report, folder):
    await on_the_gpu(report, folder)
    await upload(report)


def gpu_arrays(images):
    """The images as each installed library's arrays."""
    kinds = {"Tensor": [Tensor.from_numpy(image).to("cuda") for image in images]}
    for name, make in (("torch", "as_tensor"), ("cupy", "asarray")):
        try:
            library = __import__(name)
        except ImportError:
            continue
        options = {"device": "cuda"} if name == "torch" else {}
        kinds[name] = [getattr(library, make)(image, **options) for image in images]
    return kinds


async def on_the_gpu(report, folder):
    report.heading(f"ResNet-50, fp32 inputs on the GPU, {CALLERS} callers")
    plan, images = resnet_plan(folder, np.float32), resnet_images(folder, CALLERS, np.float32)
    kinds = gpu_arrays(images)

    with get_device(0), ExitStack() as stack:
        engine = load_engine(stack, plan)
        lanes = [Lane(stack, engine, np.concatenate(images[:32])) for _ in range(LANES)]

        async def bare():
            return ceiling(lanes, SECONDS, Lane.replay_without_upload)

        async with asynctrt.open_pool(plan) as pool:
            measures = {CEILING: bare}
            measures |= {n: partial(throughput, pool.infer, given) for n, given in kinds.items()}
            keeping = partial(pool.infer, on_device=True)
            measures["Tensor, outputs kept"] = partial(throughput, keeping, kinds["Tensor"])
            found = await interleave(report, measures, "a second")
            for name in kinds:
                share = found[name][0] / found[CEILING][0]
                label = f"{name} against the ceiling"
                report.target(label, f"{share:.1%}", "at least 85%", share >= 0.85)
            await chain(report, pool, kinds["Tensor"])


async def plans(report, folder):
    """Each pool has a new process, because it would reuse what others left."""
    report.heading("The memory plan, and what opening and serving take")
    cases = [("resnet50", None), ("resnet50", "1 GiB"), ("minilm", "1 GiB"), ("floats", "512 MiB")]
    for name, limit in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            plan, taken, kept = process.submit(plan_and_use, name, folder, limit).result()
        value = f"{plan.streams} streams; planned {plan.total // MIB}, took {taken // MIB}"
        goal = f"within the plan; {kept // MIB} MiB is kept after the close"
        report.target(f"{name}, limit {limit}", value, goal, taken <= plan.total)


def plan_and_use(name, folder, limit):
    async def use(workload):
        before = memory_in_use()[0]
        async with asynctrt.open_pool(
            workload.onnx, memory_limit=limit, **workload.options
        ) as pool:
            await asyncio.gather(*map(pool.infer, workload.requests))
            taken = memory_in_use()[0] - before
        return pool.memory, taken, memory_in_use()[0] - before

    return asyncio.run(use(MODELS[name](folder)))


async def chain(report, pool, images):
    softmax = models.model("(float[n, 1000] x) => (float[n, 1000] y)", "y = Softmax(x)")

    async def both(image):
        (logits,) = (await pool.infer(image, on_device=True)).values()
        return (await second.infer(logits, on_device=True))["y"]

    async with asynctrt.open_pool(softmax) as second:
        with copied_bytes() as copied:
            answers = await asyncio.gather(*map(both, images))
    through_host = copied["HtoD"] + copied["DtoH"]
    classes = [int(answer.numpy().argmax()) for answer in answers[:2]]
    found = f"{through_host} bytes, classes {classes}"
    met = not through_host and classes == [285, 967]
    report.target("Chained to a second pool: through the host", found, "0, [285, 967]", met)


async def upload(report):
    report.heading("Uploading 64 MiB")
    width = UPLOAD // 4
    first = models.model(
        f"(float[1, {width}] x) => (float[1, 4] y)",
        "y = Slice(x, starts, ends)",
        starts=np.int64([0, 0]),
        ends=np.int64([1, 4]),
    )
    gpu = get_device(0)
    own, ordinary = np.ones((2, 1, width), np.float32)
    target = Tensor.empty(own.shape, device="cuda")
    with gpu, closing(Buffer.pinned(gpu, UPLOAD)) as source, closing(Stream()) as stream:
        source.bytes()[:] = 1

        def bare(address):
            call("cuMemcpyHtoDAsync", target.address, address, UPLOAD, stream.handle)
            stream.synchronize()

        async with asynctrt.open_pool(first, streams=1) as pool, asynctrt.pinned(own):
            calls = {
                BARE_COPY: partial(bare, source.address),
                "A bare copy from the user's array": partial(bare, own.ctypes.data),
                "pool.infer, pinned in place": partial(pool.infer, own),
                "Tensor.copy_from, pinned in place": partial(target.copy_from, own),
                "pool.infer, not pinned": partial(pool.infer, ordinary),
            }
            measures = {name: partial(bandwidth, call) for name, call in calls.items()}
            found = await interleave(report, measures, "MB/s")
    for name in (name for name in calls if "in place" in name):
        share = found[name][0] / found[BARE_COPY][0]
        report.target(name, f"{share:.1%}", "at least 90% of the bare copy", share >= 0.9)


async def bandwidth(call):
    times = []
    for _ in range(30):
        start = time.perf_counter()
        if hasattr(result := call(), "__await__"):
            await result
        times.append(time.perf_counter() - start)
    return UPLOAD / statistics.median(times) / 1e6


async def growths(control, cycle, in_use=memory_in_use, count=OPENS):
    """How far each kind of memory moves over so many cycles of each, in MiB.

    Earlier parts leave garbage, and gaps in the driver's 2 MiB pages. What is kept then goes into
    those gaps unseen, which would flatter whichever loop came first. So the control fills them.
    """

    async def samples(run, count):
        found = [in_use()]
        for _ in range(count):
            await run()
            found.append(in_use())
        return found

    gc.collect()
    for run in (cycle, control):  # What they take only once.
        await samples(run, 3)
    full = in_use()[0] + 4 * MIB
    for _ in range(5 * count):  # A TensorRT that keeps nothing never gets there.
        if in_use()[0] < full:
            await control()
    return [np.ptp(await samples(run, count), axis=0) / MIB for run in (control, cycle)]


async def opens(report):
    """TensorRT-RTX keeps some memory for each engine ever loaded, so a bare loop is the control."""
    report.heading(f"{OPENS} opens and closes, each with an output kept on the GPU")
    x = models.rows(0, width=1 << 18)
    plan = models.engine(models.double(f"n, {x.size}"), 2)

    async def pool():
        async with asynctrt.open_pool(plan, streams=1) as pool:
            await pool.infer(x, on_device=True)

    async def bare():
        library = load_library()
        with get_device(0):
            runtime = library.trt.Runtime(library.logger)
            engine = runtime.deserialize_cuda_engine(plan)
            for context in [engine.create_execution_context() for _ in range(3)]:
                context.set_input_shape("x", x.shape)
                context.set_tensor_address("x", tensors[0].address)
                context.set_tensor_address("y", tensors[1].address)
                assert context.execute_async_v3(stream.handle)
                stream.synchronize()
            del context, engine, runtime
        asynctrt.synchronize()

    stream, tensors = asynctrt.Stream(), Tensor.zeros((2, x.size), device="cuda")
    (control, _), (device, pinned) = await growths(bare, pool)
    report.figure("Change in device memory, with TensorRT alone", f"{control:.0f} MiB")
    goal = "no more than that, to the 2 MiB page"
    report.target("Change in device memory", f"{device:.0f} MiB", goal, device <= control + 2)
    report.target("Change in pinned memory", f"{pinned:.0f} MiB", "0", pinned == 0)


async def new_shapes(report):
    """The control has TensorRT's default settings. It is kept, so that its memory is not reused."""
    report.heading(f"{NEW_SHAPES} new shapes for two convolutions: resident memory for each")
    largest = (1, 8, 16, NEW_SHAPES + 8)
    plan = models.engine(models.exact_convolutions(), shapes={"x": ((1, 8, 4, 4), largest)})
    library = load_library()
    stream, tensors = asynctrt.Stream(), Tensor.zeros((2, *largest), device="cuda")

    async def bare(x):
        with get_device(0):
            assert context.set_input_shape("x", x.shape)
            assert context.execute_async_v3(stream.handle)
        await stream

    async def growth(name, run, height):
        images = [np.ones((1, 8, height, 4 + n), np.float32) for n in range(NEW_SHAPES + 1)]
        await run(images.pop())
        for which in ("new", "seen before"):
            before = resident()
            for x in images:
                await run(x)
            report.figure(f"{name}, {which}", f"{(resident() - before) / NEW_SHAPES / MIB:.2f} MiB")

    with get_device(0):
        runtime = library.trt.Runtime(library.logger)
        engine = runtime.deserialize_cuda_engine(plan)
        context = engine.create_execution_context()
        context.set_tensor_address("x", tensors[0].address)
        context.set_tensor_address("y", tensors[1].address)
    await growth("TensorRT alone", bare, 12)
    async with asynctrt.open_pool(plan, buckets=False) as pool:
        await growth("A pool", pool.infer, 14)
    with get_device(0):
        context = engine = runtime = None
