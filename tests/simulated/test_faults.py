"""Failures of the driver and of TensorRT. The `simulated` fixture checks for leaks afterwards."""

import asyncio
import gc
import logging
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from asynctrt import AsyncTRTError, DeviceError, ModelError, PoolClosedError, open_pool
from asynctrt.cuda.device import get_device
from asynctrt.memory import kernels, reclaim
from tests import models
from tests.foreign import off_the_loop, on_gpu, values
from tests.models import TRIPLE, D, rows
from tests.pool.checks import assert_all_doubled, assert_doubled, until
from tests.sequences.test_growth import REMEMBER, SHORT, memory, sums
from tests.simulation.driver import Memory
from tests.simulation.install import FLAVOURS, RTX, forget_the_fault, leaks

pytestmark = pytest.mark.anyio

ASYNCIO = pytest.mark.parametrize("anyio_backend", ["asyncio"])
SMALL = {"device": "cuda", "streams": 2, "max_batch": 2}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@ASYNCIO
@FLAVOURS
@pytest.mark.parametrize("graphs", [True, False])
async def test_any_one_call_may_fail(simulated, graphs):
    async def use():
        simulated.spared = set()
        async with open_pool(D, **SMALL, graphs=graphs) as pool:
            await assert_all_doubled(pool, [rows(1), rows(2, 4)])
            simulated.spared = {"cuCtxPushCurrent"}  # With no current device, nothing can be freed.

    await use()
    simulated.calls.clear()
    await use()
    errors = []  # They are kept alive, and must keep nothing else alive.
    for number, name in list(enumerate(simulated.calls, start=1)):
        simulated.calls.clear()
        simulated.faults = {number: simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY}
        try:
            await use()
        except AsyncTRTError as error:
            errors.append(error)
        assert (simulated.live, simulated.violations) == ({}, []), name
    assert len(errors) > 20
    assert all("OUT_OF_MEMORY" in str(error) for error in errors)


@ASYNCIO
@RTX
@pytest.mark.parametrize("sticky", [False, True])
async def test_any_one_call_may_fail_in_a_sequence(simulated, sticky):
    """A step that returns has happened, and one that raises has not."""

    async def use():
        simulated.spared, values, failures = set(), [5], 0
        async with open_pool(
            memory(), **SMALL, state=REMEMBER, axes=SHORT, max_sequences=2
        ) as pool:
            opened.append(len(simulated.calls))
            try:
                async with pool.sequence(initial={"past": [[[5], [5]]]}) as sequence:
                    for value, outputs in ((1, None), (2, ["y", "after"]), (3, None)):
                        try:
                            found = await sequence.infer([[value]], outputs=outputs)
                        except AsyncTRTError:
                            failures += 1
                        else:
                            values.append(value)
                            assert found["y"].tolist() == sums(values)
                    assert (await sequence.state())["past"][0, 0].tolist() == values
            finally:
                simulated.spared = {"cuCtxPushCurrent"}
        return failures

    opened, outcomes, codes = [], Counter(), simulated.CUresult
    for _ in range(2):
        simulated.calls.clear()
        assert await use() == 0
    arena = max(n for n, name in enumerate(simulated.calls[: opened[-1]]) if name == "cuMemAlloc")
    for number, name in list(enumerate(simulated.calls, start=1))[arena - 1 :]:
        simulated.calls.clear()
        status = codes.CUDA_ERROR_ILLEGAL_ADDRESS if sticky else codes.CUDA_ERROR_OUT_OF_MEMORY
        simulated.faults, simulated.sticky = {number: status}, None
        try:
            outcomes[await use()] += 1
        except AsyncTRTError:
            outcomes["raised"] += 1
        assert (off_the_loop(leaks, simulated), simulated.violations) == ({}, []), (number, name)
        simulated.loop_thread = threading.current_thread()
        off_the_loop(reload_kernels)
    assert outcomes["raised"] > 10
    assert sticky or outcomes[1] > 10


def reload_kernels():
    with (gpu := get_device(0)):
        kernels.load(gpu)


async def use_and_swap(simulated, **options):
    """Whatever answers come must be right, and a failed swap must leave the old model serving."""
    simulated.spared = set()
    async with open_pool(D, **options) as pool:
        requests = [pool.submit(rows(value, 2)) for value in range(3)]
        simulated.spared = {"cuCtxPushCurrent"}
        with suppress(AsyncTRTError):
            await pool.swap(TRIPLE)
        for value, request in enumerate(requests):
            with suppress(AsyncTRTError):
                x = rows(value, 2)
                assert (await request.result())["y"].tolist() in (
                    (2 * x + 1).tolist(),
                    (3 * x).tolist(),
                )
        found = (await pool.infer(rows(1)))["y"]
        swaps = pool.statistics().swaps
        assert found.tolist() == (3 * rows(1) if swaps else 2 * rows(1) + 1).tolist()
    return swaps


@ASYNCIO
@FLAVOURS
@pytest.mark.parametrize("sticky", [False, True])
async def test_any_one_call_may_fail_around_a_swap(simulated, sticky):
    options = {"device": ["cuda:0", "cuda:1"], "streams": 1, "max_batch": 1, "batching": True}
    for _ in range(2):
        simulated.calls.clear()
        assert await use_and_swap(simulated, **options) == 1
    outcomes = Counter()
    for number, name in list(enumerate(simulated.calls, start=1)):
        simulated.calls.clear()
        codes = simulated.CUresult
        status = codes.CUDA_ERROR_ILLEGAL_ADDRESS if sticky else codes.CUDA_ERROR_OUT_OF_MEMORY
        simulated.faults, simulated.sticky = {number: status}, None
        try:
            outcomes[await use_and_swap(simulated, **options)] += 1
        except AsyncTRTError:
            outcomes["raised"] += 1
        if sticky:
            forget_the_fault(simulated)
            if simulated.live:  # The error that broke the pool may hold a dead slot in a cycle.
                gc.collect()
                off_the_loop(reclaim.flush)
        assert (simulated.live, simulated.violations) == ({}, []), (number, name)
    assert outcomes["raised"] > 20
    assert sticky or outcomes[0] > 10


@ASYNCIO
async def test_closing_goes_on_past_each_release_that_reports_a_failure(simulated, caplog):
    caplog.set_level(logging.INFO, "asynctrt")
    simulated.releases_fail = True
    assert await use_and_swap(simulated, **SMALL) == 1
    assert simulated.live == {}
    for name in ("cuMemFree", "cuMemFreeHost", "cuStreamDestroy", "cuGraphExecDestroy"):
        assert f"{name} failed" in caplog.text


@ASYNCIO
async def test_any_one_call_may_fail_with_tensors(simulated):
    async def use():
        async with open_pool(models.THREE, device="cuda", streams=1, max_batch=2) as pool:
            requests = [
                pool.submit(tensor, outputs=["doubled", "twice"], on_device=["twice"]),
                pool.submit(tensor[::-1], on_device=True),
            ]
            numbers.append(len(simulated.calls))
            outcomes = await asyncio.gather(*(r.result() for r in requests), return_exceptions=True)
            numbers.append(len(simulated.calls))
        for request in requests:
            await request.consumed()
        simulated.faults.clear()
        for outcome, x in zip(outcomes, (rows(1, 3), rows(1, 3)[::-1]), strict=True):
            if not isinstance(outcome, DeviceError):
                assert values(outcome["twice"]).tolist() == np.hstack([x, x]).tolist()
        return [outcome for outcome in outcomes if isinstance(outcome, DeviceError)]

    tensor, errors = on_gpu(rows(1, 3)), []
    for _ in range(2):
        simulated.calls.clear()
        numbers = []
        await use()
    for number in range(numbers[0] + 1, numbers[1] + 1):
        simulated.calls.clear()
        simulated.faults = {number: simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY}
        errors += await use()
    assert len(errors) > 20
    tensor = None
    assert leaks(simulated) == {}


@ASYNCIO
async def test_a_hundred_opens_leave_nothing(simulated):
    for value in range(100):
        async with open_pool(D, device="cuda", streams=1, max_batch=1) as pool:
            assert_doubled(await pool.infer(rows(value)), rows(value))
        assert simulated.live == {}


async def test_a_sticky_error_fails_everyone_and_says_to_restart(simulated):
    async with open_pool(D, **SMALL) as pool:
        simulated.held = True
        requests = [pool.submit(rows(value)) for value in range(10)]
        await until(lambda: pool.statistics().in_flight == 4)
        simulated.sticky = simulated.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        for request in requests:
            with pytest.raises(DeviceError, match=r"ILLEGAL_ADDRESS \(700\).*restart"):
                await request.result()
        with pytest.raises(DeviceError, match="broken"):
            await pool.infer(rows(1))
        assert (bool(pool.health), pool.health.state) == (False, "broken")
    assert simulated.live  # TensorRT's own objects, whose destructors may now crash.
    assert not [thing for thing in simulated.live.values() if isinstance(thing, Memory)]


async def test_a_launch_that_fails_halfway_is_synchronised_before_reuse(simulated):
    width = 20_000
    async with open_pool(models.double(f"n, {width}"), device="cuda", streams=1) as pool:
        simulated.faults["cuMemcpyDtoHAsync"] = simulated.CUresult.CUDA_ERROR_INVALID_VALUE
        with pytest.raises(DeviceError, match="cuMemcpyDtoHAsync"):
            await pool.infer(rows(1, 3, width))  # It is padded, so its copies are separate calls.
        simulated.faults.clear()
        assert_doubled(await pool.infer(rows(2, 1, width)), rows(2, 1, width))


async def test_leaving_with_work_in_flight_frees_nothing_early(simulated):
    requests = []

    async def leave():
        async with open_pool(D, **SMALL) as pool:
            simulated.held = True
            requests.append(pool.submit(rows(1)))
            await requests[0].consumed()
            raise KeyError

    with pytest.raises(KeyError):
        await leave()
    with pytest.raises(PoolClosedError):
        await requests[0].result()


async def test_pageable_memory_works_and_warns_once(simulated, caplog):
    simulated.faults["cuMemHostAlloc"] = simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    for _ in range(2):
        async with open_pool(D, **SMALL) as pool:
            await assert_all_doubled(pool, [rows(value) for value in range(9)])
    (warning,) = warnings_in(caplog)
    assert "pageable" in warning


@ASYNCIO
@FLAVOURS
async def test_an_engine_that_cannot_be_captured_uses_plain_launches(simulated, monkeypatch):
    monkeypatch.setattr("tests.simulation.tensorrt.state.capturable", False)
    async with open_pool(D, **SMALL) as pool:
        assert not pool.graphs
        assert "capture failed" in pool.graphs.reason
        await assert_all_doubled(pool, [rows(value) for value in range(9)])


@ASYNCIO
async def test_serving_allocates_nothing_and_captures_no_passing_shape(simulated):
    shapes = {"x": ((1, 1), (8, 8))}
    async with open_pool(
        models.double("n, w"), device="cuda", shapes=shapes, buckets=False
    ) as pool:
        simulated.calls.clear()
        await assert_all_doubled(pool, [rows(i, 1 + i % 9, 1 + i % 8) for i in range(16)])
        assert {"cuGraphLaunch", "execute_async_v3"} <= set(simulated.calls)
        assert not [name for name in simulated.calls if "Alloc" in name or "Capture" in name]


@ASYNCIO
async def test_the_callers_device_stays_current(simulated):
    simulated.loop_thread = None
    with get_device(0):
        async with open_pool(D, device="cuda:1") as pool:
            assert_doubled(await pool.infer(rows(1)), rows(1))
            assert (pool.device, simulated.contexts) == ("cuda:1", ["context 0"])


@ASYNCIO
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (b"ftrt and no more", "cannot load.*\n  TensorRT: Serialization assertion"),
        (models.identity("int4"), "'x' has the unsupported type INT4"),
    ],
    ids=["damaged", "int4"],
)
async def test_an_engine_that_cannot_be_served(simulated, model, message):
    with pytest.raises(ModelError, match=message):
        async with open_pool(model):
            pass
