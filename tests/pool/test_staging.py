"""Large inputs, which several threads copy into the slot."""

import threading

import anyio
import numpy as np
import pytest

from asynctrt import AsyncTRTError
from asynctrt.pool import staging
from tests import models
from tests.models import rows
from tests.pool.checks import assert_all_doubled, assert_doubled, until

pytestmark = pytest.mark.anyio

WIDTH = 1 << 18  # A row of 1 MiB.


@pytest.mark.parametrize("counts", [[2], [3], [1, 2], [1, 1, 1], [2, 1, 3, 1], [1] * 7, [19]])
async def test_shared_copies_give_each_request_its_own_rows(open_pool, counts):
    async with open_pool(models.double(f"n, {WIDTH}"), streams=1, max_batch=8) as pool:
        given = [rows(value, count, WIDTH) for value, count in enumerate(counts)]
        await assert_all_doubled(pool, given)
        await assert_all_doubled(pool, [x[:, ::-1] for x in given])


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("shapes", [[(1, 3, 5)], [(9,), ()], [(1, 1), (2, 0, 7), (7, 2)]])
def test_the_shares_of_one_whole_request_cover_every_input(shapes, count):
    arrays = [np.random.default_rng(0).random(shape) for shape in shapes]
    buffers = [np.full(shape, np.nan) for shape in shapes]
    shares = list(staging.in_shares(buffers, [arrays], None, count))
    for share in shares:
        share()
    assert len(shares) == count
    assert all(map(np.array_equal, buffers, arrays))


@pytest.mark.parametrize(("requests", "on_the_loop"), [(1, [True]), (4, [False] * 4)])
async def test_only_a_small_batch_is_copied_on_the_loop(
    open_stepped, backend, monkeypatch, requests, on_the_loop
):
    loop, gather, found = threading.current_thread(), staging.gather, []

    def spy(*arguments):
        found.append(threading.current_thread() is loop)
        gather(*arguments)

    monkeypatch.setattr(staging, "gather", spy)
    backend.finish_everything()
    async with open_stepped() as pool:
        await assert_all_doubled(pool, [rows(value, 1, WIDTH) for value in range(requests)])
    assert found == on_the_loop


@pytest.fixture
def slow_first_share(monkeypatch):
    """The share with request 0 waits for `go`. The others count themselves, and raise `error`."""

    class Shares:
        go, others, error = threading.Event(), [], None

    def held(buffers, sources, count):
        if sources[0][0][0, 0] == 0:
            Shares.go.wait()
        else:
            Shares.others.append(None)
            if Shares.error:
                raise Shares.error
        gather(buffers, sources, count)

    gather = staging.gather
    monkeypatch.setattr(staging, "gather", held)
    yield Shares
    Shares.go.set()


@pytest.mark.parametrize("fails", [False, True])
async def test_a_batch_keeps_its_slot_until_its_last_share_has_ended(
    open_stepped, backend, slow_first_share, fails
):
    slow_first_share.error = MemoryError() if fails else None
    backend.finish_everything()
    async with open_stepped() as pool:
        given = [rows(value, 1, WIDTH) for value in range(4)]
        requests = [pool.submit(x) for x in given]
        await until(lambda: len(slow_first_share.others) == 3)
        await anyio.wait_all_tasks_blocked()
        assert (pool.statistics().in_flight, backend.launches) == (4, [])
        slow_first_share.go.set()
        for request, x in zip(requests, given, strict=True):
            if fails:
                with pytest.raises(AsyncTRTError, match="MemoryError"):
                    await request.result()
            else:
                assert_doubled(await request.result(), x)
        assert_doubled(await pool.infer(rows(0)), rows(0))


async def test_closing_during_the_copies_lets_go_of_the_inputs(open_stepped, backend):
    async def leave():
        async with open_stepped() as pool:
            backend.on_stage = scope.cancel
            requests.extend(pool.submit(rows(value, 1, WIDTH)) for value in range(4))
            await anyio.sleep_forever()

    requests = []
    with anyio.CancelScope() as scope:
        await leave()
    for request in requests:
        await request.consumed()
        assert repr(request) == "<Request PoolClosedError>"
