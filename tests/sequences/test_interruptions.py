"""A step happens wholly or not at all, and a place always comes back."""

import asyncio
import gc
import random
import weakref

import anyio
import numpy as np
import pytest

from asynctrt import DeviceError, InputError, PoolClosedError, RequestCancelledError
from asynctrt.admission.state import RequestState
from asynctrt.execution.sequences.batch import SequenceBatch
from asynctrt.execution.sequences.record import SequenceRecord
from asynctrt.execution.sequences.reservations import Reservation
from tests.pool.checks import has_returned, turns, until
from tests.reachable import held
from tests.sequences.conftest import EACH_BACKEND, ON_THE_CPU, ONE_LOOP
from tests.sequences.models import LINK, Sent, assert_after, counter, state_after, step, together

pytestmark = pytest.mark.anyio


def counts(pool):
    now = pool.statistics()
    return now.open_sequences, now.waiting_sequences


@EACH_BACKEND
@pytest.mark.parametrize("how", ["cancelled", "timed out"])
async def test_a_step_that_ends_in_a_slot_has_not_happened(open_counter, in_flight, advance, how):
    async with open_counter() as pool, pool.sequence() as s, anyio.create_task_group() as tasks:
        await s.infer(step(1))
        with in_flight():
            doomed = await Sent.start(tasks, s.infer, step(50), timeout=60)
            behind = await Sent.start(tasks, s.infer, step(51))
            await until(lambda: pool.statistics().in_flight)
            doomed.scope.cancel() if how == "cancelled" else advance(61)
            assert isinstance(await doomed.result(), TimeoutError | None)
            assert "sent before it" in str(await behind.result())
            retried = await Sent.start(tasks, s.infer, step(2))
            await turns()
            assert pool.statistics().batches == 2  # It would write the same page.
        assert_after(await retried.result(), [1, 2])


@ON_THE_CPU
async def test_a_held_step_that_ends_takes_only_the_later_ones(open_counter, in_flight, advance):
    async with open_counter() as pool, pool.sequence() as s, anyio.create_task_group() as tasks:
        with in_flight():
            first, second = [await Sent.start(tasks, s.infer, step(n)) for n in (1, 2)]
            late = await Sent.start(tasks, s.infer, step(50), timeout=60)
            copy, last = (
                await Sent.start(tasks, s.state),
                await Sent.start(tasks, s.infer, step(51)),
            )
            advance(61)
            assert type(await late.result()) is TimeoutError
            assert type(await last.result()) is RequestCancelledError
        assert_after(await first.result(), [1])
        assert_after(await second.result(), [1, 2])
        assert (await copy.result())["h"].tolist() == state_after([1, 2]).tolist()
        assert_after(await s.infer(step(3)), [1, 2, 3])


@ONE_LOOP
@ON_THE_CPU
async def test_a_step_whose_answer_its_caller_never_gets_has_not_happened(open_counter, in_flight):
    async with open_counter() as pool, pool.sequence() as sequence:
        with in_flight():
            task = asyncio.create_task(sequence.infer(step(50)))
            await until(lambda: pool.statistics().in_flight)
            (request,) = held(sequence, RequestState)
            request.on_end = task.cancel
        with pytest.raises(asyncio.CancelledError):
            await task
        assert pool.statistics().answered == 1
        assert_after(await sequence.infer(step(1)), [1])


@ONE_LOOP
@EACH_BACKEND
async def test_a_launch_that_fails_after_it_wrote_changes_nothing(open_counter, monkeypatch):
    def launch(*arguments, real=SequenceBatch.launch):
        real(*arguments)
        raise DeviceError("too late")

    async with open_counter() as pool, pool.sequence() as sequence:
        await sequence.infer(step(1))
        with monkeypatch.context() as patch:
            patch.setattr(SequenceBatch, "launch", launch)
            with pytest.raises(DeviceError, match="too late"):
                await sequence.infer(step(50))
        assert_after(await sequence.infer(step(2)), [1, 2])


@ONE_LOOP
@ON_THE_CPU
async def test_one_steps_bad_value_fails_only_that_step(open_pool):
    picky = counter(
        inputs=", int64[n, 1] at",
        step="some = Gather(zero, at) none = CastLike(some, x) given = Add(x, none)",
    )

    async def run(sequence, index):
        return await sequence.infer({"x": step(2), "at": [[index]]})

    async with open_pool(picky, state=LINK, streams=1) as pool:
        start = {"h": state_after([1])}
        async with pool.sequence(initial=start) as a, pool.sequence(initial=start) as b:
            good, bad = await together(run, [a, b], [0, 7])
            assert pool.statistics().batches == 1
            assert type(bad) is InputError
            assert_after(good, [1, 2])
            assert_after(await run(a, 0), [1, 2, 2])
            assert_after(await run(b, 0), [1, 2])


@EACH_BACKEND
async def test_a_place_is_reused_only_once_its_last_step_has_left_the_slot(open_counter, in_flight):
    async def one_step(value, initial=None):
        async with pool.sequence(initial=initial) as sequence:
            return await sequence.infer(step(value))

    async with open_counter(max_sequences=1) as pool, anyio.create_task_group() as tasks:
        with in_flight():
            leaving = await Sent.start(tasks, one_step, 50)
            heir = await Sent.start(tasks, one_step, 2, {"h": state_after([1])})
            await until(lambda: pool.statistics().in_flight)
            leaving.scope.cancel()
            await leaving.result()
            assert counts(pool) == (0, 1)
        assert_after(await heir.result(), [1, 2])


@ON_THE_CPU
async def test_places_go_to_those_who_wait_in_order_and_never_to_one_who_left(open_counter):
    async def visit(number):
        async with pool.sequence():
            order.append(number)

    async with open_counter(max_sequences=1) as pool, anyio.create_task_group() as tasks:
        order = []
        async with pool.sequence():
            visits = [await Sent.start(tasks, visit, number) for number in range(5)]
            assert counts(pool) == (1, 5)
            visits[2].scope.cancel()
            await visits[2].result()
        visits[0].scope.cancel()  # It has just been given the place.
        await visits[-1].result()
        assert ([n for n in order if n], counts(pool)) == ([1, 3, 4], (0, 0))


@ON_THE_CPU
async def test_leaving_the_block_withdraws_its_steps(open_counter, in_flight):
    async with open_counter(max_sequences=1) as pool, anyio.create_task_group() as tasks:
        with in_flight():
            async with pool.sequence() as s:
                sent = [await Sent.start(tasks, s.infer, step(n)) for n in range(3)]
                sent.append(await Sent.start(tasks, s.state))
            assert {str(await call.result()) for call in sent} == {"the sequence is closed"}
        async with pool.sequence() as s:
            assert_after(await s.infer(step(1)), [1])


@EACH_BACKEND
async def test_a_pool_that_closes_answers_the_held_steps_and_turns_waiters_away(open_counter):
    async with anyio.create_task_group() as tasks:
        async with open_counter(max_sequences=1) as pool:
            sequence = await pool.sequence().__aenter__()
            waiting = await Sent.start(tasks, pool.sequence().__aenter__)
            sent = [await Sent.start(tasks, sequence.infer, step(n)) for n in range(20)]
        assert_after(await sent[-1].result(), range(20))
        assert type(await waiting.result()) is PoolClosedError
    for call in (sequence.state, lambda: sequence.infer(step(1))):
        with pytest.raises(PoolClosedError):
            await call()
    await sequence.__aexit__()
    assert counts(pool) == (0, 0)


@ON_THE_CPU
async def test_a_cancelled_copy_does_not_hold_up_the_sequence(open_counter, in_flight):
    async with open_counter() as pool, pool.sequence() as s, anyio.create_task_group() as tasks:
        with in_flight():
            await Sent.start(tasks, s.infer, step(1))
            assert not await has_returned(s.state)
        assert_after(await s.infer(step(2)), [1, 2])


@ONE_LOOP
@ON_THE_CPU
async def test_a_closed_sequence_leaves_no_cycle_behind(open_counter):
    async with open_counter() as pool:
        gc.collect()
        gc.disable()
        try:
            async with pool.sequence(initial={"h": step(1)}) as sequence:
                await sequence.infer(step(1))
            reservation = weakref.ref(held(sequence, Reservation)[0])
            del sequence
            await until(lambda: reservation() is None)
            await until(lambda: not any(type(o) is SequenceRecord for o in gc.get_objects()))
        finally:
            gc.enable()


@EACH_BACKEND
async def test_cancelling_at_random_points_never_gives_a_wrong_answer(open_counter, in_flight):
    async def slow_down():
        """A quick GPU would otherwise answer most steps before they could be cancelled."""
        while True:
            with in_flight():
                for _ in range(8):
                    await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()

    async def cancel_soon(scope, delay):
        for _ in range(delay):
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    async def run(seed):
        chance, done = random.Random(seed), []
        with anyio.CancelScope() as whole:
            if seed % 4 == 0:
                tasks.start_soon(cancel_soon, whole, chance.randrange(200))
            async with pool.sequence() as sequence:
                while len(done) < 6:
                    with anyio.CancelScope() as one:
                        if chance.random() < 0.4:
                            tasks.start_soon(cancel_soon, one, chance.randrange(12))
                        outputs = await sequence.infer(step(value := chance.randrange(100)))
                        done.append(value)
                        assert_after(outputs, done)
                np.testing.assert_array_equal((await sequence.state())["h"], state_after(done))

    async with open_counter(max_sequences=16) as pool:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(slow_down)
            assert await together(run, range(100)) == [None] * 100
            tasks.cancel_scope.cancel()
        assert counts(pool) == (0, 0)
        assert pool.statistics().cancelled > 10
        entered = [await pool.sequence().__aenter__() for _ in range(16)]
        assert len(entered) == counts(pool)[0]
