import itertools
import threading

import anyio
import numpy as np
import pytest

from asynctrt import Buckets, DeviceError, InputError, ModelError, PoolClosedError
from tests import models
from tests.foreign import off_the_loop
from tests.models import TRIPLE, D, rows
from tests.pool.checks import assert_doubled, until
from tests.pool.conftest import ON_A_GPU
from tests.stepped import SteppedBackend

pytestmark = pytest.mark.anyio

ASYNCIO = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def successor(monkeypatch):
    """Once the pool is open, this makes the backend that a swap loads: y = 2x + 5."""

    def make():
        new = SteppedBackend()
        new.offset = 5
        monkeypatch.setattr("asynctrt.model.loader.load_backend", new.load)
        return new

    return make


async def test_under_load_each_answer_is_wholly_old_or_new(open_pool):
    seen, swapping = set(), True

    async def call(pool, count):
        x = rows(count, count)
        while swapping:
            found = (await pool.infer(x))["y"].tolist()
            seen.add([(2 * x + 1).tolist(), (3 * x).tolist()].index(found))

    async with open_pool(D, streams=2, max_batch=4) as pool, anyio.create_task_group() as tasks:
        for count in (1, 3, 11):
            tasks.start_soon(call, pool, count)
        await until(lambda: seen)
        await pool.swap(TRIPLE)
        np.testing.assert_array_equal((await pool.infer(rows(1)))["y"], 3 * rows(1))
        await until(lambda: len(seen) == 2)
        await pool.swap(D)
        assert_doubled(await pool.infer(rows(1)), rows(1))
        swapping = False
    assert (pool.statistics().swaps, pool.statistics().failed) == (2, 0)


@ASYNCIO
async def test_a_map_goes_on_across_a_swap(open_pool):
    async with open_pool(D, streams=1) as pool, pool.map(itertools.repeat(rows(1))) as results:
        await anext(results)
        await pool.swap(TRIPLE)
        firsts = [(await anext(results))["y"][0, 0] for _ in range(40)]
    assert firsts == sorted(firsts)
    assert set(firsts) == {2001, 3000}


@ASYNCIO
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (b"", "empty"),
        (D[: len(D) // 2], "cannot (load|parse)"),
        (models.model("(float[n, 4] z) => (float[n, 4] y)", "y = Neg(z)"), r"\['z'\], not \['x'\]"),
        (models.THREE, r"its outputs are \['negative'"),
        (models.identity("int32"), "'x' has dtype int32, not float32"),
        (models.double("n, 5"), r"takes inputs of \(1\.\.8, 4\), but it takes only \(1\.\.8, 5\)"),
        (models.rowwise("y = Concat<axis = 1>(x, x)", "float[n, 8]"), r"'y' has shape \(-1, 8\)"),
        (models.SOFTMAX_OVER_ROWS, "merges requests, but a row of output 'y' changes"),
    ],
    ids=range(8),
)
async def test_a_bad_model_leaves_the_old_one_serving(open_pool, model, message):
    async with open_pool(D, streams=1, graphs=False) as pool:
        with pytest.raises(ModelError, match=message):
            await pool.swap(model)
        assert_doubled(await pool.infer(rows(1)), rows(1))
        assert (pool.health.state, pool.statistics().swaps) == ("ok", 0)


@ASYNCIO
async def test_a_model_that_ties_axes_which_the_pool_leaves_free(open_pool):
    def pair(second):
        signature = f"(float[n, w] a, float[n, {second}] b) => (float[n, k] y)"
        return models.model(signature, "y = Add(a, b)")

    shapes = dict.fromkeys("ab", ((1, 1), (8, 8)))
    async with open_pool(pair("v"), shapes=shapes, streams=1, graphs=False) as pool:
        with pytest.raises(ModelError, match=r"axes of the inputs \['a', 'b'\] to be equal"):
            await pool.swap(pair("w"))
        with pytest.raises(InputError, match="a path, bytes"):
            await pool.swap(None)


@ASYNCIO
@ON_A_GPU
async def test_an_engine_may_replace_onnx_and_take_more_rows(open_pool):
    wider, narrower = (off_the_loop(models.engine, TRIPLE, size) for size in (16, 4))
    async with open_pool(D, streams=1, workspace="64 MiB") as pool:
        with pytest.raises(ModelError, match=r"takes only \(1\.\.4, 4\)"):
            await pool.swap(narrower)
        await pool.swap(wider)
        np.testing.assert_array_equal((await pool.infer(rows(1, 20)))["y"], 3 * rows(1, 20))
        assert pool.max_batch == 8


@ASYNCIO
@pytest.mark.parametrize(("fewest", "most"), [(2, 4), (4, 4)])
async def test_a_model_exported_for_one_row_and_opened_for_more(open_pool, fewest, most):
    shapes = {"x": ((fewest, 4), (most, 4))}
    async with open_pool(models.double("1, 4"), streams=1, shapes=shapes) as pool:
        await pool.swap(models.model("(float[1, 4] x) => (float[1, 4] y)", "y = Neg(x)"))
        for count in (1, fewest, 2 * most + 1):
            np.testing.assert_array_equal((await pool.infer(rows(1, count)))["y"], -rows(1, count))


@ASYNCIO
async def test_buckets_and_refits_carry_over(open_pool):
    options = {"shapes": {"x": ((1, 1), (2, 8))}, "buckets": Buckets([8], {"x": 0}), "max_batch": 2}
    wide = models.double("n, w")
    async with open_pool(wide, streams=1, refittable=True, **options) as pool:
        await pool.refit({"one": np.float32(7)})
        await pool.swap(wide)
        assert_doubled(await pool.infer(rows(1, 1, 3)), rows(1, 1, 3))
        await pool.refit({"one": np.float32(9)})
        assert (await pool.infer(rows(0, 1, 3)))["y"].tolist() == [[9, 11, 13]]


async def test_the_new_model_serves_while_the_old_one_drains(open_stepped, backend, successor):
    async with open_stepped() as pool, anyio.create_task_group() as tasks:
        new = successor()
        new.finish_everything()
        running, waiting = pool.submit(rows(0, 4)), pool.submit(rows(1))
        await backend.launched(1)
        tasks.start_soon(pool.swap, D)
        assert (await waiting.result())["y"][0, 0] == 2005
        assert not backend.closed.is_set()
        backend.finish()
        assert_doubled(await running.result(), rows(0, 4))
        await until(backend.closed.is_set)
    assert not backend.closed_while_running
    assert new.closed.is_set()


async def test_a_request_that_was_cut_stays_with_the_old_model(open_stepped, backend, successor):
    async with open_stepped() as pool, anyio.create_task_group() as tasks:
        new = successor()
        new.finish_everything()
        cut, waiting = pool.submit(rows(0, 10)), pool.submit(rows(1))
        await backend.launched(1)
        tasks.start_soon(pool.swap, D)
        await waiting.result()  # The swap does not hold it meanwhile.
        backend.finish_everything()
        assert_doubled(await cut.result(), rows(0, 10))
    assert (backend.batches, new.batches) == ([[0] * 4, [0] * 4, [0] * 2], [[1]])


async def test_a_cancelled_swap_is_dropped_and_freed(open_stepped, backend, successor):
    loading, proceed = threading.Event(), threading.Event()
    backend.finish_everything()
    async with open_stepped() as pool:
        new = successor()
        new.on_load = lambda: (loading.set(), proceed.wait())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.swap, D)
            await until(loading.is_set)
            tasks.cancel_scope.cancel()
        proceed.set()
        await until(new.closed.is_set)
        assert_doubled(await pool.infer(rows(1)), rows(1))
        successor().finish_everything()
        await pool.swap(D)
        assert (await pool.infer(rows(0)))["y"][0, 0] == 5


async def test_closing_gives_up_on_a_load_that_never_ends(open_stepped, successor, monkeypatch):
    monkeypatch.setattr("asynctrt.pool.close.SHORTEST_FREEING", 0)
    loading, proceed = threading.Event(), threading.Event()

    async def use():
        async with open_stepped(watchdog=0.05) as pool, anyio.create_task_group() as tasks:
            made.append(successor())
            made[0].on_load = lambda: (loading.set(), proceed.wait())
            tasks.start_soon(pool.swap, D)
            await until(loading.is_set)
            tasks.cancel_scope.cancel()

    made = []
    with pytest.raises(DeviceError, match=r"a swap or a free is not ending.*abandoned"):
        await use()
    proceed.set()
    await until(made[0].closed.is_set)


async def test_closing_during_a_swap_frees_both_models(open_stepped, backend, successor):
    loading, proceed = threading.Event(), threading.Event()

    async def swap(pool):
        with pytest.raises(PoolClosedError):
            await pool.swap(D)
        proceed.set()

    async with anyio.create_task_group() as tasks, open_stepped() as pool:
        new = successor()
        new.on_load = lambda: (loading.set(), proceed.wait())
        tasks.start_soon(swap, pool)
        await until(loading.is_set)
    assert (backend.closed.is_set(), new.closed.is_set()) == (True, True)
    with pytest.raises(PoolClosedError):
        await pool.swap(D)
