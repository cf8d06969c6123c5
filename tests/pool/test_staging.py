"""Large inputs, which the loop and helping threads copy into the slot in shares."""

import threading
import time
import weakref

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import AsyncTRTError
from asynctrt.cuda.host_copies import HostCopier
from asynctrt.pool import stagers, staging
from tests import models
from tests.models import rows
from tests.pool.checks import assert_all_doubled, assert_doubled, until
from tests.pool.conftest import ON_A_GPU

pytestmark = pytest.mark.anyio

WIDTH = 1 << 18  # A row of 1 MiB.


@pytest.mark.parametrize("counts", [[2], [3], [1, 2], [1, 1, 1], [2, 1, 3, 1], [1] * 7, [19]])
async def test_shared_copies_give_each_request_its_own_rows(open_pool, counts):
    async with open_pool(models.double(f"n, {WIDTH}"), streams=1, max_batch=8) as pool:
        given = [rows(value, count, WIDTH) for value, count in enumerate(counts)]
        await assert_all_doubled(pool, given)
        await assert_all_doubled(pool, [x[:, ::-1] for x in given])


@pytest.mark.parametrize("share", [64, 200, 4000])
@pytest.mark.parametrize(
    "parts",
    [
        [[(1, 3, 5, 7)]],
        [[(90,), ()]],
        [[(1, 1), (2, 0, 7), (2, 2, 2, 2, 2, 2)]],
        [[(1, 3), (1,)], [(40, 3), (40,)], [(1, 3), (1,)], [(2, 3), (2,)]],
    ],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_shares_are_small_and_cover_every_input(parts, share, order, monkeypatch):
    monkeypatch.setattr(staging, "SHARE", share)
    chance = np.random.default_rng(0)
    sources = [[np.asarray(chance.random(s), order=order) for s in shapes] for shapes in parts]
    whole = len(parts) == 1
    expected = sources[0] if whole else list(map(np.concatenate, zip(*sources, strict=True)))
    buffers = [np.full(array.shape, np.nan) for array in expected]

    def unfilled():
        return sum(np.isnan(buffer).sum() for buffer in buffers) * 8

    for targets, some in staging.in_shares(buffers, sources, None if whole else len(expected[0])):
        before = unfilled()
        staging.gather(targets, some, None)
        assert before - unfilled() <= share
    assert all(map(np.array_equal, buffers, expected))


@pytest.mark.parametrize("most_of_the_loop", [1000, -1])
async def test_the_loop_takes_a_turn_between_shares_and_needs_no_thread(
    open_stepped, backend, monkeypatch, most_of_the_loop
):
    monkeypatch.setattr(stagers, "MOST_OF_THE_LOOP", most_of_the_loop)
    gather, turns, found = staging.gather, [0], []

    async def count_turns():
        while True:
            turns[0] += 1
            await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(staging, "gather", lambda *a: (found.append(turns[0]), gather(*a)))
    backend.finish_everything()
    async with open_stepped() as pool, anyio.create_task_group() as tasks:
        monkeypatch.setattr(pool._dispatcher.stagers.helpers, "start", lambda _: None)
        tasks.start_soon(count_turns)
        await assert_all_doubled(pool, [rows(value, 1, 2 * WIDTH) for value in range(4)])
        tasks.cancel_scope.cancel()
    assert len(found) == 8
    assert len(set(found)) >= 4  # trio runs the two in either order.


@pytest.mark.parametrize(("most_of_the_loop", "on_the_loop"), [(1000, True), (-1, False)])
async def test_the_loop_leaves_copying_to_helpers_once_it_takes_much_of_a_core(
    open_stepped, backend, monkeypatch, most_of_the_loop, on_the_loop
):
    loop, gather, found = threading.current_thread(), staging.gather, []
    monkeypatch.setattr(stagers, "MOST_OF_THE_LOOP", most_of_the_loop)
    monkeypatch.setattr(stagers, "PATIENCE", 1000)
    monkeypatch.setattr(
        staging, "gather", lambda *a: (found.append(threading.current_thread() is loop), gather(*a))
    )
    backend.finish_everything()
    async with open_stepped() as pool:
        await assert_all_doubled(pool, [rows(value, 1, WIDTH) for value in range(4)])
    assert found == [on_the_loop] * 4


async def test_a_loop_that_never_sleeps_pauses_for_a_helper(
    open_stepped, backend, held_copy, monkeypatch
):
    monkeypatch.setattr("asynctrt.pool.fairness.sleep", lambda _: held_copy[1].set())
    monkeypatch.setattr("asynctrt.pool.fairness.thread_time", time.monotonic)
    backend.finish_everything()
    async with open_stepped() as pool:
        await assert_all_doubled(pool, [rows(1, 1, 16 * WIDTH)])


async def test_helpers_are_called_for_a_lone_request_and_let_go_of_it(
    open_stepped, backend, monkeypatch
):
    monkeypatch.setattr(stagers, "MOST_OF_THE_LOOP", -1)
    monkeypatch.setattr(stagers, "PATIENCE", 1000)
    monkeypatch.setattr("asynctrt.pool.fairness.INTERVAL", 1000)
    backend.finish_everything()
    async with open_stepped() as pool:
        await pool.infer(rows(0))
        helpers, proceed = pool._dispatcher.stagers, threading.Event()
        come_back = helpers._come_back
        helpers._come_back = lambda *arguments: (come_back(*arguments), proceed.wait())
        x = rows(1, 1, 4 * WIDTH).copy()
        reference = weakref.ref(x)
        await pool.infer(x)
        del x
        is_held = reference() is not None
        proceed.set()
    assert not is_held


async def test_a_large_copy_holds_up_a_small_request_only_for_a_moment(
    open_stepped, backend, held_copy
):
    copying, proceed = held_copy
    backend.finish_everything()
    async with open_stepped(streams=2) as pool:
        large = pool.submit(rows(0, 4, 4 * WIDTH))
        await until(copying.is_set)
        assert_doubled(await pool.infer(rows(1)), rows(1))
        assert repr(large) == "<Request in flight>"
        proceed.set()


async def test_a_partial_batch_fills_up_while_another_is_staged(
    open_stepped, backend, held_copy, monkeypatch
):
    monkeypatch.setattr("asynctrt.pool.slots.LONGEST_HOLD", 1000)
    copying, proceed = held_copy
    async with open_stepped(streams=2) as pool:
        pool.submit(rows(0, 4, 4 * WIDTH))
        await until(copying.is_set)
        for value in (1, 2):
            pool.submit(rows(value))
            await until(lambda: not pool._dispatcher._stepper.is_due)
        proceed.set()
        await backend.launched(2)
        backend.finish_everything()
    assert backend.batches[1] == [1, 2]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_batch_keeps_its_slot_until_its_last_share_has_ended(
    open_stepped, backend, held_copy, monkeypatch, fails
):
    (_, proceed), gather, x = held_copy, staging.gather, rows(1, 1, 16 * WIDTH)

    def fail(*arguments):
        gather(*arguments)
        raise MemoryError

    backend.finish_everything()
    async with open_stepped() as pool:
        monkeypatch.setattr(staging, "gather", fail if fails else gather)
        request = pool.submit(x)
        await until(lambda: not pool._dispatcher._stepper.is_due)
        assert (pool.statistics().in_flight, backend.launches) == (1, [])
        proceed.set()
        if fails:
            with pytest.raises(AsyncTRTError, match="MemoryError"):
                await request.result()
        else:
            assert_doubled(await request.result(), x)
        monkeypatch.setattr(staging, "gather", gather)
        assert_doubled(await pool.infer(rows(0)), rows(0))


@pytest.fixture
def helped(monkeypatch):
    """Whether the driver took each helper's copies. The loop is left to do only its first share."""
    taken, copy, gather, loop = [], HostCopier.copy, staging.gather, threading.current_thread()

    def note_a_refusal(copier, is_usable=HostCopier.is_usable):
        if not (usable := is_usable(copier)):
            taken.append(False)
        return usable

    def wait_for_a_helper(*arguments):
        while threading.current_thread() is loop and not taken:
            pass
        gather(*arguments)

    monkeypatch.setattr(HostCopier, "copy", lambda *a: (taken.append(copy(*a)), taken[-1])[1])
    monkeypatch.setattr(HostCopier, "is_usable", note_a_refusal)
    monkeypatch.setattr(staging, "gather", wait_for_a_helper)
    return taken


@ON_A_GPU
@pytest.mark.parametrize("read_only", [False, True])
async def test_a_helper_has_the_driver_copy_its_shares(open_pool, helped, read_only):
    given = [rows(value, 1 + value % 3, WIDTH) for value in range(24)]
    if read_only:
        given = [np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape) for x in given]
    async with open_pool(models.double(f"n, {WIDTH}"), streams=2, batching=True) as pool:
        await assert_all_doubled(pool, given)
    assert set(helped) == {True}


@pytest.mark.parametrize("fault", ["cuMemcpyBatchAsync", "cuStreamCreate", "an older driver"])
async def test_a_helper_copies_by_itself_where_the_driver_cannot(simulated, helped, fault):
    model = models.double(f"n, {WIDTH}")
    async with asynctrt.open_pool(model, device="cuda", max_batch=8, batching=True) as pool:
        simulated.faults[fault] = simulated.CUresult.CUDA_ERROR_INVALID_VALUE
        simulated.version = 12080 if fault == "an older driver" else simulated.version
        await assert_all_doubled(pool, [rows(value, 1, WIDTH) for value in range(16)])
    assert set(helped) == {False}


@pytest.mark.parametrize(
    "source", [np.zeros((2, 8))[:, ::2], np.zeros((2, 4), np.int64), np.zeros((2, 5))]
)
def test_bytes_are_copied_only_where_they_mean_the_same(source):
    target = np.zeros((2, 4))
    assert len(staging.as_copies([([target], [[target.copy()]])])) == 1
    assert staging.as_copies([([target], [[source]])]) is None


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
