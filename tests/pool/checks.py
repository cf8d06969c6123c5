"""Assertions and waits that the pool's tests share."""

import anyio
import numpy as np

from tests import models
from tests.inside import dispatcher_of


class Falsy(Exception):
    def __bool__(self):
        return False


def assert_close(found, expected, **tolerances):
    """With `strict=True`, which `assert_allclose` takes only from numpy 2."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, **tolerances)


def assert_doubled(outputs, x):
    assert list(outputs) == ["y"]
    np.testing.assert_array_equal(outputs["y"], 2 * np.asarray(x, np.float32) + 1, strict=True)


async def assert_all_doubled(pool, arrays):
    """Submit them all at once."""
    requests = [pool.submit(x) for x in arrays]
    for request, x in zip(requests, arrays, strict=True):
        assert_doubled(await request.result(), x)


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.lowlevel.checkpoint()


async def draining(pool):
    """Wait until a refit or a swap has been prepared, and waits for what has begun."""
    await until(lambda: dispatcher_of(pool).is_draining)


async def polled(pool):
    """Wait until every batch has been launched, and have the pool poll them all once more."""
    dispatcher = dispatcher_of(pool)
    await turns(dispatcher.ticks.soon)
    await until(lambda: {*dispatcher.executor.phases()} <= {"running"})
    await turns(dispatcher.ticks.soon)


async def turns(before_each=lambda: None):
    """Enough turns of the loop for any chain of callbacks and woken tasks to run out."""
    for _ in range(10):
        before_each()
        await anyio.lowlevel.checkpoint()


async def has_returned(wait, after=turns):
    """Whether a wait has ended by the time that `after` has."""
    returned = []

    async def run():
        await wait()
        returned.append(True)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await after()
        tasks.cancel_scope.cancel()
    return bool(returned)


async def answers(pool, requests):
    """They are all sent before any is awaited, so they can merge."""
    return [await pending.result() for pending in [pool.submit(inputs) for inputs in requests]]


async def assert_as_alone(model, requests, found):
    """Against ONNX Runtime's answer to each, from the model as it was written."""
    expected = await anyio.to_thread.run_sync(models.alone, model, requests)
    for outputs, wanted in zip(found, expected, strict=True):
        assert outputs.keys() == wanted.keys()
        for name, array in wanted.items():
            # TensorRT multiplies in TF32.
            assert_close(outputs[name], array, rtol=2e-3, atol=2e-3)


def backend_of(pool):
    return dispatcher_of(pool).model.backend


def first_stream(pool):
    return int(backend_of(pool).slots[0].stream)
