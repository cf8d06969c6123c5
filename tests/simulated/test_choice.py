"""Which device and which TensorRT a pool gets, and what it says of them."""

import pytest

from asynctrt import DeviceError, InputError, ModelError, open_pool
from tests import models
from tests.models import D, rows
from tests.pool.checks import assert_doubled
from tests.simulated.test_faults import warnings_in

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def engine(simulated):
    from tests.simulation.tensorrt import serialize

    return serialize(models.double("n, w"), {"x": ((1, 2), (4, 4), (16, 8))})


async def assert_refused(error, message, model, **options):
    with pytest.raises(error, match=message):
        async with open_pool(model, **options):
            pass


async def test_auto_takes_the_gpu_silently(simulated, caplog):
    async with open_pool(D) as pool:
        assert (pool.device, pool.device_name) == ("cuda:0", "Simulated GPU, tensorrt 10.16.1")
        assert (pool.streams, pool.max_batch) == (4, 128)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("simulated", "gpus", "reason"),
    [
        ("tensorrt", 0, "CUDA_ERROR_NO_DEVICE"),
        (None, 1, "no usable TensorRT"),
        ("tensorrt_lean", 1, "cannot build ONNX"),
    ],
    indirect=["simulated"],
)
async def test_only_auto_falls_back_to_the_cpu(simulated, gpus, reason, caplog):
    simulated.device_count = gpus
    async with open_pool(D) as pool:
        assert pool.device == "cpu"
        assert_doubled(await pool.infer(rows(1)), rows(1))
    (warning,) = warnings_in(caplog)
    assert reason in warning
    assert "device='cpu'" not in warning
    await assert_refused(DeviceError, reason, D, device="cuda")


async def test_an_engine_never_runs_on_the_cpu(simulated, engine):
    simulated.device_count = 0
    await assert_refused(DeviceError, "NO_DEVICE.*CUDA_VISIBLE_DEVICES$", engine)
    await assert_refused(ModelError, "only on a GPU", engine, device="cpu")


@pytest.mark.parametrize("simulated", ["tensorrt", "tensorrt_rtx", "tensorrt_lean"], indirect=True)
async def test_an_engine_from_bytes_or_a_path(engine, tmp_path):
    (tmp_path / "plan").write_bytes(engine)
    for model in (engine, tmp_path / "plan"):
        async with open_pool(model, batching=True) as pool:
            assert (pool.inputs["x"].max_shape, pool.max_batch) == ((16, 8), 16)
            assert_doubled(await pool.infer(rows(1, 40)), rows(1, 40))


async def test_shapes_narrow_an_engine_but_cannot_widen_it(engine):
    async with open_pool(engine, shapes={"x": ((1, 5), (8, 6))}, max_batch=2) as pool:
        assert (pool.inputs["x"].opt_shape, pool.max_batch) == ((2, 5), 2)
        with pytest.raises(InputError, match=r"\(1\.\.2, 5\.\.6\)"):
            await pool.infer(rows(1, width=7))
    wider = {"x": ((1, 2), (8, 9))}
    await assert_refused(ModelError, r"built for \(1\.\.16, 2\.\.8\)", engine, shapes=wider)


@pytest.mark.parametrize(
    ("simulated", "capability", "count"),
    [("tensorrt_rtx", (9, 0), 1), ("tensorrt_rtx", (8, 9), 0), ("tensorrt", (9, 0), 0)],
    indirect=["simulated"],
)
async def test_rtx_outside_its_support_matrix_warns_once(simulated, capability, count, caplog):
    simulated.capability = capability
    for _ in range(2):
        async with open_pool(D, max_batch=2):
            pass
    assert ["support matrix" in warning for warning in warnings_in(caplog)] == [True] * count


async def test_a_tensorrt_that_is_too_old_or_misnamed(simulated, monkeypatch):
    monkeypatch.setattr("tests.simulation.tensorrt.__version__", "10.0.1")
    await assert_refused(DeviceError, r"10\.0\.1 is too old; install 10\.1", D, device="cuda")
    monkeypatch.setenv("ASYNCTRT_TENSORRT", "os")
    await assert_refused(DeviceError, "ASYNCTRT_TENSORRT is 'os'", D, device="cuda")
