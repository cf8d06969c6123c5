"""An engine with one input and one float output, run by hand, to measure the pool against."""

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


class Lane:
    """One context, on one stream, at one batch size. Made with the device current."""

    def __init__(self, stack, engine, images):
        def own(thing):
            return stack.enter_context(closing(thing))

        gpu = get_device(0)
        self.rows = len(images)
        self.stream = own(Stream())
        self.timer = own(EventTimer(self.stream))
        (output,) = engine.outputs
        shape = (self.rows, *output.shape[1:])
        self.sizes = images.nbytes, math.prod(shape) * 4
        self.host = [own(Buffer.pinned(gpu, size)) for size in self.sizes]
        self.device = [own(Buffer.on_device(gpu, size)) for size in self.sizes]
        self.images = self.host[0].bytes().view(images.dtype).reshape(images.shape)
        self.logits = self.host[1].bytes().view(np.float32).reshape(shape)
        self.images[:] = images

        activations = own(Buffer.on_device(gpu, engine.activation_size))
        names = engine.inputs[0].name, output.name
        self.context = own(engine.create_context(for_graphs=True))
        self.context.bind(activations, dict(zip(names, self.device, strict=True)))
        self.context.set_shapes((images.shape,))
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
        self.images[:] = image
        self.blocking(launch)
        return self.logits.copy()

    def gpu_seconds(self):
        with self.timer:
            self.run_graph.launch(self.stream)
        return self.timer.seconds()

    def _between_copies(self, run, upload=True):
        host, device = ([b.address for b in buffers] for buffers in (self.host, self.device))
        if upload:
            call("cuMemcpyHtoDAsync", device[0], host[0], self.sizes[0], self.stream.handle)
        run(self.stream)
        call("cuMemcpyDtoHAsync", host[1], device[1], self.sizes[1], self.stream.handle)


def load_engine(stack, plan):
    engine = stack.enter_context(closing(Engine(load_library())))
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
    size = lanes[0].rows
    batches = [images[first : first + size] for first in range(0, len(images), size)]
    rows, start = 0, time.perf_counter()
    for lane, batch in zip(itertools.cycle(lanes), itertools.cycle(batches)):
        np.concatenate(batch, out=lane.images)
        rows += size
        if (elapsed := time.perf_counter() - start) > seconds:
            break
    return rows / elapsed


def staging_rate_of_threads(lanes, images, seconds):
    """The same, with a thread for each lane."""
    size, count = lanes[0].rows, len(lanes)
    shares = [images[first * size :] + images[: first * size] for first in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return sum(threads.map(staging_rate, zip(lanes), shares, [seconds] * count))


def ceiling(lanes, seconds, replay=Lane.replay):
    """Rows a second when full batches are replayed back to back, with no work for a request."""
    rows, start = 0, time.perf_counter()
    for lane in itertools.cycle(lanes):
        lane.stream.synchronize()
        if time.perf_counter() - start > seconds:
            break
        replay(lane)
        rows += lane.rows
    for lane in lanes:
        lane.stream.synchronize()
    return rows / (time.perf_counter() - start)
