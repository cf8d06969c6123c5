"""`memory_limit=` and the plan."""

import anyio
import numpy as np
import pytest

from asynctrt import InputError, ModelError
from asynctrt.cuda.driver import api
from asynctrt.options import checks
from tests import models
from tests.models import rows
from tests.pool.checks import assert_all_doubled, assert_doubled
from tests.pool.conftest import ON_A_GPU

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

WIDTH = 1 << 12
WIDE = models.double(f"n, {WIDTH}")
IMAGES = models.double("n, 3, h, w")
HUGE = {"x": ((1, 3, 32, 32), (64, 3, 4096, 4096))}


async def test_the_default_streams_are_fitted_to_the_limit(open_pool, target):
    async with open_pool(WIDE) as pool:
        plan = pool.memory
    assert (plan.streams, plan.limit) == (pool.streams, None)
    assert plan.buffers == 8 * WIDTH * 4 * (1 if target == "cpu" else 2)
    assert plan.total == plan.weights + plan.reserve + plan.streams * plan.per_slot

    limit = plan.total - plan.per_slot // 2
    async with open_pool(WIDE, memory_limit=limit) as pool:
        assert pool.streams == pool.memory.streams == plan.streams - 1
        assert pool.memory.total <= pool.memory.limit == limit
        await assert_all_doubled(pool, [rows(value, 1, WIDTH) for value in range(20)])
    for word in ("weights", "activations", "buffers", "total", "limit", "KiB"):
        assert word in str(pool.memory)

    for options in ({"streams": plan.streams}, {"memory_limit": plan.per_slot}):
        with pytest.raises(ModelError, match=r"(?s)memory_limit.*weights.*activations.*buffers"):
            async with open_pool(WIDE, **{"memory_limit": limit} | options):
                pass


async def test_a_huge_profile_is_refused_with_a_breakdown(open_pool):
    with pytest.raises(ModelError, match=r"(?s)each slot +12.00 GiB.*4 slots.*limit +1.00 GiB"):
        async with open_pool(IMAGES, shapes=HUGE, max_batch=None, streams=4, memory_limit="1 GiB"):
            pass


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt_rtx"], indirect=True)
async def test_a_refusal_allocates_nothing_and_narrower_shapes_fit(open_pool):
    from tests.simulation.tensorrt import serialize

    low, high = HUGE["x"]
    engine = serialize(IMAGES, {"x": (low, low, high)})
    options = {"max_batch": None, "streams": 4, "memory_limit": 1 << 30}
    with pytest.raises(ModelError, match="memory_limit"):
        async with open_pool(engine, **options):
            pass
    assert not [name for name in api().calls if "Alloc" in name or "context" in name]

    async with open_pool(engine, shapes={"x": (low, (2, 3, 64, 64))}, **options) as pool:
        x = np.ones(low, np.float32)
        assert_doubled(await pool.infer(x), x)


@ON_A_GPU
async def test_activations_follow_the_narrowed_shapes(open_pool):
    model, reference = models.exact_matmul(256)
    engine = await anyio.to_thread.run_sync(models.engine, model, 4096)
    x = np.random.default_rng(0).integers(-8, 9, (19, 256)).astype(np.float32)
    sizes = []
    for limit, graphs in ((None, True), ("1 GiB", True), ("1 GiB", False)):
        async with open_pool(engine, memory_limit=limit, graphs=graphs) as pool:
            assert bool(pool.graphs) == graphs
            np.testing.assert_array_equal((await pool.infer(x))["y"], reference(x))
            sizes.append(pool.memory.activations)
    assert sizes[1] == sizes[2] < sizes[0]


async def test_sizes_may_be_written_out():
    given = ["1 GiB", "1.5kib", " 2MB ", "7 B", 1e3, np.int64(5), None]
    assert [checks.size("n", size) for size in given] == [1 << 30, 1536, 2e6, 7, 1000, 5, None]
    for size in ("1", "lots", "1 G", "-1 MB", "0 B", 0, True, 0.5, float("inf"), [1]):
        with pytest.raises(InputError, match="n must be a number of bytes"):
            checks.size("n", size)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
async def test_external_weights_count_on_the_cpu(open_pool, tmp_path):
    path = await anyio.to_thread.run_sync(models.save_with_external_weights, tmp_path, 3)
    async with open_pool(path) as pool:
        assert pool.memory.weights == (await anyio.Path(path).stat()).st_size + 4 * 4 * 4
