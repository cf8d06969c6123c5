"""What a check works with: a device, inputs, and a count of right and wrong answers."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import numpy as np

from asynctrt import Pool, open_pool
from asynctrt.cli.self_test.models import Exact
from asynctrt.spec import Array


class CheckFailed(Exception):
    """The pool raised no error, but did not do as it should."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailed(otherwise)


class Trial:
    def __init__(self, device: str) -> None:
        self.device = device
        self.answers = 0
        self._faults: list[str] = []
        self._random = np.random.default_rng(0)

    def open(self, model: Exact, **options: Any) -> AbstractAsyncContextManager[Pool]:
        """With no cache, so that the model is really built and nothing is left behind.

        The trials know the exact answers, and need no ONNX Runtime.
        """
        options.setdefault("streams", 2)
        return open_pool(model.onnx, device=self.device, cache=False, check=False, **options)

    def values(self, *shape: int) -> Array:
        return self._random.integers(-4, 5, shape).astype(np.float32)

    async def send(self, pool: Pool, model: Exact, inputs: Sequence[Array]) -> None:
        """Submit them all at once, and compare each answer."""
        for x, request in [(x, pool.submit(x)) for x in inputs]:
            self.compare(await request.result(), model.answer(x))

    def compare(self, found: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
        self.answers += 1
        for name, right in expected.items():
            if found[name].shape != right.shape:
                self._faults.append(f"{name!r} has shape {found[name].shape}, not {right.shape}")
                return
            if not np.array_equal(found[name], right):
                at = tuple(np.argwhere(found[name] != right)[0].tolist())
                where = f"{name!r}, of shape {right.shape}, at {at}"
                self._faults.append(f"{where} is {found[name][at]:g}, not {right[at]:g}")
                return

    def expect_no_wrong_answer(self, then: str = "") -> None:
        if self._faults:
            count = f"{len(self._faults):,} of {self.answers:,} answers are wrong"
            raise CheckFailed(f"{count}{then}; in the first, {self._faults[0]}")
