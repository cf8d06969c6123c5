"""Copying inputs into a slot: on the loop, by the copy workers, and while converting them."""

import threading
import time
import tracemalloc
import weakref
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import AsyncTRTError, InputError
from asynctrt.cuda.host_copies import HostCopier
from asynctrt.execution import copy_workers, gather
from asynctrt.signature import Axes
from tests import models
from tests.inside import dispatcher_of
from tests.models import rows
from tests.pool.checks import (
    assert_all_doubled,
    assert_doubled,
    turns,
    until,
)
from tests.pool.conftest import ON_A_GPU
from tests.pool.test_dispatch import occupy

pytestmark = pytest.mark.anyio

WIDTH = 1 << 18  # A row of 1 MiB.


@pytest.mark.parametrize("counts", [[2], [3], [1, 2], [1, 1, 1], [2, 1, 3, 1], [1] * 7, [19]])
async def test_large_copies_give_each_request_its_own_rows(open_pool, counts):
    async with open_pool(models.double(f"n, {WIDTH}"), streams=1, max_batch=8) as pool:
        given = [rows(value, count, WIDTH) for value, count in enumerate(counts)]
        await assert_all_doubled(pool, given)
        await assert_all_doubled(pool, [x[:, ::-1] for x in given])


@pytest.mark.parametrize("count", [2, 4, 9])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "columns",
    [
        [[(1, 3, 5, 7)]],
        [[(90,)], [()]],
        [[(1, 1)], [(2, 0, 7)], [(2, 2, 2, 2, 2, 2)]],
        [[(1, 3), (40, 3), (1, 3), (2, 3)], [(1,), (40,), (1,), (2,)]],
        [[(1, 8)] * 32],
    ],
)
def test_shares_cover_every_input(columns, order, count):
    chance, work = np.random.default_rng(0), []
    for shapes in columns:
        sources = [np.asarray(chance.random(shape), order=order) for shape in shapes]
        expected = np.concatenate(sources) if sources[1:] else sources[0]
        work.append((gather.Piece(0, Axes(), np.full(expected.shape, np.nan), sources), expected))
    shares = gather.in_shares([piece for piece, _ in work], count)
    assert len(shares) > 1
    for share in shares:
        gather.copy(SimpleNamespace(padding=None), share)
    assert all(np.array_equal(piece.target, expected) for piece, expected in work)


async def test_the_loop_takes_a_turn_between_shares(open_stepped, backend, monkeypatch, tune):
    tune(copy_load=1000)
    copy, count, found = copy_workers.copy, [0], []

    async def count_turns():
        while True:
            count[0] += 1
            await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(copy_workers, "copy", lambda *a: (found.append(count[0]), copy(*a)))
    backend.finish_everything()
    async with open_stepped() as pool, anyio.create_task_group() as tasks:
        tasks.start_soon(count_turns)
        await assert_all_doubled(pool, [rows(value, 1, 2 * WIDTH) for value in range(3)])
        tasks.cancel_scope.cancel()
    assert len(found) == 3
    assert len(set(found)) >= 2  # trio runs the two in either order.


@pytest.mark.parametrize(
    ("width", "copy_load", "on_the_loop"),
    [(4, -1, True), (WIDTH, 1000, True), (WIDTH, -1, False), (4 * WIDTH, 1000, False)],
)
async def test_workers_take_large_copies_and_middling_ones_once_the_loop_is_busy(
    open_stepped, backend, monkeypatch, tune, width, copy_load, on_the_loop
):
    tune(copy_load=copy_load)
    threads, copy = set(), copy_workers.copy
    monkeypatch.setattr(copy_workers, "join_all", lambda *_: False)
    monkeypatch.setattr(
        copy_workers, "copy", lambda *a: (threads.add(threading.get_ident()), copy(*a))
    )
    backend.finish_everything()
    async with open_stepped() as pool:
        await assert_all_doubled(pool, [rows(value, 1, width) for value in range(4)])
    assert (threads == {threading.get_ident()}) == on_the_loop


def test_the_load_of_copying_fades(monkeypatch):
    load, now = copy_workers.CopyLoad(), [0.0]
    monkeypatch.setattr("asynctrt.runtime.clock.now", lambda: now[0])
    for _ in range(1000):
        now[0] += 1e-3
        load.add(0.7e-3)
    assert load.share() == pytest.approx(0.7, rel=0.05)
    now[0] += 1
    assert load.share() < 0.01


async def test_a_loop_that_never_sleeps_pauses_for_a_worker(
    open_stepped, backend, held_copy, monkeypatch
):
    def pause(seconds):
        time.sleep(seconds)  # The detector of blocking calls sees this, and has been told of it.
        held_copy[1].set()

    monkeypatch.setattr("asynctrt.runtime.gil.sleep", pause)
    monkeypatch.setattr("asynctrt.runtime.gil.thread_time", time.monotonic)
    backend.finish_everything()
    async with open_stepped() as pool:
        await assert_all_doubled(pool, [rows(1, 1, 16 * WIDTH)])


async def test_a_worker_lets_go_of_an_input_before_it_comes_back(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped() as pool:
        await pool.infer(rows(0))
        loop, proceed = dispatcher_of(pool).loop, threading.Event()

        def post_and_linger(callback, post=loop.call_from_thread):
            post(callback)
            if threading.current_thread().name.startswith("asynctrt-copy"):
                proceed.wait()

        loop.call_from_thread = post_and_linger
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


@pytest.mark.parametrize("fails", [False, True])
async def test_a_batch_keeps_its_slot_until_its_last_worker_has_ended(
    open_stepped, backend, held_copy, monkeypatch, fails
):
    (copying, proceed), held, x = held_copy, copy_workers.copy, rows(1, 2, 16 * WIDTH)
    first = threading.Lock()

    def hold_one(*arguments):
        (held if first.acquire(blocking=False) else gather.copy)(*arguments)
        if fails and arguments[0].rows > 1:
            raise MemoryError

    backend.finish_everything()
    async with open_stepped() as pool:
        monkeypatch.setattr(copy_workers, "copy", hold_one)
        request = pool.submit(x)
        threads = dispatcher_of(pool).executor.copy_workers.threads
        await until(lambda: copying.is_set() and len(threads.unfinished) == 1)
        await turns()
        assert (repr(request), backend.launches) == ("<Request in flight>", [])
        proceed.set()
        if fails:
            with pytest.raises(AsyncTRTError, match="MemoryError"):
                await request.result()
        else:
            assert_doubled(await request.result(), x)
        assert_doubled(await pool.infer(rows(0)), rows(0))


@pytest.fixture
def helped(monkeypatch):
    """Whether the driver took each worker's copies."""
    taken, copy = [], HostCopier.copy

    def note_a_refusal(copier, is_usable=HostCopier.is_usable):
        if not (usable := is_usable(copier)):
            taken.append(False)
        return usable

    monkeypatch.setattr("asynctrt.execution.copy_workers.IS_COMPILED", False)  # Or none is made.
    monkeypatch.setattr(HostCopier, "copy", lambda *a: (taken.append(copy(*a)), taken[-1])[1])
    monkeypatch.setattr(HostCopier, "is_usable", note_a_refusal)
    return taken


@ON_A_GPU
@pytest.mark.parametrize("read_only", [False, True])
async def test_a_worker_has_the_driver_make_its_copies(open_pool, helped, read_only, tune):
    tune(copy_load=-1)
    given = [rows(value, 1 + value % 3, WIDTH) for value in range(24)]
    if read_only:
        given = [np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape) for x in given]
    async with open_pool(models.double(f"n, {WIDTH}"), streams=2, batching=True) as pool:
        await assert_all_doubled(pool, given)
    assert set(helped) == {True}


@pytest.mark.parametrize("fault", ["cuMemcpyBatchAsync", "cuStreamCreate", "an older driver"])
async def test_a_worker_copies_by_itself_where_the_driver_cannot(simulated, helped, fault, tune):
    tune(copy_load=-1)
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
    assert len(gather.as_bytes([gather.Piece(0, Axes(), target, [target.copy()])])) == 1
    assert gather.as_bytes([gather.Piece(0, Axes(), target, [source])]) is None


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


async def test_a_caller_that_waits_costs_no_converted_copy(open_stepped, backend):
    x = np.ones((1, 3 * 224 * 224), np.uint8)
    async with open_stepped() as pool:
        await occupy(pool, backend)
        tracemalloc.start()
        requests = [pool.submit(x) for _ in range(1000)]
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        for request in requests[2:]:
            request.cancel()
        backend.finish_everything()
        assert_doubled(await requests[1].result(), x)
    assert held < 1000 * 1024


async def test_a_request_that_has_timed_out_is_not_converted_and_is_let_go(
    open_stepped, backend, advance, monkeypatch
):
    conversions = []
    monkeypatch.setattr("asynctrt.admission.conversion.cast", lambda *a: conversions.append(a))
    monkeypatch.setattr(gather, "convert_into", lambda *a: conversions.append(a))
    async with open_stepped() as pool:
        await occupy(pool, backend)
        x = np.ones((1, 4 * WIDTH), np.float64)
        reference, request = weakref.ref(x), pool.submit(x, timeout=1000)
        del x
        advance(1000)
        with pytest.raises(TimeoutError):
            await request.result()
        assert reference() is None
        backend.finish_everything()
    assert (conversions, backend.batches) == ([], [[0]])


async def test_requests_that_need_converting_take_idle_streams_before_any_is_refused(
    open_stepped, backend
):
    given = [rows(value, 4, WIDTH).astype(np.float64) for value in range(2)]
    backend.finish_everything()
    async with open_stepped(streams=2, max_queue=1) as pool:
        await assert_all_doubled(pool, given)


async def test_a_value_that_cannot_be_converted_fails_only_its_own_request(open_pool):
    good, bad = (rows(value, 3, WIDTH).astype(np.float64) for value in range(2))
    bad[2, 5] = 1e300
    async with open_pool(models.double(f"n, {WIDTH}"), streams=1) as pool:
        first, refused, last = (pool.submit(x) for x in (good, bad, good))
        with pytest.raises(InputError, match=r"1e\+300 overflows"):
            await refused.result()
        assert_doubled(await first.result(), good)
        assert_doubled(await last.result(), good)
        with pytest.raises(InputError, match=r"1e\+300 overflows"):
            pool.submit(bad[2:])
