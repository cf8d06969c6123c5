"""Buffers, their owners, and stream locks."""

import itertools
import threading
import weakref
from contextlib import closing

import numpy as np
import pytest

from asynctrt import DeviceError, InputError
from asynctrt.cuda.device import get_device
from asynctrt.memory import blocks, kernels, reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from tests.foreign import latch

BYTE = np.dtype(np.uint8)
KINDS = ["pageable", "pinned", "device", "stream-ordered"]


@pytest.fixture
def work(gpu):
    with gpu, closing(LockingStream(gpu)) as work:
        yield work


def make(work, kind, size):
    buffer = {
        "pageable": Buffer.pageable,
        "pinned": lambda size: Buffer.pinned(work.device, size),
        "device": lambda size: Buffer.on_device(work.device, size),
        "stream-ordered": work.allocate,
    }[kind](size)
    work.synchronize()
    return buffer


def read(work, buffer):
    if buffer.block.device is None:
        return buffer.bytes().tolist()
    work.copy(host := Buffer.pageable(buffer.size), buffer)
    return host.bytes().tolist()


@pytest.mark.parametrize("near", KINDS[:2])
@pytest.mark.parametrize("far", KINDS[2:])
def test_copies_in_each_direction_and_a_fill(work, near, far):
    source, back, first, second = (make(work, kind, 6) for kind in (near, near, far, far))
    source.bytes()[:] = range(6)
    work.copy(first, source)
    work.fill(first.view(1, 2), 9)
    work.copy(second, first)
    work.copy(back, second)
    work.synchronize()
    assert back.bytes().tolist() == [0, 9, 9, 3, 4, 5]


def test_many_pieces_of_any_size_and_alignment_are_copied_at_once(work):
    chance = np.random.default_rng(0)
    sizes = [70_000, 70_001, *(chance.integers(1, 50, 300) * chance.choice([1, 4, 16], 300))]
    ends = np.cumsum(sizes).tolist()
    host, source, target = (make(work, kind, ends[-1]) for kind in ("pageable", "device", "device"))
    host.bytes()[:] = chance.integers(256, size=host.size)
    work.copy(source, host)
    words, expected = [], []
    for start, end in reversed(list(itertools.pairwise([0, *ends]))):
        words += (target.address + len(expected), source.address + start, end - start)
        expected += host.bytes()[start:end].tolist()
    kernels.copy_pieces(work, words)
    assert read(work, target) == expected
    kernels.copy_pieces(work, [target.address, source.address, 70_000] * 2)
    assert read(work, target)[:70_001] == [*host.bytes()[:70_000], expected[70_000]]


def test_sizes_are_checked(work):
    buffer = make(work, "device", 500)
    with pytest.raises(InputError, match="cannot copy 501 bytes into 500"):
        work.copy(buffer, make(work, "pinned", 501))
    for offset, size in ((0, 501), (500, 1), (-1, 1), (1, -1)):
        with pytest.raises(InputError, match="outside a buffer of 500"):
            buffer.view(offset, size)
    with pytest.raises(InputError, match="cannot allocate"):
        Buffer.pageable(-1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_owner_frees(work, kind):
    buffer = make(work, kind, 8)
    block, view = weakref.ref(buffer.block), buffer.view(2, 4).view(1, 2)
    assert view.address == buffer.address + 3
    buffer.close()
    assert len(read(work, view)) == 2
    del view
    assert block() is None


def test_borrowed_memory_is_kept_alive_and_never_freed(work):
    lender = make(work, "device", 4)
    work.fill(lender, 5)
    Region.borrowed(lender.address, (4,), BYTE, None, None, work.device).buffer.close()
    reclaim.flush()
    borrowed = Region.borrowed(lender.address, (4,), BYTE, None, lender, work.device).buffer
    del lender
    reclaim.flush()
    assert read(work, borrowed) == [5] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_resizing_reuses_capacity_that_has_one_owner(work, kind):
    buffer = make(work, kind, 1000)
    address, capacity = buffer.address, buffer.capacity
    for size in (10, 0, 1000):
        buffer.resize(size)
        assert (buffer.address, buffer.size, buffer.capacity) == (address, size, capacity)

    view = buffer.view(0, 1000)
    buffer.resize(10)
    assert view.address == address != buffer.address
    assert buffer.capacity >= capacity
    buffer.resize(5000)
    assert buffer.capacity >= buffer.size == 5000
    with pytest.raises(InputError, match="view"):
        view.resize(1)


@pytest.mark.parametrize("kind", KINDS[2:])
def test_a_failed_resize_changes_nothing(work, kind):
    buffer = make(work, kind, 3)
    work.fill(buffer, 7)
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
        buffer.resize(1 << 50)
    assert read(work, buffer) == [7] * 3


def test_locks_last_until_the_event_and_count_as_owners(work):
    host, device, back = (make(work, kind, 4) for kind in ("pinned", "stream-ordered", "pinned"))
    host.bytes()[:] = [1, 2, 3, 4]
    locked = [weakref.ref(buffer.block) for buffer in (host, device)]
    with latch(int(work.stream)):
        work.copy(device, host)
        work.copy(back, device)
        fence = work.mark()
        host.resize(4)
        host.bytes()[:] = 0
        del device
        assert not any(work.done() for _ in range(5))
        assert all(block() for block in locked)
    fence.wait()
    assert [block() for block in locked] == [None, None]
    assert back.bytes().tolist() == [1, 2, 3, 4]


def test_an_earlier_event_does_not_unlock_later_work(work):
    work.mark().wait()
    block = weakref.ref(work.allocate(4).block)
    assert not work.done()
    assert block()
    work.synchronize()
    assert block() is None


def test_pageable_memory_is_not_read_late(work):
    host, device = make(work, "pageable", 4), make(work, "device", 4)
    host.bytes()[:] = 1
    work.copy(device, host)
    host.bytes()[:] = 2
    assert read(work, device) == [1] * 4


@pytest.mark.parametrize("kind", KINDS[1:])
def test_freeing_is_left_to_another_thread_and_never_raises(simulated, kind):
    with get_device(0), closing(LockingStream(get_device(0))) as work:
        buffer = make(work, kind, 4)
    address = buffer.address
    simulated.sticky = simulated.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    simulated.loop_thread = threading.current_thread()
    del buffer
    simulated.loop_thread = None
    reclaim.flush()
    assert address not in simulated.live


def test_spare_pinned_memory_is_reused_and_bounded(simulated, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_SPARE_PINNED", 2500)
    gpu = get_device(0)
    address = Buffer.pinned(gpu, 1000).address
    assert Buffer.pinned(gpu, 900).address == address
    assert Buffer.pinned(gpu, 300).address != address
    many = [Buffer.pinned(gpu, 1000) for _ in range(10)]
    many.clear()
    assert sum(size for size, _, _ in blocks._spare_pinned) == 2000


def test_a_gpu_with_no_memory_pools_gets_plain_memory(simulated):
    simulated.has_memory_pools = False
    with get_device(0), closing(LockingStream(get_device(0))) as work:
        buffer = work.allocate(4)
        assert simulated.live[buffer.address].kind == "device"


@pytest.mark.parametrize("kind", ["pageable", "pinned", "stream-ordered"])
def test_the_debug_switch_fills_new_memory(work, kind, monkeypatch):
    monkeypatch.setenv("ASYNCTRT_DEBUG_FILL", "1")
    assert np.unique(read(work, make(work, kind, 300))).tolist() == [0xCC]
