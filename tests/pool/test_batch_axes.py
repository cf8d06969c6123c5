"""Nothing but the `Signature` knows where rows lie, so a pool works with them on any axis."""

import dataclasses

import numpy as np
import pytest

from asynctrt import Buckets
from asynctrt.pool import opening
from tests import models
from tests.foreign import on_gpu, values

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

STEP = models.model(
    "(float[n, w] x, float[2, n, w] state) => (float[n, w] y, float[2, n, w] after)",
    "y = Add(x, x) after = Add(state, x)",
)


@pytest.fixture(autouse=True)
def rows_on_the_second_axis(monkeypatch):
    def check(check=opening.check_options, **given):
        axes = dict.fromkeys(["state", "after", "steps", "doubled"], 1)
        return dataclasses.replace(check(**given), batch_axes=axes)

    monkeypatch.setattr(opening, "check_options", check)


def step(value, count, width):
    x = models.rows(value, count, width)
    return {"x": x, "state": np.stack([x * 3, -x * 2])}


def assert_stepped(outputs, given):
    found = {name: a if isinstance(a, np.ndarray) else values(a) for name, a in outputs.items()}
    np.testing.assert_array_equal(found["y"], 2 * given["x"], strict=True)
    np.testing.assert_array_equal(found["after"], given["state"] + given["x"], strict=True)


@pytest.mark.parametrize("width", [4, 1 << 16])
async def test_requests_are_merged_cut_and_padded_along_each_tensors_own_axis(open_pool, width):
    shapes = {"x": ((1, width), (8, width)), "state": ((2, 1, width), (2, 8, width))}
    async with open_pool(STEP, shapes=shapes, streams=1) as pool:
        assert pool.batching
        for counts in ([1, 1, 1], [1] * 8, [2, 1, 19, 3]):
            given = [step(value, count, width) for value, count in enumerate(counts)]
            for request, inputs in [(pool.submit(inputs), inputs) for inputs in given]:
                assert_stepped(await request.result(), inputs)
            async with pool.map(iter(given)) as results:
                for inputs in given:
                    assert_stepped(await anext(results), inputs)
        assert pool.statistics().batches < pool.statistics().requests


async def test_with_inputs_and_outputs_on_the_device(open_pool):
    shapes = {"x": ((1, 4), (8, 4)), "state": ((2, 1, 4), (2, 8, 4))}
    async with open_pool(STEP, shapes=shapes, streams=1) as pool:
        given = [step(value, count, 4) for value, count in enumerate([1, 2, 11, 1, 3])]
        placed = [
            {name: on_gpu(a, pool.device) if n % 2 else a for name, a in inputs.items()}
            for n, inputs in enumerate(given)
        ]
        requests = [pool.submit(inputs, on_device=n < 3) for n, inputs in enumerate(placed)]
        for request, inputs in zip(requests, given, strict=True):
            assert_stepped(await request.result(), inputs)


async def test_with_the_first_axis_padded(open_pool):
    model = models.model(
        "(float[t, n] steps) => (float[t, n] doubled)", "doubled = Add(steps, steps)"
    )
    async with open_pool(model, buckets=Buckets([4, 8], {"steps": 0}, axis=0), streams=1) as pool:
        for widths in ([1, 1, 1, 1], [1, 2, 11, 1]):
            given = [models.rows(n, 2 + n, width) for n, width in enumerate(widths)]
            for request, x in [(pool.submit(x), x) for x in given]:
                np.testing.assert_array_equal((await request.result())["doubled"], 2 * x)
        assert pool.statistics().batches < pool.statistics().requests
