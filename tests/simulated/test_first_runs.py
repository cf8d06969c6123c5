"""TensorRT-RTX's contexts share what they build for a shape, and must not meet it half built."""

import threading

import anyio
import pytest

from asynctrt import DeviceError, open_pool
from asynctrt.backends.tensorrt import first_runs
from tests import models
from tests.models import rows
from tests.pool.checks import assert_all_doubled, assert_doubled, until
from tests.simulation.tensorrt.runtime import IExecutionContext

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.parametrize("simulated", ["tensorrt_rtx"], indirect=True),
]


@pytest.fixture
async def pool(simulated, arrivals):
    shapes = {"x": ((1, 2), (1, 16))}
    async with open_pool(models.double("1, w"), streams=4, shapes=shapes, graphs=False) as pool:
        while arrivals.acquire(blocking=False):
            pass
        yield pool


@pytest.fixture
def before_launch(monkeypatch):
    """Has a function called with each launch's width. The launch fails if it returns False."""
    execute = IExecutionContext.execute_async_v3

    def install(hook):
        def hooked(context, stream):
            return hook(context._shapes["x"][1]) is not False and execute(context, stream)

        monkeypatch.setattr(IExecutionContext, "execute_async_v3", hooked)

    return install


@pytest.fixture
def arrivals(monkeypatch):
    """A semaphore that counts the launches of unknown shapes, as each comes to their lock."""
    count, init = threading.Semaphore(0), first_runs.FirstRuns.__init__

    class Counted:
        lock = threading.Lock()

        def __enter__(self):
            count.release()
            self.lock.acquire()

        def __exit__(self, *_):
            self.lock.release()

    monkeypatch.setattr(
        first_runs.FirstRuns,
        "__init__",
        lambda self: (init(self), setattr(self, "_lock", Counted()))[0],
    )
    return count


def wait_for(arrivals, launches):
    assert all(arrivals.acquire(timeout=30) for _ in range(launches))


@pytest.mark.parametrize("widths", [[5, 5, 5, 5], [5, 6, 7, 8]])
async def test_a_shapes_first_launch_has_no_other_new_shape_beside_it(
    pool, before_launch, arrivals, widths
):
    built, building = set(), threading.Lock()

    def build(width):
        if width not in built:
            if not building.acquire(blocking=False):
                return False
            wait_for(arrivals, 0 if built else 4)
            built.add(width)
            building.release()
        return True

    before_launch(build)
    await assert_all_doubled(pool, [rows(value, 1, width) for value, width in enumerate(widths)])


async def test_those_that_waited_for_it_launch_side_by_side(pool, before_launch, arrivals):
    seen, together = [], threading.Barrier(3, timeout=10)
    before_launch(lambda _: together.wait() if seen else (wait_for(arrivals, 4), seen.append(1)))
    await assert_all_doubled(pool, [rows(value, 1, 5) for value in range(4)])


@pytest.mark.parametrize("is_forgotten", [False, True])
async def test_only_a_known_shape_passes_one_that_is_being_built(
    pool, before_launch, arrivals, monkeypatch, is_forgotten
):
    monkeypatch.setattr(first_runs, "_MOST_KNOWN", 2 if is_forgotten else 100)
    for width in (3, 4, 5):
        await pool.infer(rows(0, 1, width))
    building, proceed = threading.Event(), threading.Event()
    before_launch(lambda width: width == 3 or building.set() or proceed.wait(30))
    new = pool.submit(rows(1, 1, 9))
    await until(building.is_set)
    old = pool.submit(rows(2, 1, 3))
    if is_forgotten:
        await anyio.to_thread.run_sync(wait_for, arrivals, 5)
        assert pool.statistics().answered == 3
    else:
        await old.result()
    proceed.set()
    assert_doubled(await new.result(), rows(1, 1, 9))
    assert_doubled(await old.result(), rows(2, 1, 3))


async def test_a_first_launch_that_fails_holds_up_nobody(pool, before_launch):
    outcomes = [True, False]
    before_launch(lambda _: outcomes.pop())
    with pytest.raises(DeviceError, match="execute_async_v3 failed"):
        await pool.infer(rows(0, 1, 5))
    assert_doubled(await pool.infer(rows(1, 1, 5)), rows(1, 1, 5))
