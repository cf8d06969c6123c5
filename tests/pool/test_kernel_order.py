"""TensorRT-RTX's convolutions on Hopper, which can read what the kernel before has yet to write."""

from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt.backends.tensorrt.early_starts import racing_edges
from asynctrt.cuda.graph_edges import Edge
from tests import models
from tests.pool.checks import answers
from tests.simulation.install import FLAVOURS, RTX
from tests.simulation.tensorrt import serialize

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

HOPPER = (9, 0)


def convolution(shape):
    signature = f"(float[{shape}] x) => (float[{shape}] y)"
    return models.model(signature, "y = Conv(x, k)", k=np.arange(4, dtype="f4").reshape(2, 2, 1, 1))


@pytest.mark.parametrize(
    ("kernels", "racing"),
    [
        ("xa ab bc", []),
        ("xa ab bxc", []),  # A bottleneck: the first kernel had to wait for the residual.
        ("xa . ab bxc", []),
        ("xa ab bs xsc", [3]),  # A shortcut: the residual is what the kernel before writes.
        ("xa axc", [1]),  # The kernel before may not have got as far as its own wait.
        ("xs xa asc", [2]),
        ("xa ax ab bxc", [3]),  # The address has been written again.
        ("xa ab bsc", [2]),  # A part of a tensor, which no kernel has named.
        ("xa ab bxsc", [2]),
        ("xa . c", [2]),  # Its arguments cannot be read.
    ],
)
def test_which_early_starts_could_race(anyio_backend, kernels, racing):
    """Each kernel is its operands' letters, and a dot is other work."""
    nodes = kernels.replace(".", "").split(" ")
    kinds = [SimpleNamespace(type=bool(node)) for node in nodes]
    edges = [Edge(n - 1, n, kinds[n]) for n in range(1, len(nodes))]
    assert [edge.head for edge in racing_edges(edges, nodes.__getitem__)] == racing


@RTX
@pytest.mark.parametrize(
    ("shape", "options", "width"),
    [
        ("n, 2, 3, 3", {}, 3),
        ("n, 2, 3, 3", {"batching": False}, 3),
        ("n, 2, 3, 3", {"graphs": False}, 3),
        ("1, 2, 3, 3", {"max_batch": 1}, 3),
        ("1, 2, 3, 3", None, 3),
        ("n, 2, 3, w", {"axes": {"w": (2, 8)}, "buckets": False}, 5),
    ],
    ids=["batched", "unbatched", "plain", "one row", "another tool's", "a shape that recurs"],
)
@pytest.mark.parametrize("cuda", [12090, 13000])
async def test_no_launch_lets_a_kernel_race(
    simulated, alone_with_cuda, tune, shape, options, width, cuda
):
    tune(heavy_row=1, light_batch=1)
    simulated.capability, simulated.CUDA_VERSION, model = HOPPER, cuda, convolution(shape)
    given = [{"x": np.full((1, 2, 3, width), n, "f4")} for n in range(6)]
    source = serialize(model) if options is None else model
    async with asynctrt.open_pool(source, streams=2, **options or {}) as pool:
        for count in (1, 1, 1, 1, 1, 6, 6, 2):
            found = await answers(pool, given[:count])
            np.testing.assert_equal(found, models.alone(model, given[:count]))
        assert "kernels that could race are kept apart, because" in str(pool)
        assert bool(pool.statistics().graph_batches) == (bool(pool.graphs) and width == 3)


@FLAVOURS
@pytest.mark.parametrize("capability", [(8, 0), (8, 9), HOPPER, (12, 0)])
async def test_other_stacks_lose_nothing(simulated, capability):
    simulated.capability = capability
    async with asynctrt.open_pool(convolution("n, 2, 3, 3"), max_batch=2, streams=1) as pool:
        is_exposed = capability == HOPPER and "rtx" in pool.device_name
        assert ("precaution" in str(pool)) == is_exposed
        assert ("cuGraphGetEdges" in simulated.calls) == is_exposed


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
async def test_residual_blocks_are_right_side_by_side_in_two_pools(graphs):
    model, random = models.shortcuts(), np.random.default_rng(0)
    given = [{"x": random.standard_normal((1, 64, 16, 16), "f4")} for _ in range(8)]
    options = {"precision": "fp16", "max_batch": 1, "graphs": graphs, "device": "cuda"}
    errors = []

    async def call(pool, inputs, expected):
        for _ in range(150):
            found = (await pool.infer(inputs))["y"]
            errors.append(np.abs(found - expected["y"]).max() / np.abs(expected["y"]).max())

    async with (
        asynctrt.open_pool(model, **options) as first,
        asynctrt.open_pool(model, **options) as second,
        anyio.create_task_group() as tasks,
    ):
        expected = await anyio.to_thread.run_sync(models.alone, model, given)
        for pool in (first, second):
            for pair in zip(given, expected, strict=True):
                tasks.start_soon(call, pool, *pair)
    assert len(errors) == 2400
    assert max(errors) < 1e-2
