"""TensorRT-RTX's contexts share what they build for a shape, and must not meet it half built."""

import threading
import time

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
async def pool(simulated):
    shapes = {"x": ((1, 2), (1, 16))}
    async with open_pool(models.double("1, w"), streams=4, shapes=shapes, graphs=False) as pool:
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


@pytest.mark.parametrize("widths", [[5, 5, 5, 5], [5, 6, 7, 8]])
async def test_a_shapes_first_launch_has_no_other_new_shape_beside_it(pool, before_launch, widths):
    built, building = set(), threading.Lock()

    def build(width):
        if width not in built:
            if not building.acquire(blocking=False):
                return False
            time.sleep(0.02)
            built.add(width)
            building.release()
        return True

    before_launch(build)
    await assert_all_doubled(pool, [rows(value, 1, width) for value, width in enumerate(widths)])


async def test_those_that_waited_for_it_launch_side_by_side(pool, before_launch):
    seen, together = [], threading.Barrier(3, timeout=10)
    before_launch(lambda _: together.wait() if seen else (time.sleep(0.02), seen.append(1)))
    await assert_all_doubled(pool, [rows(value, 1, 5) for value in range(4)])


@pytest.mark.parametrize("is_forgotten", [False, True])
async def test_only_a_known_shape_passes_one_that_is_being_built(
    pool, before_launch, monkeypatch, is_forgotten
):
    monkeypatch.setattr(first_runs, "_MOST_KNOWN", 2 if is_forgotten else 100)
    for width in (3, 4, 5):
        await pool.infer(rows(0, 1, width))
    building, proceed = threading.Event(), threading.Event()
    before_launch(lambda width: width == 3 or building.set() or proceed.wait(10))
    new = pool.submit(rows(1, 1, 9))
    await until(building.is_set)
    old = pool.submit(rows(2, 1, 3))
    with anyio.move_on_after(0.05 if is_forgotten else 5) as waiting:
        await until(lambda: pool.statistics().answered == 4)
    proceed.set()
    assert waiting.cancelled_caught == is_forgotten
    assert_doubled(await new.result(), rows(1, 1, 9))
    assert_doubled(await old.result(), rows(2, 1, 3))


async def test_a_first_launch_that_fails_holds_up_nobody(pool, before_launch):
    outcomes = [True, False]
    before_launch(lambda _: outcomes.pop())
    with pytest.raises(DeviceError, match="execute_async_v3 failed"):
        await pool.infer(rows(0, 1, 5))
    assert_doubled(await pool.infer(rows(1, 1, 5)), rows(1, 1, 5))
