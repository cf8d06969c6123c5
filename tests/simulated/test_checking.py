"""No kernel serves until it has matched ONNX Runtime."""

import hashlib

import anyio
import numpy as np
import pytest

from asynctrt import Buckets, ModelError, open_pool
from asynctrt.backends.cpu import CpuBackend
from asynctrt.checking.exercises import exercise
from asynctrt.checking.expected import Expected
from asynctrt.graph.models import read
from asynctrt.options import Options
from asynctrt.planning.candidates import plans
from tests import models
from tests.models import D, rows
from tests.pool.checks import answers, assert_as_alone, assert_doubled
from tests.pool.test_batch_axes import FREEABLE
from tests.pool.test_padding import MASKED_MEAN, RANGE
from tests.simulation.install import FLAVOURS, RTX
from tests.simulation.tensorrt import state
from tests.step_models import at_opset

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

WIDE, EXACT = models.double("n, w"), {"axes": {"w": (2, 64)}, "buckets": False, "max_batch": 4}


def spoil(when=lambda context, captured, y: True, by=1.0):
    def tamper(context, captured, outputs):
        for y in outputs.values():
            if when(context, captured, y):
                y[-1] += by * np.abs(y[-1]).max()

    state.tamper = tamper


def builds(simulated):
    return simulated.calls.count("build_serialized_network")


@pytest.fixture
def reference_runs(monkeypatch):
    runs, run = [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda s, a, v: runs.append(a[0].shape) or run(s, a, v))
    return runs


@FLAVOURS
@pytest.mark.parametrize(
    "when",
    [lambda *_: True, lambda _, captured, y: captured and len(y) == 8],
    ids=["always", "in one graph"],
)
async def test_a_wrong_engine_is_refused(simulated, when):
    spoil(when)
    with pytest.raises(
        ModelError, match=r"wrong for inputs of shapes.*'y' is \d+% off.*check=False"
    ):
        async with open_pool(D, max_batch=8, fallback=False):
            pass
    async with open_pool(D, max_batch=8, check=False):
        pass


async def test_louder_samples_follow_those_that_give_a_constant(simulated):
    model = models.rowwise("y = Max(x, floor)", floor=np.float32(2))
    spoil(lambda context, captured, y: y.max() > 2)
    with pytest.raises(ModelError, match="wrong for inputs"):
        async with open_pool(model, fallback=False):
            pass


async def test_the_first_wrong_tensor_is_named(simulated):
    spoil()
    with pytest.raises(ModelError, match="first tensor that goes wrong, 'twice', from the Mul"):
        async with open_pool(D, fallback=False):
            pass


@FLAVOURS
async def test_two_rows_fill_each_batch_and_a_cached_open_runs_none(
    simulated, reference_runs, tmp_path
):
    for _ in range(2):
        async with open_pool(D, cache=tmp_path) as pool:
            assert_doubled(await pool.infer(rows(1, 3)), rows(1, 3))
        assert reference_runs == [(2, 4)]


async def test_a_rewrite_that_goes_wrong_is_undone_and_that_is_remembered(
    simulated, reference_runs, tmp_path
):
    spoil(lambda context, captured, y: len(y) > 1)
    model = FREEABLE["flattened"]
    for _ in range(2):
        reference_runs.clear()
        async with open_pool(model, cache=tmp_path) as pool:
            assert pool.max_batch == 1
            given = {n: np.ones(spec.opt_shape, spec.dtype) for n, spec in pool.inputs.items()}
            await assert_as_alone(model, [given], [await pool.infer(given)])
    assert (reference_runs, builds(simulated)) == ([], 3)


@RTX
async def test_another_order_of_compiling_is_tried(simulated, caplog):
    firsts = {}
    spoil(lambda context, captured, y: firsts.setdefault(context._kernels, y.shape[1]) < y.shape[1])
    options = {"axes": {"w": (1, 8, 16)}, "buckets": Buckets([8, 16], {"x": 0})}
    async with open_pool(WIDE, **options) as pool:
        assert_doubled(await pool.infer(rows(1, 2, 15)), rows(1, 2, 15))
    assert "largest shapes first" in caplog.text


@FLAVOURS
async def test_padded_lengths_are_fixed_if_free_ones_go_wrong(simulated, caplog):
    spoil(lambda context, *_: context._engine.num_optimization_profiles == 1)
    given = [{"x": rows(1, 2, n), "mask": np.ones((2, n), "f")} for n in (1, 16, 30)]
    async with open_pool(MASKED_MEAN, axes=RANGE, max_batch=4) as pool:
        await assert_as_alone(MASKED_MEAN, given, await answers(pool, given))
    assert "a profile for each padded length" in caplog.text


async def test_fp16_that_overflows_gives_way_to_float32(simulated, caplog):
    model = models.rowwise("a = MatMul(x, w) y = MatMul(a, w)", w=np.eye(4, dtype="f") * 1e3)
    with np.errstate(all="ignore"):
        async with open_pool(model, precision="fp16") as pool:
            assert (pool.max_batch, (await pool.infer(rows(1)))["y"][0, 0]) == (
                128,
                rows(1)[0, 0] * 1e6,
            )
    assert "the export's own precision" in caplog.text


@pytest.mark.parametrize(("gain", "opens"), [(1, False), (300, True)])
@pytest.mark.parametrize("opset", [19, 22])
async def test_the_models_sensitivity_says_what_is_rounding(simulated, gain, opens, opset):
    pytest.importorskip("onnxruntime", "1.23" if opset > 21 else None)
    w = np.random.default_rng(0).normal(size=(4, 4)).astype("f")
    model = models.rowwise(
        "a = MatMul(x, w) b = Mul(a, gain) y = Sin(b)", w=w, gain=np.float32(gain)
    )
    spoil(by=0.05)
    try:
        async with open_pool(at_opset(opset, model), batching=False, fallback=False):
            assert opens
    except ModelError:
        assert not opens


@RTX
async def test_a_new_shape_is_checked_once_before_it_serves(simulated, reference_runs):
    spoil(lambda context, captured, y: y.shape in [(4, 5), (1, 7)])
    async with open_pool(WIDE, streams=1, fallback=False, **EXACT) as pool:
        reference_runs.clear()
        for _ in range(3):
            assert_doubled(await pool.infer(rows(1, 1, 6)), rows(1, 1, 6))
        assert reference_runs == [(2, 6)]
        given = [rows(n, 1, 5) for n in range(4)]
        for x, found in zip(given, await answers(pool, given), strict=True):
            assert_doubled(found, x)
        for _ in range(2):
            with pytest.raises(ModelError, match=r"wrong for inputs of shapes \(\(1, 7\),\)"):
                await pool.infer(rows(1, 1, 7))


@FLAVOURS
async def test_a_built_engine_is_checked_by_its_sketch(simulated, reference_runs):
    engine = await anyio.to_thread.run_sync(lambda: models.engine(MASKED_MEAN, 8, axes=RANGE))
    reference_runs.clear()
    async with open_pool(engine, cache=False):
        assert reference_runs == []
    spoil(lambda context, captured, y: len(y) == 4)
    with pytest.raises(ModelError, match=r"shapes \(\(4, 16\).*Open the ONNX model instead"):
        async with open_pool(engine, cache=False):
            pass


async def test_a_graph_that_onnx_runtime_cannot_load_is_served_with_a_warning(
    simulated, monkeypatch, caplog
):
    def refuse(*_):
        raise ModelError("no kernel for it")

    monkeypatch.setattr(CpuBackend, "_load", refuse)
    async with open_pool(D) as pool:
        assert_doubled(await pool.infer(rows(1)), rows(1))
    assert caplog.text.count("checked no further, because no kernel for it") == 1


def test_samples_and_sketches_never_change(anyio_backend):
    """Engines that users have built depend on both."""
    model = models.model(
        "(float[n, 3, 50, 60] x, uint8[n, 9] b, int64[n, 9] ids, bool[n, 9] m) => (float[n, 9] y)",
        "y = Gather(table, ids)",
        table=np.zeros(100, "f"),
    )
    profiles = next(plans(read(model), Options.of())).profiles
    arrays = [a for seed in (0, 1) for a in exercise(profiles, profiles.widest.tuned(2), seed)]
    assert (arrays[2].min() >= 0, arrays[2].max() < 100, len(np.unique(arrays[2])) > 9) == (
        True,
    ) * 3
    assert (
        hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16] == "2b908448fa2256c2"
    )
    assert Expected.of(arrays[0]).sketch().rows[1][:3] == pytest.approx(
        (-33.243, -0.79886, -2.5138), 1e-3
    )
