"""What TensorRT cannot take runs in ONNX Runtime, and the request is still one request."""

import logging
import threading

import anyio
import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import InputError, ModelError, OverloadedError, PoolClosedError, Tensor
from asynctrt.backends.cpu import CpuBackend
from asynctrt.graph.onnx_file import needing_float64
from tests import models
from tests.models import rows
from tests.pool.checks import answers, assert_as_alone, assert_doubled, until
from tests.pool.conftest import ON_A_GPU

pytestmark = pytest.mark.anyio
SIMULATED = pytest.mark.parametrize("target", ["tensorrt"], indirect=True)


def weights(seed, *shape):
    return np.random.default_rng(seed).integers(-2, 3, shape or (4, 4)).astype("f")


def sandwich(seed=0):
    """TensorRT has no determinant."""
    return models.model(
        "(float[n, 4] x) => (float[n, 4] y, float[n, 4] h)",
        "h = MatMul(x, a) square = Reshape(h, two) d = Det(square) column = Unsqueeze(d, one) "
        "sign = Sign(column) moved = Add(h, sign) y = MatMul(moved, b)",
        a=weights(seed),
        b=weights(seed + 1),
        two=np.int64([-1, 2, 2]),
        one=np.int64([1]),
    )


SANDWICH = sandwich()
FOUND = models.model(
    "(float[n, 4] x) => (int64[2, k] y)",
    "h = MatMul(x, a) r = Relu(h) places = NonZero(r) tiny = Cast<to = 4>(places) "
    "y = Cast<to = 7>(tiny)",
    a=weights(0),
)
MERGED = models.model(
    "(float[n, 4] x, float[n, t, 4] past, bool[1] again) => (float[n, 4] y, float[m, 4] kept)",
    """y, kept = If(again) <
        then_branch = later () => (float[n, 4] a, float[0, 4] none) {
            total = ReduceSum<keepdims = 0>(past, one) both = Add(x, total) a = MatMul(both, w)
            none = Constant<value = float[0, 4] {}>()
        },
        else_branch = first () => (float[n, 4] b, float[n, 4] c) { b = MatMul(x, w) c = Neg(x) }
    >""",
    w=weights(0),
    one=np.int64([1]),
)


def requests(count, each=1):
    return [{"x": weights(seed, each, 4)} for seed in range(count)]


def places(pool):
    return [stage.device.partition(":")[0] for stage in pool.stages]


@pytest.fixture(autouse=True)
def without_the_cuda_provider(monkeypatch):
    monkeypatch.setattr("asynctrt.backends.cuda_provider.suits", lambda _: False)


@pytest.fixture
def held(monkeypatch):
    """An event without which ONNX Runtime's stages do not run."""
    proceed, run = threading.Event(), CpuBackend.run
    proceed.set()
    monkeypatch.setattr(CpuBackend, "run", lambda *own: proceed.wait(30) and run(*own))
    yield proceed
    proceed.set()


@ON_A_GPU
async def test_the_heavy_parts_batch_on_the_gpu(open_pool, caplog):
    async with open_pool(SANDWICH) as pool:
        assert places(pool) == ["cuda", "cpu", "cuda"]
        assert (pool.device, list(pool.outputs), pool.max_batch) == ("cuda:0", ["y", "h"], 8)
        assert ("Det" in pool.stages[1].operators, pool.stages[1].reason) == (
            True,
            "Det: TensorRT refuses it",
        )
        given = [*requests(20), *requests(2, 19)]
        await assert_as_alone(SANDWICH, given, await answers(pool, given))
        assert [bool(stage.batching) for stage in pool.stages[::2]] == [True, True]
        now = pool.statistics()
        assert (now.requests, now.answered, now.request_time.count, now.queued) == (22, 22, 22, 0)
        assert 8 in now.batch_sizes
        assert "ONNX Runtime on cpu" in str(pool)
    assert caplog.text.count("ONNX Runtime runs a part of the model (Det") == 1


@ON_A_GPU
async def test_outputs_of_any_size_follow_a_stage_that_batches(open_pool):
    async with open_pool(FOUND) as pool:
        assert (places(pool), bool(pool.batching)) == (["cuda", "cpu"], True)
        given = [*requests(9), {"x": np.zeros((3, 4), "f")}]
        await assert_as_alone(FOUND, given, await answers(pool, given))


@ON_A_GPU
async def test_it_can_be_forbidden(open_pool):
    for options in ({"fallback": False}, {"refittable": True}):
        with pytest.raises(ModelError, match="Det"):
            async with open_pool(SANDWICH, **options):
                pass
    with pytest.raises(ModelError, match="Det"):
        await anyio.to_thread.run_sync(models.engine, SANDWICH)


@ON_A_GPU
async def test_what_onnx_runtime_refuses_too_is_an_error(open_pool):
    with pytest.raises(ModelError, match="TensorRT cannot read an operator"):
        async with open_pool(models.rowwise("y = Unheard(x)")):
            pass


@ON_A_GPU
async def test_inputs_and_outputs_may_lie_on_the_gpu(open_pool):
    model = models.model(
        "(float[n, 2, 2] x) => (float[n] d, float[n, 2, 2] y)",
        "d = Det(x) y = MatMul(x, w)",
        w=weights(0, 2, 2),
    )
    x = weights(1, 3, 2, 2)
    async with open_pool(model) as pool:
        given = await anyio.to_thread.run_sync(Tensor.from_numpy(x).to, "cuda")
        found = await pool.infer(given, on_device=True)
        assert {own.device for own in found.values()} == {"cuda:0"}
        found = {name: await anyio.to_thread.run_sync(own.numpy) for name, own in found.items()}
        await assert_as_alone(model, [{"x": x}], [found])
        assert list(await pool.infer(x, outputs=["d"])) == ["d"]


@SIMULATED
async def test_what_only_a_gpu_needs_stays_there(open_pool, monkeypatch):
    from asynctrt.pool.stage import OpenStage

    kinds, admit = [], OpenStage.admit
    monkeypatch.setattr(
        OpenStage, "admit", lambda s, feed: kinds.extend(map(type, feed.values())) or admit(s, feed)
    )
    model = models.rowwise(
        "h = MatMul(x, a) g = MatMul(x, b) s = Reshape(g, two) d = Det(s) c = Unsqueeze(d, one) "
        "k = MatMul(c, w) y = Add(h, k)",
        w=weights(2, 1, 4),
        a=weights(0),
        b=weights(1),
        two=np.int64([-1, 2, 2]),
        one=np.int64([1]),
    )
    async with open_pool(model) as pool:
        await assert_as_alone(model, requests(1), await answers(pool, requests(1)))
    assert kinds.count(Tensor) == 1


@ON_A_GPU
async def test_a_map_keeps_its_order_and_may_reuse_a_buffer(open_pool):
    given, buffer = requests(150), np.empty((1, 4), "f")

    def items():
        for request in given:
            buffer[...] = request["x"]
            yield buffer
        yield np.ones((1, 5), "f")

    async with open_pool(SANDWICH) as pool, pool.map(items(), return_exceptions=True) as results:
        *found, refused = [result async for result in results]
    await assert_as_alone(SANDWICH, given, found)
    assert isinstance(refused, InputError)


@SIMULATED
async def test_a_request_ends_once_in_whichever_stage_it_is(open_pool, held, advance):
    async with open_pool(SANDWICH) as pool:
        held.clear()
        late, left, kept = (
            pool.submit(rows(1), timeout=50),
            pool.submit(rows(2)),
            pool.submit(rows(3)),
        )
        await until(lambda: pool.statistics().batches > 1)
        assert (left.cancel(), left.cancel()) == (True, False)
        advance(60)
        with pytest.raises(TimeoutError):
            await late.result()
        await left.consumed()
        held.set()
        assert list(await kept.result()) == ["y", "h"]
        with pytest.raises(InputError, match="got shape"):
            pool.submit(rows(1, 1, 5))
        now = pool.statistics()
    assert (now.requests, now.answered, now.cancelled, now.timed_out, now.invalid) == (
        3,
        1,
        1,
        1,
        1,
    )


@SIMULATED
async def test_priorities_hold_in_a_later_stage(open_pool, held, tune):
    tune(fallback_streams=1)
    async with open_pool(FOUND) as pool:
        held.clear()
        pending = [pool.submit(rows(n), priority=n == 9) for n in range(10)]
        await until(lambda: (now := pool.statistics()).queued == 8 and now.batches > 3)
        held.set()
        await pending[-1].result()
        assert pool.statistics().answered < 9


@SIMULATED
async def test_a_slow_stage_holds_back_those_before_it(open_pool, held, tune):
    tune(backlog_requests=10)
    async with open_pool(FOUND, streams=1, max_queue=100) as pool:
        held.clear()
        pending = [pool.submit(rows(n)) for n in range(100)]
        with pytest.raises(OverloadedError):
            pool.submit(rows(0))
        await until(lambda: pool.statistics().in_flight == 2 and pool.statistics().batches > 3)
        await anyio.sleep(0.05)
        assert pool.statistics().rows < 40
        held.set()
        for request in pending:
            await request.result()


@SIMULATED
async def test_closing_finishes_or_fails_every_request(open_pool):
    async with open_pool(SANDWICH) as pool:
        pending = [pool.submit(request) for request in requests(30)]
    await assert_as_alone(SANDWICH, requests(30), [await own.result() for own in pending])
    with pytest.raises(KeyError):  # noqa: PT012
        async with open_pool(SANDWICH) as pool:
            request = pool.submit(rows(1))
            raise KeyError
    with pytest.raises(PoolClosedError):
        await request.result()
    assert pool.health.state == "closed"


@ON_A_GPU
async def test_a_swap_replaces_every_stage_under_load(open_pool):
    plain = models.model(
        "(float[n, 4] x) => (float[n, 4] y, float[n, 4] h)", "y = Neg(x) h = Abs(x)"
    )
    async with open_pool(plain) as pool:
        for model, count in ((SANDWICH, 3), (sandwich(5), 3), (plain, 1)):
            pending = [pool.submit(request) for request in requests(20)]
            await pool.swap(model)
            assert [await own.result() for own in pending]
            await assert_as_alone(model, requests(9), await answers(pool, requests(9)))
            assert len(pool.stages) == count
        with pytest.raises(ModelError, match="its outputs are"):
            await pool.swap(FOUND)
        assert (pool.statistics().swaps, pool.statistics().answered) == (3, 87)


@SIMULATED
async def test_a_memory_limit_is_for_all_the_stages(open_pool):
    async with open_pool(SANDWICH) as pool:
        limit = pool.memory.total - 1
    async with open_pool(SANDWICH, memory_limit=limit) as pool:
        assert pool.memory.total <= pool.memory.limit == limit


@SIMULATED
async def test_the_cache_remembers_the_stages(open_pool, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for _ in range(2):
        caplog.clear()
        async with open_pool(SANDWICH, cache=tmp_path) as pool:
            await assert_as_alone(SANDWICH, requests(2), await answers(pool, requests(2)))
    assert ("Building" in caplog.text, "Looking" in caplog.text) == (False, False)


@ON_A_GPU
async def test_each_branch_of_a_flag_is_an_engine_that_batches(open_pool):
    given = [
        request | {"past": weights(n, n % 2, 5 * (n % 2), 4), "again": np.array([n % 2], bool)}
        for n, request in enumerate(requests(12))
    ]
    async with open_pool(MERGED) as pool:
        await assert_as_alone(MERGED, given, await answers(pool, given))
        assert [(s.runtime, bool(s.batching)) for s in pool.stages] == [("TensorRT", True)] * 2


async def test_text_sequences_and_maps(open_pool):
    model = models.model(
        "(string[n] words, seq(float[m]) parts) "
        "=> (string[n] same, seq(float[m]) more, float[k] y)",
        "same = Identity(words) x = ConcatFromSequence<axis = 0>(parts) y = Neg(x) "
        "more = SequenceInsert(parts, y)",
    )
    parts = [np.float32([1, 2]), np.float32([3])]
    async with open_pool(model) as pool:
        for words in (["é", "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"], object)):
            found = await pool.infer({"words": words, "parts": parts})
            assert (found["same"].tolist(), found["same"].dtype) == (["é", "b"], object)
            assert [own.tolist() for own in found["more"]] == [[1, 2], [3], [-1, -2, -3]]
        for words, problem in (([1], "takes str or bytes, not int"), ([b"\xff"], "UTF-8")):
            with pytest.raises(InputError, match=problem):
                await pool.infer({"words": words, "parts": parts})


@ON_A_GPU
async def test_float64_keeps_its_digits(open_pool):
    model = models.model(
        "(double[n, 4] x) => (double[n, 4] since, float[n, 4] y)",
        "since = Sub(x, start) h = Cast<to = 1>(since) y = MatMul(h, w)",
        start=np.float64([1.7e9]),
        w=weights(0),
    )
    given = [{"x": 1.7e9 + np.float64([[0, 1, 2, 3]])}]
    async with open_pool(model) as pool:
        await assert_as_alone(model, given, await answers(pool, given))
        assert places(pool) == ["cpu", "cuda"]
    with pytest.raises(ModelError, match=r"'x' .* is float64"):
        await anyio.to_thread.run_sync(models.engine, model)


def test_float64_that_is_only_cast_to_float32_loses_nothing():
    model = models.model(
        "(double[n] x, double[n] z) => (float[n] y, int64[n] w)",
        "y = Cast<to = 1>(x) w = Cast<to = 7>(z)",
    )
    assert needing_float64(onnx.load_from_string(model)) == ["z"]


@pytest.mark.parametrize("target", ["tensorrt_rtx"], indirect=True)
async def test_what_tensorrt_gets_wrong_falls_back(open_pool):
    from tests.simulated.test_checking import EXACT, WIDE, spoil

    spoil(lambda context, captured, y: y.shape[1] == 7)
    async with open_pool(WIDE, **EXACT) as pool:
        given = [rows(n, 1, 7) for n in range(3)]
        for x, found in zip(given, await answers(pool, given), strict=True):
            assert_doubled(found, x)
    spoil()
    async with open_pool(models.D) as pool:
        assert_doubled(await pool.infer(rows(1)), rows(1))
        assert [(s.device, "gets it wrong" in s.reason) for s in pool.stages] == [("cpu", True)]


@SIMULATED
async def test_threads_and_sessions_get_stages_too(target):
    def run():
        with asynctrt.open_blocking(SANDWICH) as pool, pool.map(requests(40)) as results:
            return [*results, pool.infer(requests(1)[0])], places(pool)

    found, where = await anyio.to_thread.run_sync(run)
    await assert_as_alone(SANDWICH, requests(40) + requests(1), found)
    assert where == ["cuda", "cpu", "cuda"]
