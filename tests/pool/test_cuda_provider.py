"""A stage that falls back runs on ONNX Runtime's CUDA provider, and its tensors stay on the GPU."""

import anyio
import numpy as np
import onnxruntime
import pytest

from asynctrt import InputError, Tensor
from asynctrt.backends.cuda_provider import CUDA
from asynctrt.pool.routed import Routed
from asynctrt.pool.stage import OpenStage
from tests import models
from tests.pool.checks import answers, assert_as_alone
from tests.pool.conftest import ON_A_GPU
from tests.pool.test_stages import FOUND, SANDWICH, SIMULATED, places, requests, weights
from tests.simulation import cuda_provider

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def provider(target, monkeypatch):
    if target != "gpu":
        cuda_provider.install(monkeypatch)
    elif CUDA not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")


async def on_the_gpu(array):
    return await anyio.to_thread.run_sync(Tensor.from_numpy(array).to, "cuda")


@ON_A_GPU
async def test_no_tensor_between_its_stages_visits_the_host(open_pool, monkeypatch):
    kinds, admit = [], OpenStage.admit

    def noting(stage, feed):
        kinds.extend(type(value) for name, value in feed.items() if name != "x")
        return admit(stage, feed)

    monkeypatch.setattr(OpenStage, "admit", noting)
    monkeypatch.setattr(Routed, "_move", None)
    async with open_pool(SANDWICH) as pool:
        assert places(pool) == ["cuda"] * 3
        assert [stage.runtime for stage in pool.stages] == ["TensorRT", "ONNX Runtime", "TensorRT"]
        given = [*requests(20), *requests(2, 19)]
        wanted = await anyio.to_thread.run_sync(models.alone, SANDWICH, given)
        for pending, own in zip(
            [pool.submit(x, outputs=["y"]) for x in given], wanted, strict=True
        ):
            np.testing.assert_array_equal((await pending.result())["y"], own["y"], strict=True)
    assert set(kinds) == {Tensor}


@ON_A_GPU
async def test_outputs_of_any_size_may_be_downloaded_or_kept(open_pool):
    given = [*requests(9), {"x": np.zeros((3, 4), "f")}]
    async with open_pool(FOUND) as pool:
        assert (places(pool), bool(pool.batching)) == (["cuda", "cuda"], True)
        await assert_as_alone(FOUND, given, await answers(pool, given))
        kept = [(await pool.infer(inputs, on_device=True))["y"] for inputs in given]
    assert {tensor.device for tensor in kept} == {"cuda:0"}
    found = [{"y": await anyio.to_thread.run_sync(tensor.numpy)} for tensor in kept]
    await assert_as_alone(FOUND, given, found)


@ON_A_GPU
@pytest.mark.parametrize("rows", ["n", 3])
async def test_a_batch_mixes_host_and_gpu_inputs_and_a_bad_index_fails_alone(open_pool, rows):
    """TensorRT has no doubles, and the provider would answer a bad index with zeros."""
    model = models.model(
        f"(int64[{rows}, 2] ids) => (double[{rows}, 2, 4] y)",
        "y = Gather(table, ids)",
        table=weights(0, 9, 4).astype("d"),
    )
    given = [{"ids": np.int64([[n, 8 - n]] * 3)} for n in range(9)]
    bad = np.int64([[0, 9]] * 3)
    mixed = [await on_the_gpu(own["ids"]) if n % 2 else own for n, own in enumerate(given)]
    async with open_pool(model) as pool:
        refused = [pool.submit(ids) for ids in (bad, await on_the_gpu(bad))]
        await assert_as_alone(model, given, await answers(pool, mixed))
        assert [(own.runtime, own.device) for own in pool.stages] == [("ONNX Runtime", "cuda:0")]
        for pending in refused:
            with pytest.raises(InputError):
                await pending.result()


@ON_A_GPU
async def test_it_runs_while_other_pools_capture_their_graphs(open_pool):
    async def open_others():
        for _ in range(3):
            async with open_pool(models.D) as other:
                assert other.graphs
        opened.set()

    opened, rows = anyio.Event(), 1
    async with open_pool(FOUND) as pool, anyio.create_task_group() as tasks:
        tasks.start_soon(open_others)
        while not opened.is_set():
            given = requests(4, rows := rows % 8 + 1)
            await assert_as_alone(FOUND, given, await answers(pool, given))


@SIMULATED
async def test_it_keeps_off_the_gpu_with_a_memory_limit_or_text_or_boxes(open_pool):
    boxes = models.model(
        "(float[1, n, 4] boxes, float[1, 2, n] scores) => (uint16[k, 3] small)",
        "kept = NonMaxSuppression(boxes, scores) small = Cast<to = 4>(kept)",
    )
    async with open_pool(boxes) as pool:
        assert [(own.runtime, own.device) for own in pool.stages] == [("ONNX Runtime", "cpu")]
    async with open_pool(SANDWICH, memory_limit="8GiB") as pool:
        assert places(pool) == ["cuda", "cpu", "cuda"]
    async with open_pool(models.model("(string[n] x) => (string[n] y)", "y = Identity(x)")) as pool:
        assert places(pool) == ["cpu"]


@SIMULATED
async def test_a_provider_that_cannot_start_leaves_the_stage_on_the_cpu(open_pool, monkeypatch):
    cuda_provider.install(monkeypatch, starts=False)
    async with open_pool(SANDWICH) as pool:
        assert places(pool) == ["cuda", "cpu", "cuda"]
        await assert_as_alone(SANDWICH, requests(3), await answers(pool, requests(3)))
