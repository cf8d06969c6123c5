"""Profiles, shape tensors, outputs of data-dependent size, and odd tensors."""

import anyio
import ml_dtypes
import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import DeviceError, InputError, ModelError
from tests import models
from tests.foreign import on_gpu, values
from tests.models import RESHAPE, RESHAPE_RANGE, rows
from tests.pool.checks import answers, assert_all_doubled, assert_as_alone, assert_doubled
from tests.pool.conftest import ON_A_GPU
from tests.simulation import tensorrt as simulation

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

GRAPHS = pytest.mark.parametrize("graphs", [True, False])
SIMULATED = pytest.mark.parametrize("target", ["tensorrt", "tensorrt_rtx"], indirect=True)
NOT_ON_RTX_HARDWARE = pytest.mark.parametrize("target", ["cpu", "tensorrt"], indirect=True)

WIDE = models.double("n, w")
PROFILES = [
    {"x": ((1, 2), (1, 4), (1, 4))},
    {"x": ((4, 2), (16, 4), (16, 8))},
    {"x": ((1, 20), (2, 30), (2, 30))},
]
TILE = models.model("(float[n, 4] x, int64[2] s) => (float[n, w] y)", "y = Tile(x, s)")


async def test_each_shape_has_the_rows_of_its_own_profiles(open_pool):
    async with open_pool(WIDE, profiles=PROFILES, max_batch=None, streams=2) as pool:
        assert (pool.inputs["x"].max_shape, pool.max_batch) == ((16, 30), 16)
        assert [profile["x"].max_shape for profile in pool.profiles] == [(1, 4), (16, 8), (2, 30)]
        arrays = [rows(v, count, w) for v, count in enumerate((1, 2, 3, 40)) for w in (3, 4, 7, 25)]
        await assert_all_doubled(pool, arrays)
        for x in arrays:
            assert_doubled(await pool.infer(x), x)
        with pytest.raises(
            InputError, match=r"\(1, 12\) fits no one profile.*\(1\.\.2, 20\.\.30\)"
        ):
            pool.submit(rows(0, 1, 12))


async def test_max_batch_leaves_out_a_profile_of_onnx_that_needs_more_rows(open_pool):
    async with open_pool(WIDE, profiles=PROFILES, max_batch=2, streams=1) as pool:
        assert [profile["x"].max_shape for profile in pool.profiles] == [(1, 4), (2, 30)]
        await assert_all_doubled(pool, [rows(1, 1, 3), rows(2, 5, 22)])


@SIMULATED
@GRAPHS
async def test_a_batch_takes_the_profile_that_is_tuned_nearest(open_pool, graphs):
    small, large = {"x": ((1, 1), (1, 4), (8, 64))}, {"x": ((1, 1), (8, 64), (8, 64))}
    engine = await anyio.to_thread.run_sync(lambda: models.engine(WIDE, profiles=[large, small]))
    async with open_pool(engine, graphs=graphs, buckets=False) as pool:
        for shape, profile in (((1, 4), 1), ((2, 5), 1), ((8, 64), 0), ((4, 50), 0)):
            assert_doubled(await pool.infer(rows(1, *shape)), rows(1, *shape))
            assert simulation.state.launches[-1] == (profile, shape)


@ON_A_GPU
async def test_narrowing_an_engine_leaves_out_the_profiles_outside(open_pool):
    engine = await anyio.to_thread.run_sync(lambda: models.engine(WIDE, profiles=PROFILES))
    async with open_pool(engine, shapes={"x": ((1, 6), (8, 25))}, streams=1) as pool:
        assert [(p["x"].min_shape, p["x"].max_shape) for p in pool.profiles] == [
            ((4, 6), (8, 8)),
            ((1, 20), (2, 25)),
        ]
        await assert_all_doubled(pool, [rows(1, 1, 6), rows(2, 5, 22)])
    for options, message in (
        ({"shapes": {"x": ((1, 10), (1, 12))}}, "between the engine's profiles"),
        ({"precision": "fp16"}, "built already"),
    ):
        with pytest.raises(ModelError, match=message):
            async with open_pool(engine, **options):
                pass


@GRAPHS
async def test_a_shape_tensor_reshapes(open_pool, graphs):
    x = np.arange(6, dtype=np.float32)
    async with open_pool(RESHAPE, shapes=RESHAPE_RANGE, graphs=graphs, streams=1) as pool:
        assert (pool.inputs["s"].max_shape, pool.inputs["s"].max_values) == ((2,), (6, 6))
        for shape in ([2, 3], [3, 2], [2, 3]):
            outputs = await pool.infer({"x": x, "s": shape})
            np.testing.assert_array_equal(outputs["y"], x.reshape(shape), strict=True)
        for bad, message in (([4, 2], "cannot run"), ([7, 1], r"outside \(1\.\.6"), ([6], "shape")):
            with pytest.raises(InputError, match=message):
                await pool.infer({"x": x, "s": bad})
        assert (await pool.infer({"x": x, "s": [6, 1]}))["y"].shape == (6, 1)
        assert pool.statistics().graph_batches == (2 if pool.graphs else 0)


@GRAPHS
async def test_only_requests_with_equal_values_share_a_batch(open_pool, graphs):
    profiles = [{"s": ((1, 1), (1, 2), (1, 4))}, {"s": ((1, 1), (1, 3), (1, 4))}]
    async with open_pool(TILE, profiles=profiles, graphs=graphs, streams=1) as pool:
        assert pool.batching
        cases = [(rows(value), [1, 1 + value % 3]) for value in range(24)]
        requests = [pool.submit({"x": x, "s": s}) for x, s in cases]
        for request, (x, s) in zip(requests, cases, strict=True):
            np.testing.assert_array_equal((await request.result())["y"], np.tile(x, s))
        assert pool.statistics().batches == 3


@ON_A_GPU
async def test_an_engines_shape_tensor_needs_no_options_and_stays_on_the_host(open_pool):
    engine = await anyio.to_thread.run_sync(lambda: models.engine(RESHAPE, shapes=RESHAPE_RANGE))
    x = on_gpu(np.arange(6, dtype=np.float32))
    async with open_pool(engine, streams=1) as pool:
        outputs = await pool.infer({"x": x, "s": np.int32([3, 2])}, on_device=True)
        assert values(outputs["y"]).tolist() == [[0, 1], [2, 3], [4, 5]]
        with pytest.raises(InputError, match="'s' is a shape tensor"):
            pool.submit({"x": x, "s": on_gpu(np.int64([3, 2]))})


@NOT_ON_RTX_HARDWARE
async def test_an_output_whose_size_depends_on_the_data(open_pool):
    async with open_pool(models.NON_ZERO, max_batch=500, streams=1) as pool:
        assert not pool.batching
        assert not pool.graphs
        for x in ([0, 3, 0, 5], [0] * 4, [1] * 4, [1] * 500, [0, 3, 0, 5]):
            expected = np.array(np.nonzero(x))
            np.testing.assert_array_equal((await pool.infer(x))["y"], expected, strict=True)
            kept = (await pool.infer(x, on_device=True))["y"]
            np.testing.assert_array_equal(values(kept), expected, strict=True)


@SIMULATED
async def test_an_output_that_cannot_grow_fails_its_request_alone(open_pool):
    async with open_pool(models.NON_ZERO, max_batch=500, streams=1, check=False) as pool:
        driver = simulation.state.driver
        driver.faults["cuMemAlloc"] = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        with pytest.raises(DeviceError, match=r"cuMemAlloc.*OUT_OF_MEMORY"):
            await pool.infer([1] * 500)
        driver.faults.clear()
        assert (await pool.infer([0, 1]))["y"].tolist() == [[1]]
    with pytest.raises(ModelError, match="'y' depends on the inputs' values"):
        async with open_pool(models.NON_ZERO, batching=True):
            pass


@GRAPHS
async def test_an_empty_past(open_pool, graphs):
    grow = models.model(
        "(float[1, t, 4] past, float[1, 1, 4] x) => (float[1, u, 4] y)",
        "y = Concat<axis = 1>(past, x)",
    )
    shapes = {"past": ((1, 0, 4), (1, 0, 4), (1, 3, 4))}
    async with open_pool(grow, shapes=shapes, graphs=graphs, streams=1) as pool:
        past = np.empty((1, 0, 4), np.float32)
        for step in range(4):
            past = (await pool.infer({"past": past, "x": rows(step)[None]}))["y"]
            np.testing.assert_array_equal(past[0], np.vstack(list(map(rows, range(step + 1)))))


async def test_scalars_in_and_out(open_pool):
    scale = models.model(
        "(float[n, 4] x, float k) => (float y)", "p = Mul(x, k) y = ReduceSum<keepdims = 0>(p)"
    )
    async with open_pool(scale, streams=1) as pool:
        y = (await pool.infer({"x": rows(0, 2), "k": 0.5}))["y"]
    assert (y.shape, y) == ((), 14)


async def test_fp8_in_and_out(open_pool, target):
    fp8, one = ml_dtypes.float8_e4m3fn, np.float32(1)
    x = np.float32([[0.5, -2, 448, 0]])
    quantize = models.rowwise(
        "y = QuantizeLinear(x, one, zero)", "float8e4m3fn[n, 4]", one=one, zero=np.zeros((), fp8)
    )
    async with open_pool(quantize, streams=1) as pool:
        y = (await pool.infer(x))["y"]
    np.testing.assert_array_equal(y, x.astype(fp8), strict=True)

    if target == "gpu" and "tensorrt_rtx 1.4" in pool.device_name:
        return  # That release builds no 8-bit input but uint8.
    back = models.model(
        "(float8e4m3fn[n, 4] x) => (float[n, 4] y)", "y = DequantizeLinear(x, one)", one=one
    )
    async with open_pool(back, streams=1) as pool:
        for given in (y, x):
            np.testing.assert_array_equal((await pool.infer(given))["y"], x)
        with pytest.raises(InputError, match="overflows"):
            pool.submit(x * 2)


async def test_two_axes_called_question_mark_may_differ(open_pool):
    shapes = {"x": ((1, 3, 48, 192), (2, 3, 48, 192))}
    async with open_pool(models.UNNAMED_AXES, shapes=shapes, streams=1) as pool:
        x = np.ones((1, 3, 48, 192), np.float32)
        assert_doubled(await pool.infer(x), x)


async def test_fp16_keeps_the_input_and_output_types(open_pool, target):
    async with open_pool(models.D, precision="fp16", streams=1) as pool:
        x = np.float32([[1, 2, 3, 4097]])
        y = (await pool.infer(x))["y"]
    assert y.dtype == pool.inputs["x"].dtype == np.float32
    assert y[0, :3].tolist() == [3, 5, 7]
    if target != "gpu":  # TensorRT may fuse the casts away.
        assert y[0, 3] == (8195 if target == "cpu" else 8192)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=str)
async def test_external_weights_are_found_beside_the_model(open_pool, tmp_path, options):
    path = await anyio.to_thread.run_sync(models.save_with_external_weights, tmp_path, 3)
    async with open_pool(path, streams=1, **options) as pool:
        np.testing.assert_array_equal((await pool.infer(rows(0)))["y"], 3 * rows(0))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin"):
        async with open_pool(path, **options):
            pass


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
async def test_a_cache_that_the_engine_updates_in_place(graphs):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 24]>
        m (float[n, 2, 8, 4] past, float[n, 2, 1, 4] new, int64[n] at) => (float[n, 2, 8, 4] y)
        { y = TensorScatter<axis = -2>(past, new, at) }
    """).SerializeToString()
    past = np.arange(64, dtype="f4").reshape(1, 2, 8, 4)
    given = [{"past": past + n, "new": -past[:, :, :1], "at": np.int64([n])} for n in range(8)]
    async with asynctrt.open_pool(model, device="cuda", graphs=graphs, max_batch=4) as pool:
        await assert_as_alone(model, given, await answers(pool, given))
