"""Assertions and waits that the pool's tests share."""

import anyio
import numpy as np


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


async def has_returned(wait):
    """Whether a wait ends while the pool is given ample chance to end it."""
    with anyio.move_on_after(0.02) as scope:
        await wait()
    return not scope.cancelled_caught
