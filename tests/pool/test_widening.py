"""A pool with no ranges takes them from the graph, or else from its requests."""

import threading

import anyio
import numpy as np
import pytest

from asynctrt import InputError, PoolClosedError, vision
from asynctrt.errors import ModelTooLargeError, RefusedError
from asynctrt.model.loader import Loader
from asynctrt.pool import runners
from tests import models
from tests.models import rows
from tests.pool.checks import answers, assert_all_doubled, assert_as_alone, assert_doubled, until
from tests.pool.conftest import GPU, ON_A_GPU
from tests.session.models import positions

pytestmark = pytest.mark.anyio
SIMULATED = pytest.mark.parametrize("target", ["tensorrt"], indirect=True)
WIDE = models.double("n, w")


@pytest.fixture
def builds(monkeypatch):
    """The greatest width of each engine that was asked for. `before` may hold it up, or raise."""

    class Builds(list):
        def before(self, width):
            pass

    def load(loader, source, *more):
        if shapes := loader.options.shapes:
            builds.append(shapes["x"].max[1])
            builds.before(builds[-1])
        return real(loader, source, *more)

    builds, real = Builds(), Loader.load
    monkeypatch.setattr(Loader, "load", load)
    return builds


async def test_a_table_of_positions_gives_the_range(open_pool, builds):
    async with open_pool(positions(77)) as pool:
        assert pool.inputs["x"].max_shape == (8, 77)
        given = [{"x": rows(0, 1, width)} for width in (1, 40, 77)]
        await assert_as_alone(positions(77), given, await answers(pool, given))
        with pytest.raises(InputError):
            await pool.infer(rows(0, 1, 78))
    assert builds == []


@ON_A_GPU
async def test_a_burst_takes_one_build_and_later_requests_go_straight(open_pool, builds):
    async with open_pool(WIDE) as pool:
        assert (pool.inputs["x"].max_shape, bool(pool.batching)) == ((-1, -1), False)
        await assert_all_doubled(pool, [rows(n, 1, 10 * n + 1) for n in range(20)])
        await assert_all_doubled(pool, [rows(n, 2, 10 * n + 1) for n in range(20)])
        assert (builds, pool.inputs["x"].max_shape, bool(pool.batching)) == ([256], (8, 256), True)
        with pytest.raises(InputError):
            await pool.infer(np.ones(3))
        now = pool.statistics()
        assert (now.requests, now.answered, now.invalid, now.request_time.count) == (40, 40, 1, 40)


@SIMULATED
async def test_a_build_holds_up_only_the_requests_that_need_it(open_pool, builds):
    proceed = threading.Event()
    async with open_pool(WIDE) as pool:
        await pool.infer(rows(0))
        builds.before = lambda _: proceed.wait(30)
        left, wide = pool.submit(rows(1, 1, 200)), pool.submit(rows(2, 1, 220))
        await until(lambda: len(builds) == 2)
        assert_doubled(await pool.infer(rows(3, 1, 100)), rows(3, 1, 100))
        with pytest.raises(TimeoutError):
            await pool.infer(rows(4, 1, 210), timeout=0.01)
        assert (left.cancel(), pool.statistics().queued) == (True, 1)
        proceed.set()
    assert_doubled(await wide.result(), rows(2, 1, 220))
    assert builds == [128, 256]


@SIMULATED
async def test_leaving_by_an_error_stops_a_build(open_pool, builds):
    with pytest.raises(KeyError):  # noqa: PT012
        async with open_pool(WIDE) as pool:
            request = pool.submit(rows(0))
            await until(lambda: builds)
            raise KeyError
    with pytest.raises(PoolClosedError):
        await request.result()


@ON_A_GPU
async def test_a_map_widens_as_it_goes(open_pool):
    given = [rows(n, 1, 1 + n) for n in range(0, 600, 7)]
    async with open_pool(WIDE) as pool, pool.map(iter(given)) as results:
        for x in given:
            assert_doubled(await anext(results), x)


@SIMULATED
async def test_what_does_not_fit_in_memory_is_refused_and_then_at_once(open_pool, builds):
    def refuse(width):
        if width > 256:
            raise ModelTooLargeError("there is no room")

    builds.before = refuse
    async with open_pool(WIDE) as pool:
        with pytest.raises(InputError, match="do not fit in memory: there is no room"):
            await pool.infer(rows(0, 1, 300))
        count = len(builds)
        with pytest.raises(InputError, match="do not fit in memory"):
            pool.submit(rows(0, 1, 301))
        assert len(builds) == count
        assert_doubled(await pool.infer(rows(0, 1, 200)), rows(0, 1, 200))


@SIMULATED
async def test_no_client_can_cause_endless_builds(open_pool, builds, tune):
    def refuse(width):
        raise RefusedError("it will not have it")

    tune(most_builds=6)
    async with open_pool(WIDE) as pool:
        await pool.infer(rows(0))
        builds.before = refuse
        for width in range(200, 220):
            assert_doubled(await pool.infer(rows(0, 1, width)), rows(0, 1, width))
        assert (len(builds), [stage.device for stage in pool.stages]) == (6, ["cuda:0", "cpu"])


async def test_an_axis_that_is_given_stays_fixed_and_the_others_follow(open_pool):
    model = models.double("n, h, w")
    async with open_pool(model, axes={"h": (2, 4)}) as pool:
        await assert_all_doubled(pool, [np.ones((1, 3, w), "f") for w in (5, 300)])
        with pytest.raises(InputError, match="outside"):
            await pool.infer(np.ones((1, 5, 5), "f"))


@ON_A_GPU
async def test_a_wider_engine_is_of_the_model_that_was_swapped_in(open_pool):
    negative = models.model("(float[n, w] x) => (float[n, w] y)", "y = Neg(x)")
    async with open_pool(WIDE) as pool:
        await pool.swap(WIDE)
        await pool.infer(rows(1))
        await pool.swap(negative)
        for width in (4, 500):
            assert (await pool.infer(rows(1, 1, width)))["y"][0, 0] == -1000


@pytest.mark.parametrize("target", ["cpu", GPU], indirect=True)
async def test_a_projector_needs_a_size_and_takes_any(open_pool):
    frame = vision.Frame.rgb(np.full((8, 8, 3), 2, np.uint8))
    async with open_pool(models.double("n, 3, h, w")) as pool:
        with pytest.raises(InputError, match="pass size="):
            vision.Projector(pool)
        for side in (6, 200):
            projector = await anyio.to_thread.run_sync(
                lambda n=side: vision.Projector(pool, size=(n, 4))
            )
            found = await pool.infer(projector.project(frame, np.eye(3)))
            assert (found["y"].shape, found["y"][0, 0, 0, 0]) == ((1, 3, 4, side), 5)


@SIMULATED
async def test_a_model_that_builds_for_one_size_at_a_time_is_built_once(open_pool, monkeypatch):
    async def only_points(source, options, shared):
        ranges = (options.shapes or {}).values()
        if any(own.min != own.max for own in ranges):
            raise RefusedError("it has free sizes")
        built.extend(ranges)
        return await real(source, options, shared)

    built, real = [], runners.open_runner
    monkeypatch.setattr(runners, "open_runner", only_points)
    async with open_pool(WIDE) as pool:
        for width in (5, 9, 300):
            assert_doubled(await pool.infer(rows(0, 1, width)), rows(0, 1, width))
        assert (len(built), [stage.device for stage in pool.stages]) == (1, ["cuda:0", "cpu"])
