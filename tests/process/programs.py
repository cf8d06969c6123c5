"""Whole programs, each for a process of its own. The arguments are a name and a device."""

import asyncio
import logging
import os
import signal
import sys

import numpy as np

import asynctrt
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import call
from asynctrt.cuda.module import Module
from asynctrt.memory.buffers import Buffer
from tests.models import D, double, exact_matmul, rows
from tests.pool.checks import assert_doubled, backend_of

WIDTH = 512
FAULTS = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry trapping(.param .u64 unused) { trap; }
.visible .entry wild_store(.param .u64 address) {
    .reg .u64 %a;
    ld.param.u64 %a, [address];
    st.global.u64 [%a], %a;
    ret;
}
"""


def open_pool(model=D, **options):
    return asynctrt.open_pool(model, device=sys.argv[2], streams=2, max_batch=4, **options)


async def keep_busy(pool):
    """Without its priority the first would take turns with the rest, and end only as they do."""
    x = np.ones((64, WIDTH), np.float32)
    requests = [pool.submit(x, priority=int(n == 0)) for n in range(2000)]
    await requests[0].result()
    assert pool.statistics().in_flight


async def fork():
    async with open_pool() as pool:
        pending = pool.submit(rows(1))
        if not (child := os.fork()):
            for call_in_child in (lambda: pool.submit(rows(2)), pending.cancel):
                try:
                    call_in_child()
                except asynctrt.AsyncTRTError as error:
                    print("child:", pool.health.state, "after forking" in str(error), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert_doubled(await pending.result(), rows(1))
        assert_doubled(await pool.infer(rows(3)), rows(3))
        print("parent:", pool.health)


async def fork_with_a_large_answer():
    """The parent's GPU goes on writing where the child's copy of the answer lies."""
    width, (reader, writer) = 1 << 18, os.pipe()
    async with open_pool(double(f"n, {width}")) as pool:
        answer = await pool.infer(rows(1, 1, width))
        if not (child := os.fork()):
            os.read(reader, 1)
            print("child:", np.array_equal(answer["y"], 2 * rows(1, 1, width) + 1), flush=True)
            os._exit(0)
        answer["y"][...] = 0
        del answer
        for value in range(2, 6):
            assert_doubled(await pool.infer(rows(value, 1, width)), rows(value, 1, width))
        os.write(writer, b"x")
        assert os.waitpid(child, 0)[1] == 0


def fork_and_exit_normally():
    """A preloading server: the pool is opened at import, and each worker has a loop of its own."""
    loop, opening = asyncio.new_event_loop(), open_pool()
    pool = loop.run_until_complete(opening.__aenter__())
    if not (child := os.fork()):
        try:
            asyncio.run(pool.infer(rows(1)))
        except asynctrt.AsyncTRTError:
            asyncio.run(opening.__aexit__(None, None, None))
            print("child: refused")
        return
    assert os.waitpid(child, 0)[1] == 0
    assert_doubled(loop.run_until_complete(pool.infer(rows(1))), rows(1))
    loop.run_until_complete(opening.__aexit__(None, None, None))
    print("parent:", pool.health)


async def never_closed(graphs=True):
    global opening
    opening = open_pool(exact_matmul(WIDTH)[0], graphs=graphs)
    await keep_busy(await opening.__aenter__())
    print("leaving")


def loop_abandoned():
    asyncio.new_event_loop().run_until_complete(never_closed())


def loop_abandoned_with_threads_at_work():
    asyncio.new_event_loop().run_until_complete(never_closed(graphs=False))


def interrupted():
    async def serve():
        async with open_pool(exact_matmul(WIDTH)[0]) as pool:
            await keep_busy(pool)
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        asyncio.run(serve())
    except KeyboardInterrupt:
        print("leaving")


def hold(slot):
    """Hold a slot's stream until the returned flag is set."""
    with get_device(0):
        flag = Buffer.pinned(get_device(0), 4).bytes()
        flag[:] = 0
        call("cuStreamWaitValue32", int(slot.stream), flag.ctypes.data, 1, 0)
    return flag


async def fault(kernel):
    async with open_pool() as pool:
        slots = backend_of(pool).slots
        with get_device(0):
            module = Module(FAULTS, [kernel])
            flags = list(map(hold, slots))
            module.launch(kernel, slots[0].stream, (1, 1), np.array([8], np.int64))
        requests = [pool.submit(rows(value)) for value in range(100)]
        await requests[4].consumed()
        flags[0][0] = 1
        errors = await asyncio.gather(*(r.result() for r in requests), return_exceptions=True)
        print({type(error).__name__ for error in errors}, pool.health.state)
        print(errors[-1])


async def trap():
    await fault("trapping")


async def illegal_address():
    await fault("wild_store")


async def stuck():
    global flag
    try:
        async with open_pool(watchdog=0.2) as pool:
            flag = hold(backend_of(pool).slots[0])
            pool.submit(rows(1))
    except asynctrt.DeviceError as error:
        print("abandoned" in str(error))


if __name__ == "__main__":
    logging.getLogger("asynctrt").addHandler(logging.NullHandler())
    if asyncio.iscoroutine(running := globals()[sys.argv[1]]()):
        asyncio.run(running)
