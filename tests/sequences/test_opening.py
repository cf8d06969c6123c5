"""Links, memory, and changing the model under open sequences."""

import anyio
import numpy as np
import pytest

from asynctrt import InputError, ModelError, State
from asynctrt.model import devices
from tests import models
from tests.foreign import off_the_loop
from tests.sequences.conftest import EACH_BACKEND, ON_THE_CPU, ONE_LOOP, SIMULATED
from tests.sequences.models import (
    CACHE,
    COUNTER,
    DECODER,
    LINK,
    Sent,
    assert_after,
    counter,
    state_after,
    step,
    together,
)
from tests.sequences.test_growth import AXES, REMEMBER, SHORT, memory, sums

pytestmark = [pytest.mark.anyio, ONE_LOOP]

MIXED = models.model(
    "(float[n, 4] x, float[n, 2] h, int32[n, 2] c) "
    "=> (float[n, 4] y, float[n, 2] h2, float[n, 2] h3, int32[n, 2] c2)",
    "y = Neg(x) h2 = Neg(h) h3 = Abs(h) c2 = Neg(c)",
)


@pytest.mark.parametrize("target", ["cpu", "tensorrt"], indirect=True)
@pytest.mark.parametrize(
    ("state", "message"),
    [
        (State({"hn": "h"}), r"output 'hn', but there is none; .* would fit are \['h2', 'h3'\]"),
        (State({"h2": "hidden"}), r"'hidden', but there is none; .* would fit are \['h'\]"),
        (State({"h2": "x"}), r"that is float32 of shape \(-1, 4\); .* would fit are \['h'\]"),
        (State({"c2": "h"}), r"int32 of shape .* that is float32 .* would fit are \['c'\]"),
        (State({"h": "h2"}), "a link goes from an output to an input"),
        (State({"h?": "h"}), "links both 'h2' and 'h3'"),
        (State({"*2": "*_in"}), r"to input 'h_in', but there is none"),
        (State({"present.*": "past.*"}), r"the outputs are \['y', 'h2', 'h3', 'c2'\]"),
        (State({"h2": "h"}, mask="m"), r"not state are \['x', 'c'\]"),
    ],
)
async def test_a_bad_link_fails_before_any_build(open_pool, monkeypatch, state, message):
    monkeypatch.setattr(devices, "build_engine", None)
    with pytest.raises(ModelError, match=message):
        async with open_pool(MIXED, state=state):
            pass


@SIMULATED
async def test_an_engine_takes_links_too(open_pool):
    engine = off_the_loop(models.engine, COUNTER, 4)
    with pytest.raises(ModelError, match=r"would fit are \['x', 'h'\]"):
        async with open_pool(engine, state=State({"after": "state"})):
            pass
    async with open_pool(engine, state=LINK) as pool, pool.sequence() as sequence:
        await sequence.infer(step(1))
        assert_after(await sequence.infer(step(2)), [1, 2])


@ON_THE_CPU
async def test_stars_carry_their_text_over_and_an_exact_name_wins(open_pool):
    async with open_pool(MIXED, state=State({"*2": "*"})) as pool, pool.sequence() as sequence:
        assert list(await sequence.state()) == ["h", "c"]
        assert list(await sequence.infer(step(1))) == ["y", "h3"]
        assert "'h2' feeds 'h', like 1 more" in str(pool)
    async with open_pool(MIXED, state=State({"[c]2": "c", "h3": "h"})) as pool:
        async with pool.sequence() as sequence:
            assert list(await sequence.infer(step(1))) == ["y", "h2"]
        assert pool.statistics().answered == 1


@EACH_BACKEND
async def test_an_output_whose_shape_shows_only_in_a_run_is_judged_then(open_pool):
    model = models.model(
        "(float[n, 4] x, float[n, 4] h) => (float[n, w] after)",
        "rows = Shape<end = 1>(x) some = Min(rows, one) times = Concat<axis = 0>(one, some) "
        "both = Concat<axis = 1>(x, h) after = Tile(both, times)",
        one=np.int64([1]),
    )
    with pytest.raises(ModelError, match=r"'after'.* 8\).*'h'"):
        async with open_pool(model, state=LINK):
            pass


@ON_THE_CPU
@pytest.mark.parametrize(
    "options",
    [
        {"state": {"after": "h"}},
        {"state": State({})},
        {"state": State({"after": 1})},
        {"state": State({"after": "h"}, mask="x", positions="x")},
        {"state": LINK, "max_sequences": 0},
        {"max_sequences": 4},
    ],
)
async def test_bad_options(open_pool, options):
    with pytest.raises(InputError, match=r"state|max_sequences"):
        async with open_pool(COUNTER, **options):
            pass


@EACH_BACKEND
async def test_the_arena_is_counted_and_held_to_the_limit(open_pool):
    wide, page = counter(width=4096), 4096 * 4
    async with open_pool(wide) as plain, open_pool(wide, state=LINK, max_sequences=100) as pool:
        assert (pool.memory.sequences, pool.memory.state) == (100, 201 * page)
        assert pool.memory.total - plain.memory.total == pool.memory.state
        assert "state, for 100 open" in str(pool.memory)
    limit = 2 * plain.memory.total + (4 << 20)
    async with open_pool(wide, state=LINK, memory_limit=limit) as pool:
        assert pool.memory.sequences == min((limit // 4 // page - 1) // 2, 1024)
        assert pool.memory.total <= limit
    many = limit // page // 2
    with pytest.raises(ModelError, match=rf"(?s)lower max_sequences=.*state, for {many:,} open"):
        async with open_pool(wide, state=LINK, memory_limit=limit, max_sequences=many):
            pass
    async with open_pool(DECODER, state=CACHE, axes=AXES) as pool:
        assert pool.memory.state == (2 * 1024 + 1) * (64 + 20) * 2 * 128 * 4


@EACH_BACKEND
async def test_large_state_has_no_pinned_memory_and_still_serves_plain_requests(open_pool, tune):
    tune(pinned_state=0)
    async with open_pool(COUNTER, state=LINK) as pool, pool.sequence() as sequence:
        assert pool.memory.pinned in (0, 2 * 8 * 16)
        for values in ([1], [1, 2]):
            assert_after(await sequence.infer(step(values[-1])), values)
            plain = await pool.infer({"x": step(3), "h": state_after(values)})
            assert plain["after"].tolist() == state_after([*values, 3]).tolist()


@EACH_BACKEND
async def test_a_swap_under_load_keeps_the_sequences(open_counter):
    async def run(number):
        values, factors = [], set()
        async with pool.sequence() as sequence:
            while 3 not in factors:
                values.append(number + len(values) % 5)
                y = (await sequence.infer(step(values[-1])))["y"]
                factors.add(2 if np.array_equal(y, 2 * state_after(values)) else 3)
                assert_after({"y": y}, values, max(factors))

    async with open_counter() as pool, anyio.create_task_group() as tasks:
        before = pool.memory
        tasks.start_soon(pool.swap, counter(factor=3))
        assert await together(run, range(1, 4)) == [None] * 3
        assert (pool.memory.state, pool.memory.sequences) == (before.state, before.sequences)


@EACH_BACKEND
@pytest.mark.parametrize("other", [{"width": 8}, {"state": "float16"}])
async def test_other_state_is_swapped_in_only_while_no_sequence_is_open(open_counter, other):
    model = counter(**other)
    async with open_counter(max_sequences=2) as pool:
        async with pool.sequence() as sequence:
            await sequence.infer(step(1))
            with pytest.raises(ModelError, match=r"while sequences are open \(1\): its state 'h'"):
                await pool.swap(model)
            assert_after(await sequence.infer(step(2)), [1, 2])
        await pool.swap(model)
        async with pool.sequence() as sequence:
            assert_after(await sequence.infer(step(3)), [3])
            h = (await sequence.state())["h"]
        assert (h.shape[1], h.dtype) == (other.get("width", 4), pool.inputs["h"].dtype)
        assert h.dtype == other.get("state", "float32")
        assert_after(await pool.infer({"x": step(3), "h": 0 * h}, outputs="y"), [3])
        with pytest.raises(ModelError, match="names the output 'after'"):
            await pool.swap(models.D)


@EACH_BACKEND
async def test_waiting_steps_follow_a_successor_that_cannot_pad(open_pool, in_flight):
    unmasked = memory("none = Sub(wide, wide) kept = Add(present, none)")
    async with (
        open_pool(memory(), state=REMEMBER, axes=SHORT, streams=1) as pool,
        pool.sequence() as a,
        pool.sequence() as b,
        anyio.create_task_group() as tasks,
    ):
        await a.infer([[5, 6]])
        with in_flight():
            sent = [await Sent.start(tasks, s.infer, [[n]]) for n in (1, 2) for s in (a, b)]
            swap = await Sent.start(tasks, pool.swap, unmasked)
            with anyio.fail_after(60):
                while not pool.statistics().swaps:
                    await anyio.sleep(0.001)
        assert (await swap.result(), bool(pool.buckets)) == (None, False)
        found = [(await call.result())["y"].tolist() for call in sent]
        assert found == list(map(sums, ([5, 6, 1], [1], [5, 6, 1, 2], [1, 2])))


@EACH_BACKEND
async def test_a_refit_keeps_the_sequences(open_pool):
    model = models.model(
        "(float[n, 4] x, float[n, 4] h) => (float[n, 4] y, float[n, 4] after)",
        "after = Add(h, x) y = MatMul(after, w)",
        w=np.eye(4, dtype=np.float32),
    )
    async with open_pool(model, state=LINK, refittable=True) as pool, pool.sequence() as sequence:
        await sequence.infer(step(1))
        await pool.refit({"w": 3 * np.eye(4, dtype=np.float32)})
        assert (await sequence.infer(step(2)))["y"].tolist() == (3 * (step(1) + step(2))).tolist()
