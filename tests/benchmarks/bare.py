"""An engine run by hand, to measure the pool against."""

import asyncio
import itertools
import math
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import call
from asynctrt.cuda.graph import Graph
from asynctrt.cuda.stream import EventTimer, Stream
from asynctrt.memory.buffers import Buffer
from asynctrt.planning.profiles import within
from asynctrt.spec import FREE
from tests.benchmarks.rounds import scaled


class Lane:
    """One context, on one stream, at one batch size. Made with the device current.

    `feed` maps names to arrays, or is the only input. The profile is by default the narrowest
    that fits. `inputs` and `outputs` are arrays in pinned memory, in the engine's order.
    """

    def __init__(self, stack, engine, feed, profile=None):
        def own(thing):
            return stack.enter_context(closing(thing))

        def allocate(specs, shapes):
            """Bind a device buffer to each tensor. Gives their pinned arrays, and the pairs."""
            arrays, pairs, bound = [], [], {}
            for spec, shape in zip(specs, shapes, strict=True):
                size = math.prod(shape) * spec.dtype.itemsize
                host, device = own(Buffer.pinned(gpu, size)), own(Buffer.on_device(gpu, size))
                arrays.append(host.bytes().view(spec.dtype).reshape(shape))
                pairs.append((host.address, device.address, size))
                bound[spec.name] = device
            self.context.bind(activations, bound)
            return arrays, pairs

        gpu, given = get_device(0), in_order(engine, feed)
        shapes = tuple(array.shape for array in given)
        self.rows = shapes[0][batch_axis(engine.inputs[0])]
        self.profile = narrowest_profile(engine, shapes) if profile is None else profile
        self.stream = own(Stream())
        self.timer = own(EventTimer(self.stream))
        activations = own(Buffer.on_device(gpu, engine.activation_size))
        self.context = own(engine.create_context(for_graphs=True, profile=self.profile))
        self.inputs, self._uploads = allocate(engine.inputs, shapes)
        self.outputs, self._downloads = allocate(engine.outputs, self.context.set_shapes(shapes))
        for pinned, array in zip(self.inputs, given, strict=True):
            pinned[...] = array

        self.plain()
        self.stream.synchronize()
        self.whole_graph = own(Graph(self.stream, self.plain))
        self.run_graph = own(Graph(self.stream, lambda: self.context.enqueue(self.stream)))
        self._resident_graph = own(
            Graph(self.stream, lambda: self._between_copies(self.context.enqueue, upload=False))
        )

    def plain(self):
        self._between_copies(self.context.enqueue)

    def replay(self):
        self.whole_graph.launch(self.stream)

    def replay_without_upload(self):
        self._resident_graph.launch(self.stream)

    def blocking(self, launch):
        launch()
        self.stream.synchronize()

    def infer(self, launch, image):
        """For a model with one input."""
        self.inputs[0][:] = image
        self.blocking(launch)
        return [output.copy() for output in self.outputs]

    def gpu_seconds(self):
        with self.timer:
            self.run_graph.launch(self.stream)
        return self.timer.seconds()

    def _between_copies(self, run, upload=True):
        for host, device, size in self._uploads if upload else ():
            call("cuMemcpyHtoDAsync", device, host, size, self.stream.handle)
        run(self.stream)
        for host, device, size in self._downloads:
            call("cuMemcpyDtoHAsync", host, device, size, self.stream.handle)


def in_order(engine, feed):
    return [feed[spec.name] for spec in engine.inputs] if isinstance(feed, dict) else [feed]


def batch_axis(spec):
    return spec.shape.index(FREE) if FREE in spec.shape else 0


def joined(engine, feeds):
    """One batch of these requests."""
    columns = zip(*(in_order(engine, feed) for feed in feeds), strict=True)
    return {
        spec.name: np.concatenate(arrays, batch_axis(spec))
        for spec, arrays in zip(engine.inputs, columns, strict=True)
    }


def narrowest_profile(engine, shapes):
    widths = {}
    for number, ranges in enumerate(zip(*(spec.profiles for spec in engine.inputs), strict=True)):
        if all(within(shape, r.min, r.max) for shape, r in zip(shapes, ranges, strict=True)):
            widths[number] = sum(math.prod(r.max) - math.prod(r.min) for r in ranges)
    if not widths:
        raise ValueError(f"none of the engine's profiles takes {shapes}")
    return min(widths, key=widths.get)


def fastest(lanes):
    """TensorRT-RTX does not give every context its best kernels."""
    return min(lanes, key=lambda lane: min(lane.gpu_seconds() for _ in range(10)))


def load_engine(stack, plan):
    engine = stack.enter_context(closing(Engine(load_library(), get_device(0))))
    engine.load(plan, "the engine")
    return engine


def in_executor(stack, lanes, launch):
    threads = stack.enter_context(ThreadPoolExecutor(len(lanes)))
    free = queue.SimpleQueue()
    for lane in lanes:
        free.put(lane)

    def infer(image):
        lane = free.get()
        try:
            with get_device(0):
                return lane.infer(partial(launch, lane), image)
        finally:
            free.put(lane)

    return lambda image: asyncio.get_running_loop().run_in_executor(threads, infer, image)


def staging_rate(lanes, images, seconds):
    """Rows a second that one core can copy into pinned memory, with nothing else to do."""
    size, turns, seconds = lanes[0].rows, itertools.cycle(images), scaled(seconds)
    batches = [list(itertools.islice(turns, size)) for _ in range(0, len(images), size)]
    rows, start = 0, time.perf_counter()
    for lane, batch in zip(itertools.cycle(lanes), itertools.cycle(batches)):
        np.concatenate(batch, out=lane.inputs[0])
        rows += size
        if (elapsed := time.perf_counter() - start) > seconds:
            break
    return rows / elapsed


def ceiling(lanes, seconds, replay=Lane.replay):
    """Rows a second when full batches are replayed back to back, with no work for a request."""
    rows, start, seconds = 0, time.perf_counter(), scaled(seconds)
    for lane in itertools.cycle(lanes):
        lane.stream.synchronize()
        if time.perf_counter() - start > seconds:
            break
        replay(lane)
        rows += lane.rows
    for lane in lanes:
        lane.stream.synchronize()
    return rows / (time.perf_counter() - start)
