"""Every answer is its own, bit for bit, under cancellation, and memory stays flat."""

import asyncio
import random
import re
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

import asynctrt
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import api
from asynctrt.memory.buffers import Buffer
from tests.models import exact_matmul

REQUESTS, CALLERS, WIDTH = 100_000, 256, 512


def memory_in_use():
    """Bytes on the device, and bytes of pinned memory, which Linux counts as shared."""
    with get_device(0):
        _, free, total = api().cuMemGetInfo()
    return np.array([total - free, _from_status("RssShmem")])


def resident():
    return _from_status("VmRSS")


def _from_status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def pinned_memory_is_seen():
    before = memory_in_use()[1]
    with closing(Buffer.pinned(get_device(0), 64 << 20)):
        return memory_in_use()[1] - before >= 63 << 20


async def run(report):
    report.heading(f"{REQUESTS:,} distinct requests to a MatMul network, a tenth cancelled")
    model, reference = exact_matmul(WIDTH, layers=8)
    inputs = np.random.default_rng(0).integers(-8, 9, (REQUESTS, 1, WIDTH)).astype(np.float32)
    expected = reference(inputs[:, 0])[:, None] + 0.0  # Adding zero makes -0.0 into 0.0.
    assert len({answer.tobytes() for answer in expected}) == REQUESTS
    chance = random.Random(0)
    indices = iter(range(REQUESTS))
    counts = Counter()
    samples = []

    async def ask(pool, index):
        """Cancels at a random moment, by a task or a ticket, until a tenth have been."""
        if counts["cancelling"] >= (index + 1) // 10:
            return await pool.infer(inputs[index])
        counts["cancelling"] += 1
        by_task = chance.random() < 0.5
        call = (
            asyncio.create_task(pool.infer(inputs[index]))
            if by_task
            else pool.submit(inputs[index])
        )
        for _ in range(chance.randrange(1, 12)):
            await asyncio.sleep(0)
        state = "task" if by_task else repr(call)
        if call.cancel():
            counts[state] += 1
            return None
        counts["cancelling"] -= 1
        return await (call if by_task else call.result())

    async def caller(pool):
        for index in indices:
            if index % 10_000 == 5_000:
                samples.append(memory_in_use())
            if (outputs := await ask(pool, index)) is not None:
                same = (outputs["y"] + 0.0).tobytes() == expected[index].tobytes()
                counts["right" if same else "wrong"] += 1

    async with asynctrt.open_pool(model) as pool:
        await asyncio.gather(*(caller(pool) for _ in range(CALLERS)))
        samples.append(memory_in_use())
        report.figure("Streams, batches", f"{pool.streams}, {pool.statistics().batches:,}")
    tickets = counts["<Request queued>"], counts["<Request in flight>"]
    report.figure("Cancelled: tasks, queued and in-flight tickets", (counts["task"], *tickets))
    complete = counts["right"] + counts["cancelling"] == REQUESTS
    value = f"{counts['right']:,} right, {counts['wrong']} wrong"
    report.target("Answers", value, "all right", complete and not counts["wrong"])
    device, pinned = np.ptp(samples, axis=0)
    report.target("Change in device memory", f"{device} bytes", "0", device == 0)
    flat = pinned == 0 and pinned_memory_is_seen()
    report.target("Change in pinned memory", f"{pinned} bytes", "0", flat)
