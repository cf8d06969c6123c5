"""For models so light that Python sets the pace: each loop's limit, and pools on other loops."""

import asyncio
from collections import deque
from contextlib import contextmanager
from functools import partial

from anyio.from_thread import start_blocking_portal

import asynctrt
from tests.benchmarks.assets import MINILM_INPUTS
from tests.benchmarks.rounds import SECONDS, in_turn

BUCKETS = asynctrt.Buckets([16, 32, 48, 64], dict.fromkeys(MINILM_INPUTS, 0))
OTHER_LOOPS = {"uvloop": ("asyncio", {"use_uvloop": True}), "trio": ("trio", {})}
AT_A_TURN = 32


def stand_in():
    """What no pool can avoid: a future for each request, resolved 32 at a turn."""
    loop, waiting = asyncio.get_running_loop(), deque()

    def resolve():
        for _ in range(min(len(waiting), AT_A_TURN)):
            future, request = waiting.popleft()
            future.set_result(request)
        if waiting:
            loop.call_soon(resolve)

    async def call(request):
        if not waiting:
            loop.call_soon(resolve)
        waiting.append((future := loop.create_future(), request))
        return await future

    return call


def trio_stand_in():
    """trio has no futures, so each caller's task is parked and rescheduled."""
    from trio import lowlevel

    call_soon, waiting = lowlevel.current_trio_token().run_sync_soon, deque()

    def resolve():
        for _ in range(min(len(waiting), AT_A_TURN)):
            lowlevel.reschedule(waiting.popleft())
        if waiting:
            call_soon(resolve)

    def abort(_):
        return lowlevel.Abort.FAILED

    async def call(request):
        if not waiting:
            call_soon(resolve)
        waiting.append(lowlevel.current_task())
        await lowlevel.wait_task_rescheduled(abort)
        return request

    return call


async def loop_limit(requests, make_call=stand_in):
    return await in_turn(make_call(), requests, SECONDS / 2)


@contextmanager
def on_another_loop(name, workload):
    """Opens a pool on that loop, in a thread. Gives measures of its rate and the loop's limit."""
    with (
        start_blocking_portal(*OTHER_LOOPS[name]) as portal,
        portal.wrap_async_context_manager(
            asynctrt.open_pool(workload.onnx, **workload.options)
        ) as pool,
    ):

        def there(*load):
            return asyncio.wrap_future(portal.start_task_soon(*load))

        yield (
            partial(there, in_turn, pool.infer, workload.requests, SECONDS / 2),
            partial(
                there, loop_limit, workload.requests, trio_stand_in if name == "trio" else stand_in
            ),
        )
