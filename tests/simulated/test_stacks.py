"""Other versions of TensorRT, CUDA and Python, other systems, and engines with special needs."""

import asyncio
import itertools
import sys
import types
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import asynctrt
from asynctrt import Buckets, DeviceError, InputError, ModelError, open_pool
from asynctrt.runtime import timer
from asynctrt.runtime.loop import current_loop
from tests import models
from tests.models import D, rows
from tests.pool.checks import assert_all_doubled, assert_doubled, until
from tests.pool.test_padding import MASKED_MEAN
from tests.simulated.test_choice import assert_refused
from tests.simulated.test_faults import warnings_in
from tests.simulated.test_model_files import RANGE
from tests.simulation import tensorrt as simulation
from tests.simulation.install import FLAVOURS, RTX
from tests.simulation.tensorrt import serialize, state

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

CONTEXT, RTX_CONTEXT = 1 << 20, 74 << 20
WIDE = models.double("n, w")


async def assert_served(model, **options):
    async with open_pool(model, device="cuda", **options) as pool:
        await assert_all_doubled(pool, [rows(1), rows(2, 2)])
    return pool


@pytest.mark.parametrize(
    ("simulated", "package"),
    [("tensorrt", "tensorrt-cu12"), ("tensorrt_rtx", "tensorrt-rtx-cu12")],
    indirect=["simulated"],
)
async def test_a_tensorrt_for_a_newer_cuda_is_refused_with_the_command(simulated, package):
    simulated.version, state.starts = 12090, False
    message = f"CUDA 12.9.*`pip install {package}`\n  TensorRT: .*initialization failure"
    for model in (D, serialize(D, RANGE)):
        await assert_refused(DeviceError, message, model)
    with pytest.raises(DeviceError, match=message):
        await asyncio.to_thread(models.engine, D)


async def test_a_refitter_that_cannot_be_made_leaves_the_pool_serving(simulated):
    async with open_pool(D, refittable=True) as pool:
        simulated.faults["createInferRefitter"] = simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        with pytest.raises(ModelError, match=r"cannot refit.*\n.*OUT_OF_MEMORY"):
            await pool.refit({"two": 3.0})
        assert_doubled(await pool.infer(rows(1)), rows(1))


async def test_cuda_python_13_needs_a_driver_for_12_8(simulated, caplog):
    simulated.version, remedy = 12060, 'pip install "cuda-python<13"'
    await assert_refused(DeviceError, f"CUDA 12.6; `{remedy}`", D, device="cuda")
    async with open_pool(D) as pool:
        assert (pool.device, remedy in warnings_in(caplog)[0]) == ("cpu", True)
    for simulated.CUDA_VERSION, simulated.version in ((12090, 12060), (13000, 12080)):
        simulated.calls.clear()
        await assert_served(D)
        assert "cuEventElapsedTime" in simulated.calls


async def test_a_folder_named_tensorrt_is_passed_over(simulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", types.ModuleType("tensorrt"))
    await assert_refused(DeviceError, "is not TensorRT", D, device="cuda")


@pytest.mark.parametrize(("version", "count"), [("11.3.0", 1), ("11.4.0", 0)])
async def test_11_3_is_not_trusted_to_refit(simulated, monkeypatch, caplog, version, count):
    monkeypatch.setattr(simulation, "__version__", version)
    await assert_served(D)
    await assert_served(D, refittable=True)
    assert ["drop the bias" in warning for warning in warnings_in(caplog)] == [True] * count


def heavy(shape, context=CONTEXT):
    """It doubles, and has enough weights for its contexts to be measured."""
    signature = f"(float[{shape}] x) => (float[{shape}] y)"
    body = "one = ReduceMax<keepdims = 0>(ones) twice = Add(x, x) y = Add(twice, one)"
    return models.model(signature, body, ones=np.ones(context // 3, np.float32))


@FLAVOURS
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("n, 4", {}),
        ("n, 4", {"graphs": False}),
        ("n, w", {"buckets": Buckets([2, 4], {"x": 0}), "shapes": {"x": ((1, 1), (4, 4))}}),
    ],
    ids=["graphs", "plain", "buckets"],
)
async def test_the_plan_counts_every_context(simulated, shape, options):
    simulated.context_size = RTX_CONTEXT if state.is_rtx else CONTEXT
    options = {"streams": 2, "max_batch": 4, "memory_limit": "1 GiB", **options}
    async with open_pool(heavy(shape), **options) as pool:
        await assert_all_doubled(pool, [rows(1), rows(2, 3)] * 5)
        contexts = list(simulated.live.values()).count("IExecutionContext")
        counted = pool.memory.contexts
    simulated.context_size += CONTEXT // 4
    async with open_pool(heavy(shape), **options) as pool:
        assert (pool.memory.contexts - counted) * pool.streams == contexts * CONTEXT // 4


@RTX
@pytest.mark.parametrize("kept", [0, 1.25, 2, 4.25, 50])
@pytest.mark.parametrize("model", [D, heavy("n, 4")], ids=["tiny", "heavy"])
async def test_a_limit_holds_whatever_a_closed_pool_has_left(simulated, kept, model):
    """Each slot has two contexts, which are far larger than the model, and may reuse memory."""
    simulated.context_size, simulated.contexts_kept = RTX_CONTEXT, kept
    pool = await assert_served(model, memory_limit=6 * RTX_CONTEXT)
    assert pool.streams == 2


@RTX
async def test_the_plan_has_room_for_the_detour(simulated):
    options = {"axes": {"w": (1, 8)}, "memory_limit": "2 GiB", "buckets": False}
    alone, several = [await assert_served(WIDE, streams=n, **options) for n in (1, 2)]
    assert several.memory.reserve - alone.memory.reserve == RTX_CONTEXT


async def test_a_limit_that_the_graphs_contexts_break_names_the_remedy(simulated):
    simulated.context_size = CONTEXT
    engine = serialize(heavy("n, 4"), {"x": ((1, 4), (8, 4), (8, 4))})
    limit = (await assert_served(engine, graphs=False, streams=1)).memory.total + CONTEXT
    await assert_refused(ModelError, "pass graphs=False", engine, memory_limit=limit)
    await assert_served(engine, memory_limit=limit, graphs=False)


@pytest.mark.parametrize("look", [3, 5, 7])
async def test_memory_that_the_host_takes_meanwhile_is_no_contexts(simulated, look):
    """A Jetson's GPU has the host's memory."""
    simulated.context_size = CONTEXT
    quiet = await assert_served(heavy("n, 4"), graphs=False, streams=1)
    simulated.others_use = itertools.chain([0] * look, itertools.repeat(1 << 30))
    assert (await assert_served(heavy("n, 4"), graphs=False, streams=1)).memory == quiet.memory


@pytest.fixture(params=["10.1.0", "10.12.0", "10.13.0"])
def version(request, simulated, monkeypatch):
    """Before 10.13, the simulation dies where the binding would, and that fails the test."""
    monkeypatch.setattr(simulation, "__version__", request.param)
    state.version = request.param
    return request.param


async def test_shapes_that_do_not_fit_are_refused_on_every_version(version):
    model = models.with_axis_names(models.ADD, None, None)
    ranges = dict.fromkeys("ab", ((1, 2), (4, 8), (4, 8)))
    async with open_pool(serialize(model, ranges), streams=1) as pool:
        with pytest.raises(InputError, match="cannot run on inputs of shapes"):
            await pool.infer({"a": rows(1, 1, 3), "b": rows(2, 1, 4)})
        found = await pool.infer({"a": rows(1), "b": rows(2)})
        assert found["y"].tolist() == (rows(1) + rows(2)).tolist()
    async with open_pool(MASKED_MEAN, axes={"length": (1, 64)}, streams=1) as pool:
        assert (await pool.infer({"x": [[2, 4, 9]], "mask": [[1, 1, 0]]}))["y"].tolist() == [[3]]


@pytest.mark.parametrize("room", [1, 2])
async def test_a_profile_that_finds_no_memory_is_an_error_on_every_version(version, room):
    state.most_contexts = room
    engine = serialize(D, RANGE, {"x": ((3, 4), (4, 4), (4, 4))})
    await assert_refused(DeviceError, "cannot (create|select)", engine, streams=1, graphs=False)


@RTX
async def test_the_tf32_override_is_named_when_no_context_can_be_made(simulated, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    state.most_contexts = 0
    await assert_refused(DeviceError, "unset NVIDIA_TF32_OVERRIDE", D)


async def test_only_a_version_that_can_fail_safely_selects_a_profile_unasked(version, tune):
    tune(heavy_row=1, light_batch=1)
    await assert_served(D)
    assert any(profile for profile, _ in state.launches) == (version == "10.13.0")


@FLAVOURS
@pytest.mark.parametrize("graphs", [True, False])
async def test_an_output_that_is_written_over_an_input_is_served(simulated, graphs):
    await assert_served(serialize(D, RANGE, aliases={"y": "x"}), graphs=graphs)


@pytest.mark.parametrize("profile", [0, 1])
@pytest.mark.parametrize(
    "layout",
    [
        "Two wide channel vectorized row major FP16 format (kCHW2)",
        "Row major FP16 format where column stride % 64 == 0",  # A DLA's.
    ],
)
async def test_every_profiles_format_is_checked(simulated, profile, layout):
    state.formats = {profile: layout}
    with pytest.raises(ModelError, match=r"'x'.*rebuild with linear") as refusal:
        await assert_served(serialize(D, RANGE, {"x": ((3, 4), (4, 4), (4, 4))}))
    assert layout in str(refusal.value)


@pytest.mark.parametrize("has_statistics", [True, False])
async def test_a_stripped_engine_is_refused(simulated, monkeypatch, caplog, has_statistics):
    if not has_statistics:
        monkeypatch.delattr(simulation, "EngineStat")
    await assert_refused(ModelError, "weight-stripped", serialize(D, RANGE, stripped=8))
    await assert_served(serialize(D, RANGE, refittable=True), batching=True)
    assert warnings_in(caplog) == []


async def test_an_engine_for_weight_streaming_must_fit_whole(simulated, caplog):
    engine = serialize(D, RANGE, streamable=3 << 30)
    await assert_served(engine, batching=True)
    simulated.faults["create_execution_context"] = simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    await assert_refused(DeviceError, r"weight streaming.*all 3\.00 GiB", engine)
    await assert_refused(DeviceError, "^cannot create", serialize(D, RANGE))
    assert warnings_in(caplog) == []


async def test_a_dla_engine_runs_without_graphs_or_is_refused_by_name(simulated):
    state.capturable = False
    assert not (await assert_served(serialize(D, RANGE))).graphs
    await assert_refused(ModelError, "layers for a DLA", serialize(D, RANGE, needs_dla=True))


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(int16[n] x) => (float[n] y)", "y = Cast<to = 1>(x)", "'x' has the type int16.*int32"),
        ("(float[n] x) => (uint32[n] y)", "y = Cast<to = 12>(x)", "'y' has the type uint32.*int64"),
        ("(float[n] x) => (float[n] y)", "h = Cast<to = 4>(x) y = Cast<to = 1>(h)", "'h'.*uint16"),
    ],
)
async def test_a_type_that_tensorrt_lacks_is_named(simulated, signature, body, message):
    model = models.model(signature, body)
    await assert_refused(ModelError, f"{message}.*device='cpu'", model, fallback=False)
    async with open_pool(model) as pool:
        assert (await pool.infer([3]))["y"].tolist() == [3]


@pytest.mark.parametrize("holds_work_back", [False, True])
async def test_windows_is_made_to_start_each_launch(simulated, monkeypatch, holds_work_back):
    monkeypatch.setattr("asynctrt.backends.tensorrt.slot.HOLDS_WORK_BACK", holds_work_back)
    async with open_pool(D, streams=1) as pool:
        simulated.calls.clear()
        assert_doubled(await pool.infer(rows(1)), rows(1))
        after_the_launch = simulated.calls[simulated.calls.index("cuEventRecord") + 1]
    assert (after_the_launch == "cuStreamQuery") == holds_work_back


async def test_no_pool_reads_the_clock_that_is_coarse_on_windows():
    root = Path(asynctrt.__file__).parent
    front_ends = ("cli", "server")  # Their limits are whole seconds.
    sources = [p for p in root.rglob("*.py") if p.relative_to(root).parts[0] not in front_ends]
    assert [path for path in sources if "monotonic(" in path.read_text("utf-8")] == []


@pytest.mark.parametrize(("version", "expected"), [((3, 10), [1, -1]), ((3, 11), [])])
async def test_windows_ticks_are_short_while_a_timer_needs_it(monkeypatch, version, expected):
    periods, rings = [], []
    winmm = SimpleNamespace(
        timeBeginPeriod=periods.append, timeEndPeriod=lambda n: periods.append(-n)
    )
    monkeypatch.setattr(timer, "sys", SimpleNamespace(platform="win32", version_info=version))
    monkeypatch.setattr(timer, "ctypes", SimpleNamespace(WinDLL=lambda name: winmm))
    with closing(timer.make_timer(current_loop(), lambda: rings.append(periods[:]))) as made:
        made.set(0)
        await until(lambda: rings)
    assert rings == [expected[:1]]
    await until(lambda: periods == expected)
