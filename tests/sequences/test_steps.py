"""Steps on state of a fixed size: their answers, their order, and what they are given."""

from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest

from asynctrt import AsyncTRTError, InputError, OverloadedError, State, Tensor
from asynctrt.cuda.driver import api
from asynctrt.memory import state_mover
from tests import models
from tests.foreign import off_the_loop
from tests.pool.checks import until
from tests.sequences.conftest import EACH_BACKEND, ON_THE_CPU, ONE_LOOP, SIMULATED
from tests.sequences.models import (
    LINK,
    Sent,
    assert_after,
    counter,
    state_after,
    step,
    together,
)

pytestmark = pytest.mark.anyio


def tensor(array, device):
    return off_the_loop(lambda: Tensor.from_numpy(array.copy()).to(device))


async def test_sequences_share_launches_and_each_has_its_own_answers(open_counter):
    async def run(number):
        values = [number + 100 * n for n in range(3 + number % 4)]
        async with pool.sequence() as sequence:
            for count, value in enumerate(values, 1):
                assert_after(await sequence.infer(step(value)), values[:count])
            assert (await sequence.state())["h"].tolist() == state_after(values).tolist()

    async with open_counter(streams=2, max_sequences=24) as pool:
        assert await together(run, range(60)) == [None] * 60
        now = pool.statistics()
    assert (now.answered, now.open_sequences, now.waiting_sequences) == (270, 0, 0)
    assert now.batches < now.answered / 2


@ONE_LOOP
async def test_a_reused_place_begins_with_zeros_or_with_its_initial_state(open_counter):
    async with open_counter(max_sequences=1) as pool:
        async with pool.sequence() as first:
            for value in (5, 6, 7):
                await first.infer(step(value))
            saved = await first.state()
        async with pool.sequence() as second:
            assert (await second.state())["h"].tolist() == [[0, 0, 0, 0]]
            assert_after(await second.infer(step(1)), [1])
        for initial in (saved, {"after": saved["h"].tolist()}):
            async with pool.sequence(initial=initial) as resumed:
                assert_after(await resumed.infer({"x": step(8)}), [5, 6, 7, 8])
                assert_after(await resumed.infer(step(9)), [5, 6, 7, 8, 9])


@EACH_BACKEND
async def test_steps_run_in_the_order_sent_whatever_their_priorities(open_counter, in_flight):
    async with open_counter() as pool, pool.sequence() as s, anyio.create_task_group() as tasks:
        with in_flight():
            sent = [await Sent.start(tasks, s.infer, step(n), priority=n) for n in range(3)]
            midway = await Sent.start(tasks, s.state)
            sent += [await Sent.start(tasks, s.infer, step(n), priority=n) for n in range(3, 6)]
            await until(lambda: pool.statistics().queued == 5)
        for count, call in enumerate(sent, 1):
            assert_after(await call.result(), range(count))
        assert (await midway.result())["h"].tolist() == state_after(range(3)).tolist()


@ONE_LOOP
@ON_THE_CPU
async def test_held_steps_count_against_max_queue(open_counter, in_flight):
    async with (
        open_counter(max_queue=2) as pool,
        pool.sequence() as s,
        anyio.create_task_group() as tasks,
    ):
        with in_flight():
            sent = [await Sent.start(tasks, s.infer, step(0))]
            await until(lambda: pool.statistics().in_flight)
            sent += [await Sent.start(tasks, s.infer, step(n)) for n in (1, 2)]
            with pytest.raises(OverloadedError):
                await s.infer(step(9))
        await sent[-1].result()
        assert_after(await s.infer(step(3)), range(4))


@ONE_LOOP
async def test_state_is_left_out_unless_it_is_named(open_counter):
    async with open_counter() as pool, pool.sequence() as sequence:
        both = await sequence.infer(step(1), outputs=["after", "y"])
        assert (list(both), both["after"].tolist()) == (["y", "after"], state_after([1]).tolist())
        only = await sequence.infer(step(2), outputs="after", on_device=True)
        kept = await sequence.infer(step(3), on_device=True)
        assert [list(only), list(kept), only["after"].device] == [["after"], ["y"], pool.device]
        assert off_the_loop(only["after"].numpy).tolist() == state_after([1, 2]).tolist()
        assert_after({"y": off_the_loop(kept["y"].numpy)}, [1, 2, 3])
        assert both["after"].tolist() == state_after([1]).tolist()
        del only, kept


@ONE_LOOP
async def test_a_plain_request_still_carries_its_own_state(open_counter):
    async with open_counter() as pool, pool.sequence() as sequence:
        plain = pool.submit({"x": step(2), "h": state_after([1])})
        assert_after(await sequence.infer(step(7)), [7])
        assert (await plain.result())["after"].tolist() == state_after([1, 2]).tolist()
        with pytest.raises(InputError, match=r"use pool\.sequence"):
            await pool.infer(step(1))


@ONE_LOOP
@ON_THE_CPU
async def test_a_bad_step_is_refused_and_changes_nothing(open_counter):
    async with open_counter() as pool, pool.sequence() as sequence:
        await sequence.infer(step(1))
        for bad, message in (
            ({"x": step(2), "h": step(0)}, "'h' is filled by the sequence"),
            ({"z": step(2)}, "'x' is missing"),
            (np.zeros((2, 4), np.float32), "one row, not 2"),
            (np.zeros((0, 4), np.float32), "row"),
            (np.zeros((1, 5), np.float32), "outside"),
        ):
            with pytest.raises(InputError, match=message):
                await sequence.infer(bad)
        with pytest.raises(InputError, match="no output 'h'"):
            await sequence.infer(step(2), outputs="h")
        assert pool.statistics().invalid == 6
        assert_after(await sequence.infer(step(2).tolist()), [1, 2])


@ONE_LOOP
@ON_THE_CPU
async def test_a_sequence_is_used_only_inside_its_one_block(open_counter, open_pool):
    async with open_counter() as pool:
        sequence = pool.sequence()
        with pytest.raises(AsyncTRTError, match="async with"):
            await sequence.infer(step(1))
        async with sequence:
            assert repr(sequence) == "<Sequence on cpu>"
        for call in (sequence.state, lambda: sequence.infer(step(1))):
            with pytest.raises(AsyncTRTError, match="is closed"):
                await call()
        with pytest.raises(AsyncTRTError, match="only once"):
            await sequence.__aenter__()
    async with open_pool(models.D) as pool:
        with pytest.raises(InputError, match="keeps no state"):
            pool.sequence()


WITH_CONSTANTS = counter(
    inputs=", float[n, 2048] memory, float gain",
    step="some = Slice(memory, zero, four, one) more = Add(some, gain) given = Add(x, more)",
)


@ONE_LOOP
async def test_constants_are_the_sequences_own_from_when_it_is_entered(open_pool):
    async def run(number):
        memory, gain = np.full((1, 2048), number, np.float32), np.array(number % 2)
        given = tensor(memory, pool.device) if number < 2 else memory
        async with pool.sequence({"memory": given, "gain": gain}) as sequence:
            memory[...] = gain[...] = -1
            if number < 2:
                off_the_loop(given.fill, -1)
            for count in (1, 2, 3):
                outputs = await sequence.infer(step(count) - number - number % 2)
                assert_after(outputs, range(1, count + 1))
            with pytest.raises(InputError, match="'gain' is one of the sequence's constants"):
                await sequence.infer({"x": step(1), "gain": 1})

    async with open_pool(WITH_CONSTANTS, state=LINK) as pool:
        assert await together(run, range(12)) == [None] * 12


@ONE_LOOP
@SIMULATED
async def test_neither_state_nor_a_large_constant_crosses_the_bus(open_pool):
    wide = counter(width=4096, inputs=", float[n, 2048] memory")
    async with open_pool(wide, state=LINK) as pool:
        memory = np.ones((1, 2048), np.float32)
        async with pool.sequence({"memory": memory}) as kept, pool.sequence() as sent:
            moved = []
            for sequence, inputs in ((kept, step(1)), (sent, {"x": step(1), "memory": memory})):
                before = api().bytes_moved
                await sequence.infer(inputs)
                moved.append(api().bytes_moved - before)
    assert moved[0] == 2 * step(1).nbytes
    assert moved[1] <= 8 * (memory.nbytes + 256)  # The pack of small inputs.


@ONE_LOOP
@ON_THE_CPU
@pytest.mark.parametrize(
    ("constants", "initial", "message"),
    [
        ({"h": step(1)}, None, "pass state as initial="),
        ({"memory": step(1)}, None, r"\(1, 4\) is outside \(1, 2048\)"),
        ({"gain": 1j}, None, "dtype complex"),
        (step(1), None, "constants must map"),
        (None, {"x": step(1)}, r"takes each of \['h'\]"),
        (None, {"h": np.zeros(4)}, r"shape \(4,\), not \(1, 4\)"),
        (None, {"h": np.full((1, 4), 1e300)}, "overflows"),
    ],
)
async def test_a_bad_beginning_takes_no_place(open_pool, constants, initial, message):
    async with open_pool(WITH_CONSTANTS, state=LINK, max_sequences=1) as pool:
        with pytest.raises(InputError, match=message):
            await pool.sequence(constants, initial=initial).__aenter__()
        async with pool.sequence() as sequence:
            assert not (await sequence.state())["h"].any()


def adder(*shapes, dtype="float", x="float[n, 1] x", rows="n"):
    """Each state gains its own constant and `x`, which has rows on the first axis."""
    states = [
        ", ".join(
            f"{dtype}[{shape.replace('n', rows)}] {prefix}{n}" for n, shape in enumerate(shapes)
        )
        for prefix in ("s", "t")
    ]
    body, constants = "y = Neg(x) own = CastLike(x, s0) ", {}
    for n, shape in enumerate(shapes):
        lengths = [length.strip() for length in shape.split(",")]
        constants[f"as{n}"] = np.int64(
            [-1, *[1] * (lengths[::-1].index("n") if "n" in lengths else 0)]
        )
        sizes = [1 if length == "n" else int(length) for length in lengths]
        constants[f"c{n}"] = np.arange(np.prod(sizes), dtype=np.float32).reshape(sizes) % 7 + n
        body += f"x{n} = Reshape(own, as{n}) d{n} = CastLike(c{n}, s0) "
        body += f"u{n} = Add(s{n}, x{n}) t{n} = Add(u{n}, d{n}) "
    signature = f"({x}, {states[0]}) => ({x[:-1]}y, {states[1]})"
    return models.model(signature, body, **constants), [
        constants[f"c{n}"] for n in range(len(shapes))
    ]


@ONE_LOOP
@EACH_BACKEND
@pytest.mark.parametrize(
    ("shapes", "options", "merges"),
    [
        (("n", "2, n, 3", "3, 2, n", "n, 5, 4"), {}, True),
        (("n, 3", "3, n, 1"), {"dtype": "float16"}, True),
        (("n, 2",) * (state_mover.MOST_TENSORS + 2), {}, True),
        (("n, 4", "2, n, 4"), {"x": "float[1, 1] x", "rows": "1"}, True),
        (("4",), {"x": "float[1] x"}, False),
        (("3, 2",), {"x": "float[1, 1] x"}, False),
    ],
)
async def test_state_of_any_layout(open_pool, shapes, options, merges):
    model, gains = adder(*shapes, **options)

    async def run(value):
        async with pool.sequence() as sequence:
            for _ in range(3):
                await sequence.infer(np.full([1] * len(pool.inputs["x"].shape), value))
            return [found.tolist() for found in (await sequence.state()).values()]

    async with open_pool(model, state=State({"t*": "s*"}), streams=1) as pool:
        found = await together(run, range(5))
        assert (pool.statistics().batches < 15) == merges
    assert found == [[(3 * (gain + value)).tolist() for gain in gains] for value in range(5)]


@ONE_LOOP
@EACH_BACKEND
async def test_a_batch_of_more_rows_than_one_kernel_moves(open_counter):
    count = state_mover.MOST_ROWS + 22
    async with open_counter(max_batch=256, streams=1) as pool, AsyncExitStack() as stack:
        sequences = [await stack.enter_async_context(pool.sequence()) for _ in range(count)]
        for _ in range(2):
            found = await together(lambda s, n: s.infer(step(n)), sequences, range(count))
        assert max(pool.statistics().batch_sizes) > state_mover.MOST_ROWS
    for value, outputs in enumerate(found):
        assert_after(outputs, [value, value])


@ONE_LOOP
@EACH_BACKEND
async def test_a_model_whose_inputs_are_all_state(open_pool):
    ticker = models.model(
        "(float[n, 2] h) => (float[n, 2] y, float[n, 2] after)",
        "after = Add(h, one) y = Neg(after)",
        one=np.float32(1),
    )

    async def run(count):
        async with pool.sequence() as sequence:
            return [(await sequence.infer({}))["y"][0, 0] for _ in range(count)]

    async with open_pool(ticker, state=LINK) as pool:
        assert await together(run, [1, 2, 3]) == [[-1], [-1, -2], [-1, -2, -3]]


@ONE_LOOP
@EACH_BACKEND
async def test_steps_of_many_lengths_are_padded_where_that_keeps_the_answer(open_pool):
    total = models.model(
        "(float[n, t] x, float[n, 1] h) => (float[n, t] y, float[n, 1] after)",
        "y = Add(x, h) sum = ReduceSum(x, one) after = Add(h, sum)",
        one=np.int64([1]),
    )

    async def run(length):
        async with pool.sequence() as sequence:
            return [(await sequence.infer(np.ones((1, length))))["y"].tolist() for _ in range(2)]

    async with open_pool(total, state=LINK, axes={"t": (1, 16)}, streams=1) as pool:
        assert pool.buckets
        found = await together(run, range(1, 9))
        assert pool.statistics().batches < 8
    assert found == [[[[1] * n], [[1 + n] * n]] for n in range(1, 9)]


@ONE_LOOP
@SIMULATED
async def test_a_sequence_stays_on_its_gpu(open_counter):
    async def run(number):
        async with pool.sequence(initial={"h": state_after([9])} if number % 3 else None) as s:
            for value in range(4):
                outputs = await s.infer(step(value))
            assert_after(outputs, [9] * bool(number % 3) + [0, 1, 2, 3])
            return repr(s)

    async with open_counter(device=["cuda:0", "cuda:1"], streams=1) as pool:
        assert set(await together(run, range(20))) == {f"<Sequence on cuda:{n}>" for n in (0, 1)}
        near, far = (tensor(step(1), f"cuda:{n}") for n in (1, 0))
        async with pool.sequence() as sequence:
            await sequence.infer(near)
            with pytest.raises(InputError, match="its sequence is on cuda:1"):
                await sequence.infer(far)
            assert_after(await sequence.infer(step(2)), [1, 2])
        del near, far
